"""Programs from conda-forge, each in a directory of its own within the virtual environment."""

import shutil
import subprocess
import sys
from pathlib import Path


def store(program):
    return Path(sys.prefix, program)


def install(program, version=""):
    """The path of a program whose package has its name. It is installed once."""
    if not (store(program) / "done").exists():
        sys.stderr.write(f"installing {program} from conda-forge\n")
        conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        assert conda, f"the tests need micromamba or conda, to install {program}"
        argv = [conda, "create", "-qy", "-p", store(program), "--override-channels"]
        argv += ["-c", "conda-forge", program + version]
        subprocess.run(argv, stdout=subprocess.DEVNULL, check=True)
        (store(program) / "done").touch()
    return str(store(program) / "bin" / program)
