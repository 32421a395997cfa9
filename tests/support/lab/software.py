"""What the lab needs from the network, made once outside it: a wheel, a kernel, packages."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[3]
STORE = Path(sys.prefix, "lab")
INSTALLATION = STORE / "vclust"
CACHE = STORE / "cache"
GRID = STORE / "grid"
# Installing Grid Engine would bring a mail server, and installing sshd would start one.
_UNPACKED = ("gridengine-master", "gridengine-exec", "gridengine-drmaa1.0", "openssh-server")
_SHIPPED = ("vclust", "schemas", "etc", "spank")
_MAKE_IMAGE = """
from vclust.config.settings import load_settings
from vclust.model.report import Reporter
from vclust.images.tiny.build import obtain_tiny
obtain_tiny(load_settings(), "", Reporter())
"""
_UNPACK = """
import pathlib, sys, tempfile
from vclust.model.report import Reporter
from vclust.programs.apt import Apt
with tempfile.TemporaryDirectory() as work:
    apt = Apt(pathlib.Path(work), Reporter())
    names = apt.with_needs(sys.argv[2:], "-oDir::State::status=/var/lib/dpkg/status")
    apt.unpack(apt.download(names), pathlib.Path(sys.argv[1]))
"""


def _digest():
    found = hashlib.sha256(sys.version.encode() + (CHECKOUT / "pyproject.toml").read_bytes())
    for path in sorted(path for top in _SHIPPED for path in (CHECKOUT / top).rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            found.update(bytes(path) + path.read_bytes())
    return found.hexdigest()


def prepare():
    stamp, digest = STORE / "stamp", _digest()
    if stamp.exists() and stamp.read_text() == digest:
        return
    sys.stderr.write("lab: installing vclust from a wheel, and making the tiny image\n")
    python = INSTALLATION / "bin/python"
    env = os.environ | {"XDG_CACHE_HOME": str(CACHE), "VCLUST_LOCAL_DIR": str(STORE / "local")}
    for argv in (
        *[[sys.executable, "-m", "venv", INSTALLATION]] * (not (INSTALLATION / "bin/pip").exists()),
        [python, "-m", "pip", "install", "-qq", "--use-pep517", f"{CHECKOUT}[drmaa]", "pytest"],
        [python, "-I", "-c", _MAKE_IMAGE],
    ):
        subprocess.run(argv, stdin=subprocess.DEVNULL, stdout=2, env=env, cwd="/", check=True)
    stamp.write_text(digest)


def unpack(name, packages):
    """Return a directory that holds those packages, with what they need and this machine lacks."""
    stamp = STORE / name / "stamp"
    if not stamp.exists() or stamp.read_text().split() != list(packages):
        sys.stderr.write(f"lab: unpacking {', '.join(packages)}\n")
        argv = [sys.executable, "-c", _UNPACK, STORE / name / "root", *packages]
        subprocess.run(argv, stdin=subprocess.DEVNULL, umask=0o022, check=True)
        stamp.write_text(" ".join(packages))
    return STORE / name / "root"


def unpack_grid():
    unpack(GRID.name, _UNPACKED)
