"""Apptainer, from conda-forge or the machine, for making real SIF files."""

import os
import shutil
import subprocess

from . import conda

STORE = conda.store("apptainer")


def obtain():
    return shutil.which("apptainer") or conda.install("apptainer")


def as_root(script, directory):
    """Run a builder, whose mounts and files stay in its own namespace and that directory."""
    env = os.environ | {"HOME": str(directory), "TMPDIR": str(directory)}
    env["PATH"] = f"{STORE}/bin:{env['PATH']}"
    subprocess.run(["unshare", "--mount", "sh", "-c", script], cwd=directory, env=env, check=True)


def build(target, recipe):
    as_root(f"{obtain()} -s build {target} {recipe} && chmod 644 {target}", recipe.parent)
