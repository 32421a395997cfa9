"""Accepts tasks: none is queued before its log has it for good."""

import asyncio
import json
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress

from ..batch.job_dir import JobDirectory
from ..model.errors import UsageError, VclustError
from ..model.job import Job
from ..model.placement import Placement
from ..model.task import MAX_ID, MAX_TASKS, Options, TaskState, Words, fold_ids
from ..system.sockets import Message
from . import log
from .journal import Journal
from .queue import Queue, shape_of
from .shelf import default_log, list_logs
from .task import Task

_MAX_LOGS = 256

# For one client: the tasks of each log that it has not resumed yet, by what they do.
Unclaimed = dict[Journal, dict[Hashable, deque[int]]]


def _work(words: Words, options: Options) -> Hashable:
    """Tasks that agree in this are the same task, whatever their limits and priorities."""
    command = options.command
    surroundings = frozenset(command.env.items()), command.cwd, options.stdin, options.name
    return words if isinstance(words, str) else tuple(words), surroundings


class Intake:
    def __init__(
        self,
        queue: Queue,
        job: Job,
        placement: Placement,
        directory: JobDirectory,
        notice: Callable[[str], None],
    ) -> None:
        self._queue = queue
        self._job = job
        self._placement = placement
        self._directory = directory
        self._notice = notice
        self._options: dict[str, Options] = {}
        self._last_id = 0
        self.turn = asyncio.Lock()

    async def submit(self, request: Message, unclaimed: Unclaimed) -> Message:
        """Without commands, it resumes all that the log holds."""
        async with self.turn:
            path = request["log"] or default_log(self._directory)
            options = self._shared(Options.from_json(request["options"]))
            if request["commands"] is not None:
                options = self._placed(options)
            journal = await self._journal(path, request["resumes"])
            if request["commands"] is None:
                wanted = self._all_of(journal, options)
            else:
                earlier = self._earlier(journal, unclaimed) if request["resumes"] else {}
                wanted = self._number(journal, request["commands"], options, earlier)
            return await self._accept(journal, wanted) | {"log": path}

    async def retry(self, tasks: Sequence[Task]) -> list[int]:
        async with self.turn:
            tasks = [it for it in tasks if it.state in (TaskState.FAILED, TaskState.CANCELLED)]
            tasks = [it for it in tasks if self._queue.tasks[it.id] is it]
            for options in {id(task.options): task.options for task in tasks}.values():
                self._placed(options)
            for path, journal in list(self._queue.journals.items()):
                if here := [task for task in tasks if task.log == path]:
                    await journal.sync("".join(log.line("retry", id=task.id) for task in here))
                    for task in here:
                        self._queue.renew(task)
                    self._queue.dispatch()
            return [task.id for task in tasks]

    def _shared(self, options: Options) -> Options:
        """Tasks that are submitted one by one would each keep a copy of the environment."""
        return self._options.setdefault(json.dumps(options), options)

    def _placed(self, options: Options) -> Options:
        """Raise UsageError if such a task can never start."""
        slots = self._placement.slots
        if max(options.ranks, default=0) >= len(slots):
            raise UsageError(f"a task is for vm{max(options.ranks)}, which this job does not have.")
        if options.mpirun and len({slots[r].is_vm for r in options.ranks or range(len(slots))}) > 1:
            if options.ranks:
                raise UsageError("an MPI task runs either in VMs or on host ranks, not in both.")
            vms = tuple(rank for rank, slot in enumerate(slots) if slot.is_vm)
            options = self._shared(options._replace(ranks=vms))
        cores, most = options.command.cores, self._queue.scheduler.most(shape_of(options))
        if not most:
            raise UsageError("the VMs that the task may use are gone. See: vclust show")
        if cores > most:
            where = (
                "the VMs that it may use have" if options.mpirun else "the largest VM for it has"
            )
            raise UsageError(f"a task of {cores} cores can never start: {where} {most}.")
        return options

    async def _journal(self, path: str, resumes: bool) -> Journal:
        journals = self._queue.journals
        if (old := journals.get(path)) and old.is_in_place:
            return old
        if old and not all(task.has_ended for task in old.tasks.values()):
            raise UsageError(f"{path} was removed while its tasks run. Choose another log.")
        if len(journals) >= _MAX_LOGS and not old:
            raise UsageError(
                f"this job is at the limit of {_MAX_LOGS} task logs. Use one of those."
            )
        journals[path] = await asyncio.to_thread(Journal, path, self._job, resumes, self._on_fault)
        if old:
            with suppress(VclustError):
                await old.close()
        await asyncio.to_thread(list_logs, self._directory, list(journals))
        return journals[path]

    def _on_fault(self) -> None:
        queue, before = self._queue, self._queue.fault
        queue.fault = next(filter(None, (it.fault for it in queue.journals.values())), "")
        if queue.fault and queue.fault != before:
            self._notice(f"{queue.fault} No task starts until that works again.")
        queue.dispatch()

    @staticmethod
    def _earlier(journal: Journal, unclaimed: Unclaimed) -> dict[Hashable, deque[int]]:
        if journal not in unclaimed:
            found = unclaimed[journal] = {}
            for task_id, task in sorted(journal.tasks.items()):
                found.setdefault(_work(task.words, task.options), deque()).append(task_id)
        return unclaimed[journal]

    def _number(
        self,
        journal: Journal,
        commands: Sequence[Words],
        options: Options,
        earlier: dict[Hashable, deque[int]],
    ) -> list[Task]:
        last, now, wanted = max(self._last_id, journal.last_id), time.time(), []
        for words in commands:
            same = earlier.get(_work(words, options)) if earlier else None
            task_id = same.popleft() if same else (last := last + 1)
            wanted.append(Task(task_id, words, options, journal.path, now))
        return wanted

    def _all_of(self, journal: Journal, given: Options) -> list[Task]:
        renewed: dict[int, Options] = {}
        now, wanted = time.time(), []
        for task_id, task in sorted(journal.tasks.items()):
            options = task.options
            if task.has_ended and task.state is not TaskState.SUCCEEDED:
                if id(options) not in renewed:
                    command = options.command._replace(caller_env=given.command.caller_env)
                    renewed[id(options)] = self._placed(options._replace(command=command))
                options = renewed[id(options)]
            wanted.append(Task(task_id, task.words, options, journal.path, now))
        return wanted

    async def _accept(self, journal: Journal, wanted: list[Task]) -> Message:
        queue, kept, fresh = self._queue, list[Task](), list[Task]()
        for task in wanted:
            old = journal.tasks.get(task.id)
            task.attempts = old.attempts if old else 0
            if old and old.state not in (TaskState.FAILED, TaskState.CANCELLED):
                kept.append(old)
            else:
                fresh.append(task)
        displaced = self._check_room(journal, wanted)
        lines, options = [], None
        for task in fresh:
            if task.options is not options:
                lines.append(log.options_line(options := task.options, task.submitted_at))
            lines.append(log.submission(task.id, task.words))
        await journal.sync("".join(lines))
        for task in (*kept, *fresh):
            journal.tasks[task.id] = task
            if queue.tasks.get(task.id) is not task:
                queue.take(task)
        journal.last_id = max([journal.last_id, *(task.id for task in fresh)])
        self._last_id = max(self._last_id, journal.last_id)
        queue.dispatch()
        return {"ids": [task.id for task in wanted], "skipped": len(kept), "displaced": displaced}

    def _check_room(self, journal: Journal, wanted: list[Task]) -> list[int]:
        """A task keeps its id for ever. Return the ended tasks of other logs that give way."""
        tasks = self._queue.tasks
        same = [tasks[task.id] for task in wanted if task.id in tasks]
        if len(tasks) + len(wanted) - len(same) > MAX_TASKS or any(t.id >= MAX_ID for t in wanted):
            raise UsageError(f"that is past the limit of {MAX_TASKS:,} tasks in one job.")
        others = [task for task in same if task.log != journal.path]
        if busy := [task.id for task in others if not task.has_ended]:
            raise UsageError(
                f"tasks of {journal.path} have the ids {fold_ids(busy, 5)}, which other tasks of "
                "this job are using. Resume it when those have ended: vclust task wait"
            )
        return [task.id for task in others]
