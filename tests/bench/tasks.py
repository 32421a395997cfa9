"""The task queue against xargs and GNU parallel, on the same cores."""

import os
import subprocess

import psutil

from vclust.config.settings import load_settings
from vclust.jobs.cluster_dir import launcher_of

from .rows import VCLUST, Row, cluster, command, medians, peak_memory, seconds

SMALL, LARGE, IN_GUESTS = 10_000, 100_000, 1000


def _lines(scratch, count, line="/bin/true"):
    path = scratch.parent / f"lines-{os.urandom(4).hex()}"
    path.write_text(f"{line}\n" * count)
    return path


def _sweep(definition, lines):
    """Seconds from the client's start to its exit, and MB of the launcher and all agents."""
    log = lines.with_name(f"log-{os.urandom(4).hex()}")
    with cluster(definition) as job:
        argv = [VCLUST, "task", "submit", "-j", job, "--from", lines, "--log", log, "--wait"]
        taken = seconds(*argv)
        (directory,) = load_settings().local("clusters").iterdir()
        launcher = psutil.Process(launcher_of(directory).pid)
        ours = [it for it in launcher.children(True) if "vclust.keystore" not in str(it.cmdline())]
        memory = sum(peak_memory(it) for it in [launcher, *ours] if it.name() != "etcd") / 1e6
    assert log.read_text().count('"outcome":"exited","status":0,') == lines.read_text().count("\n")
    return taken, memory


def _in_one_tiny(runs, scratch, name, *options):
    lines = _lines(scratch, 500)
    with cluster("tiny", *options) as job:
        seconds(VCLUST, "cp", "-j", job, lines, "vm0:/tmp/lines")
        work, base = medians(
            runs,
            command(VCLUST, "task", "submit", "-j", job, "--from", lines, "--wait"),
            command(VCLUST, "run", "-j", job, "--", "sh", "-c", "xargs -n1 sh -c </tmp/lines"),
        )
    return Row(name, work, "s", "xargs -n1 sh -c there", base, 3)


def measure(runs, scratch):
    cores, small = len(os.sched_getaffinity(0)), _lines(scratch, SMALL)
    ranks = f"host:{cores}"
    quoted = _lines(scratch, SMALL, "'/bin/true'")  # the same work, but vclust needs a shell too
    ours, in_shell, xargs = medians(
        runs,
        lambda: _sweep(ranks, small)[0],
        lambda: _sweep(ranks, quoted)[0],
        lambda: seconds("xargs", "-a", small, "-d", "\n", "-P", str(cores), "-n1", "sh", "-c"),
    )
    # Left to itself, it takes the user's shell, which may start more slowly.
    gnu = ["env", "PARALLEL_SHELL=/bin/sh", "parallel", "--will-cite", f"-j{cores}", "-a", small]
    (parallel,) = medians(runs // 2 + 1, lambda: seconds(*gnu))
    many, memories = _lines(scratch, LARGE), []

    def large_sweep():
        taken, memory = _sweep(ranks, many)
        memories.append(memory)
        return 1e3 * taken / LARGE

    each, base = medians(runs // 2 + 1, large_sweep, lambda: 1e3 * _sweep(ranks, small)[0] / SMALL)
    subprocess.run([VCLUST, "run", "--backend=local", "--new=tiny", "--", "true"], check=True)
    few = _lines(scratch, IN_GUESTS)
    (in_guests,) = medians(runs // 2 + 1, lambda: _sweep(f"tiny:{cores}", few)[0])
    name, rate = f"{SMALL:,} tasks on {ranks}", SMALL / ours
    return [
        Row(name, rate, "a second", "xargs -P, sh -c", SMALL / xargs, at_least=0.6),
        Row("  the same", rate, "a second", "GNU parallel", SMALL / parallel, at_least=3),
        Row("  each through bash", SMALL / in_shell, "a second", "xargs -P, sh -c", SMALL / xargs),
        Row(f"  a task of {LARGE:,}", each, "ms", f"of {SMALL:,}", base, at_most=1.2),
        Row("  peak memory of launcher and agents then", max(memories), "MB", at_most=200),
        Row(f"{IN_GUESTS:,} tasks in tiny:{cores}", IN_GUESTS / in_guests, "a second"),
        _in_one_tiny(runs, scratch, "500 tasks in one tiny"),
        _in_one_tiny(runs, scratch, "  with a mount", f"--mount={scratch}:/mnt"),
    ]
