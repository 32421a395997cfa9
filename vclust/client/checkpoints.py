"""Resetting VMs, saving one as an image, and saving a cluster as a checkpoint."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from ..config.settings import Settings
from ..images import blobs, disks
from ..images.repository import Images, Revision, check_name
from ..jobs import launcher_link
from ..jobs.record import Job
from ..model.definition import vm_name
from ..model.errors import UsageError
from ..model.report import Reporter
from ..protocol import calls
from ..protocol.blocking import Connection
from ..system.debug_log import ignored
from ..system.directories import make_directory
from ..vm import checkpoint
from .jobs import Jobs
from .launcher_calls import JobEnded, ask, ask_ranks

MAX_LAYERS = 16  # a read may have to try each


def reset(jobs: Jobs, job: Job, ranks: Sequence[int], reporter: Reporter) -> None:
    ask_ranks(jobs, job, calls.Reset([*ranks]), reporter)


def save(jobs: Jobs, job: Job, rank: int, name: str | None, reporter: Reporter) -> Revision:
    """Save a VM's disk as an image, by default as a new revision of its own."""
    if name is not None:
        check_name(name)
    if name == "tiny":
        raise UsageError("tiny is built in.", "Save it under another name.")
    repository = Images(jobs.settings).own
    near = [str(path) for other in repository.names() for path in repository.revisions_of(other)]
    with repository.staging() as staged:
        (disk,) = ask_ranks(jobs, job, calls.SaveDisk([rank], str(staged), near), reporter)
        if not disk.was_frozen:
            reporter.notice(f"{vm_name(rank)} has no agent, so its disk is saved as after a crash")
        layers = disk.layers
        if len(layers) > MAX_LAYERS:
            layers = [_merge(jobs.settings, [staged / layer for layer in layers], reporter)]
        note = f"saved from {vm_name(rank)} of job {job.id}, which ran {disk.image}"
        return repository.publish(staged, name or disk.image, note, size=disk.size, layers=layers)


def _merge(settings: Settings, layers: list[Path], reporter: Reporter) -> str:
    whole = layers[0].with_name("whole")
    with reporter.working():
        disks.convert(
            disks.find_qemu_img(settings),
            disks.chain(list(map(str, layers))),
            whole,
            "qcow2",
            lambda done: reporter.progress(f"merging its layers: {done}"),
        )
    for layer in layers:
        layer.unlink(missing_ok=True)
    return blobs.seal(whole, "qcow2")


def make_checkpoint(
    jobs: Jobs,
    job: Job,
    place: str,
    goes_on: bool,
    reporter: Reporter,
    on_saved: Callable[[int], None],
) -> None:
    """Save the cluster. `on_saved` gets the size in bytes, before the job ends or goes on."""
    directory, is_inside = Path(os.path.abspath(place)), jobs.is_within(job)
    if not place:
        raise UsageError("the checkpoint's directory has no name.")
    checkpoint.check_place(directory)
    is_new, is_saved, links = not directory.exists(), False, list[Connection]()

    @contextmanager
    def connected() -> Iterator[Connection]:
        with closing(launcher_link.connect(job)) as link:
            links.append(link)
            try:
                yield link
            except KeyboardInterrupt:
                link.cancel()
                raise

    def on_update(update: calls.News | calls.Saved) -> None:
        nonlocal is_saved
        if isinstance(update, calls.Saved):
            is_saved = True
            on_saved(update.size)
            links[-1].note(calls.Heard())
        else:
            launcher_link.report(update, reporter)

    witness = make_directory(directory) / f".{checkpoint.MANIFEST}.{os.urandom(8).hex()}"
    try:
        witness.touch(0o600)
        with reporter.working():
            ask(jobs, job, calls.Checkpoint(str(witness), is_new, goes_on), on_update, connected)
    except JobEnded:
        if goes_on or not is_saved:  # else its end has only been quicker than the answer
            raise
    finally:
        witness.unlink(missing_ok=True)
        if is_new and not is_saved:
            with ignored(OSError):
                directory.rmdir()
    if not goes_on and not is_inside:
        jobs.await_release(job)
