"""Starts a command in its own session, as the right user in the right place."""

import errno
import fcntl
import os
import pwd
import resource
import signal
import sys
import termios
from contextlib import suppress
from typing import NoReturn

from .. import first_mounts
from ..command import Command
from ..files import read, write
from ..programs import GUEST_PATH
from ..setup import mounts, root
from . import builtin, cgroups

Stdio = tuple[int, int, int]
_RLIMIT_LOCKS = 10  # which Python lacks
_signal = sys.modules["_signal"]  # `signal` without its enums, which cost a fork 5 ms in emulation

# Those that the agent handles or ignores, or that its ancestors may have left ignored.
_SIGNALS = (
    signal.SIGCHLD,
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGPIPE,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGTSTP,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGXFSZ,
)


class _Refusal(Exception):
    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def spawn_plainly(command: Command, stdio: Stdio, in_vm: bool, cgroup: str) -> int:
    """Start a command without a fork, which costs thrice as much. Return 0 if it needs `spawn`.

    The agent waits until the program is loaded. So in a VM, whose disks and mounts may hang while
    the agent must answer, this is only for when it has none.
    """
    name = command.argv[0]
    if command.terminal or command.user or command.limits or command.groups or command.is_main:
        return 0
    if name.startswith(builtin.PREFIX) or (not first_mounts.are_all() if in_vm else cgroup):
        return 0
    try:
        env = _settle(command, _enter_vm(command) if in_vm else _enter_host(command))
        program = next(path for path in _candidates(name, env) if os.access(path, os.X_OK))
        with cgroups.Visit(cgroup):
            return os.posix_spawn(
                program,
                command.argv,
                env,
                file_actions=[(os.POSIX_SPAWN_DUP2, fd, place) for place, fd in enumerate(stdio)],
                setsid=True,
                setsigmask=(),
                setsigdef=_SIGNALS,
            )
    except (OSError, ValueError, StopIteration, _Refusal):
        return 0
    finally:
        os.chdir("/")


def spawn(command: Command, stdio: Stdio, report: int, in_vm: bool, cgroup: str) -> int:
    """Start a command, and return its pid. A child that cannot exec writes why to `report`."""
    mask = _signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        pid = os.fork()
        if not pid:
            _become(command, stdio, report, in_vm, cgroup)
    finally:
        _signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return pid


def _become(command: Command, stdio: Stdio, report: int, in_vm: bool, cgroup: str) -> NoReturn:
    status = 126
    try:
        os.setsid()
        if cgroup:
            write(f"{cgroup}/cgroup.procs", "0")
        for target, fd in enumerate(stdio):
            os.dup2(fd, target)
        if command.terminal:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        for number in _SIGNALS:
            _signal.signal(number, _signal.SIG_DFL)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
        env = _settle(command, _enter_vm(command) if in_vm else _enter_host(command))
        if not command.argv[0].startswith(builtin.PREFIX):
            _execute(command.argv, env)
        signal.set_wakeup_fd(-1)
        status = builtin.perform(command.argv, in_vm)
    except Exception as error:
        status = error.status if isinstance(error, _Refusal) else status
        os.write(report, os.fsencode(str(error))[:1000])
    finally:
        os._exit(status)


def _account(user: str, unknown_gid: int | None = None) -> pwd.struct_passwd:
    numeric = user.isascii() and user.isdigit()
    try:
        return pwd.getpwuid(int(user)) if numeric else pwd.getpwnam(user)
    except KeyError:
        if not numeric:
            raise _Refusal(126, f"there is no user {user!r}") from None
        gid = int(user) if unknown_gid is None else unknown_gid
        name = user if int(user) else "root"
        return pwd.struct_passwd((name, "x", int(user), gid, "", "/", "/bin/sh"))


def _identity(text: str) -> tuple[pwd.struct_passwd, int | None]:
    """Read `USER[:[GROUP]]`. With the colon, a number that has no account is in group 0."""
    user, colon, group = text.partition(":")
    account = _account("0" if user == "root" else user, 0 if colon else None)
    return account, _group(group) if group else None


