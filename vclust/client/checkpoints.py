"""Resetting VMs, saving one as an image, and saving a cluster as a checkpoint."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..checkpoints import owner, store
from ..images import blobs, disks
from ..images.repository import MAX_LAYERS, Content, Images, Revision, destination
from ..jobs import launcher_link
from ..model.definition import vm_name
from ..model.errors import UsageError
from ..protocol import calls
from ..protocol.blocking import Connection
from ..system.debug_log import ignored
from ..system.directories import make_directory
from .launcher_calls import LauncherClient


class Machines(LauncherClient):
    """What can be done to a job's VMs from outside."""

    def reset(self, ranks: Sequence[int]) -> None:
        self._ask_showing(calls.Reset([*ranks]))

    def save(self, rank: int, name: str | None) -> Revision:
        """Save a VM's disk as an image, by default as a new revision of its own."""
        is_site, name = (None, None) if name is None else destination(name)
        if is_site:
            raise UsageError(
                "a VM is saved to your own repository.", "An admin can export it, and import that."
            )
        if name == "tiny":
            raise UsageError("tiny is built in.", "Save it under another name.")
        repository, vm = Images(self._jobs.settings).own, vm_name(rank)
        with repository.staging() as staged:
            disk = self.copy_disk(rank, staged, repository.directories())
            if not disk.was_frozen:
                self._reporter.notice(f"{vm} has no agent, so its disk is saved as after a crash")
            layers = disk.layers
            if len(layers) > MAX_LAYERS:
                layers = [self._merge([staged / layer for layer in layers])]
            note = f"saved from {vm} of job {self.job.id}, which ran {disk.image}"
            content = Content(disk.size, (*layers,), container=disk.container)
            return repository.publish(staged, name or disk.image, note, content)

    def copy_disk(self, rank: int, directory: Path, near: Sequence[Path]) -> calls.SavedDisk:
        """Put a VM's layers in the directory, as links to those in `near` where they are equal."""
        (disk,) = self._ask_showing(calls.SaveDisk([rank], str(directory), [*map(str, near)]))
        return disk

    def _merge(self, layers: list[Path]) -> str:
        with self._reporter.working():
            whole = disks.merge(self._jobs.settings, layers, layers[0].parent, self._reporter)
            for layer in layers:
                layer.unlink(missing_ok=True)
            return blobs.seal_disk(whole, "its disk", self._reporter)


class Checkpoints(LauncherClient):
    def make(self, place: str, goes_on: bool, on_saved: Callable[[calls.Saved], None]) -> None:
        """Save the cluster. `on_saved` is called before the job ends or goes on."""
        job, directory = self.job, Path(os.path.abspath(place))
        if not place:
            raise UsageError("the checkpoint's directory has no name.")
        store.check_place(directory)
        self._check_owner(directory)
        is_new, is_saved, is_inside = not directory.exists(), False, self._jobs.is_within(job)

        def on_update(update: calls.News | calls.Saved) -> None:
            nonlocal is_saved
            if isinstance(update, calls.Saved):
                is_saved = True
                on_saved(update)
                self._link.note(calls.Heard())
            else:
                launcher_link.report(update, self._reporter)

        witness = make_directory(directory) / f".{store.MANIFEST}.{os.urandom(8).hex()}"
        try:
            witness.touch(0o600)
            with self._reporter.working():
                self.ask(calls.Checkpoint(str(witness), is_new, goes_on, is_inside), on_update)
        except UsageError:
            if goes_on or not is_saved or not self.job.state.ended:  # else it has only ended first
                raise
        finally:
            witness.unlink(missing_ok=True)
            if is_new and not is_saved:
                with ignored(OSError):
                    directory.rmdir()
        if not goes_on and not is_inside:
            self._jobs.await_release(job)

    def _check_owner(self, directory: Path) -> None:
        """Refuse a directory in which another job saves itself, or has its work."""
        from .allocation.succession import check_free, job_in

        if (found := owner.owner_of(directory)) and found.saves:
            other = job_in(self._jobs, found.job_dir)
            if not other or other.cluster != self.job.cluster:
                check_free(self._jobs, directory, found)

    @contextmanager
    def _connected(self) -> Iterator[Connection]:
        """After Ctrl-C, this waits for the launcher to undo what it has begun."""
        with super()._connected() as self._link:
            try:
                yield self._link
            except KeyboardInterrupt:
                self._link.cancel()
                raise
