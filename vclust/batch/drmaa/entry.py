"""A submitted job's first process: it takes on its submitter's environment, and is the launcher."""

import os
import sys

from ...model.errors import VclustError
from ...system import spawn
from ...system.files import await_shared
from .remote import directory_in

# The scheduler has defaults for these. Whatever else it sets describes the job.
_SUBMITTERS = ("PATH", "HOME", "SHELL", "LANG", "TERM", "TZ", "PWD", "LD_LIBRARY_PATH")


def main() -> None:
    directory = directory_in(sys.argv[1])
    await_shared(path := directory.environment.path)
    if (saved := directory.environment.read()) is None:
        sys.stderr.write(
            f"vclust: {path} is not there. Either this host does not share that "
            "storage, or the job has been started before.\n"
        )
        sys.exit(VclustError.status)
    path.unlink(missing_ok=True)
    env = saved | dict(os.environ) | {name: saved[name] for name in _SUBMITTERS if name in saved}
    argv = [*spawn.module("vclust.launcher"), "drmaa", str(directory.path)]
    os.execve(argv[0], argv, env)


if __name__ == "__main__":
    main()
