"""The part of `Cluster` that switches its VMs' power, rewinds them, and watches them."""

from collections.abc import Callable
from functools import partial

from ...client.jobs import Jobs
from ...client.vm.power import Power
from ...client.vm.snapshots import Snapshots
from ...client.vm.usage import INTERVAL, Usage, VmUsage
from ...jobs.record import Job
from ...model.errors import UsageError, VclustError
from ...model.units import parse_offset
from ...protocol.vm_calls import SnapshotInfo, Verb
from ..arguments import Vms, ranks_of
from ..notices import REPORTER


class VmFault:
    """Something that has been done to VMs. The end of a `with` block undoes it."""

    def __init__(self, undo: Callable[[], object]) -> None:
        self._undo = undo

    def heal(self) -> None:
        self._undo()

    def __enter__(self) -> "VmFault":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.heal()
        except VclustError as failure:
            if not error:
                raise
            error.add_note(f"vclust could not heal the fault: {failure}")


class Controls:
    """Each method returns when it is done. `vms` is all by default."""

    def __init__(self, jobs: Jobs, job: Job) -> None:
        self._jobs = jobs
        self._job = job
        self._client = jobs, job, REPORTER  # the arguments of a LauncherClient

    def kill(self, vms: Vms | None = None) -> VmFault:
        """Cut their power. Their disks keep what was synced. `with` starts them again."""
        return self._switch(Verb.KILL, vms, Verb.START)

    def shutdown(self, vms: Vms | None = None) -> VmFault:
        """Shut them down in order. `with` starts them again."""
        return self._switch(Verb.SHUT_DOWN, vms, Verb.START)

    def start(self, vms: Vms | None = None) -> None:
        """Start those that are off, and return when they take commands."""
        Power(*self._client).switch(Verb.START, self._ranks(vms))

    def pause(self, vms: Vms | None = None) -> VmFault:
        """Stop their CPUs. `with` resumes them."""
        return self._switch(Verb.PAUSE, vms, Verb.RESUME)

    def resume(self, vms: Vms | None = None) -> None:
        Power(*self._client).switch(Verb.RESUME, self._ranks(vms))

    def clock(self, vms: Vms, offset: float | str) -> VmFault:
        """Set their clocks off by seconds, or by text like "-5m". `with` sets them right."""
        if isinstance(offset, bool) or not isinstance(offset, int | float | str):
            raise UsageError(f"an offset is a number of seconds or text, not {offset!r}.")
        power, ranks = Power(*self._client), self._ranks(vms)
        power.skew_clock(ranks, parse_offset(offset) if isinstance(offset, str) else offset)
        return VmFault(partial(power.skew_clock, ranks, 0))

    def snapshot(self, name: str) -> SnapshotInfo:
        """Record the whole cluster at one instant, until the job ends."""
        return Snapshots(*self._client).take(_text(name))

    def rewind(self, name: str, *, cancel_tasks: bool = False) -> None:
        """Go back to a snapshot. Without `cancel_tasks`, unfinished tasks make that an error."""
        Snapshots(*self._client).rewind(_text(name), bool(cancel_tasks))

    def snapshots(self) -> list[SnapshotInfo]:
        return Snapshots(*self._client).describe()

    def delete_snapshot(self, name: str) -> None:
        Snapshots(*self._client).delete(_text(name))

    def top(self, interval: float = INTERVAL) -> list[VmUsage]:
        """What each VM uses, with its rates over the next `interval` seconds."""
        return Usage(*self._client).measure(interval)

    def _switch(self, verb: Verb, vms: Vms | None, opposite: Verb) -> VmFault:
        power, ranks = Power(*self._client), self._ranks(vms)
        power.switch(verb, ranks)
        return VmFault(partial(power.switch, opposite, ranks))

    def _ranks(self, vms: Vms | None) -> list[int]:
        return ranks_of(vms, self._job)


def _text(name: object) -> str:
    if not isinstance(name, str):
        raise UsageError(f"a snapshot's name is text, not {name!r}.")
    return name
