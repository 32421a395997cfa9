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
    def __init__(self, slots: Iterable[Slot]) -> None:
        self.slots = tuple(slots)
        self._ranks: dict[str, list[int]] = {}
        self._index_on_host = []
        for rank, slot in enumerate(self.slots):
            neighbours = self._ranks.setdefault(slot.host, [])
            self._index_on_host.append(len(neighbours))
            neighbours.append(rank)
        self.hosts = tuple(self._ranks)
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
        """A copy in which each rank has these CPUs."""
        pairs = zip(self.slots, cores, strict=True)
        return Placement(slot._replace(cores=cpus) for slot, cpus in pairs)

    def runs(self) -> list[Run]:
        return [Run(*slot, count=len(list(same))) for slot, same in groupby(self.slots)]

    @classmethod
    def from_runs(cls, runs: Iterable[Run]) -> "Placement":
        slots: list[Slot] = []
        for run in runs:
            slots += [Slot(run.template, run.host, run.cpus, run.memory, run.cores)] * run.count
        return cls(slots)
