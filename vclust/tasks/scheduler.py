"""Which task starts next, and where. It does no I/O, and knows nothing of how long tasks take.

Tasks go by priority, then by id. One that does not fit yet lets later ones pass for as long as
tasks that were running before it began to wait are in its way. From then on, slots that it needs
stay free. So gaps are filled, and those that fill them delay it by one task's length at most.
"""

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Sequence
from heapq import heappop, heappush
from typing import NamedTuple

from ..model.tasks.task import MAX_ID
from .task import Shares


class Shape(NamedTuple):
    cores: int
    ranks: tuple[int, ...] = ()  # none means any
    is_spread: bool = False  # its slots may be in several ranks
    at_once: int | None = None  # the most of this shape that may run
    array: str = ""  # gives each such array a shape of its own


class _Line:
    """The waiting tasks of one shape. Only the first can ever be the next to start."""

    def __init__(self) -> None:
        self.keys: set[int] = set()
        self.heap: list[int] = []  # also with keys that have been removed
        self.blocked_since: int | None = None  # how many tasks had started by then

    def first(self) -> int:
        while self.heap[0] not in self.keys:
            heappop(self.heap)
        return self.heap[0]


def _key(task_id: int, priority: int) -> int:
    return task_id - priority * MAX_ID


class Scheduler:
    """Chooses the next task and its ranks. Every rank begins as away."""

    def __init__(self, slots: Sequence[int]) -> None:
        self._slots = dict(enumerate(slots))  # 0 for a rank that is gone
        self._used = [0] * len(slots)
        self._present: set[int] = set()
        self._free: OrderedDict[int, int] = OrderedDict()  # the longest without a new task first
        self._lines: dict[Shape, _Line] = {}
        self._running: dict[int, tuple[int, Shape, Shares]] = {}
        self._running_of: Counter[Shape] = Counter()  # of the shapes with `at_once`
        self._held: list[dict[int, int]] = [{} for _ in slots]  # cores, by the number of a start
        self._shapes_on: dict[int | None, set[Shape]] = {}  # of the lines; None for any rank
        self._changed: set[int] = set()  # the ranks where something new may be able to start
        self._alone: dict[tuple[int, int], Shares] = {}  # so that tasks share these
        self._starts = 0
        self.limit: int | None = None

    def most(self, shape: Shape) -> int:
        """The most cores that such a task could ever have."""
        sizes = [self._slots.get(rank, 0) for rank in shape.ranks or self._slots]
        return sum(sizes) if shape.is_spread else max(sizes, default=0)

    @property
    def slot_count(self) -> int:
        return sum(self._slots.values())

    def add(self, task_id: int, priority: int, shape: Shape) -> None:
        if not (line := self._lines.get(shape)):
            line = self._lines[shape] = _Line()
            for rank in shape.ranks or [None]:
                self._shapes_on.setdefault(rank, set()).add(shape)
        self._changed.update(shape.ranks)
        line.keys.add(key := _key(task_id, priority))
        heappush(line.heap, key)

    def remove(self, task_id: int, priority: int, shape: Shape) -> None:
        self._changed.update(shape.ranks)
        self._leave(shape, _key(task_id, priority))

    def occupy(self, task_id: int, shape: Shape, shares: Shares) -> None:
        """Note that a task runs, and has those slots."""
        self._running[task_id] = self._starts, shape, shares
        if shape.at_once:
            self._running_of[shape] += 1
        for rank, cores in shares:
            self._held[rank][self._starts] = cores
            self._use(rank, cores)
        self._starts += 1

    def finish(self, task_id: int) -> None:
        number, shape, shares = self._running.pop(task_id)
        if shape.at_once:
            self._running_of[shape] -= 1
        for rank, cores in shares:
            del self._held[rank][number]
            self._use(rank, -cores)

    def set_present(self, rank: int, is_present: bool) -> None:
        """Mark a rank as present or away. One that is away keeps its tasks, and gets no more."""
        if is_present:
            self._present.add(rank)
        else:
            self._present.discard(rank)
        self._use(rank, 0)

    def resize(self, rank: int, slots: int) -> list[int]:
        """Set a rank's slots; 0 if it is gone. Remove and return the tasks that cannot fit now."""
        self._slots[rank] = slots
        self._use(rank, 0)
        misfits = [shape for shape in self._lines if shape.cores > self.most(shape)]
        return sorted(key % MAX_ID for shape in misfits for key in self._drop(shape).keys)

    def start_next(self) -> tuple[int, Shares] | None:
        if not self._free:
            self._changed.clear()
            return None
        if self.limit is not None and len(self._running) >= self.limit:
            return None
        closed: set[int] = set()
        for shape, line in sorted(self._affected().items(), key=lambda item: item[1].first()):
            if shape.at_once and self._running_of[shape] >= shape.at_once:
                continue
            if shares := self._place(shape, closed):
                return self._start(shape, line, shares), shares
            if line.blocked_since is None:
                line.blocked_since = self._starts
            if shape.cores > 1:
                closed.update(self._needed(shape, line.blocked_since, closed))
        self._changed.clear()
        return None

    def _affected(self) -> dict[Shape, _Line]:
        """The lines that may use a changed rank, and all that compete with those for a rank."""
        if self._shapes_on.get(None):
            return self._lines
        found: dict[Shape, _Line] = {}
        ranks = list(self._changed)
        for rank in ranks:
            for shape in self._shapes_on.get(rank, ()):
                if shape not in found:
                    found[shape] = self._lines[shape]
                    ranks += (it for it in shape.ranks if it not in self._changed)
                    self._changed.update(shape.ranks)
        return found

    def _start(self, shape: Shape, line: _Line, shares: Shares) -> int:
        key, line.blocked_since = line.first(), None
        self._leave(shape, key)
        for rank, _ in shares:
            self._free.move_to_end(rank)
        self.occupy(key % MAX_ID, shape, shares)
        return key % MAX_ID

    def _leave(self, shape: Shape, key: int) -> None:
        self._lines[shape].keys.remove(key)
        if not self._lines[shape].keys:
            self._drop(shape)

    def _drop(self, shape: Shape) -> _Line:
        """Remove a line, and open the ranks that it has kept free to others again."""
        for rank in shape.ranks or [None]:
            self._shapes_on[rank].remove(shape)
        self._changed.update(shape.ranks or self._free)
        return self._lines.pop(shape)

    def _use(self, rank: int, cores: int) -> None:
        self._used[rank] += cores
        self._changed.add(rank)
        if rank in self._present and self._slots[rank] > self._used[rank]:
            self._free[rank] = self._slots[rank] - self._used[rank]
        else:
            self._free.pop(rank, None)

    def _place(self, shape: Shape, closed: Collection[int]) -> Shares:
        free = self._free
        ranks = (rank for rank in shape.ranks or free if rank in free and rank not in closed)
        if not shape.is_spread:
            fits = ((rank, shape.cores) for rank in ranks if free[rank] >= shape.cores)
            if shape.ranks:  # they are in no order of rest
                fits = (it for it in sorted(fits, key=lambda it: self._used[it[0]]))
            share = next(fits, None)
            return self._alone.setdefault(share, (share,)) if share else ()
        shares, left = [], shape.cores
        for rank in sorted(ranks, key=lambda rank: (-free[rank], rank)):
            shares.append((rank, min(left, free[rank])))
            if not (left := left - shares[-1][1]):
                return tuple(sorted(shares))
        return ()

    def _needed(self, shape: Shape, since: int, closed: Collection[int]) -> Iterable[int]:
        """The ranks in which only tasks that have passed it are in its way."""
        room = {
            rank: self._slots[rank] - sum(n for at, n in self._held[rank].items() if at < since)
            for rank in shape.ranks or self._present
            if rank in self._present and rank not in closed and self._slots[rank]
        }
        if shape.is_spread:
            return room if sum(room.values()) >= shape.cores else ()
        enough = [rank for rank in sorted(room) if room[rank] >= shape.cores]
        return [max(enough, key=lambda rank: self._free.get(rank, 0))] if enough else ()
