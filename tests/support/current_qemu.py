"""Debian 13's QEMU and virtiofsd, with which virtiofs is the first choice.

They are fetched once, into the environment, as `doctor --fix` would on Debian 13.
"""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from vclust.model.report import Reporter
from vclust.programs import bundle
from vclust.programs.apt import Apt
from vclust.programs.catalogue import QEMU, VIRTIOFSD

from .accounts import CHECKOUT

STORE = Path(sys.prefix, "debian13-bundle")
_KEYS = "/usr/share/keyrings/debian-archive-keyring.gpg"


def _mirror():
    ask = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Origin: Debian", "Label: Debian"]
    return [*subprocess.check_output(ask, text=True).split(), "http://deb.debian.org/debian"][0]


def _fetch(work):
    (work / "sources.list").write_text(f"deb [signed-by={_KEYS}] {_mirror()} trixie main\n")
    (work / "sources.conf").write_text(
        f'Dir::Etc::SourceList "{work}/sources.list"; Dir::Etc::SourceParts "/dev/null";\n'
    )
    os.environ["APT_CONFIG"] = str(work / "sources.conf")
    apt, programs, new = Apt(work, Reporter()), [QEMU, VIRTIOFSD], STORE.with_suffix(".new")
    shutil.rmtree(new, ignore_errors=True)
    packages = apt.download_with_needs([*map(apt.package_of, programs)])
    apt.unpack(packages, new / "root", bundle.needed_by(programs))
    for program in programs:
        bundle.add_command(new, program)
    new.rename(STORE)


def obtain():
    """Return the directory that has QEMU."""
    if platform.freedesktop_os_release().get("VERSION_CODENAME") == "trixie":
        return Path("/usr/bin")
    if not STORE.exists():
        sys.stderr.write("fetching Debian 13's QEMU and virtiofsd\n")
        argv = [sys.executable, "-B", "-m", __name__]  # for an environment and a umask of its own
        subprocess.run(argv, stdin=subprocess.DEVNULL, cwd=CHECKOUT, umask=0o022, check=True)
    return STORE / "bin"


def install_in(lab):
    """Copy them to where a lab's users can run them, and return the path of QEMU there."""
    if (found := obtain()) == Path("/usr/bin"):
        return found / QEMU.name
    subprocess.run(["cp", "-a", STORE, lab.root_of() / "opt/qemu"], check=True)
    return Path("/opt/qemu/bin", QEMU.name)


def environment():
    """The variable that has vclust run them. It looks for virtiofsd beside QEMU."""
    return {"VCLUST_QEMU": str(obtain() / QEMU.name)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        _fetch(Path(directory))
