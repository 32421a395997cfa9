"""Debian roots with only Python, each built once and kept in the environment, and a user there."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from vclust.system.files import digest

from .accounts import CHECKOUT

_SCRIPT = Path(__file__).with_suffix(".sh")
_AS_ROOT = [] if os.getuid() == 0 else ["sudo"]
INSTALL = """python3 -m venv /var/tmp/venv; PATH=/var/tmp/venv/bin:$PATH
    pip install -qq --use-pep517 ./*.whl"""


def obtain(release, *options):
    """`options` are for mmdebstrap."""
    root = Path(sys.prefix, "bare", f"{release}-{digest(options, _SCRIPT.read_text())}")
    if not root.exists():
        root.parent.mkdir(0o700, exist_ok=True)  # it holds setuid programs that get no updates
        argv = [*_AS_ROOT, "sh", _SCRIPT, "make", root, release, *options]
        subprocess.run(argv, stdin=subprocess.DEVNULL, check=True)
    return root


def copy_checkout(target):
    shutil.copytree(CHECKOUT, target, ignore=shutil.ignore_patterns(".*", "__pycache__"))


def build_wheel(directory):
    argv = [sys.executable, "-m", "pip", "-qq", "wheel", "--no-deps", "-w", directory, CHECKOUT]
    subprocess.run(argv, check=True)


def run(root, home, script):
    """Run a script that must succeed, and return its stdout."""
    owner = os.getuid() or 4711
    subprocess.run(["chown", "-R", str(owner), home], check=True)
    argv = [*_AS_ROOT, "sh", _SCRIPT, "enter", root, home, "sh", "-exc", script]
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, f"{done.stdout[-3000:]}\n{done.stderr[-5000:]}"
    return done.stdout
