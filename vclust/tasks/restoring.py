"""Takes up a checkpoint's task queue.

A log goes on in its own file if this job is the next after the one that was saved. Any other job
works on a copy, so that all can restore one checkpoint at once.
"""

import asyncio
import itertools
import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ..checkpoints import packing
from ..checkpoints.store import Checkpoint
from ..checkpoints.work import KeptLog, KeptQueue
from ..guest.command import CANCELLED
from ..model.task import TaskState
from ..system.debug_log import ignored
from ..system.files import entries
from . import log
from .server import TaskServer
from .task import Task, outputs_of


class _Log(NamedTuple):
    """A log that is as the checkpoint has it, and what was done in it afterwards."""

    path: str
    later: list[dict[str, Any]]


class Restorer:
    def __init__(self, server: TaskServer, saved: Checkpoint, job_dir: Path, is_heir: bool) -> None:
        self._server = server
        self._saved = saved
        self._job_dir = job_dir
        self._is_heir = is_heir
        self._attempts = {it.id: it for rank in saved.work.ranks for it in rank.attempts}
        self.repeated = 0  # tasks that had ended since the checkpoint, and run again
        self.notices: list[str] = []

    async def take_up(self, kept: KeptQueue, replays: bool) -> None:
        """With `replays`, a task that is submitted again is the one that the queue has."""
        queue, submissions = self._server.queue, self._server.submissions
        queue.is_held, queue.scheduler.limit = True, kept.limit
        for each in kept.logs:
            original = self._saved.files.parent / each.path
            path, later = await asyncio.to_thread(self._place, each, original)
            journal = await submissions.take_up(path, str(original), replays)
            ids = {*_ids(each.ids), *(it["id"] for it in later if it["event"] == "submit")}
            await journal.sync(log.line("keep", ids=sorted(ids), at=time.time()))
            tasks = [journal.tasks[it] for it in sorted(ids) if it in journal.tasks]
            _complete({task.id: task for task in tasks}, kept)
            for task in tasks:
                if task.state is TaskState.RUNNING:
                    queue.take_up(task, self._attempts.get(task.id))
                else:
                    queue.take(task)
            results = {it["id"]: it["outcome"] for it in later if it["event"] == "result"}
            queue.cancel(task for task in tasks if results.get(task.id) == CANCELLED)
            self.repeated += sum(outcome != CANCELLED for outcome in results.values())
        queue.is_held = False

    def _place(self, kept: KeptLog, original: Path) -> _Log:
        submissions = self._server.submissions
        # A job's own directory is removed in time, and another checkpoint's is not this job's.
        is_beside = original.parent == Path(submissions.default_log).parent
        if (is_beside or not kept.is_default) and (found := self._in_place(kept, original)):
            if kept.is_default:
                submissions.default_log = found.path
            return found
        names = (self._job_dir / f"tasks-{number}.jsonl" for number in itertools.count(2))
        first = [Path(submissions.default_log)] if kept.is_default else []
        path = next(it for it in itertools.chain(first, names) if not it.exists())
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            packing.unpack(self._saved.files / kept.copy, file)
        self._bring_outputs(Path(outputs_of(str(original))), Path(outputs_of(str(path))))
        if kept.is_default:
            submissions.default_log = str(path)
        else:
            self.notices.append(
                f"the task log {original} is gone, or is another job's to go on with. This job "
                f"writes to a copy: {path}"
            )
        return _Log(str(path), [])

    def _in_place(self, kept: KeptLog, path: Path) -> _Log | None:
        """Take the log back to the checkpoint, if it is this job's. Later submissions stay."""
        if self._saved.request.ckpt and not self._is_heir:
            return None
        with ignored(OSError), path.open("r+b") as file:
            parts = packing.content(self._saved.files / kept.copy)
            if not all(file.read(len(part)) == part for part in parts):
                return None
            later = list(_records(file))
            if [it["event"] for it in later] == ["save"]:
                return _Log(str(path), [])
            is_taken = any(it["event"] == "open" and not it.get("restored") for it in later)
            if is_taken or not self._is_heir:
                return None
            stays = (it for it in later if it["event"] in ("options", "submit"))
            file.truncate(file.seek(kept.size))
            file.write("".join(log.line(**it) for it in stays).encode())
            return _Log(str(path), later)
        return None

    def _bring_outputs(self, source: Path, target: Path) -> None:
        """Link the tasks' default output files. Those that will be written to are copied."""
        target.mkdir(0o700, exist_ok=True)
        for path in entries(source) if os.access(source, os.R_OK) else ():
            is_running = path.stem.isdecimal() and int(path.stem) in self._attempts
            with ignored(OSError):
                if not is_running:
                    os.link(path, target / path.name)
                    continue
            with ignored(FileNotFoundError):
                shutil.copyfile(path, target / path.name)


def _records(file: BinaryIO) -> Iterator[dict[str, Any]]:
    for text in file:
        with ignored(ValueError):  # a crash has torn it
            if isinstance(record := json.loads(text), dict) and "event" in record:
                yield record


def _ids(spans: Iterable[tuple[int, int]]) -> Iterator[int]:
    return (it for first, last in spans for it in range(first, last + 1))


def _complete(tasks: dict[int, Task], kept: KeptQueue) -> None:
    """Give the tasks of a log what it does not say."""
    for task_id, failures, losses in kept.setbacks:
        if task := tasks.get(task_id):
            task.failures, task.losses = failures, losses
    left = dict(tasks)
    # One that was submitted after the checkpoint gets the last of them.
    for number, (env, spans) in enumerate(kept.environments, 1):
        renewed = {}
        ids = [*left] if number == len(kept.environments) else _ids(spans)
        for task in filter(None, (left.pop(it, None) for it in ids)):
            options = task.options
            if id(options) not in renewed:
                command = options.command._replace(caller_env=env)
                renewed[id(options)] = options, options._replace(command=command)
            task.options = renewed[id(options)][1]
