"""Records that a job uses something, on storage that may be shared and may have no locks.

A record names its job's directory, and counts until that says that the job has ended.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct

from ..jobs.directory import JobDirectory
from ..model.errors import VclustError
from ..model.request import Use
from ..system.debug_log import ignored
from ..system.directories import make_directory
from ..system.files import entries, refresh
from ..system.records import read_record, write_record

DIRECTORY = ".in-use"
_SUBMISSION_SECONDS = 3600  # in which a job has a directory, and no record yet


class Lease(Struct, omit_defaults=True):
    job_dir: str  # empty for another user's, which cannot be read
    ids: tuple[str, ...] = ()  # of revisions, entries of a cache, or generations of a checkpoint
    holder: str = ""  # on a persistent drive: the VM and its job
    mmp: str = ""


def live_records(directory: Path) -> Iterator[tuple[Path, Lease]]:
    """The leases of jobs that have not ended, and of other users. The rest are removed."""
    refresh(directory)
    for path in entries(directory):
        if path.name.startswith("."):
            continue
        try:
            record = read_record(path, Lease)
            is_live = record and _is_live(Path(record.job_dir))
        except OSError:
            yield path, Lease("")
        else:
            if record and is_live:
                yield path, record
            else:
                with ignored(OSError):
                    path.unlink()


def _is_live(job_dir: Path) -> bool:
    job = JobDirectory(job_dir).read()
    if job:
        return not job.state.ended
    return job_dir.exists() and time.time() - job_dir.stat().st_mtime < _SUBMISSION_SECONDS


def claim(uses: Iterable[Use], name: str, job_dir: Path) -> list[Path]:
    """Write a job's leases, and return their paths. A home that is read-only gets none."""
    homes: dict[Path, set[str]] = {}
    for home, revision in uses:
        homes.setdefault(Path(home, DIRECTORY, name), set()).add(revision)
    for path, ids in homes.items():
        with ignored(VclustError, OSError):
            if path.parents[1].is_dir():
                make_directory(path.parent)
                write_record(path, Lease(str(job_dir), tuple(sorted(ids))), durable=False)
    return list(homes)


@contextmanager
def claimed(uses: Iterable[Use], name: str, job_dir: Path) -> Iterator[None]:
    records = claim(uses, name, job_dir)
    try:
        yield
    finally:
        for path in records:
            with ignored(OSError):
                path.unlink()


def ids_in_use(home: Path) -> set[str]:
    return {it for _, record in live_records(home / DIRECTORY) for it in record.ids}
