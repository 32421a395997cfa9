"""Rows for a launcher's growth with its hosts, which are simulated."""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile

from tests.support.accounts import CHECKOUT

from .rows import VCLUST, Row

_SIZES = 4, 250, 1000
_REPORT = """
import json, resource, subprocess, sys, psutil
subprocess.run([sys.argv[1], "service", "list"], stdout=subprocess.DEVNULL, check=True)
before = resource.getrusage(resource.RUSAGE_CHILDREN)
subprocess.run([sys.argv[1], "run", "--", "hostname"], stdout=subprocess.DEVNULL, check=True)
client = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])
launcher = psutil.Process().parent()
print(json.dumps([sum(launcher.cpu_times()[:2]), launcher.memory_info().rss / 2**20, client]))
"""
_FIGURES = ("launcher's CPU time", "s"), ("launcher's memory", "MiB"), ("run's CPU time", "s")


def _costs(hosts):
    """With the machine's own limit on open files, so that no carrier takes a share."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    argv = [sys.executable, "-m", "tests.support.wide", str(hosts), str(files)]
    with tempfile.TemporaryDirectory() as directory:
        said = subprocess.check_output(
            [*argv, sys.executable, "-c", _REPORT, VCLUST],
            stdin=subprocess.DEVNULL,
            cwd=directory,
            env=os.environ | {"PYTHONPATH": str(CHECKOUT)},
        )
    return json.loads(said)


def measure(runs, scratch):
    """Each figure is without that of the smallest job. Linear growth gives a ratio of 4."""
    rounds = [[_costs(hosts) for hosts in _SIZES] for _ in range(runs)]
    rows = []
    for index, (what, unit) in enumerate(_FIGURES):
        least, few, many = (
            statistics.median(it[index] for it in size) for size in zip(*rounds, strict=True)
        )
        work = f"{what} for {_SIZES[2]:,} simulated hosts"
        rows.append(Row(work, many - least, unit, f"{_SIZES[1]} hosts", few - least, 5))
    return rows
