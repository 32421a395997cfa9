"""For `admin init`: builds the SPANK plugin against the installed Slurm, and says where it goes."""

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from ...model.errors import UsageError, VclustError
from ...system import spawn
from ...system.package import shipped

PLUGIN = Path(sys.prefix, "lib/vclust/spank-vclust.so")
_FLAGS = ("-std=gnu11", "-O2", "-Wall", "-Wextra", "-Werror", "-fstack-protector-strong")


class Installation(NamedTuple):
    """The Slurm that this host has."""

    cluster: str
    plugstack: Path
    headers: Path
    is_configless: bool  # hosts get their files from the controller


def find_slurm() -> Installation:
    scontrol = shutil.which("scontrol")
    if not scontrol:
        raise UsageError(
            "there is no scontrol on PATH.", "Run this on a host of the Slurm cluster."
        )
    text = spawn.run([scontrol, "show", "config"]).decode(errors="replace")
    values = dict(re.findall(r"^(\w+) *= (.*)$", text, re.M))
    home = Path(values.get("SLURM_CONF", "/etc/slurm/slurm.conf")).parent
    named = values.get("PlugStackConfig", "(null)")
    plugstack = home / ("plugstack.conf" if named == "(null)" else named)
    headers = Path(scontrol).resolve().parents[1] / "include"
    is_configless = "enable_configless" in values.get("SlurmctldParameters", "").lower()
    return Installation(values["ClusterName"], plugstack, headers, is_configless)


def is_loaded() -> bool:
    """Whether Slurm's commands on this host load the plugin."""
    return b"--vm=" in spawn.run(["srun", "--help"])


def build(slurm: Installation) -> bytes:
    compiler = shutil.which("cc") or shutil.which("gcc")
    if not compiler or not (slurm.headers / "slurm/spank.h").exists():
        raise UsageError(
            f"the plugin needs a C compiler, and {slurm.headers}/slurm/spank.h.",
            "Install gcc, and libslurm-dev or slurm-devel.",
        )
    sources = sorted(map(str, shipped("spank").glob("*.c")))
    with tempfile.TemporaryDirectory(prefix="vclust-plugin-") as work:
        output = Path(work, PLUGIN.name)
        shared = ["-shared", "-fPIC", "-s", "-Wl,-z,relro"]
        # Naming /usr/include would change the order in which C's own headers are found.
        if slurm.headers != Path("/usr/include"):
            shared.append(f"-isystem{slurm.headers}")
        try:
            spawn.run([compiler, *_FLAGS, *shared, "-o", str(output), *sources])
        except VclustError as error:
            raise VclustError(f"cannot build the plugin: {error}") from None
        return output.read_bytes()


def plugstack_line(helper: str) -> str:
    """The plugin is optional, so that other jobs run as usual if it cannot be loaded."""
    return f"optional {PLUGIN} helper={helper}\n"


def plugstack_entry(slurm: Installation, helper: str, present: str) -> tuple[Path, str]:
    """The file that names the plugin, and its text. `present` is the text of plugstack.conf."""
    line = plugstack_line(helper)
    included = re.search(r"^\s*include\s+(\S+)/\*(\.conf)?\s*$", present, re.M)
    if included and PLUGIN.name not in present:
        directory = slurm.plugstack.parent / included[1]
        if os.path.isdir(directory):
            return directory / "vclust.conf", line
    others = [row for row in present.splitlines() if PLUGIN.name not in row.partition("#")[0]]
    return slurm.plugstack, "".join(f"{row}\n" for row in others) + line
