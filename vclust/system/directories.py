"""The names of this host and user, and the directories that vclust uses."""

import os
import pwd
from pathlib import Path

from ..model.errors import UsageError, os_errors_as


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


def make_directory(path: Path) -> Path:
    """Make a directory, and any missing parent, for this user alone."""
    with os_errors_as(UsageError, f"cannot make the directory {path}"):
        if not path.parent.is_dir():
            make_directory(path.parent)
        path.mkdir(0o700, exist_ok=True)
    return path
