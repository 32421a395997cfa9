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
from typing import Any

from ..images import blobs
from ..images.leases import ids_in_use
from ..model.errors import UsageError, VclustError
from ..model.request import Request
from ..system.codec import convert
from ..system.debug_log import ignored
from ..system.directories import make_directory
from ..system.files import entries, fingerprint, refresh, remove_tree, sync
from ..system.records import read_record, write_record
from .spec import SavedVm

MANIFEST = "manifest.json"
_FILES = r"files-[0-9a-f]{16}"
_MAX_MANIFEST = 256 << 20


def check_place(directory: Path) -> None:
    if directory.exists() and not directory.is_dir():
        raise UsageError(f"{directory} is a file.", "A checkpoint is a directory.")
    ours = rf"{_FILES}|\.?manifest\.json(\.\w+)?|\.in-use"
    names = {path.name for path in entries(directory)}
    is_foreign = MANIFEST in names and not any(re.fullmatch(_FILES, name) for name in names)
    if is_foreign or (MANIFEST not in names and not all(re.fullmatch(ours, n) for n in names)):
        raise UsageError(
            f"{directory} has other files, and no checkpoint.", "Choose a new directory."
        )


def new_generation(directory: Path) -> Path:
    """Where the files are to go. Claim it before it is made, or it is taken for an old one."""
    return make_directory(directory) / f"files-{os.urandom(8).hex()}"


def commit(files: Path, request: dict[str, Any], vms: Sequence[SavedVm]) -> int:
    """Return its size in bytes."""
    refresh(files)
    sizes = {name: (files / name).stat().st_size for vm in vms for name in vm.files}
    saved = [vm.to_json() for vm in vms]
    content = {"directory": files.name, "files": sizes, "request": request, "vms": saved}
    sync(files)
    write_record(files.with_name(MANIFEST), content | {"sha256": _digest(content)})
    sync(files.parent)
    prune(files.parent)
    return sum(sizes.values())


def prune(directory: Path) -> None:
    """Remove the generations that have been replaced, and that no job uses."""
    with ignored(OSError, VclustError):
        found, kept = entries(directory), ids_in_use(directory)  # read in this order
        latest = current(directory)
        for path in found if re.fullmatch(_FILES, latest) else ():
            if re.fullmatch(_FILES, path.name) and path.name not in {*kept, latest}:
                remove_tree(path)


def discard(files: Path, and_directory: bool = False) -> None:
    """Unless it has become the checkpoint. The directory goes only if it is empty."""
    with ignored(OSError, VclustError):
        if current(files.parent) != files.name:
            remove_tree(files)
            if and_directory:
                for path in (*files.parent.glob(".in-use"), files.parent):
                    path.rmdir()


def current(directory: Path) -> str:
    """The name of the generation that is the checkpoint now."""
    refresh(directory)
    return str((read_record(directory / MANIFEST) or {}).get("directory"))


def load(directory: Path) -> tuple[Request, list[SavedVm]]:
    """Read every byte of it. If it is replaced meanwhile, read the new one."""
    while True:
        generation = _generation(directory)
        try:
            return _load(directory)
        except (UsageError, FileNotFoundError):
            if _generation(directory) == generation:
                raise


def _generation(directory: Path) -> list[int] | None:
    refresh(directory)
    with ignored(OSError):
        return fingerprint(directory / MANIFEST)
    return None


def _load(directory: Path) -> tuple[Request, list[SavedVm]]:
    path = directory / MANIFEST
    if not path.is_file():
        raise UsageError(f"{directory} is not a checkpoint: it has no {MANIFEST}.")
    try:
        content = read_record(path) if path.stat().st_size <= _MAX_MANIFEST else None
        if not content or content.pop("sha256") != _digest(content):
            raise ValueError
        vms, sizes = [SavedVm.from_json(vm) for vm in content["vms"]], content["files"]
        request = convert(content["request"], Request)
        names = {name for vm in vms for name in vm.files}
        is_sound = re.fullmatch(_FILES, content["directory"]) and names == sizes.keys()
        if not is_sound or not all(re.fullmatch(blobs.NAME, name) for name in names):
            raise ValueError
        if [vm.design.name for vm in vms] != [t.name for t in request.templates()]:
            raise ValueError
        files = directory / content["directory"]
        found = [vm.found_in(files) for vm in vms]
        if not all(Path(path).parent == files for vm in found for path in vm.files):
            raise ValueError
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise _damaged(directory, f"{MANIFEST} is not as it was written") from None
    except (OSError, VclustError) as error:
        raise UsageError(f"cannot read the checkpoint {directory}: {error}") from None
    _verify(files, sizes)
    return request, found


def _verify(files: Path, sizes: dict[str, int]) -> None:
    for name, size in sizes.items():
        if not (files / name).is_file() or (files / name).stat().st_size != size:
            raise _damaged(files.parent, f"{files.name}/{name} is missing, or has another size")
    pool = ThreadPoolExecutor(4)
    try:
        sums = pool.map(blobs.checksum, (files / name for name in sizes))
        for name, found in zip(sizes, sums, strict=True):
            if not name.startswith(found):
                raise _damaged(files.parent, f"{files.name}/{name} has changed")
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _damaged(directory: Path, fault: str) -> UsageError:
    return UsageError(f"the checkpoint {directory} is damaged: {fault}.")


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
