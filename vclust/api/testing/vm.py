"""`Vm`: a handle on one VM, for tests."""

import shlex
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Unpack

from ...client.forward.ports import guest_addresses
from ...client.jobs import Jobs
from ...client.vm.debugging import Inspector
from ...guest.command import LOST, NOT_STARTED, TIMED_OUT
from ...jobs.record import Job
from ...model.console import readable
from ...model.definition import vm_name
from ...model.errors import UsageError
from ...model.service import since_rewind
from ..arguments import CommandLike, PathLike, Ranked, checked_timeout, text_of, words_of
from ..notices import REPORTER
from ..results import RunResult
from ..running import RunOptions
from .controls import VmFault

if TYPE_CHECKING:
    from ..cluster import Cluster

_WAIT_SECONDS = 60
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_SHOWN = 4000  # bytes of each stream, in an error


class CommandFailed(AssertionError):
    """A command has not ended as `succeed` or `fail` demands. `result` says how it has."""

    def __init__(self, message: str, result: RunResult) -> None:
        super().__init__(message, result)
        self.result = result

    def __str__(self) -> str:
        return str(self.args[0])


class Vm(Ranked):
    """One VM of a cluster. It stays valid through reboots, power cuts and rewinds."""

    def __init__(self, cluster: "Cluster", rank: int, jobs: Jobs, job: Job) -> None:
        self._cluster, self._jobs, self._job = cluster, jobs, job
        self.rank = rank
        self.name = vm_name(rank)

    def __repr__(self) -> str:
        return f"<vclust.Vm {self.name} of job {self._job.label}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vm) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __reduce__(self) -> tuple[Callable[[int], "Vm"], tuple[int]]:
        return self._cluster.__getitem__, (self.rank,)

    @property
    def addresses(self) -> dict[str, str]:
        """Its address on each of its networks, by their names."""
        member = self._jobs.directory(self._job).read_roster().members[self.rank]
        return {link.network: link.address for link in member.links}

    @property
    def address(self) -> str:
        """Its address on its first network."""
        if not (addresses := self.addresses):
            raise UsageError(f"{self.name} is on none of the cluster's networks.")
        return next(iter(addresses.values()))

    @property
    def state(self) -> str:
        """As `vclust show` has it: running, paused, killed, shut-down, panicked and so on."""
        return str((self._jobs.directory(self._job).read() or self._job).vm_state(self.rank))

    @property
    def console(self) -> str:
        """What its serial console has shown since the last rewind."""
        return since_rewind(self._cluster.console_log(self))

    def service_log(self, name: str) -> str:
        """What that service has written since the last rewind."""
        return since_rewind(readable(self._cluster.service_log(name, self)))

    def run(self, command: CommandLike, **options: Unpack[RunOptions]) -> RunResult:
        """Run a command, and return when it has ended, however it has."""
        return self._cluster.run(command, self, **options)

    def succeed(self, command: CommandLike, **options: Unpack[RunOptions]) -> str:
        """Return a command's output as text. Raise CommandFailed unless its status is 0."""
        __tracebackhide__ = True
        if not (result := self.run(command, **options)):
            raise CommandFailed(self._account(command, "failed", result), result)
        return _text(result)

    def fail(self, command: CommandLike, **options: Unpack[RunOptions]) -> str:
        """Return a command's output as text. Raise CommandFailed unless it has run and failed."""
        __tracebackhide__ = True
        if not _has_failed(result := self.run(command, **options)):
            verdict = "was to fail, and succeeded" if result else "was to fail, and did not run"
            raise CommandFailed(self._account(command, verdict, result), result)
        return _text(result)

    def wait_until_succeeds(self, command: CommandLike, **options: Unpack[RunOptions]) -> str:
        """Repeat a command until it succeeds. Raise TimeoutError after `timeout`, or 60 s."""
        __tracebackhide__ = True
        return self._repeat(command, options, bool, "did not succeed")

    def wait_until_fails(self, command: CommandLike, **options: Unpack[RunOptions]) -> str:
        """As `wait_until_succeeds`, until the command fails."""
        __tracebackhide__ = True
        return self._repeat(command, options, _has_failed_by_itself, "did not fail")

    def wait_for_port(self, port: int, timeout: float = _WAIT_SECONDS) -> None:
        """Wait until something in the VM accepts TCP connections there. Raise TimeoutError."""
        __tracebackhide__ = True
        if type(port) is not int or not 0 < port < 1 << 16:
            raise UsageError(f"{port!r} is not a port.")
        argv = ["vclust:await-port", str(port), "1", *guest_addresses(self._job, self.rank)]
        try:
            self._repeat(argv, {"timeout": timeout}, bool, "")
        except TimeoutError:
            how = "" if (state := self.state) == "running" else f", which is {state},"
            text = f"nothing in {self.name}{how} listens on port {port} after {timeout:g} s."
            raise TimeoutError(text) from None

    def copy_to(self, source: PathLike, target: PathLike, *, user: str | None = None) -> None:
        self._cluster.copy_to(source, target, self, user=user)

    def copy_from(self, source: PathLike, target: PathLike, *, user: str | None = None) -> None:
        self._cluster.copy_from(source, target, self, user=user)

    def dump(self, file: PathLike) -> None:
        """Write its memory to a new file, which gdb and crash open."""
        Inspector(self._jobs, self._job, REPORTER).dump(self.rank, text_of(file))

    def monitor(self, command: str) -> str:
        """Run a command of QEMU's human monitor, and return its output."""
        return Inspector(self._jobs, self._job, REPORTER).monitor(self.rank, command)

    # As the cluster's methods of the same names.

    def kill(self) -> VmFault:
        return self._cluster.kill(self)

    def shutdown(self) -> VmFault:
        return self._cluster.shutdown(self)

    def start(self) -> None:
        self._cluster.start(self)

    def pause(self) -> VmFault:
        return self._cluster.pause(self)

    def resume(self) -> None:
        self._cluster.resume(self)

    def reset(self) -> None:
        self._cluster.reset(self)

    def clock(self, offset: float | str) -> VmFault:
        return self._cluster.clock(self, offset)

    @property
    def _identity(self) -> tuple[str, int]:
        return self._job.cluster, self.rank

    def _repeat(
        self,
        command: CommandLike,
        options: RunOptions,
        is_done: Callable[[RunResult], bool],
        verdict: str,
    ) -> str:
        __tracebackhide__ = True
        seconds = checked_timeout(options.get("timeout"))
        seconds = _WAIT_SECONDS if seconds is None else seconds
        deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE
        while True:
            options = options | {"timeout": max(deadline - time.monotonic(), _LONGEST_PAUSE)}
            if is_done(result := self.run(command, **options)):
                return _text(result)
            if time.monotonic() + pause > deadline:
                raise TimeoutError(self._account(command, f"{verdict} in {seconds:g} s", result))
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE)

    def _account(self, command: CommandLike, verdict: str, result: RunResult) -> str:
        line = words if isinstance(words := words_of(command), str) else shlex.join(words)
        subject = f"{self.name} " if result.outcome == LOST else ""
        how = f"{subject}{result.reason}" if result.reason else f"status {result.status}"
        lines = [f"in {self.name}, `{line}` {verdict}: {how}"]
        for name, data in (("stdout", result.stdout), ("stderr", result.stderr)):
            if data.strip():
                lines += [f"{name}:", *(f"  {it}" for it in readable(data[-_SHOWN:]).splitlines())]
        return "\n".join(lines)


def _has_failed(result: RunResult) -> bool:
    """A command that was lost with its VM, or never began, proves nothing."""
    return not result and result.outcome not in (LOST, NOT_STARTED)


def _has_failed_by_itself(result: RunResult) -> bool:
    return _has_failed(result) and result.outcome != TIMED_OUT


def _text(result: RunResult) -> str:
    return result.stdout.decode(errors="replace")
