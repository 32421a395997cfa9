"""A launcher's part in checkpoints: it takes one up, writes new ones, and asks for a next start."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ..batch.allocation import Allocation
from ..checkpoints.work import BatchWork
from ..jobs.record import Job
from ..model import lifecycle
from ..model.errors import VclustError
from ..model.lifecycle import EndCause, Ending
from ..model.report import Reporter
from ..model.states import State
from ..model.units import format_bytes
from ..node.messages import MeasureVms
from ..node.plan import Plan
from ..system.debug_log import ignored
from ..system.files import remove_tree
from .autosave import Autosaver
from .job_log import JobLog
from .leases import holding

if TYPE_CHECKING:
    from ..checkpoints.store import Checkpoint
    from .launcher import Launcher


class Saving:
    def __init__(
        self,
        launcher: "Launcher",
        allocation: Allocation,
        log: JobLog,
        plan: Plan,
        batch: BatchWork,
    ) -> None:
        self._launcher = launcher
        self._allocation = allocation
        self._log = log
        self._plan = plan
        self._batch = batch
        self._turn = asyncio.Lock()
        self._restored: Checkpoint | None = None
        self._saved_at = 0.0  # of the last checkpoint in its own directory
        self._has_saved_to_go_on = False
        self._watching: asyncio.Task[None] | None = None
        self._own: Path | None = None  # the directory in which it saves itself
        self.autosaver: Autosaver | None = None
        self.default_task_log = allocation.directory.default_task_log
        if (request := plan.request).ckpt:
            self._own = Path(request.ckpt, allocation.array_index)
            self._batch = replace(batch, directory=batch.directory or os.getcwd())
            # Every start of the job has this directory, and each has a job directory of its own.
            self.default_task_log = str(self._own / f"tasks-{batch.token}.jsonl")
            steps = self._save_own, self._measure, launcher.on_end
            self.autosaver = Autosaver(request, plan.grace, log, *steps)

    @contextmanager
    def holding(self) -> Iterator[Plan]:
        """Yield the plan for this start of the job. This blocks."""
        allocation, batch = self._allocation, self._batch
        own = self._own if self._own and self._has_own_checkpoint(self._own) else None
        with holding(self._plan, own, allocation.job.cluster, allocation.directory.path) as found:
            plan, self._restored = found
            script = batch.guest_script
            plan = replace(plan, script_key=script.key if script else "")
            if self._restored:
                plan = self._taking_up(plan, self._restored, is_own=bool(own))
            self._plan = plan
            yield plan

    async def take_up(self) -> None:
        """Go on with what the checkpoint has, now that its VMs run."""
        saved, repeated = self._restored, []
        if self.autosaver:
            await self.autosaver.check()
        if saved and saved.work.queue:
            from ..tasks.restoring import Restorer

            job_dir = self._allocation.directory.path
            restorer = Restorer(self._launcher.task_server(), saved, job_dir, self._batch.is_heir)
            await restorer.take_up(saved.work.queue, self._plan.ends_commands)
            self._launcher.task_server().queue.dispatch()
            for text in restorer.notices:
                self._log.notice(text, is_vital=True)
            repeated += (
                [f"{count} task{'s' if count > 1 else ''}"] if (count := restorer.repeated) else []
            )
        if saved and saved.work.saved_at:
            await asyncio.to_thread(self._tell_of_repeats, saved, repeated)
        if self.autosaver:
            self._watching = asyncio.create_task(self.autosaver.run())
            self._watching.add_done_callback(lambda task: task.cancelled() or task.result())

    async def stop(self) -> None:
        if self._watching:
            self._watching.cancel()
            await asyncio.wait([self._watching])

    async def checkpoint(
        self,
        directory: Path,
        goes_on: bool,
        reporter: Reporter,
        on_saved: Callable[[int, bool], Awaitable[None]],
        is_new: bool = False,
        occasion: str = "",
    ) -> None:
        """Save the cluster. After a failure, a directory that `is_new` is removed.

        Before the job ends or goes on, `on_saved` gets the size, and whether work is unfinished.
        """
        from .checkpoints import CheckpointWriter

        launcher, job_dir = self._launcher, self._allocation.directory
        async with self._turn:
            begun, count = time.monotonic(), launcher.job.vm_count
            writer = CheckpointWriter(launcher.links, count, job_dir, launcher.tasks, reporter)
            async with writer.begun(directory, is_new):
                size = await writer.write(self._plan, self._batch, goes_on)
                pause = f", with a pause of {writer.pause_seconds:.2f} s" if goes_on else ""
                took = f"in {time.monotonic() - begun:.2f} s{pause}"
                self._log.record(f"saved {format_bytes(size)} to {directory} {took}")
                if directory == self._own:
                    self._saved_at = time.time()
                is_unfinished = writer.is_unfinished or bool(self._own)
                await on_saved(size, is_unfinished)
                if not goes_on:
                    self._has_saved_to_go_on = bool(occasion)
                    launcher.end_as_saved(_ending(directory, occasion, is_unfinished))
                    await writer.retire()

    def conclude(self, job: Job, ending: Ending, has_lost_host: bool) -> tuple[Job, bool]:
        """The result of a job, with what has become of its work; and whether to start it again."""
        if not self.autosaver or not self._own or job.state is State.COMPLETED:
            return job, False
        is_saved = ending.cause is EndCause.CHECKPOINTED
        is_cut_short = has_lost_host or bool(self.autosaver.eviction)
        is_over = ending.cause is EndCause.CANCELLED or (
            ending.cause is EndCause.FINISHED and not has_lost_host
        )
        goes_on = self._has_saved_to_go_on if is_saved else is_cut_short and not is_over
        reasons = [job.reason.rstrip(".")]
        if not is_saved and not is_over:
            reasons += [self.autosaver.fault, self._what_stands()]
        if goes_on and self._allocation.restarts >= (most := self._plan.request.restarts_allowed):
            goes_on = False
            reasons += [f"it has had the {most} restarts of --max-restarts"] if most else []
        return replace(job, reason="; ".join(filter(None, reasons))), goes_on

    def _what_stands(self) -> str:
        if not self._saved_at:
            return "it has no checkpoint" if self._watching else ""
        return f"its checkpoint of {_moment(self._saved_at)} stands: vclust batch -r {self._own}"

    def _has_own_checkpoint(self, directory: Path) -> bool:
        """Make sure of its directory, and say whether an earlier start has saved itself there."""
        from ..checkpoints import owner, store

        allocation, token = self._allocation, self._batch.token
        if allocation.restarts > (most := self._plan.request.restarts_allowed):
            raise VclustError(
                f"it was requeued past the {most} restarts of --max-restarts.",
                f"Go on with: vclust batch -r {directory}",
            )
        self._check_owner(Path(self._plan.request.ckpt or ""))
        if allocation.array_index:
            directory.mkdir(0o700, exist_ok=True)
            if not (last := owner.owner_of(directory)) or last.token != token:
                owner.take(directory, last, token, True, allocation.directory.path)
            self._check_owner(directory)
        if store.current(directory) and store.load(directory, False).work.batch.token == token:
            return True
        if allocation.restarts:
            self._log.notice("it has no checkpoint yet, so it repeats all its work", is_vital=True)
            Path(self.default_task_log).unlink(missing_ok=True)
            remove_tree(Path(f"{self.default_task_log}.d"))
        return False

    def _check_owner(self, directory: Path) -> None:
        from ..checkpoints.owner import owner_of

        if not (found := owner_of(directory)) or found.token != self._batch.token:
            raise VclustError(
                f"{directory} is not this job's any more, or not on storage that its hosts share."
            )

    def _taking_up(self, plan: Plan, saved: "Checkpoint", is_own: bool) -> Plan:
        batch, earlier = self._batch, saved.work.batch
        if is_own:
            self._batch = batch = replace(batch, is_heir=True)
        if batch.is_heir and saved.files.parent == self._own:
            self._saved_at = saved.work.saved_at
        self._log.is_restart = batch.is_heir
        script = batch.guest_script
        if not script:  # the checkpoint's runs on, and a later one is to keep it too
            self._batch = replace(batch, guest_script=earlier.guest_script)
        elif not script.key.endswith(batch.token) and script != earlier.guest_script:
            raise VclustError(
                f"the checkpoint {saved.files.parent} has been replaced by one of another script.",
                "Submit the job again.",
            )
        is_again = (batch.command, batch.host_script) == (earlier.command, earlier.host_script)
        ends_commands = bool(saved.request.ckpt) and batch.has_host_command and is_again
        return replace(plan, ends_commands=ends_commands)

    def _tell_of_repeats(self, saved: "Checkpoint", repeated: list[str]) -> None:
        since = f"the checkpoint of {_moment(saved.work.saved_at)}"
        if self._batch.is_heir and not saved.is_unused:
            for path, size in saved.work.outputs:
                with ignored(OSError):
                    if (more := os.path.getsize(path) - size) > 0:
                        repeated.append(f"what is in the last {more} bytes of {path}")
            such = f", such as {' and '.join(repeated)}" if repeated else ""
            text = f"it resumes from {since}, and repeats the work since then{such}"
            self._log.notice(f"{text}. Files on mounts are not taken back", is_vital=True)
        else:
            self._log.record(f"it resumes from {since}")
        if self._batch.is_heir or any(not m.read_only for vm in saved.vms for m in vm.spec.mounts):
            saved.note_use()

    async def _save_own(self, occasion: str) -> None:
        async def on_saved(size: int, is_unfinished: bool) -> None:
            pass

        assert self._own
        await asyncio.to_thread(self._check_owner, self._own)
        await self.checkpoint(self._own, not occasion, Reporter(), on_saved, occasion=occasion)

    async def _measure(self) -> float:
        call = MeasureVms(list(range(self._launcher.job.vm_count)), str(self._own))
        return max(await self._launcher.links.ask(call, "", Reporter()))


def _ending(directory: Path, occasion: str, is_unfinished: bool) -> Ending:
    if not is_unfinished:
        return lifecycle.CHECKPOINTED
    saved = f"it was saved {occasion or 'as a checkpoint'} with its work unfinished"
    return lifecycle.saved_unfinished(f"{saved}. Go on with: vclust batch -r {directory}")


def _moment(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))
