"""How many clients a node agent can take, and still have descriptors for its ranks and tasks."""

import resource
from collections.abc import Callable, Sequence

from ..model.placement import Slot

_OWN, _A_HOST, _A_VM, _A_HOST_RANK, _A_TASK = 32, 6, 16, 2, 3
_UNDECIDED = 16  # connections past the limit, until they have said whose they are
COMMAND = 4  # a host rank's agent, which has this limit too, needs that many for its pipes


class Room:
    """It counts descriptors. A connection has one until it says what it is for."""

    def __init__(self, slots: Sequence[Slot], host_count: int, is_remote: bool) -> None:
        self._limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        ranks = sum((_A_VM if it.is_vm else _A_HOST_RANK) + _A_TASK * it.cpus for it in slots)
        free = self._limit - _OWN - _A_HOST * host_count - ranks
        share = 3 if is_remote else 1  # a connection through the gateway has three
        self._most = max(free - share * _UNDECIDED, self._limit // 8)
        self.queue_client = 2 * share  # its own connection, and the launcher's
        self._granted = self._undecided = 0
        self.on_change: Callable[[], None] = lambda: None

    @property
    def is_open(self) -> bool:
        """For another connection, which may be the launcher's."""
        return self._granted + self._undecided < self._most + _UNDECIDED

    @property
    def refusal(self) -> str:
        return (
            f"the job has as many clients as its limit of {self._limit} open files allows "
            "(ulimit -n). Try again when others have left."
        )

    def note_undecided(self, change: int) -> None:
        self._undecided += change
        self.on_change()

    def take(self, count: int) -> bool:
        if self._granted + count > self._most:
            return False
        self._granted += count
        return True

    def give_back(self, count: int) -> None:
        self._granted -= count
        self.on_change()
