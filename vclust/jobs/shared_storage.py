"""The check that a place which a client has named is on storage that a job's host shares."""

from pathlib import Path

from ..model.errors import UsageError
from ..system.files import await_shared

CHOOSE_ANOTHER = "Choose a place that is."


def check_shared(path: Path, host: str, hint: str = CHOOSE_ANOTHER) -> None:
    """Wait until a file that another host has made shows on this `host`. This blocks."""
    if not await_shared(path):
        raise UsageError(f"{path.parent} is not on storage that {host} shares.", hint)
