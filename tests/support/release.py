"""Release 0.1.0, installed once from the repository's history and kept in the environment."""

import subprocess
import sys
from pathlib import Path

from .accounts import CHECKOUT

COMMIT = "5ca5779"
PLACE = Path(sys.prefix, "release", COMMIT)
SOURCE, BIN = PLACE / "source", PLACE / "venv/bin"


def install():
    if (PLACE / "stamp").exists():
        return
    sys.stderr.write(f"installing commit {COMMIT}, to test the upgrade from it\n")
    SOURCE.mkdir(parents=True, exist_ok=True)
    git = ["git", "-c", f"safe.directory={CHECKOUT}", "-C", CHECKOUT]
    archive = subprocess.check_output([*git, "archive", COMMIT])
    subprocess.run(["tar", "-xC", SOURCE, "--no-same-permissions"], input=archive, check=True)
    pip = [sys.executable, "-m", "pip", "--python", BIN / "python", "install", "-qq"]
    for argv in (
        [sys.executable, "-m", "venv", "--without-pip", BIN.parent],
        [*pip, "--constraint", SOURCE / "constraints.txt", SOURCE],
    ):
        subprocess.run(argv, stdin=subprocess.DEVNULL, check=True)
    (PLACE / "stamp").touch()
