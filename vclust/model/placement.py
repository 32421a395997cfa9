"""The immutable map of ranks to hosts."""

from collections.abc import Iterable
from typing import Any, NamedTuple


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
        self._host_index = {host: index for index, host in enumerate(self.hosts)}

    @property
    def vm_count(self) -> int:
        return len(self.slots)

    @property
    def host_count(self) -> int:
        return len(self.hosts)

    def host(self, rank: int) -> str:
        return self.slots[rank].host

    def host_index(self, rank: int) -> int:
        return self._host_index[self.host(rank)]

    def index_on_host(self, rank: int) -> int:
        return self._index_on_host[rank]

    def is_local(self, rank: int, this_host: str) -> bool:
        return self.host(rank) == this_host

    def ranks_on(self, host: str) -> tuple[int, ...]:
        return tuple(self._ranks.get(host, ()))

    def to_json(self) -> list[dict[str, Any]]:
        """Equal neighbours are written once, with a count."""
        runs: list[dict[str, Any]] = []
        for rank, slot in enumerate(self.slots):
            if rank and slot == self.slots[rank - 1]:
                runs[-1]["count"] += 1
            else:
                runs.append({**slot._asdict(), "count": 1})
        return runs

    @classmethod
    def from_json(cls, runs: list[dict[str, Any]]) -> "Placement":
        slots: list[Slot] = []
        for run in runs:
            slot = Slot(run["template"], run["host"], run["cpus"], run["memory"], (*run["cores"],))
            slots += [slot] * run["count"]
        return cls(slots)
