"""Accepts tasks: none is queued before its log has it for good."""

import asyncio
import itertools
import json
import os
import time
from collections.abc import Callable, Container, Sequence

from ..jobs.directory import JobDirectory
from ..jobs.record import Job
from ..model.errors import Cause, Unreachable, UsageError, VclustError
from ..model.hosts.placement import Placement
from ..model.report import blamed_on
from ..model.tasks.ids import fold_ids
from ..model.tasks.task import MAX_ID, MAX_TASKS, Options, TaskState
from ..protocol.task_calls import Accepted, LogHeld, SubmitTasks
from ..system.debug_log import ignored
from . import log
from .journal import Held, Journal
from .queue import Queue, shape_of
from .resuming import Known, Replay, Work
from .task import Task

_MAX_LOGS = 256
_UNSUCCESSFUL = (TaskState.FAILED, TaskState.CANCELLED)


class Submissions:
    def __init__(
        self,
        queue: Queue,
        job: Job,
        placement: Placement,
        default_log: str,
        on_open: Callable[[str, int], None],
        notice: Callable[[str], None],
    ) -> None:
        """`on_open` hears in a thread of each log, with its size before this job wrote to it."""
        self._on_open = on_open
        self._queue = queue
        self._job = job
        self._placement = placement
        self._directory = JobDirectory.of(job)
        self._notice = notice
        self._options: dict[str, Options] = {}
        self._environments: dict[frozenset[tuple[str, str]], dict[str, str]] = {}
        self._known: dict[str, Known] = {}  # by log, from its first resumption on
        self._replays: dict[str, Replay] = {}  # by log
        # Of a checkpoint's logs that another job has gone on with.
        self._copies: dict[str, str] = {}
        self._last_id = 0
        self.default_log = default_log
        self.turn = asyncio.Lock()

    async def submit(self, request: SubmitTasks) -> Accepted | LogHeld:
        async with self.turn:
            if self._queue.is_closed:
                raise Unreachable(f"job {self._job.label} is ending.", cause=Cause.JOB_ENDING)
            path, commands = request.log or self.default_log, request.commands
            options = request.options
            here = options.command.caller_cwd
            place = os.path.relpath(here, os.path.dirname(path)) if here else None
            options = self._shared(options._replace(place=place))
            path = self._copies.get(path, path)
            if commands is not None:
                options = self._placed(options)
            try:
                journal = await self._journal(path, request.resumes, request.dead)
            except Held as held:
                return LogHeld(held.holder)
            if commands is None:
                return await self._accept(journal, self._all_of(journal, options), 0)
            works: list[Work] = [(words, None) for words in commands]
            if request.indexes is not None:
                works = [(words, index) for words in commands for index in request.indexes]
            ids, elsewhere = [0] * len(works), 0
            if request.resumes:
                known = self._known[path] = self._known.get(path) or Known(journal.tasks)
                slots = self._placement.slots
                is_on_host = not all(slots[it].is_vm for it in options.ranks or range(len(slots)))
                ids, elsewhere = known.match(works, options, is_on_host)
            replay = self._replays.get(path)
            claimed = [replay.claim(work, options) for work in works] if replay else []
            if claimed and not request.resumes:
                ids = claimed
            numbers, now = itertools.count(max(self._last_id, journal.last_id) + 1), time.time()
            wanted = [
                Task(old or next(numbers), words, options, path, now, index)
                for old, (words, index) in zip(ids, works, strict=True)
            ]
            return await self._accept(journal, wanted, elsewhere, set(claimed))

    async def take_up(self, path: str, original: str, replays: bool) -> Journal:
        """Open a log that is as a checkpoint has it. It is `original`, or stands for that."""
        journals = self._queue.journals
        journal = await asyncio.to_thread(
            Journal, path, self._job, True, None, self._on_fault, True
        )
        journals[path], self._copies[original] = journal, path
        self._last_id = max(self._last_id, journal.last_id)
        if replays:
            self._replays[path] = Replay(journal.tasks.values())
        await asyncio.to_thread(self._directory.task_logs.write, list(journals))
        return journal

    async def retry(self, tasks: Sequence[Task]) -> list[int]:
        async with self.turn:
            tasks = [it for it in tasks if it.state in _UNSUCCESSFUL]
            tasks = [it for it in tasks if self._queue.tasks[it.id] is it]
            renewed: list[int] = []
            for journal in list(self._queue.journals.values()):
                if here := [task for task in tasks if journal.tasks.get(task.id) is task]:
                    await journal.sync("".join(log.line("retry", id=task.id) for task in here))
                    for task in here:
                        self._queue.renew(task)
                    self._queue.dispatch()
                    renewed += (task.id for task in here)
            return renewed

    def _shared(self, options: Options) -> Options:
        """Equal options as one object, or each task would keep a copy of the environment."""
        env = options.command.caller_env or {}
        env = self._environments.setdefault(frozenset(env.items()), env)
        key = json.dumps(options._replace(command=options.command._replace(caller_env=None)))
        shared = options._replace(command=options.command._replace(caller_env=env))
        return self._options.setdefault(f"{id(env)}{key}", shared)

    def _placed(self, options: Options) -> Options:
        """The options with their ranks. Raise UsageError if such a task can never start."""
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
            raise UsageError("the VMs that the task may use are gone.", "See: vclust show")
        if cores > most:
            where = (
                "the VMs that it may use have" if options.mpirun else "the largest VM for it has"
            )
            raise UsageError(f"a task of {cores} cores can never start: {where} {most}.")
        return options

    async def _journal(self, path: str, resumes: bool, dead: str | None) -> Journal:
        journals = self._queue.journals
        if (old := journals.get(path)) and old.is_in_place:
            return old
        if old and not all(task.has_ended for task in old.tasks.values()):
            raise UsageError(
                f"{path} has been changed or removed, and tasks of it still run.", "Wait for them."
            )
        if len(journals) >= _MAX_LOGS and not old:
            raise UsageError(
                f"this job is at the limit of {_MAX_LOGS} task logs.", "Use one of those."
            )
        journal = await asyncio.to_thread(Journal, path, self._job, resumes, dead, self._on_fault)
        try:
            await asyncio.to_thread(self._on_open, path, journal.earlier_size)
        except VclustError:
            await journal.close()
            raise
        journals[path] = journal
        if old:
            self._known.pop(path, None)
            self._replays.pop(path, None)
            with ignored(VclustError):
                await old.close()
        await asyncio.to_thread(self._directory.task_logs.write, list(journals))
        return journals[path]

    def _on_fault(self, journal: Journal) -> None:
        queue, before = self._queue, self._queue.fault
        faults = (it.fault for it in queue.journals.values() if not it.is_corrupt)
        queue.fault = next(filter(None, faults), "")
        if journal.is_corrupt and not all(task.has_ended for task in journal.tasks.values()):
            self._notice(f"{journal.fault} No more of its tasks start. Submit them with --resume.")
            queue.abandon(journal)
        elif queue.fault and queue.fault != before:
            self._notice(f"{queue.fault} No task starts until that works again.")
        queue.dispatch()

    def _all_of(self, journal: Journal, given: Options) -> list[Task]:
        renewed: dict[int, Options] = {}
        now, wanted = time.time(), []
        for task_id, task in sorted(journal.tasks.items()):
            options = task.options
            if task.has_ended and task.state is not TaskState.SUCCEEDED:
                if id(options) not in renewed:
                    command = options.command._replace(caller_env=given.command.caller_env)
                    with blamed_on(f"task {task_id} of the log"):
                        renewed[id(options)] = self._placed(options._replace(command=command))
                options = renewed[id(options)]
            wanted.append(Task(task_id, task.words, options, journal.path, now, task.index))
        return wanted

    async def _accept(
        self, journal: Journal, wanted: list[Task], elsewhere: int, settled: Container[int] = ()
    ) -> Accepted:
        """Tasks that have failed run again, unless their ids are `settled`."""
        queue, kept, fresh = self._queue, list[Task](), list[Task]()
        for task in wanted:
            old = journal.tasks.get(task.id)
            task.attempts = old.attempts if old else 0
            if old and (old.id in settled or old.state not in _UNSUCCESSFUL):
                kept.append(old)
            else:
                fresh.append(task)
        displaced = self._check_room(journal, wanted)
        lines, options = [], None
        for task in fresh:
            if task.options is not options:
                lines.append(log.options_line(options := task.options, task.submitted_at))
            lines.append(log.submission(task))
        if adopted := [task.id for task in kept if queue.tasks.get(task.id) is not task]:
            lines.append(log.line("keep", ids=adopted, at=time.time()))
        await journal.sync("".join(lines))
        for task in (*kept, *fresh):
            if task.id not in journal.tasks and journal.path in self._known:
                self._known[journal.path].add(task)
            journal.tasks[task.id] = task
            if queue.tasks.get(task.id) is not task:
                queue.take(task)
        journal.last_id = max([journal.last_id, *(task.id for task in fresh)])
        self._last_id = max(self._last_id, journal.last_id)
        queue.dispatch()
        known = sum(task.id not in settled for task in kept)
        return Accepted([it.id for it in wanted], known, journal.path, displaced, elsewhere)

    def _check_room(self, journal: Journal, wanted: list[Task]) -> list[int]:
        """Check that the ids are free, and return the ended tasks of other logs that give way."""
        tasks = self._queue.tasks
        same = [tasks[task.id] for task in wanted if task.id in tasks]
        if len(tasks) + len(wanted) - len(same) > MAX_TASKS or any(t.id >= MAX_ID for t in wanted):
            raise UsageError(f"that is past the limit of {MAX_TASKS:,} tasks in one job.")
        others = [task for task in same if task.log != journal.path]
        if busy := [task.id for task in others if not task.has_ended]:
            raise UsageError(
                f"tasks of {journal.path} have the ids {fold_ids(busy, 5)}, which other tasks of "
                "this job are using.",
                "Resume it when those have ended: vclust task wait",
            )
        return [task.id for task in others]
