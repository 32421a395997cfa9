"""A checkpoint: a manifest, and the one directory of files that it names.

A new one is written beside the old, and takes its place when the manifest is renamed.
"""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, to_builtins

from ..images import blobs
from ..images.leases import ids_in_use
from ..model.errors import UsageError, VclustError
from ..model.request import Request
from ..system.codec import convert, encode
from ..system.debug_log import ignored
from ..system.directories import make_directory
from ..system.files import entries, fingerprint, refresh, remove_tree, sync
from ..system.records import read_fields, write_record
from ..vm.devices import Card
from ..vm.migration import FORMAT, FlatSavedVm
from ..vm.spec import SavedVm
from . import owner, packing
from .work import Work

MANIFEST = "manifest.json"
_FILES = r"files-[0-9a-f]{16}"
_MAX_MANIFEST = 256 << 20
_UNUSED = "unused"  # among a generation's files, until its guests have run any further


class Manifest(Struct):
    """A checkpoint's manifest. On disk it also has its format, and a checksum of these fields."""

    directory: str
    files: dict[str, int]  # their sizes
    request: Request
    vms: list[SavedVm]
    work: Work = Work()


class Checkpoint(NamedTuple):
    """A checkpoint as read. Its VMs have whole paths, and its work has names within `files`."""

    files: Path
    request: Request
    vms: list[SavedVm]
    work: Work

    @property
    def is_unused(self) -> bool:
        """Whether its cluster has stopped right there, so that a restore repeats nothing."""
        return (self.files / _UNUSED).exists()

    def note_use(self) -> None:
        with ignored(OSError):  # it may be read-only
            (self.files / _UNUSED).unlink()


def note_stop(files: Path) -> None:
    with ignored(OSError):  # a restore then warns of repeated work
        (files / _UNUSED).touch()


def check_place(directory: Path) -> None:
    if directory.exists() and not directory.is_dir():
        raise UsageError(f"{directory} is a file.", "A checkpoint is a directory.")
    ours = rf"{_FILES}|\.?manifest\.json(\.\w+)?|\.in-use"
    names = {path.name for path in entries(directory)}
    if any(re.fullmatch(owner.NAME, name) for name in names):
        return
    is_foreign = MANIFEST in names and not any(re.fullmatch(_FILES, name) for name in names)
    if is_foreign or (MANIFEST not in names and not all(re.fullmatch(ours, n) for n in names)):
        raise UsageError(
            f"{directory} has other files, and no checkpoint.", "Choose a new directory."
        )


def new_generation(directory: Path) -> Path:
    """Name a directory for new files. Claim it before it is made, or it is pruned."""
    return make_directory(directory) / f"files-{os.urandom(8).hex()}"


def others(files: Path) -> list[Path]:
    """The generations beside that one."""
    return [it for it in entries(files.parent) if re.fullmatch(_FILES, it.name) and it != files]


def commit(files: Path, request: Request, vms: Sequence[SavedVm], work: Work) -> int:
    """Make those files the checkpoint, and return its size in bytes."""
    refresh(files)
    names = (*(name for vm in vms for name in vm.files), *work.files)
    sizes = {name: (files / name).stat().st_size for name in names}
    content = json.loads(encode(Manifest(files.name, sizes, request, [*vms], work)))
    sync(files)
    write_record(
        files.with_name(MANIFEST), content | {"format": FORMAT, "sha256": _digest(content)}
    )
    sync(files.parent)
    prune(files.parent)
    return sum(sizes.values())


def prune(directory: Path) -> None:
    """Remove the generations that have been replaced, and that no job uses."""
    with ignored(OSError, VclustError):
        found, kept = entries(directory), ids_in_use(directory)  # read in this order
        latest = current(directory)
        if re.fullmatch(_FILES, latest):
            _remove_generations(found, {*kept, latest})


def remove(directory: Path) -> None:
    """Remove a checkpoint, but for the files that a job uses."""
    (directory / MANIFEST).unlink(missing_ok=True)
    _remove_generations(entries(directory), ids_in_use(directory))


