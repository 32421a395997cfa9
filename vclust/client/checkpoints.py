"""Resetting VMs, saving one as an image, and saving a cluster as a checkpoint."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

from ..config.settings import Settings
from ..images import blobs, disks, leases
from ..images.repository import Images, Revision, check_name
from ..jobs.record import Job
from ..model.definition import vm_name
from ..model.errors import UsageError, VclustError
from ..model.report import Reporter
from ..model.request import Use
from ..system.debug_log import ignored
from ..system.directories import make_directory
from ..vm import checkpoint
from ..vm.spec import SavedVm
from .calls import Calls
from .jobs import Jobs

MAX_LAYERS = 16  # a read may have to try each


def reset(job: Job, ranks: Sequence[int], reporter: Reporter) -> None:
    with closing(Calls(job, ranks, reporter)) as calls:
        calls.ask("reset", "resetting")


def save(settings: Settings, job: Job, rank: int, name: str | None, reporter: Reporter) -> Revision:
    """By default as a new revision of the VM's own image."""
    if name is not None:
        check_name(name)
    if name == "tiny":
        raise UsageError("tiny is built in.", "Save it under another name.")
    repository = Images(settings).own
    near = [str(path) for other in repository.names() for path in repository.revisions_of(other)]
    with repository.staging() as staged:
        with closing(Calls(job, [rank], reporter)) as calls:
            (disk,) = calls.ask("save", f"saving {vm_name(rank)}", directory=str(staged), near=near)
        if not disk["was_frozen"]:
            reporter.notice(f"{vm_name(rank)} has no agent, so its disk is saved as after a crash")
        layers = disk["layers"]
        if len(layers) > MAX_LAYERS:
            layers = [_merge(settings, [staged / layer for layer in layers], reporter)]
        note = f"saved from {vm_name(rank)} of job {job.id}, which ran {disk['image']}"
        return repository.publish(
            staged, name or disk["image"], note, size=disk["size"], layers=layers
        )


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
    """`on_saved` gets its size in bytes, before the cluster ends or goes on."""
    directory, is_inside = Path(os.path.abspath(place)), jobs.is_within(job)
    if not place:
        raise UsageError("the checkpoint's directory has no name.")
    checkpoint.check_place(directory)
    is_new, files = not directory.exists(), checkpoint.new_generation(directory)
    # Another job that saves to the same directory must not take these files for old ones.
    claim = leases.claimed([Use(str(directory), files.name)], files.name, jobs.directory(job).path)
    try:
        with claim, closing(Calls(job, range(job.vm_count), reporter)) as calls:
            make_directory(files)
            _name_commands(calls.ask("check", "checking", directory=str(files)), reporter)
            size, vms = _write(calls, files)
            reporter.progress(None)
            if goes_on and any(vm.design.drives for vm in vms):
                reporter.notice("it can be restored only until a persistent drive is written to")
            on_saved(size)
            if goes_on:
                for error_text in chain(*calls.ask("continue", "resuming")):
                    reporter.notice(error_text)
            else:
                with ignored(VclustError):  # the job's end may be quicker than the answer
                    calls.ask("retire", "ending")
    finally:
        checkpoint.discard(files, and_directory=is_new)
    if not goes_on and not is_inside:
        jobs.await_release(job)


def _name_commands(answers: list[dict[str, Any]], reporter: Reporter) -> None:
    named = [title for answer in answers for title in answer["commands"]][:20]
    if others := sum(answer["count"] for answer in answers) - len(named):
        named.append(f"and {others} more")
    if named:
        reporter.notice(
            "after a restore these run on, but their output and exit status are lost:\n  "
            + "\n  ".join(named)
        )


def _write(calls: Calls, files: Path) -> tuple[int, list[SavedVm]]:
    try:
        request = calls.ask("prepare", "unmounting")[0]
        calls.ask("pause", "pausing")
        found = calls.ask("write", "saving", directory=str(files))
        calls.ask("seal", "saving")
        vms = list(map(SavedVm.from_json, chain(*found)))
        return checkpoint.commit(files, request, vms), vms
    except (VclustError, OSError):
        with ignored(VclustError):
            calls.ask("continue", "resuming")
        raise
