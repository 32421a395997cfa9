"""Takes all hosts through the steps of a checkpoint, each step on all before the next."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

from ..images import leases
from ..model.errors import UsageError, VclustError
from ..model.report import Reporter
from ..model.request import Use
from ..node import messages
from ..node.plan import Plan
from ..system.debug_log import ignored
from ..system.directories import host_name
from ..system.files import await_shared
from ..system.loop import uninterrupted
from ..system.privacy import make_private
from ..vm import checkpoint
from ..vm.devices import Drive
from .links import Links

_MAX_NAMED = 20


def shared_directory(witness: str) -> Path:
    """The directory of a client's file, which this removes. A client may be on another host."""
    path = Path(witness)
    if not await_shared(path):
        raise UsageError(
            f"{path.parent} is not on storage that {host_name()} shares.", "Choose a place that is."
        )
    path.unlink(missing_ok=True)
    return path.parent


class CheckpointWriter:
    def __init__(self, links: Links, vm_count: int, reporter: Reporter) -> None:
        self._links = links
        self._ranks = list(range(vm_count))
        self._reporter = reporter
        self._is_retired = False

    @asynccontextmanager
    async def paused(self, directory: Path, is_new: bool, job_dir: Path) -> AsyncIterator[Path]:
        """Yield the place for the files. At the end the VMs go on, unless they are retired."""
        ask, ranks, reporter = self._links.ask, self._ranks, self._reporter
        held = ExitStack()
        try:
            files = await uninterrupted(asyncio.to_thread(_begin, directory, is_new, job_dir, held))
            self._name(await ask(messages.CheckVms(ranks, str(files)), "checking", reporter))
            await ask(messages.PrepareVms(ranks), "unmounting", reporter)
            await ask(messages.PauseVms(ranks), "pausing", reporter)
            yield files
        except BaseException:
            with ignored(VclustError):
                await uninterrupted(self._resume())
            raise
        else:
            if not self._is_retired:
                await uninterrupted(self._resume())
        finally:
            await uninterrupted(asyncio.to_thread(held.close))

    async def write(self, files: Path, plan: Plan, goes_on: bool) -> int:
        """Write the checkpoint, and return its size in bytes."""
        vms = await self._links.ask(messages.WriteVms(self._ranks), "saving", self._reporter)
        await self._links.ask(messages.SealFiles(self._ranks), "saving", self._reporter)
        size = await uninterrupted(asyncio.to_thread(checkpoint.commit, files, plan.request, vms))
        self._reporter.progress(None)
        if goes_on and any(vm.spec.all(Drive) for vm in vms):
            self._reporter.notice("it can be restored only until a persistent drive is written to")
        return size

    async def retire(self) -> None:
        self._is_retired = True
        with ignored(VclustError):  # the job ends in any case
            call = messages.RetireVms(self._ranks)
            await uninterrupted(self._links.ask(call, "ending", Reporter()))

    async def _resume(self) -> None:
        call = messages.ResumeVms(self._ranks)
        for text in await self._links.ask(call, "resuming", self._reporter):
            self._reporter.notice(text)

    def _name(self, commands: list[list[str]]) -> None:
        titles = [title for of_vm in commands for title in of_vm]
        if len(titles) > _MAX_NAMED:
            titles[_MAX_NAMED:] = [f"and {len(titles) - _MAX_NAMED} more"]
        if titles:
            self._reporter.notice(
                "after a restore these run on, but their output and exit status are lost:\n  "
                + "\n  ".join(titles)
            )


def _begin(directory: Path, is_new: bool, job_dir: Path, held: ExitStack) -> Path:
    checkpoint.check_place(directory)
    is_new, files = is_new or not directory.exists(), checkpoint.new_generation(directory)
    held.callback(checkpoint.discard, files, and_directory=is_new)
    # Another job that saves to the same directory must not take these files for old ones.
    held.enter_context(leases.claimed([Use(str(directory), files.name)], files.name, job_dir))
    return make_private(files, "Save to a place that can be private: guests hold the job's keys.")
