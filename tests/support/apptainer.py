"""Apptainer, from conda-forge or the machine, for making real SIF files."""

import os
import shutil
import subprocess
from pathlib import Path

from . import conda

STORE = conda.store("apptainer")


def obtain():
    return shutil.which("apptainer") or conda.install("apptainer")


def as_root(script, directory):
    """Run a builder, whose mounts and files stay in its own namespace and that directory."""
    env = os.environ | {"HOME": str(directory), "TMPDIR": str(directory)}
    (conf := Path(directory, "containers.conf")).write_text(  # or buildah writes a lock in /etc
        f'[network]\nnetwork_config_dir = "{directory}/networks"\n'
    )
    env["CONTAINERS_CONF"] = str(conf)
    env["PATH"] = f"{STORE}/bin:{env['PATH']}"
    subprocess.run(["unshare", "--mount", "sh", "-c", script], cwd=directory, env=env, check=True)


def build(target, recipe):
    as_root(f"{obtain()} -s build {target} {recipe} && chmod 644 {target}", recipe.parent)
