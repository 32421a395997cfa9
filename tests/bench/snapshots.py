"""Rows for `snapshot take` and `rewind`."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

import vclust
from vclust.config.settings import load_settings
from vclust.jobs.cluster_dir import launcher_of

from .bare import Bare
from .rows import ALLOC, VCLUST, Row, cluster, command, etcd_running, medians, seconds

_COUNT, _REWINDS = 3, 100


def _bare_saves(vms, scratch):
    """The seconds in which those QEMUs stop, and migrate to a file each, all at once."""

    def save(vm):
        with open(os.open(scratch, os.O_TMPFILE | os.O_WRONLY), "wb") as file:
            vm.ask("stop")
            vm.migrate("migrate", file)
            return time.perf_counter()

    begun = time.perf_counter()
    with ThreadPoolExecutor(len(vms)) as pool:
        ended = max(pool.map(save, vms))
    for vm in vms:
        vm.ask("cont")
    return ended - begun


def _footprint():
    """The MB of memory of the job's processes, and of the unnamed files that they have open."""
    (directory,) = load_settings().local("clusters").iterdir()
    launcher, files = psutil.Process(launcher_of(directory).pid), {}
    every = [launcher, *launcher.children(recursive=True)]
    for entry in (it for process in every for it in os.scandir(f"/proc/{process.pid}/fd")):
        if not (found := entry.stat()).st_nlink:
            files[found.st_ino] = 512 * found.st_blocks
    return sum(it.memory_full_info().pss for it in every) / 1e6, sum(files.values()) / 1e6


def measure(runs, scratch):
    definition, runs = f"tiny:{_COUNT}", 2 * runs + 1
    alloc = command(VCLUST, *ALLOC, definition, "--", "true")

    alloc_and_run = command(VCLUST, *ALLOC, definition, "--", VCLUST, "run", "--", "true")

    def take():
        took = seconds(VCLUST, "snapshot", "take", "-j", job, "other")
        seconds(VCLUST, "snapshot", "delete", "-j", job, "other")
        return took

    def rewind():
        return seconds(VCLUST, "rewind", "-j", job, "start")

    def then_run(*targets):
        return lambda: rewind() + seconds(VCLUST, "run", "-j", job, *targets, "--", "true")

    def take_in_python():
        begun = time.perf_counter()
        connected.snapshot("other")
        took = time.perf_counter() - begun
        connected.delete_snapshot("other")
        return took

    alloc()
    with etcd_running(), cluster(definition) as job:
        seconds(VCLUST, "run", "-j", job, "--", "true")
        with Bare().running(_COUNT) as (vms, _), vclust.connect(job) as connected:
            taking, in_python, saves = medians(
                runs, take, take_in_python, lambda: _bare_saves(vms, scratch)
            )
        seconds(VCLUST, "snapshot", "take", "-j", job, "start")
        first, in_one = rewind(), then_run("-w", "vm0")
        alone, early, in_all, allocating, with_run = medians(
            runs, rewind, in_one, then_run(), alloc, alloc_and_run
        )
        in_one()
        before = _footprint()
        for _ in range(_REWINDS):
            rewind()
        late, allocating_late = medians(runs, in_one, alloc)
        after = _footprint()
    base, bare = f"alloc {definition} -- true", "bare QEMUs' saves"
    return [
        Row(f"snapshot take of {definition}", taking, "s", bare, saves, 1.5),
        Row("  in Python, with no command to start", in_python, "s", bare, saves),
        Row(f"rewind of {definition}, until it takes commands", alone, "s", base, allocating),
        Row("  the first to a snapshot", first, "s", base, allocating),
        Row("  and run -w vm0 -- true", early, "s", base, allocating, 0.7),
        Row("  and run -- true, in all", in_all, "s", base, allocating),
        Row("  the same", in_all, "s", "that alloc, and run -- true", with_run),
        Row(
            f"  and run -w vm0 -- true, after {_REWINDS} more",
            late,
            "s",
            base,
            allocating_late,
            0.7,
        ),
        Row("  the job's memory then", after[0], "MB", "before them", before[0], 1.02),
        Row("  its scratch files then", after[1], "MB", "before them", before[1], 1.0),
    ]
