"""Which task of a log a command is, when it is submitted again."""

import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from ..model.task import Options, Words
from .task import Task


def _work(words: Words, options: Options) -> Hashable:
    """What makes two tasks the same work. Limits, priorities and output files do not count."""
    command = options.command
    own = command.cwd, command.user, options.stdin, options.name, *sorted(command.env.items())
    return words if isinstance(words, str) else tuple(words), own


def _is_same_place(one: Options, other: Options) -> bool:
    """Whether both came from one directory, which may have moved together with the log."""
    return one.command.caller_cwd == other.command.caller_cwd or one.place == other.place


class Replay:
    """The tasks of a checkpoint, for a host command that starts again and submits them again."""

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._left: dict[Hashable, list[int]] = {}
        for task in sorted(tasks, key=lambda task: -task.id):
            self._left.setdefault(_work(task.words, task.options), []).append(task.id)

    def claim(self, words: Words, options: Options) -> int:
        """The first such task that nobody has submitted since the restore, or 0."""
        ids = self._left.get(_work(words, options))
        return ids.pop() if ids else 0


class Index:
    def __init__(self, tasks: Mapping[int, Task]) -> None:
        self._tasks = tasks
        self._ids: dict[Hashable, list[int]] = {}
        for task_id in sorted(tasks):
            self.add(tasks[task_id])

    def add(self, task: Task) -> None:
        self._ids.setdefault(_work(task.words, task.options), []).append(task.id)

    def match(
        self, commands: Sequence[Words], options: Options, is_on_host: bool
    ) -> tuple[list[int], int]:
        """An id for each command, or 0 if it is new. The nth of equal ones is the log's nth.

        On a host rank, the directory of submission counts. Also return how many are new for that.
        """
        has_place = is_on_host and not os.path.isabs(options.command.cwd or "")
        left: dict[Hashable, Iterator[int]] = {}
        ids, elsewhere = [], 0
        for words in commands:
            known = self._ids.get(work := _work(words, options), [])
            is_first = work not in left
            if known and is_first:
                here = (it for it in known if _is_same_place(self._tasks[it].options, options))
                left[work] = iter(list(here) if has_place else known)
            ids.append(next(left[work], 0) if known else 0)
            elsewhere += bool(known and is_first and not ids[-1])
        return ids, elsewhere
