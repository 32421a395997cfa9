"""Runs one command in the image. What is mounted or made for it goes again, as do its processes."""

import os
import warnings  # noqa: F401  # `execvpe` would import it from within the image
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import NoReturn

from .. import libc
from ..files import read, write
from ..programs import GUEST_PATH, run
from .accounts import account_of
from .disk import ROOT, entered
from .orders import SCRATCH, Process, StepMount
from .placing import make_directories
from .trees import resolve

_NEW_MOUNTS, _NEW_NAME, _NEW_IPC, _NEW_PIDS, _NEW_NETWORK = (1 << n for n in (17, 26, 27, 29, 30))
_COPIES = "/run/step"  # of the VM's own files, which a step may change


def run_step(process: Process, mounts: Sequence[StepMount], is_cloud: bool) -> int:
    """Run the step, and return its exit status as a shell would."""
    if process.script:
        os.makedirs(os.path.dirname(process.argv[-1]), exist_ok=True)
        write(process.argv[-1], process.script, 0o755)
    with ExitStack() as undo:
        with entered():
            make_directories(process.workdir)
        _furnish(undo, is_cloud)
        ordered = sorted(mounts, key=lambda mount: mount.target)
        for place, mount in [(_mount(undo, it), it) for it in ordered]:
            if mount.is_read_only:  # only now, as another may have needed a place within it
                libc.set_read_only(place)
                undo.callback(libc.set_read_only, place, False)
        if not process.has_network:
            libc.unshare(_NEW_NETWORK)
            run("ip", "link", "set", "lo", "up")
        libc.unshare(_NEW_PIDS | _NEW_IPC | _NEW_NAME)
        if not (pid := os.fork()):
            _become(process)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return status if status >= 0 else 128 - status


def _furnish(undo: ExitStack, is_cloud: bool) -> None:
    """What programs expect of a system. A cloud image's /etc/hosts is its own to edit."""
    _place(undo, "/proc")
    for path in ("/sys", "/dev"):
        _bind(undo, path, path)
    for path, mode in (("/dev/shm", 0o1777), *([("/run", 0o755)] if is_cloud else [])):
        _mount(undo, StepMount("tmpfs", path, mode=mode))
    if is_cloud:
        os.mkdir(f"{ROOT}/run/lock")
    os.makedirs(_COPIES, exist_ok=True)
    for name in ("resolv.conf",) if is_cloud else ("resolv.conf", "hosts", "hostname"):
        write(f"{_COPIES}/{name}", read(f"/etc/{name}"))
        _bind(undo, f"{_COPIES}/{name}", f"/etc/{name}")


def _mount(undo: ExitStack, mount: StepMount) -> str:
    if mount.kind == "tmpfs":
        options = f"mode={mount.mode:o}" + (f",size={mount.size}" if mount.size else "")
        libc.mount("tmpfs", place := _place(undo, mount.target), "tmpfs", options=options)
        undo.callback(libc.unmount, place)
        return place
    source = f"{SCRATCH}/{mount.source}"
    if mount.kind == "cache" and not os.path.exists(source):
        os.mkdir(source)
        os.chown(source, mount.uid, mount.gid)
        os.chmod(source, mount.mode)
    return _bind(undo, source, mount.target)


def _bind(undo: ExitStack, source: str, target: str) -> str:
    place = _place(undo, target, is_file=not os.path.isdir(source))
    try:
        libc.mount(source, place, flags=libc.BIND | libc.RECURSIVE)
    except NotADirectoryError:
        raise OSError(f"cannot mount at {target}: one is a file, the other a directory") from None
    undo.callback(libc.unmount, place)
    return place


def _place(undo: ExitStack, target: str, is_file: bool = False) -> str:
    """Where to mount. What has to be made for that is removed later, unless it has been filled."""
    with entered():
        if not os.path.exists(path := resolve("", target)):
            for directory in make_directories(os.path.dirname(path) if is_file else path):
                undo.callback(_remove, directory)
            if is_file:
                write(path, "")
                undo.callback(_remove, path)
    return ROOT + path


def _remove(path: str) -> None:
    with entered(), suppress(OSError):
        if os.path.isdir(path):
            os.rmdir(path)
        elif not os.path.getsize(path):
            os.unlink(path)


def _become(process: Process) -> NoReturn:
    """Become the step, as process 1 of its namespace, so that all it starts ends with it."""
    status = 126
    try:
        libc.unshare(_NEW_MOUNTS)
        os.chdir(ROOT)
        libc.mount(".", "/", flags=libc.MOVE)  # after a mere chroot, it could make no namespace
        os.chroot(".")
        libc.mount("proc", "/proc", "proc")
        account = account_of(process.user)
        env = {"PATH": GUEST_PATH, "HOME": account.home}
        env |= dict(entry.partition("=")[::2] for entry in process.env)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(1, 2)  # the agent's own errors alone go to stderr
        os.fchown(1, account.uid, -1)  # so that /dev/stdout can be opened
        os.chdir(process.workdir)
        os.setgroups(account.groups)
        os.setgid(account.gid)
        os.setuid(account.uid)
        try:
            os.execvpe(process.argv[0], process.argv, env)
        except OSError as error:
            status = 127 if isinstance(error, FileNotFoundError) else status
            raise OSError(f"cannot run {process.argv[0]}: {error.strerror}") from None
    except Exception as error:
        os.write(1, os.fsencode(f"{error}\n"))
    finally:
        os._exit(status)
