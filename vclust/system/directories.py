"""Where vclust keeps things, and whose they are."""

import os
import pwd
import stat
from pathlib import Path

from ..model.errors import UsageError

PACKAGE = Path(__file__).parents[1]


def host_name() -> str:
    return os.uname().nodename


def user_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"uid{os.getuid()}"


def xdg(variable: str, fallback: str) -> Path:
    value = os.environ.get(variable, "")
    if os.path.isabs(value):
        return Path(value, "vclust")
    home = os.path.expanduser("~")
    if not os.path.isabs(home):
        raise UsageError("there is no home directory.", f"Set HOME or {variable}.")
    return Path(home, fallback, "vclust")


def shipped(name: str) -> Path:
    """A file of `schemas/`, `etc/` or `spank/`, in a wheel or in a checkout."""
    installed = PACKAGE / "data"
    return (installed if installed.is_dir() else PACKAGE.parent) / name


def make_directory(path: Path) -> Path:
    """Make it, and any missing parent, for this user alone."""
    try:
        if not path.parent.is_dir():
            make_directory(path.parent)
        path.mkdir(0o700, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the directory {path}: {error.strerror}.") from None
    return path


def check_private(path: Path) -> None:
    """Refuse a directory that another user could read, or could have put there."""
    found = path.lstat()
    if not stat.S_ISDIR(found.st_mode):
        fault = "is a link or a file, not a directory"
    elif found.st_uid != os.getuid():
        fault = f"belongs to uid {found.st_uid}, not to you"
    elif found.st_mode & 0o077:
        fault = f"has mode {stat.S_IMODE(found.st_mode):o}, where it must have 700"
    else:
        return
    raise UsageError(
        f"{path} {fault}.", "Remove it, or choose another place with VCLUST_LOCAL_DIR."
    )
