"""Leaves the initramfs for the VM's real root: a container's disk, or the host's own system."""

import os
from contextlib import suppress
from typing import NamedTuple

from ..files import write
from ..programs import BUSYBOX, TOOLS, best_shell
from . import mounts

_DISK = "/dev/vda"
_PLACE = "/mnt"
_KEPT = ("proc", "sys", "dev", ".vclust")
_OWN_FILES = ("hosts", "hostname", "resolv.conf", "machine-id")  # in /etc
# Any user may listen on port 80, and ping.
_AS_IN_DOCKER = {"ip_unprivileged_port_start": "0", "ping_group_range": "0 2147483647"}
_SCRATCH_VARIABLES = ("TMPDIR", "TMP", "TEMP", "XDG_RUNTIME_DIR")  # may be read-only in hostfs
_READ_SCRIPTS = f"""
for script in "$0"/*.sh; do [ ! -f "$script" ] || . "$script"; done >&2 </dev/null
exec {TOOLS}/cat /proc/self/environ
"""


class Root(NamedTuple):
    """What the node agent says of the root that a VM is to enter."""

    workdir: str = ""  # a container's
    env_scripts: str = ""
    home: str = ""  # for hostfs alone: the owner's
    read_only: tuple[str, ...] = ()  # the host's directories that hold data


_current = Root()


def adapted(env: dict[str, str]) -> dict[str, str]:
    """A command's variables, as this root wants them. The caller is that command's process."""
    for name in _SCRATCH_VARIABLES if _current.home else ():
        if name in env and not os.access(env[name], os.W_OK):
            del env[name]
    return _after_scripts(_current.env_scripts, env) if _current.env_scripts else env


def enter(root: Root, share_kind: str) -> None:
    from .. import libc

    global _current
    _current = root
    if not os.path.exists(_DISK):
        raise OSError("this kernel needs virtio_blk and ext4 for a root on a disk")
    mounts.mount_disk(_DISK, _PLACE)
    old = os.open("/", os.O_PATH)
    os.chdir(_assemble_host(share_kind) if root.home else _PLACE)
    libc.mount(".", "/", flags=libc.MOVE)
    os.chroot(".")
    os.fchdir(old)  # from here on, only a relative path leads into the initramfs
    os.close(old)
    for path in root.read_only:
        with suppress(OSError):  # the owner cannot reach it either
            libc.mount(f".{_PLACE}/data{path}/.", path, flags=libc.BIND)
    for name in _KEPT:
        libc.mount(name, _directory(f"/{name}"), flags=libc.BIND | libc.RECURSIVE)
    with suppress(OSError):  # modprobe then finds none
        modules = f"/lib/modules/{os.uname().release}"
        os.makedirs(modules, exist_ok=True)
        libc.mount(f".{modules}", modules, flags=libc.BIND)
    os.chdir("/")
    if root.home:
        libc.mount("run", "/run", "tmpfs", options="mode=755")
        os.chmod(_directory("/run/lock"), 0o1777)
    else:
        _furnish(root)


def lend_streams_to_init() -> None:
    """Let /proc/1/fd/1 lead to the caller's stdout. Images log there, as their own process 1's."""
    from .. import libc

    with suppress(OSError):
        libc.unmount("/proc/1/fd")
    with suppress(OSError):
        libc.mount(f"/proc/{os.getpid()}/fd", "/proc/1/fd", flags=libc.BIND)


def _assemble_host(share_kind: str) -> str:
    """Lay the disk over the host's system, and return where. node/vm/host_root.py has filled it."""
    from .. import libc

    system, data, root = (f"{_PLACE}/{name}" for name in ("system", "data", "root"))
    mounts.share(mounts.SYSTEM_TAG, system, True, share_kind)
    mounts.share(mounts.DATA_TAG, data, True, share_kind)
    for name, lower, place in (("system", system, root), ("tmp", f"{data}/tmp/.", f"{root}/tmp")):
        layers = f"lowerdir={lower},upperdir={_PLACE}/{name}-upper,workdir={_PLACE}/{name}-work"
        try:
            libc.mount("hostfs", place, "overlay", options=f"{layers},redirect_dir=on")
        except OSError as error:
            raise OSError(f"cannot mount an overlay for hostfs: {error.strerror}") from None
    return root


def _furnish(root: Root) -> None:
    """Add what vclust needs and an image may lack."""
    for path in ("/etc", "/run"):
        _directory(path, may_be_link=True)
    if not os.path.lexists("/tmp"):
        os.chmod(_directory("/tmp"), 0o1777)
    for name, value in _AS_IN_DOCKER.items():
        with suppress(OSError):
            write(f"/proc/sys/net/ipv4/{name}", value)
    for name in _OWN_FILES:
        if os.path.islink(f"/etc/{name}"):
            os.unlink(f"/etc/{name}")
    if root.workdir:
        with suppress(OSError):  # its commands then say so
            os.makedirs(root.workdir, exist_ok=True)
    for places in (("/bin/sh",), ("/sbin/modprobe", "/usr/sbin/modprobe", "/bin/modprobe")):
        if not any(map(os.path.lexists, places)):
            with suppress(OSError):
                os.makedirs(os.path.dirname(places[0]), exist_ok=True)
                os.symlink(BUSYBOX, places[0])


def _directory(path: str, may_be_link: bool = False) -> str:
    if not os.path.isdir(path) or (os.path.islink(path) and not may_be_link):
        with suppress(FileNotFoundError):
            os.unlink(path)
        os.mkdir(path)
    return path


def _after_scripts(directory: str, env: dict[str, str]) -> dict[str, str]:
    argv = [best_shell(), "-c", _READ_SCRIPTS, directory]
    reader, writer = os.pipe()
    pid = os.posix_spawn(argv[0], argv, env, file_actions=[(os.POSIX_SPAWN_DUP2, writer, 1)])
    os.close(writer)
    with open(reader, "rb") as output:
        found = dict(os.fsdecode(row).partition("=")[::2] for row in output.read().split(b"\0"))
    if os.waitpid(pid, 0)[1] or len(found) < 2:
        raise OSError(f"the image's scripts in {directory} failed")
    return {k: v for k, v in found.items() if k not in ("", "_", "OLDPWD", "SHLVL")}
