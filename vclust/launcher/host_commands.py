"""The commands that a job runs once its cluster is ready."""

import errno
import os
import shutil
import signal
import sysconfig
import termios
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ..batch.allocation import Allocation
from ..model.report import Reporter
from ..node.group_signals import Witness
from ..system import signals, spawn
from ..system.debug_log import ignored
from ..system.handles import Handle
from ..system.processes import (
    CLUSTER_MARK,
    SESSION_MARK,
    family,
    marked,
    session_members,
    terminate,
)
from .shell import interactive_shell


class HostCommand(NamedTuple):
    argv: Sequence[str]  # empty: the user's shell
    stdin: str | None = None  # a file
    is_relay: bool = False  # it only runs a script in a rank
    directory: str | None = None


def _path_with_vclust(path: str) -> str:
    """A PATH on which a job's command finds `vclust`, however the user called it."""
    scripts = sysconfig.get_path("scripts")
    if not shutil.which("vclust", path=path) and shutil.which("vclust", path=scripts):
        return path + os.pathsep + scripts
    return path


class HostCommands:
    """The job's commands, which share the launcher's stdin and if `attached` its terminal."""

    def __init__(
        self,
        allocation: Allocation,
        attached: bool,
        on_exit: Callable[[HostCommand, int], None],
        reporter: Reporter,
        end_script: Callable[[], None] | None,
    ) -> None:
        """With `end_script`, no TERM reaches a relay, and that sends the script its own."""
        self._end_script = end_script
        self._job = allocation.job
        self._cluster_dir = allocation.cluster_dir
        self._allocation = allocation
        self._attached = attached
        self._on_exit = on_exit
        self._reporter = reporter
        self._roots: list[Handle] = []
        self._relays: list[Handle] = []
        self._waiters: list[threading.Thread] = []
        self._shell: Handle | None = None
        self._witness: Witness | None = None
        self._inherited = _inherited_descriptors() if attached else []
        self._terminal = _Terminal() if attached else None

    def start(self, command: HostCommand) -> None:
        env = self._allocation.environment()
        env |= {
            "VCLUST_JOB_ID": self._job.id,
            "VCLUST_JOB_NAME": self._job.name or "",
            "PATH": _path_with_vclust(env.get("PATH", os.defpath)),
            SESSION_MARK if self._attached else CLUSTER_MARK: self._job.cluster,
        }
        if not command.argv and os.isatty(0):
            hint = "Try `vclust run -- uname -a`; `exit` releases it."
            self._reporter.notice(f"job {self._job.label} is ready. {hint}")
        argv = command.argv or interactive_shell(self._job, self._cluster_dir, env)
        if command.is_relay:
            given = (
                f"--env={name}={value}" for name, value in self._allocation.description.items()
            )
            argv = [*argv[: argv.index("--")], *given, *argv[argv.index("--") :]]
        if not self._attached and not self._witness:
            self._witness = Witness()
        try:
            child = self._spawn(argv, command, env)
        except OSError as error:
            missing = isinstance(error, FileNotFoundError)
            self._reporter.notice(
                f"{argv[0]}: {'command not found' if missing else error.strerror}"
            )
            self._on_exit(command, 127 if missing else 126)
            return
        handle = Handle.of(child.pid)
        waiter = threading.Thread(target=self._await, args=(command, child), daemon=True)
        waiter.start()
        self._waiters.append(waiter)
        if handle:
            self._roots.append(handle)
            if command.is_relay:
                self._relays.append(handle)
            self._shell = None if command.argv else handle

    @property
    def have_begun(self) -> bool:
        return bool(self._waiters)

    def send_signal(self, number: int) -> None:
        """Signal the commands, unless they have had that signal with this process."""
        if not (self._witness and self._witness.has_seen(number)):
            for root in self._roots:
                root.send_signal(number)

    def dismiss(self) -> None:
        """Make sure that no command acts on the loss of VMs that are saved, or speaks of it."""
        for relay in self._relays:
            relay.send_signal(signal.SIGKILL)
        for root in self._roots if self._end_script else ():
            root.send_signal(signal.SIGTERM)

    def stop(self, grace: float) -> None:
        """End the commands. When this returns, each has reported its exit."""
        deadline = time.monotonic() + self._allocation.notice_seconds
        for root in self._roots:
            root.wait(deadline)
        witness, self._witness = self._witness, None
        if witness:
            witness.close()
        interrupted = any(root.alive for root in self._roots)
        if self._shell:  # it ignores TERM
            self._shell.send_signal(signal.SIGHUP)
        if self._relays:  # the host's commands may use the cluster, with that script still alive
            terminate(self._without_relays, grace)
            if self._end_script:
                self._end_script()
        if self._waiters:
            terminate(self._processes, grace)
        for waiter in self._waiters:
            waiter.join(5)
        if self._terminal and interrupted:
            self._terminal.restore()

    def _processes(self) -> set[Handle]:
        if self._attached:
            found = marked(self._job.cluster, os.getsid(0), in_session_only=True)
        else:  # the launcher has a session of its own
            found = session_members()
        return found.union(*(family(root, self._attached) for root in self._roots))

    def _without_relays(self) -> set[Handle]:
        return self._processes().difference(*(family(it, self._attached) for it in self._relays))

    def _await(self, command: HostCommand, child: spawn.Child) -> None:
        self._on_exit(command, spawn.shell_status(child.wait()))

    def _spawn(self, argv: Sequence[str], command: HostCommand, env: dict[str, str]) -> spawn.Child:
        withheld = [signal.SIGTERM] if command.is_relay and self._end_script else []
        with open(command.stdin or os.devnull, "rb") as file, signals.blocked(withheld):
            source, place = file if command.stdin else None, command.directory
            start = partial(spawn.start, stdin=source, stdout=None, stderr=None, cwd=place)
            start = partial(start, env=env | {"PWD": place} if place else env, fds=self._inherited)
            try:
                return start(argv)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
            return start(["/bin/sh", "-c", '"$@"', "sh", *argv])


def _inherited_descriptors() -> list[int]:
    """The descriptors that the caller gave this process, as for `<(…)`."""
    found = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        with ignored(OSError):
            if fd > 2 and os.get_inheritable(fd):
                found.append(fd)
    return found


class _Terminal:
    """Restores the mode and process group that a killed shell or editor leaves a terminal in."""

    def __init__(self) -> None:
        self._mode = None
        with ignored(OSError, termios.error):
            if os.tcgetpgrp(0) == os.getpgrp():
                self._mode = termios.tcgetattr(0)

    def restore(self) -> None:
        if not self._mode:
            return
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
        with ignored(OSError, termios.error):
            try:
                os.killpg(os.tcgetpgrp(0), 0)
            except ProcessLookupError:
                os.tcsetpgrp(0, os.getpgrp())
            if os.tcgetpgrp(0) == os.getpgrp():  # else the user has put us in the background
                termios.tcsetattr(0, termios.TCSANOW, self._mode)