def _remove_generations(found: list[Path], kept: set[str]) -> None:
    for path in found:
        if re.fullmatch(_FILES, path.name) and path.name not in kept:
            remove_tree(path)


def discard(files: Path, and_directory: bool = False) -> None:
    """Remove new files, unless they are the checkpoint by now. Only an empty directory goes."""
    with ignored(OSError, VclustError):
        if current(files.parent) != files.name:
            remove_tree(files)
            if and_directory:
                for path in (*files.parent.glob(".in-use"), files.parent):
                    path.rmdir()


def current(directory: Path) -> str:
    """The name of the generation that is the checkpoint now."""
    refresh(directory)
    with ignored(FileNotFoundError, NotADirectoryError, ValueError):
        return str(read_fields(directory / MANIFEST, FORMAT)[1].get("directory"))
    return ""


def load(directory: Path, reads_all: bool = True) -> Checkpoint:
    """Read and verify a checkpoint. If it is replaced meanwhile, read the new one.

    Without `reads_all`, it is left to the caller to `verify` the content of the VMs' files.
    """
    while True:
        generation = _generation(directory)
        try:
            return _load(directory, reads_all)
        except (UsageError, FileNotFoundError):
            if _generation(directory) == generation:
                raise


def _generation(directory: Path) -> list[int] | None:
    refresh(directory)
    with ignored(OSError):
        return fingerprint(directory / MANIFEST)
    return None


def _load(directory: Path, reads_all: bool) -> Checkpoint:
    path = directory / MANIFEST
    if not path.is_file():
        raise UsageError(f"{directory} is not a checkpoint: it has no {MANIFEST}.")
    try:
        manifest = _read_manifest(path)
        files = directory / manifest.directory
        vms = [vm.found_in(files) for vm in manifest.vms]
    except (ValueError, RecursionError):
        raise _damaged(directory, f"{MANIFEST} is not as it was written") from None
    except (OSError, VclustError) as error:
        raise UsageError(f"cannot read the checkpoint {directory}: {error}") from None
    for name, size in manifest.files.items():
        if not (files / name).is_file() or (files / name).stat().st_size != size:
            raise _damaged(directory, f"{files.name}/{name} is missing, or has another size")
    verify([files / name for name in (manifest.files if reads_all else manifest.work.files)])
    return Checkpoint(files, manifest.request, vms, manifest.work)


def _read_manifest(path: Path) -> Manifest:
    """Raise ValueError unless it is whole, and names only files of its own directory."""
    if path.stat().st_size > _MAX_MANIFEST:
        raise ValueError
    number, content = read_fields(path, FORMAT)
    if content.pop("sha256", None) != _digest(content):
        raise ValueError
    if number < FORMAT:
        vms = convert(content.get("vms"), list[FlatSavedVm])
        content["vms"] = to_builtins([vm.migrated() for vm in vms])
    found = convert(content, Manifest)
    if not (
        re.fullmatch(_FILES, found.directory)
        and all(re.fullmatch(blobs.NAME, name) for name in found.files)
        and all({*vm.files} <= found.files.keys() and vm.spec.all(Card) for vm in found.vms)
        and {*found.work.files} <= found.files.keys()
        and len(found.work.ranks) in (0, len(found.vms))
        and [vm.spec.name for vm in found.vms] == [it.name for it in found.request.templates()]
    ):
        raise ValueError
    return found


def verify(paths: Sequence[Path]) -> None:
    """Raise UsageError unless each of these files of a checkpoint has its checksum."""
    pool = ThreadPoolExecutor(4)
    try:
        for path, found in zip(paths, pool.map(packing.checksum, paths), strict=True):
            if not path.name.startswith(found):
                raise _damaged(path.parents[1], f"{path.parent.name}/{path.name} has changed")
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _damaged(directory: Path, fault: str) -> UsageError:
    return UsageError(f"the checkpoint {directory} is damaged: {fault}.")


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
