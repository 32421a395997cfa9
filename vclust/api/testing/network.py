"""`Network`: a cluster's network faults and captures."""

from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Self

from ...client.jobs import Jobs
from ...client.net.capture import Capture, Capturer
from ...client.net.faults import FaultInfo, Faults, fault_info
from ...jobs.record import Job
from ...model.net.fault import NetFault
from ...model.net.units import parse_delay, parse_percent, parse_rate
from ..arguments import PathLike, Vms, ranks_of, text_of
from ..notices import REPORTER

# Text with a unit, such as "100ms", or else seconds.
Time = str | float | timedelta


class Fault:
    """A network fault that has been made. A `with` block heals it at its end."""

    def __init__(self, faults: Faults, fault: NetFault) -> None:
        self._faults, self._fault = faults, fault

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.heal()

    def __repr__(self) -> str:
        return f"<vclust.Fault {self.id}: {fault_info(self._fault).description}>"

    @property
    def id(self) -> int:
        return self._fault.number

    @property
    def seed(self) -> int | None:
        """The seed that repeats its loss or its jitter."""
        return self._fault.seed

    def heal(self) -> None:
        """End this fault and no other. It is no error if it has gone already, or its job."""
        self._faults.heal_if_there(self._fault)


class Network:
    """A cluster's network. A fault holds on every host when its method returns.

    A delay, a loss or a rate acts on what `vms` send; with `to`, only on what they send to those.
    """

    def __init__(self, jobs: Jobs, job: Job) -> None:
        self._jobs, self._job = jobs, job
        self._faults = Faults(jobs, job, REPORTER)

    def partition(self, *sides: Vms, one_way: bool = False) -> Fault:
        """Cut each side off from the others. `one_way` cuts only from the first to the second."""
        ranks = [ranks_of(side, self._job) for side in sides]
        return Fault(self._faults, self._faults.partition(ranks, bool(one_way)))

    def delay(
        self,
        vms: Vms,
        time: Time,
        *,
        jitter: Time | None = None,
        to: Vms | None = None,
        seed: int | None = None,
    ) -> Fault:
        """Delay each frame by `time`, give or take up to `jitter`."""
        times = parse_delay(time), 0 if jitter is None else parse_delay(jitter)
        return Fault(self._faults, self._faults.delay(*self._links(vms, to), *times, seed))

    def loss(
        self, vms: Vms, percent: str | float, *, to: Vms | None = None, seed: int | None = None
    ) -> Fault:
        """Drop that percentage of the frames, at random."""
        fault = self._faults.loss(*self._links(vms, to), parse_percent(percent), seed)
        return Fault(self._faults, fault)

    def rate(self, vms: Vms, rate: str | float, *, to: Vms | None = None) -> Fault:
        """Limit each VM, or with `to` each link, to a rate: "10mbit", or bits a second."""
        return Fault(self._faults, self._faults.rate(*self._links(vms, to), parse_rate(rate)))

    def heal(self) -> None:
        """End all faults, whoever has made them."""
        self._faults.heal()

    def faults(self) -> list[FaultInfo]:
        """List the faults in force, the oldest first."""
        return self._faults.describe()

    def capture(self, file: PathLike, vms: Vms | None = None) -> AbstractContextManager[Capture]:
        """Write a pcap during a `with` block; with `vms`, of what those send or are sent."""
        return Capturer(self._jobs, self._job, REPORTER).capturing(text_of(file), self._only(vms))

    def _links(self, vms: Vms, to: Vms | None) -> tuple[list[int], list[int]]:
        return ranks_of(vms, self._job), self._only(to)

    def _only(self, vms: Vms | None) -> list[int]:
        return [] if vms is None else ranks_of(vms, self._job)
