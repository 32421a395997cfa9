"""A batch job's output files."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from ..jobs.record import Job
from ..model.errors import UsageError, os_errors_as
from .manager import Handover

DEFAULT = "vclust-%j.out"


def expand(pattern: str, job_id: str, name: str | None) -> str:
    values = {"j": job_id, "x": name or "vclust", "%": "%"}
    return re.sub("%([jx%])", lambda match: values[match[1]], pattern)


def paths(patterns: Sequence[str], job: Job) -> list[str]:
    """The absolute paths of a job's outputs: one alone if stdout and stderr are the same."""
    return list(dict.fromkeys(os.path.abspath(expand(it, job.id, job.name)) for it in patterns))


def check(name: str, scripts: Sequence[str]) -> None:
    path = Path(name)
    if os.path.isdir(path):
        fault = "it is a directory"
    elif not os.path.isdir(path.parent):
        fault = f"there is no directory {path.parent}"
    elif not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        fault = "permission denied"
    elif os.path.isfile(path) and any(map(path.samefile, scripts)):
        fault = "it is the job's script"
    else:
        return
    raise UsageError(f"cannot write output to {name}: {fault}.", "Choose a file with -o or -e.")


def checked_patterns(handover: Handover, name: str | None) -> list[str]:
    """Check and return the pattern for a job's stdout, and for its stderr if that is named."""
    patterns = []
    if handover.is_batch:
        patterns.append(DEFAULT if handover.output is None else handover.output)
        patterns += [] if handover.error is None else [handover.error]
    for pattern in patterns:
        check(expand(pattern, "0", name), handover.scripts)
    return patterns


def literal(path: str) -> str:
    """The pattern for exactly that file."""
    return path.replace("%", "%%")


def create(path: str, appends: bool) -> BinaryIO:
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if appends else os.O_TRUNC)
    with os_errors_as(UsageError, f"cannot write output to {path}"):
        return open(os.open(path, flags, 0o666), "ab")


def own_files() -> list[str]:
    """The output files that a scheduler has opened for this process."""
    return list(dict.fromkeys(os.readlink(f"/proc/self/fd/{fd}") for fd in (1, 2)))
