"""Which task of a log a command is, when it is submitted again."""

import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from ..model.tasks.task import Options, Words
from .task import Task

# A command, and its index if it is of an array.
Work = tuple[Words, int | None]


def _identity(work: Work, options: Options) -> Hashable:
    """What makes two tasks the same work. Limits, priorities and output files do not count."""
    (words, index), command = work, options.command
    own = command.cwd, command.user, options.stdin, options.name, *sorted(command.env.items())
    return words if isinstance(words, str) else tuple(words), index, own


def _identity_of(task: Task) -> Hashable:
    return _identity((task.words, task.index), task.options)


def _is_same_place(one: Options, other: Options) -> bool:
    """Whether both came from one directory, which may have moved together with the log."""
    return one.command.caller_cwd == other.command.caller_cwd or one.place == other.place


class Replay:
    """The tasks of a checkpoint, for a host command that starts again and submits them again."""

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._left: dict[Hashable, list[int]] = {}
        for task in sorted(tasks, key=lambda task: -task.id):
            self._left.setdefault(_identity_of(task), []).append(task.id)

    def claim(self, work: Work, options: Options) -> int:
        """The first such task that nobody has submitted since the restore, or 0."""
        ids = self._left.get(_identity(work, options))
        return ids.pop() if ids else 0


class Known:
    """The tasks of a log, by what they do."""

    def __init__(self, tasks: Mapping[int, Task]) -> None:
        self._tasks = tasks
        self._ids: dict[Hashable, list[int]] = {}
        for task_id in sorted(tasks):
            self.add(tasks[task_id])

    def add(self, task: Task) -> None:
        self._ids.setdefault(_identity_of(task), []).append(task.id)

    def match(
        self, works: Sequence[Work], options: Options, is_on_host: bool
    ) -> tuple[list[int], int]:
        """An id for each command, or 0 if it is new. The nth of equal ones is the log's nth.

        On a host rank, the directory of submission counts. Also return how many are new for that.
        """
        has_place = is_on_host and not os.path.isabs(options.command.cwd or "")
        left: dict[Hashable, Iterator[int]] = {}
        ids, elsewhere = [], 0
        for work in works:
            known = self._ids.get(key := _identity(work, options), [])
            is_first = key not in left
            if known and is_first:
                here = (it for it in known if _is_same_place(self._tasks[it].options, options))
                left[key] = iter(list(here) if has_place else known)
            ids.append(next(left[key], 0) if known else 0)
            elsewhere += bool(known and is_first and not ids[-1])
        return ids, elsewhere
