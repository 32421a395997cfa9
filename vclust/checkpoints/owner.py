"""Says which batch job a checkpoint's directory belongs to. It may be on NFS, so nothing locks.

Each owner is a symbolic link with the next number. Of two jobs that try at once, one makes it.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

from ..system.files import entries, refresh

NAME = r"\.owner-([0-9]{1,9})"


class Owner(NamedTuple):
    number: int
    token: str  # of the job's submission
    saves: bool  # else it only goes on with the work that is saved there
    job_dir: str


def owner_of(directory: Path) -> Owner | None:
    refresh(directory)
    found = (re.fullmatch(NAME, path.name) for path in entries(directory))
    if not (number := max((int(it[1]) for it in found if it), default=0)):
        return None
    try:
        token, role, job_dir = os.readlink(directory / f".owner-{number}").split(":", 2)
    except (OSError, ValueError):  # a copy of the directory may have made a file of it
        return Owner(number, "", False, "")
    return Owner(number, token, role == "saves", job_dir)


def take(directory: Path, last: Owner | None, token: str, saves: bool, job_dir: Path) -> bool:
    """Become the owner after `last`. Return False if another job has been quicker."""
    number, role = last.number + 1 if last else 1, "saves" if saves else "continues"
    try:
        (directory / f".owner-{number}").symlink_to(f"{token}:{role}:{job_dir}")
    except FileExistsError:
        return False
    return True
