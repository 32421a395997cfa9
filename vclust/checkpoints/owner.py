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
    job_dir: str  # empty while the job is being submitted
    since: float = 0


def owner_of(directory: Path) -> Owner | None:
    refresh(directory)
    found = (re.fullmatch(NAME, path.name) for path in entries(directory))
    if not (number := max((int(it[1]) for it in found if it), default=0)):
        return None
    try:
        token, role, job_dir = os.readlink(link := _link(directory, number)).split(":", 2)
        return Owner(number, token, role == "saves", job_dir, link.lstat().st_mtime)
    except (OSError, ValueError):  # a copy of the directory may have made a file of it
        return Owner(number, "", False, "")


def take(
    directory: Path, last: Owner | None, token: str, saves: bool, job_dir: str = ""
) -> Owner | None:
    """Become the owner after `last`. Return None if another job has been quicker."""
    new = Owner(last.number + 1 if last else 1, token, saves, job_dir)
    try:
        _link(directory, new.number).symlink_to(_text(new))
    except FileExistsError:
        return None
    return new


def name_job(directory: Path, own: Owner, job_dir: Path) -> None:
    temporary = directory / f".manifest.json.{own.token}"
    temporary.symlink_to(_text(own._replace(job_dir=str(job_dir))))
    temporary.replace(_link(directory, own.number))


def give_up(directory: Path, own: Owner) -> None:
    """For a job that was never submitted."""
    _link(directory, own.number).unlink(missing_ok=True)


def _link(directory: Path, number: int) -> Path:
    return directory / f".owner-{number}"


def _text(owner: Owner) -> str:
    return f"{owner.token}:{'saves' if owner.saves else 'continues'}:{owner.job_dir}"
