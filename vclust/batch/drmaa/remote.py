"""Running this package's programs on a host that has none of this process's environment."""

import os
from pathlib import Path
from urllib.parse import quote, unquote

from ...jobs.directory import JobDirectory
from ...system import spawn

_FOR_PYTHON = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE")


def command(module: str, job_dir: str) -> list[str]:
    """The command that runs a module. That reads its first argument with `directory_in`."""
    variables = [f"{key}={os.environ[key]}" for key in _FOR_PYTHON if key in os.environ]
    prefix = ["/usr/bin/env", *variables] if variables else []
    # Encoded, since the login shells and schedulers on its way each have their own quoting.
    return [*prefix, *spawn.module(f"{__package__}.{module}"), quote(os.fsencode(job_dir))]


def directory_in(argument: str) -> JobDirectory:
    return JobDirectory(Path(unquote(argument, errors="surrogateescape")))


def agent_variables() -> dict[str, str]:
    """The variables with which node agents find their launcher's programs and settings."""
    wanted = ["PATH", "HOME", "LANG", "LC_ALL"]
    wanted += [f"XDG_{kind}_HOME" for kind in ("CONFIG", "CACHE", "DATA", "STATE")]
    return {name: os.environ[name] for name in wanted if name in os.environ}
