"""Takes up a checkpoint's task queue.

The saved job's heir goes on in its logs and output files, once it has taken them back to the
checkpoint. Any other job works on copies, so that all can restore one checkpoint at once.
"""

import asyncio
import itertools
import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from ..checkpoints import packing
from ..checkpoints.store import Checkpoint
from ..checkpoints.work import KeptAttempt, KeptLog, KeptQueue
from ..guest.command import CANCELLED
from ..guest.wire import Kind
from ..model.tasks.task import Options, TaskState
from ..system.debug_log import ignored
from ..system.files import entries
from . import log
from .server import TaskServer
from .task import Task, outputs_of

Record = dict[str, Any]
_NOTHING = KeptQueue((), None, [], [])


class Restorer:
    """With `replays`, the job's host command runs again, and submits its tasks again."""

    def __init__(self, server: TaskServer, job_dir: Path, is_heir: bool, replays: bool) -> None:
        self._queue, self._submissions = server.queue, server.submissions
        self._job_dir = job_dir
        self._is_heir = is_heir
        self._replays = replays
        self._kept = _NOTHING
        self._attempts: dict[int, KeptAttempt] = {}
        self.repeated = 0  # tasks that had ended since the checkpoint, and run again
        self.notices: list[str] = []

    async def take_up(self, saved: Checkpoint | None, opened: Mapping[str, int]) -> None:
        """`opened` has each log that the job has ever had, with its size before that."""
        self._kept, later_logs = (saved and saved.work.queue) or _NOTHING, dict(opened)
        self._queue.is_held, self._queue.scheduler.limit = True, self._kept.limit
        for kept in self._kept.logs:
            assert saved
            self._attempts = {it.id: it for rank in saved.work.ranks for it in rank.attempts}
            original = saved.files.parent / kept.path
            later_logs.pop(str(original), None)
            path, later = await asyncio.to_thread(self._place, kept, saved.files, original)
            await self._open(path, original, _ids(kept.ids), later)
        for name, size in later_logs.items():
            since = await asyncio.to_thread(self._take_back, Path(name), size, None)
            if since and not self._replays:
                await self._open(Path(name), Path(name), (), since)
        self._queue.is_held = False
        self._queue.dispatch()

    async def _open(
        self, path: Path, original: Path, ids: Iterable[int], later: list[Record]
    ) -> None:
        journal = await self._submissions.take_up(str(path), str(original), self._replays)
        wanted = {*ids, *(it["id"] for it in later if it["event"] == "submit")}
        tasks = {it: journal.tasks[it] for it in sorted(wanted & journal.tasks.keys())}
        await journal.sync(log.line("keep", ids=[*tasks], at=time.time()))
        _complete(tasks, self._kept)
        unfinished = [task for task in tasks.values() if not task.has_ended]
        named = [task for task in unfinished if task.options.stdout or task.options.stderr]
        if named and not self._is_heir:
            await journal.sync("".join(_redirect(named)))
            self.notices.append(f"its tasks write to {outputs_of(str(path))}, and not to -o or -e")
        if path != original:
            await asyncio.to_thread(self._bring_outputs, original, path, unfinished)
        for task in tasks.values():
            if task.state is TaskState.RUNNING:
                self._queue.take_up(task, self._attempts.get(task.id))
            else:
                self._queue.take(task)
        cancelled = {it["id"] for it in later if it.get("outcome") == CANCELLED}
        self._queue.cancel(task for task in unfinished if task.id in cancelled)

    def _place(self, kept: KeptLog, files: Path, original: Path) -> tuple[Path, list[Record]]:
        """Return a log that is as the checkpoint has it, and what has been done in it since."""
        default = Path(self._submissions.default_log)
        # A job's own directory is removed in time, and another checkpoint's is not this job's.
        may_stay = self._is_heir and (not kept.is_default or original.parent == default.parent)
        later = self._take_back(original, kept.size, files / kept.copy) if may_stay else None
        path = original
        if later is None:
            names = (self._job_dir / f"tasks-{number}.jsonl" for number in itertools.count(2))
            choices = itertools.chain([default] if kept.is_default else [], names)
            path = next(choice for choice in choices if not choice.exists())
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                packing.unpack(files / kept.copy, file)
        if kept.is_default:
            self._submissions.default_log = str(path)
        elif later is None:
            self.notices.append(
                f"the task log {original} is gone, or is another job's to go on with. This job "
                f"writes to a copy: {path}"
            )
        return path, later or []

    def _take_back(self, path: Path, size: int, copy: Path | None) -> list[Record] | None:
        """Cut a log back to that size, and return the rest. Return None if it is another job's.

        Without a `copy` of that part, the job has opened the log after its checkpoint.
        """
        with ignored(OSError), path.open("r+b") as file:
            if copy and not all(file.read(len(it)) == it for it in packing.content(copy)):
                return None
            file.seek(size)
            later = list(_records(file))
            if [it["event"] for it in later] == ["save"]:
                return []
            openings = [it for it in later if it["event"] == "open" and not it.get("restored")]
            if len(openings) != (0 if copy else 1):
                return None
            stay = [*openings, *(it for it in later if it["event"] in ("options", "submit"))]
            ends = {it["id"]: it["outcome"] for it in later if it["event"] == "result"}
            self.repeated += sum(outcome != CANCELLED for outcome in ends.values())
            if self._replays:  # they may need what the host command does before it submits them
                self._set_aside(path, later)
                later, stay = [it for it in later if it["event"] != "submit"], []
            file.truncate(file.seek(size))
            file.write(_lines(stay))
            return later
        return None

    def _set_aside(self, path: Path, later: list[Record]) -> None:
        if count := sum(it["event"] == "submit" for it in later):
            aside = self._job_dir / f"taken-back-{path.name}"
            aside.write_bytes(_lines(later))
            self.notices.append(
                f"{count} of its tasks were submitted since the checkpoint, and are taken back. "
                f"Its host command submits its own again. For any others, see {aside}"
            )

    def _bring_outputs(self, original: Path, path: Path, unfinished: list[Task]) -> None:
        """Link the default output files of ended tasks, and copy the files of running ones."""
        source, target = Path(outputs_of(str(original))), Path(outputs_of(str(path)))
        skipped = {str(task.id) for task in unfinished}
        for file in entries(source) if os.access(source, os.R_OK) else ():
            if file.stem not in skipped:
                with ignored(OSError):
                    os.link(file, target / file.name)
                    continue
                _copy(str(file), str(target / file.name))
        for task in unfinished:
            info, kept = task.describe(), self._attempts.get(task.id)
            for output in kept.outputs if kept else ():
                own = info.stdout if output.kind == Kind.STDOUT else info.stderr
                if own and own != output.path and output.size is not None:
                    _copy(output.path, own)


