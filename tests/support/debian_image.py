"""Full Debian images, each built once and kept in the environment."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

_SCRIPT = Path(__file__).with_suffix(".sh")


def obtain(kind="plain"):
    """The image of that kind. Only slow tests may ask for `rhel-like`."""
    key = hashlib.sha256(_SCRIPT.read_bytes()).hexdigest()[:12]
    path = Path(sys.prefix, "debian", f"{key}-{kind}.qcow2")
    path.parent.mkdir(exist_ok=True)
    if not path.exists():
        sys.stderr.write("building a Debian image with mmdebstrap, which takes root\n")
        for older in set(path.parent.glob("*.qcow2")) - set(path.parent.glob(f"{key}-*")):
            older.unlink()
        argv = [*["sudo"] * bool(os.getuid()), "sh", _SCRIPT, path, kind]
        subprocess.run(argv, stdin=subprocess.DEVNULL, check=True)
    return path
