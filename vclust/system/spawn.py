"""The one place where host-side parts start programs."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from ..model.errors import VclustError, os_errors_as
from ..model.text import printable
from .debug_log import debug
from .package import PACKAGE

Child = subprocess.Popen[bytes]
Stream = int | IO[Any] | None
NULL, PIPE, MERGED = subprocess.DEVNULL, subprocess.PIPE, subprocess.STDOUT
KILL = signal.SIGKILL

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_ESSENTIAL = ("PATH", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPYCACHEPREFIX", "LANG", "LC_ALL")


def essential_environment() -> dict[str, str]:
    """The few variables that a daemon needs, with those that `light_module` needs."""
    env = {name: os.environ[name] for name in _ESSENTIAL if name in os.environ}
    return env | {"PYTHONPATH": str(PACKAGE.parent)}


def module(name: str) -> list[str]:
    return [sys.executable, "-P", "-m", name]


def light_module(name: str) -> list[str]:
    """The command for a module that needs only the standard library, and so starts faster."""
    return [sys.executable, "-P", "-S", "-m", name]


def _prctl() -> Callable[[int, int], object]:
    import ctypes

    function = ctypes.CDLL(None).prctl
    function.argtypes = [ctypes.c_int] + [ctypes.c_ulong] * 4
    return lambda option, value: function(option, value, 0, 0, 0)


def _binder(cpus: Sequence[int]) -> Callable[[], None]:
    """A function that keeps its caller on those CPUs, and its memory on their nodes."""
    from .machine.numa import placer
    from .machine.topology import memory_nodes

    return placer(cpus, memory_nodes(cpus), is_strict=True)


def adopt_orphans() -> None:
    _prctl()(_PR_SET_CHILD_SUBREAPER, 1)


def start(
    argv: Sequence[str],
    *,
    stdin: Stream = NULL,
    stdout: Stream = NULL,
    stderr: Stream = NULL,
    env: Mapping[str, str] | None = None,
    cwd: Path | str | None = None,
    fds: Sequence[int] = (),
    session: bool = False,
    parent_death: int = 0,
    adopts_orphans: bool = False,
    cpus: Sequence[int] = (),
    confine: Callable[[], None] | None = None,
) -> Child:
    """Start a program. `parent_death` is a signal for it, should this thread end first.

    The last four options run Python in the child, which is unsafe once gRPC is loaded.
    """
    debug("starting %s", argv[0])
    prepare = None
    if parent_death or adopts_orphans or cpus or confine:
        prctl, parent, bind = _prctl(), os.getpid(), _binder(cpus) if cpus else None

        def prepare() -> None:
            if adopts_orphans:
                prctl(_PR_SET_CHILD_SUBREAPER, 1)
            if bind:
                bind()
            if parent_death:
                prctl(_PR_SET_PDEATHSIG, parent_death)
                if os.getppid() != parent:
                    os._exit(1)
            if confine:
                confine()

    return subprocess.Popen(
        argv,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        env=os.environ if env is None else env,
        cwd=cwd,
        pass_fds=fds,
        start_new_session=session,
        preexec_fn=prepare,
    )


def start_piped(
    argv: Sequence[str],
    env: Mapping[str, str],
    fds: Sequence[int] = (),
    stderr: int = MERGED,
    cwd: str | None = "/",
) -> Child:
    """Start a program in a session of its own, with pipes to and from it."""
    return start(
        argv, stdin=PIPE, stdout=PIPE, stderr=stderr, env=env, cwd=cwd, fds=fds, session=True
    )


def reap_later(child: Child) -> None:
    """Reap a daemon in the background, should it end before this process does."""
    threading.Thread(target=child.wait, daemon=True).start()


def end(child: Child, seconds: float) -> None:
    """Give a child that long to exit, and then kill it."""
    with suppress(subprocess.TimeoutExpired):
        child.wait(seconds)
    child.kill()
    child.wait()


def collect(
    child: Child, name: str, timeout: float, feed: bytes | None = None
) -> tuple[bytes, bytes]:
    """Wait for a child, and return its stdout and stderr. One that takes longer is killed."""
    with child:
        try:
            return child.communicate(feed, timeout)
        except subprocess.TimeoutExpired:
            raise VclustError(f"{name} did not finish within {timeout:g} s.") from None
        finally:
            child.kill()


def run(
    argv: Sequence[str], *, timeout: float = 60, cwd: Path | None = None, feed: bytes | None = None
) -> bytes:
    """Run a program, and return its output. A failure is reported with the end of its stderr."""
    name, env = os.path.basename(argv[0]), {**os.environ, "LC_ALL": "C"}
    with os_errors_as(VclustError, f"cannot run {argv[0]}"):
        stdin = NULL if feed is None else PIPE
        child = start(argv, stdin=stdin, stdout=PIPE, stderr=PIPE, cwd=cwd, env=env)
    output, errors = collect(child, name, timeout, feed)
    if child.returncode:
        raise VclustError(f"{name} {describe_exit(child.returncode)}{excerpt(errors)}")
    return output


def shell_status(code: int) -> int:
    return 128 - code if code < 0 else code


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"


def excerpt(output: bytes, count: int = 10) -> str:
    """The last lines of some output, indented, to finish a sentence with."""
    text = output[-16384:].decode(errors="replace")
    lines = [printable(row.rstrip()[:300], "\t") for row in text.splitlines() if row.strip()]
    return ":" + "".join(f"\n  {row}" for row in lines[-count:]) if lines else "."
