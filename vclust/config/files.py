"""Where a site's configuration files are, and the reading of one, or of a password."""

import os
import stat
from collections.abc import Callable
from pathlib import Path

from ..model.errors import UsageError, os_errors_as

SITE_DIR = Path("/etc/vclust")
MAX_FILE_SIZE = 256 << 10
TRUE = ("true", "True", "TRUE", "yes", "Yes", "YES", "y", "Y", "on", "On", "ON", "1")

# A setting as it is written: values stay text, since YAML would read 010 as 8, and 1:30 as 90.
Text = str | list[str]
# Gets a field and its text, which has passed the schema. Returns its value, or raises UsageError.
Read = Callable[[str, str], object]


def absolute_path(value: str) -> str:
    path = os.path.expanduser(value) if "\0" not in value else ""
    if not os.path.isabs(path):
        raise UsageError(f"{value[:80]!r} is not an absolute path.")
    return path


def read_text(path: Path) -> bytes | None:
    with os_errors_as(UsageError, f"cannot read {path}"):
        try:
            with path.open("rb") as file:
                text = file.read(MAX_FILE_SIZE + 1)
        except (FileNotFoundError, NotADirectoryError):
            return None
    if len(text) > MAX_FILE_SIZE:
        raise UsageError(f"{path} is past the limit of {MAX_FILE_SIZE >> 10} KiB.")
    return text


def read_secret(path: Path) -> str | None:
    """Read a password, or None if there is none. Refuse one that others could have read."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            found = os.fstat(file.fileno())
            text = file.read(4096) if stat.S_ISREG(found.st_mode) else b""
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    if found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise UsageError(
            f"{path} holds a password, so it must be yours with mode 600, and it has uid "
            f"{found.st_uid} and mode {stat.S_IMODE(found.st_mode):o}.",
            f"Run: chmod 600 {path}",
        )
    return text.decode("utf-8-sig", errors="replace").strip("\r\n") or None
