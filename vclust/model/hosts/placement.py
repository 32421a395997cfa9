"""The immutable map of ranks to hosts."""

from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from msgspec import Struct


class Slot(NamedTuple):
    """Where one rank runs, and with what."""

    template: str
    host: str
    cpus: int
    memory: int  # MiB; 0 for a host rank that asked for none
    cores: tuple[int, ...]  # the host's CPU numbers that it may run on

    @property
    def is_vm(self) -> bool:
        return self.template != "host"


class Run(Struct):
    """Equal slots of neighbouring ranks, as they are stored and sent."""

    template: str
    host: str
    cpus: int
    memory: int
    cores: tuple[int, ...]
    count: int


class StoredPlacement(Struct):
    """A placement in a job's directory, or in etcd."""

    slots: list[Run]


class Endpoint(Struct, frozen=True):
    """Where a node agent or a launcher takes connections."""

    host: str  # as the scheduler calls it
    hostname: str
    address: str
    port: int  # 0 if nothing on another host needs it
    socket: str  # for clients on that host
    etcd_port: int = 0  # if the job has its own etcd there
    trunk_port: int = 0  # for the other hosts' switches
    trunk_address: str = ""  # if they are to use another network than `address` is on


class Placement:
    def __init__(self, slots: Iterable[Slot], order: Iterable[str] = ()) -> None:
        """Its hosts are in that `order`, which is their scheduler's, or else in their ranks'."""
        self.slots = tuple(slots)
        self._ranks: dict[str, list[int]] = {host: [] for host in order}
        self._index_on_host = []
        for rank, slot in enumerate(self.slots):
            neighbours = self._ranks.setdefault(slot.host, [])
            self._index_on_host.append(len(neighbours))
            neighbours.append(rank)
        self.hosts = tuple(host for host, ranks in self._ranks.items() if ranks)
        self.vm_count, self.host_count = len(self.slots), len(self.hosts)
        self._host_index = {host: index for index, host in enumerate(self.hosts)}

    def host(self, rank: int) -> str:
        return self.slots[rank].host

    def host_index(self, rank: int) -> int:
        return self._host_index[self.host(rank)]

    def index_on_host(self, rank: int) -> int:
        return self._index_on_host[rank]

    def ranks_on(self, host: str) -> tuple[int, ...]:
        return tuple(self._ranks.get(host, ()))

    def with_cores(self, cores: Iterable[tuple[int, ...]]) -> "Placement":
        """A copy in which the ranks, host after host, have these CPUs."""
        ranks = (rank for host in self.hosts for rank in self._ranks[host])
        pairs = sorted(zip(ranks, cores, strict=True))
        return Placement((self.slots[rank]._replace(cores=it) for rank, it in pairs), self.hosts)

    def runs(self) -> list[Run]:
        runs = [Run(*slot, count=len(list(same))) for slot, same in groupby(self.slots)]
        if self.hosts == tuple(dict.fromkeys(run.host for run in runs)):
            return runs
        return [Run("", host, 0, 0, (), 0) for host in self.hosts] + runs  # these give the order

    @classmethod
    def from_runs(cls, runs: Iterable[Run]) -> "Placement":
        slots, order = list[Slot](), list[str]()
        for run in runs:
            order.append(run.host)
            slots += [Slot(run.template, run.host, run.cpus, run.memory, run.cores)] * run.count
        return cls(slots, order)