def _group(group: str) -> int:
    if group.isascii() and group.isdigit():
        return int(group)
    for row in read("/etc/group").split("\n"):
        name, _, number, *_ = f"{row}::".split(":")
        if name == group and number.isdecimal():
            return int(number)
    raise _Refusal(126, f"there is no group {group!r}")


def _enter_vm(command: Command) -> dict[str, str]:
    account, group = _identity(command.user or "0")
    if not command.argv[0].startswith(builtin.PREFIX):
        mounts.refresh()
    if not first_mounts.IS_INIT:  # else the out-of-memory killer spares the agent without a score
        with suppress(OSError):
            write("/proc/self/oom_score_adj", "0")
    elif command.is_main:
        root.lend_streams_to_init()
    for name, soft, hard in command.limits or ():
        _set_limit(name, soft, hard)
    if account.pw_uid or group or command.groups:
        for fd in (0, 1, 2) if command.has_input else (1, 2):  # so that /dev/stdout can be opened
            os.fchown(fd, account.pw_uid, -1)
        if group is None:
            os.initgroups(account.pw_name, group := account.pw_gid)
        if command.groups:
            os.setgroups([*os.getgroups(), *map(_group, command.groups)])
        os.setgid(group)
        os.setuid(account.pw_uid)
    os.chdir(account.pw_dir if os.access(account.pw_dir, os.X_OK) else "/")
    env = {
        "HOME": account.pw_dir,
        "LOGNAME": account.pw_name,
        "PATH": GUEST_PATH,
        "SHELL": account.pw_shell,
        "USER": account.pw_name,
    }
    if command.caller_env is None:
        return env
    if command.caller_cwd and not os.path.isabs(command.cwd or ""):
        _change_directory(command.caller_cwd)
    return root.adapted(env | command.caller_env | command.env)


def _set_limit(name: str, soft: int, hard: int) -> None:
    if name == "nofile":  # the kernel has no "unlimited" for these
        most = int(read("/proc/sys/fs/nr_open"))
        soft, hard = (most if it < 0 else it for it in (soft, hard))
        if hard > most:
            write("/proc/sys/fs/nr_open", str(hard))
    try:
        number = _RLIMIT_LOCKS if name == "locks" else getattr(resource, f"RLIMIT_{name.upper()}")
        resource.setrlimit(number, (soft, hard))
    except (OSError, ValueError, AttributeError) as error:
        raise _Refusal(126, f"cannot set the ulimit {name}: {error}") from None


def _enter_host(command: Command) -> dict[str, str]:
    if command.user and _account(command.user).pw_uid != os.getuid():
        raise _Refusal(126, f"a host rank runs commands as you, and cannot be {command.user!r}")
    if not os.path.isabs(command.cwd or ""):
        if command.caller_cwd is None:
            raise _Refusal(126, "the current directory no longer exists")
        _change_directory(command.caller_cwd)
    return dict(command.caller_env or {})


def _settle(command: Command, env: dict[str, str]) -> dict[str, str]:
    """Enter the command's own directory, and add its own variables."""
    if command.cwd:
        _change_directory(command.cwd)
        env["PWD"] = os.getcwd()
    if command.cwd_variable:
        env["PWD"] = env[command.cwd_variable] = os.getcwd()
    return env | command.env


def _change_directory(path: str) -> None:
    try:
        os.chdir(path)
    except OSError as error:
        raise _Refusal(126, f"cannot enter {path}: {error.strerror}") from None


def _candidates(name: str, env: dict[str, str]) -> list[str]:
    search = env.get("PATH", GUEST_PATH).split(":") if name else []
    return [name] if "/" in name else [os.path.join(entry, name) for entry in search]


def _execute(argv: list[str], env: dict[str, str]) -> NoReturn:
    name = argv[0]
    refusal = _Refusal(127, f"{name}: command not found")
    for path in _candidates(name, env):
        try:
            os.execve(path, argv, env)
        except OSError as error:
            if error.errno == errno.ENOEXEC:
                os.execve("/bin/sh", ["sh", path, *argv[1:]], env)
            if not os.path.exists(path):
                continue
            if error.errno == errno.ENOENT:
                refusal = _Refusal(127, f"{name}: its interpreter or loader was not found")
            else:
                refusal = _Refusal(126, f"{name}: {error.strerror}")
    raise refusal
