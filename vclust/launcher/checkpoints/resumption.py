"""What one start of a job takes up: which checkpoint, and the work that is in it."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ...batch.allocation import Allocation
from ...checkpoints import owner
from ...checkpoints.work import BatchWork
from ...model.errors import Cause, VclustError
from ...node.plan import Plan
from ...system.debug_log import ignored
from ...system.files import remove_tree
from ...system.records import Stored
from ..job_log import JobLog
from ..leases import holding

if TYPE_CHECKING:
    from ...checkpoints.store import Checkpoint
    from ...tasks.server import TaskServer


def moment(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))


class Resumption:
    def __init__(self, allocation: Allocation, log: JobLog, plan: Plan, batch: BatchWork) -> None:
        self._allocation = allocation
        self._log = log
        self._restored: Checkpoint | None = None
        self._opened: dict[str, int] = {}  # the job's task logs, with their sizes before it
        self.plan = plan
        self.batch = batch  # as a checkpoint is to keep it
        self.saved_at = 0.0  # of the last checkpoint in its own directory
        self.own: Path | None = None  # the directory in which it saves itself
        self.default_task_log = allocation.directory.default_task_log
        if plan.request.ckpt:
            self.own = Path(plan.request.ckpt, allocation.array_index)
            self.batch = replace(batch, directory=batch.directory or str(Path.cwd()))
            # Every start of the job has this directory, and each has a job directory of its own.
            self.default_task_log = str(self.own / f"tasks-{batch.token}.jsonl")
            self._logs = Stored(self.own / "task-logs.json", "sizes", dict[str, int])

    @contextmanager
    def holding(self) -> Iterator[Plan]:
        """Yield the plan for this start of the job. This blocks."""
        allocation, script = self._allocation, self.batch.guest_script
        own = self.own if self.own and self._has_saved_itself(self.own) else None
        with holding(self.plan, own, allocation.job.cluster, allocation.directory.path) as found:
            plan, self._restored = found
            self.plan = replace(plan, script_key=script.key if script else "")
            if self._restored:
                self._adopt(self._restored, is_own=bool(own))
            yield self.plan

    async def take_up(self, task_server: Callable[[], "TaskServer"]) -> None:
        """Go on with the tasks, now that the VMs run, and say what is being repeated."""
        saved, repeated = self._restored, []
        if self._opened or (saved and saved.work.queue):
            from ...tasks.restoring import Restorer

            replays = self.plan.ends_commands if saved else self.batch.has_host_command
            job_dir = self._allocation.directory.path
            restorer = Restorer(task_server(), job_dir, self.batch.is_heir, replays)
            await restorer.take_up(saved, self._opened)
            for text in restorer.notices:
                self._log.notice(text, is_vital=True)
            if count := restorer.repeated:
                repeated.append(f"{count} task{'s' if count > 1 else ''}")
        if saved and saved.work.saved_at:
            await asyncio.to_thread(self._tell_of_repeats, saved, repeated)

    def note_log(self, path: str, size: int) -> None:
        """Record a task log before it gets a task, so that a restart can take that back."""
        if self.own and path not in self._opened:
            self._logs.write(self._opened | {path: size})
            self._opened[path] = size

    def check_owner(self, directory: Path) -> None:
        if not (found := owner.owner_of(directory)) or found.token != self.batch.token:
            raise VclustError(
                f"{directory} is not this job's any more, or not on storage that its hosts share."
            )

    def _has_saved_itself(self, directory: Path) -> bool:
        """Make sure of its directory, and say whether an earlier start has a checkpoint there."""
        from ...checkpoints import store

        allocation, token = self._allocation, self.batch.token
        if allocation.restarts > (most := self.plan.request.restarts_allowed):
            raise VclustError(
                f"it was requeued past the {most} restarts of --max-restarts.",
                f"Go on with: vclust batch -r {directory}",
                Cause.SCHEDULER,
            )
        self.check_owner(Path(self.plan.request.ckpt or ""))
        if allocation.array_index:
            directory.mkdir(0o700, exist_ok=True)
            if not (last := owner.owner_of(directory)) or last.token != token:
                owner.take(directory, last, token, True, str(allocation.directory.path))
            self.check_owner(directory)
        if allocation.restarts or self.batch.is_heir:
            self._opened = self._logs.read() or {}
        else:
            self._logs.path.unlink(missing_ok=True)
        if store.current(directory) and store.load(directory, False).work.batch.token == token:
            return True
        if allocation.restarts and self.plan.saved:  # that checkpoint's log is copied again
            Path(self.default_task_log).unlink(missing_ok=True)
            remove_tree(Path(f"{self.default_task_log}.d"))
        elif allocation.restarts:
            self._log.notice("it has no checkpoint yet, so it repeats all its work", is_vital=True)
        return False

    def _adopt(self, saved: "Checkpoint", is_own: bool) -> None:
        batch, earlier = self.batch, saved.work.batch
        self.batch = batch = replace(batch, is_heir=batch.is_heir or is_own)
        if batch.is_heir and saved.files.parent == self.own:
            self.saved_at = saved.work.saved_at
        self._log.is_restart = batch.is_heir and bool(saved.work.outputs)
        if not (script := batch.guest_script):  # the checkpoint's runs on, and is to be kept too
            self.batch = replace(batch, guest_script=earlier.guest_script)
        elif not script.key.endswith(batch.token) and script != earlier.guest_script:
            raise VclustError(
                f"the checkpoint {saved.files.parent} has been replaced by one of another script.",
                "Submit the job again.",
            )
        is_again = (batch.command, batch.host_script) == (earlier.command, earlier.host_script)
        ends_commands = bool(saved.request.ckpt) and batch.has_host_command and is_again
        self.plan = replace(self.plan, ends_commands=ends_commands, faults=saved.work.faults)

    def _tell_of_repeats(self, saved: "Checkpoint", repeated: list[str]) -> None:
        since = f"the checkpoint of {moment(saved.work.saved_at)}"
        if self.batch.is_heir and not saved.is_unused:
            for path, size in saved.work.outputs:
                with ignored(OSError):
                    if (more := Path(path).stat().st_size - size) > 0:
                        repeated.append(f"what is in the last {more} bytes of {path}")
            such = f", such as {' and '.join(repeated)}" if repeated else ""
            text = f"it resumes from {since}, and repeats the work since then{such}"
            self._log.notice(f"{text}. Files on mounts are not taken back", is_vital=True)
        else:
            self._log.record(f"it resumes from {since}")
        if self.batch.is_heir or any(not m.read_only for vm in saved.vms for m in vm.spec.mounts):
            saved.note_use()
