"""A full Debian image, built once and kept in the environment."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

_SCRIPT = Path(__file__).with_suffix(".sh")


def obtain():
    key = hashlib.sha256(_SCRIPT.read_bytes()).hexdigest()[:12]
    path = Path(sys.prefix, "debian", f"{key}.qcow2")
    path.parent.mkdir(exist_ok=True)
    if not path.exists():
        sys.stderr.write("building a Debian image with mmdebstrap, which takes root\n")
        for older in path.parent.glob("*.qcow2"):
            older.unlink()
        argv = [*["sudo"] * bool(os.getuid()), "sh", _SCRIPT, path]
        subprocess.run(argv, stdin=subprocess.DEVNULL, check=True)
    return path
