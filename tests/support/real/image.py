"""The hosts' Debian 13 image, built once and kept in the environment."""

import hashlib
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[3]
STORE = Path(sys.prefix, "real")
_SCRIPT = Path(__file__).with_suffix(".sh")


def obtain():
    """The image's directory. It outlasts changes to vclust, but not to its dependencies."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    recipe = repr((_SCRIPT.read_text(), project["dependencies"], project["scripts"]))
    path = STORE / hashlib.sha256(recipe.encode()).hexdigest()[:12]
    if not path.exists():
        sys.stderr.write("lab: building a Debian 13 image; this happens once\n")
        if STORE.exists():
            shutil.rmtree(STORE)
        STORE.mkdir()
        subprocess.run(["sh", _SCRIPT, path, CHECKOUT], stdin=subprocess.DEVNULL, check=True)
    return path
