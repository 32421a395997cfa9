"""Debian 13's QEMU and virtiofsd, with which virtiofs is the first choice.

They are unpacked once, into the environment, and run through their own loader.
"""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

STORE = Path(sys.prefix, "debian13-qemu")
_MODULES = "/usr/lib/x86_64-linux-gnu/qemu"
_PROGRAMS = {
    "qemu-system-x86_64": (
        'usr/bin/qemu-system-x86_64" -L "$root/usr/share/qemu" -L "$root/usr/share/seabios'
    ),
    "virtiofsd": "usr/libexec/virtiofsd",
}
_WRAPPER = """#!/bin/sh
root={root}
libraries=$root/usr/lib/x86_64-linux-gnu
QEMU_MODULE_DIR=$libraries/qemu exec "$libraries/ld-linux-x86-64.so.2" \\
    --library-path "$libraries" "$root/{program}" "$@"
"""


def _mirror():
    ask = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Origin: Debian", "Label: Debian"]
    return subprocess.check_output(ask, text=True).split()[:1]


def _write_wrappers(directory, root):
    for name, program in _PROGRAMS.items():
        (directory / name).write_text(_WRAPPER.format(root=root, program=program))
        (directory / name).chmod(0o755)


def obtain():
    """Return the directory that has QEMU."""
    if platform.freedesktop_os_release().get("VERSION_CODENAME") == "trixie":
        return Path("/usr/bin")
    if not (STORE / "bin").exists():
        sys.stderr.write("unpacking Debian 13's QEMU and virtiofsd, which takes root\n")
        as_root = ["sudo"] * bool(os.getuid())
        subprocess.run([*as_root, "rm", "-rf", STORE / "root"], check=True)
        STORE.mkdir(exist_ok=True)
        options = ["--quiet", "--variant=extract", "--include=qemu-system-x86,virtiofsd"]
        argv = [*as_root, "mmdebstrap", *options, "trixie", STORE / "root", *_mirror()]
        subprocess.run(argv, stdin=subprocess.DEVNULL, umask=0o022, check=True)
        # For a module that it lacks, QEMU would take this machine's own, and abort.
        for module in Path(_MODULES).glob("*.so"):
            if not (own := STORE / "root" / module.relative_to("/")).exists():
                subprocess.run([*as_root, "touch", own], check=True)
        shutil.rmtree(STORE / "new", ignore_errors=True)
        (STORE / "new").mkdir()
        _write_wrappers(STORE / "new", STORE / "root")
        (STORE / "new").rename(STORE / "bin")
    return STORE / "bin"


def install_in(lab):
    """Copy them to where a lab's users can run them, and return the path of QEMU there."""
    if (found := obtain()) == Path("/usr/bin"):
        return found / "qemu-system-x86_64"
    place = Path("/opt/qemu")
    subprocess.run(["cp", "-a", STORE / "root", copy := f"{lab.root_of()}{place}"], check=True)
    _write_wrappers(Path(copy), place)
    return place / "qemu-system-x86_64"


def environment():
    """The variable that has vclust run them. It looks for virtiofsd beside QEMU."""
    return {"VCLUST_QEMU": str(obtain() / "qemu-system-x86_64")}