def _redirect(tasks: list[Task]) -> Iterator[str]:
    """Give tasks the default output files, and yield the lines that say so in their log."""

    def plain(options: Options) -> Options:
        is_merged = options.command.is_merged or options.stdout == options.stderr
        command = options.command._replace(is_merged=is_merged)
        return options._replace(command=command, stdout=None, stderr=None)

    _change(tasks, plain)
    options = None
    for task in tasks:
        if task.options is not options:
            yield log.options_line(options := task.options, task.submitted_at)
        yield log.submission(task)
        if task.state is TaskState.RUNNING:
            yield log.starting(task.id, task.shares, task.started_at or task.submitted_at)


def _copy(source: str, target: str) -> None:
    with ignored(OSError):  # a running task whose output is short then runs again
        shutil.copyfile(source, target)


def _records(file: BinaryIO) -> Iterator[Record]:
    for text in file:
        with ignored(ValueError):  # a crash has torn it
            if isinstance(record := json.loads(text), dict) and "event" in record:
                yield record


def _lines(records: Iterable[Record]) -> bytes:
    return "".join(log.line(**record) for record in records).encode()


def _ids(spans: Iterable[tuple[int, int]]) -> Iterator[int]:
    return (it for first, last in spans for it in range(first, last + 1))


def _change(tasks: Iterable[Task], change: Callable[[Options], Options]) -> None:
    """Give tasks other options. Those that have shared theirs still do."""
    changed: dict[int, tuple[Options, Options]] = {}
    for task in tasks:
        if id(task.options) not in changed:
            changed[id(task.options)] = task.options, change(task.options)
        task.options = changed[id(task.options)][1]


def _complete(tasks: dict[int, Task], kept: KeptQueue) -> None:
    """Give the tasks of a log what it does not say."""
    for task_id, failures, losses in kept.setbacks:
        if task := tasks.get(task_id):
            task.failures, task.losses = failures, losses
    left = dict(tasks)
    for number, (env, spans) in enumerate(kept.environments, 1):

        def with_env(options: Options, env: dict[str, str] = env) -> Options:
            return options._replace(command=options.command._replace(caller_env=env))

        # One that was submitted after the checkpoint gets the last of them.
        ids = [*left] if number == len(kept.environments) else _ids(spans)
        _change(filter(None, (left.pop(it, None) for it in ids)), with_env)
