"""Apptainer, from conda-forge or the machine, for making real SIF files."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

STORE = Path(sys.prefix, "apptainer")


def obtain():
    if found := shutil.which("apptainer"):
        return found
    if not (STORE / "done").exists():
        sys.stderr.write("installing Apptainer from conda-forge\n")
        conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        assert conda, "the tests need apptainer, or else micromamba or conda to install it"
        argv = [conda, "create", "-qy", "-p", STORE, "--override-channels", "-c", "conda-forge"]
        subprocess.run([*argv, "apptainer"], stdout=subprocess.DEVNULL, check=True)
        (STORE / "done").touch()
    return str(STORE / "bin/apptainer")


def as_root(script, directory):
    """Run a builder, whose mounts and files stay in its own namespace and that directory."""
    env = os.environ | {"HOME": str(directory), "TMPDIR": str(directory)}
    env["PATH"] = f"{STORE}/bin:{env['PATH']}"
    subprocess.run(["unshare", "--mount", "sh", "-c", script], cwd=directory, env=env, check=True)


def build(target, recipe):
    as_root(f"{obtain()} -s build {target} {recipe} && chmod 644 {target}", recipe.parent)
