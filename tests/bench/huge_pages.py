"""Rows for what a warm clone loses, as its memory gets no huge pages."""

import mmap
import os
import re
import tempfile
import time
from pathlib import Path

import psutil

from vclust.config.settings import load_settings
from vclust.jobs.cluster_dir import launcher_of
from vclust.vm.huge_pages import LARGE

from .rows import NEW, VCLUST, Row, cluster, command, etcd_running, medians, seconds

_TEMPLATES = f"""
large: {{inherits: tiny, memory: {LARGE}}}
cloned: {{inherits: large, warm: true}}
"""
_GIB = 1 << 30
_FILL = "dd if=/dev/zero of=/dev/shm/filler bs=1M count=1024 2>/dev/null"


def _first_touch(directory):
    """The CPU seconds to write to each page of a GiB: of a sparse file there, or anonymous."""
    with tempfile.TemporaryFile(dir=directory) as file:
        file.truncate(_GIB)
        with mmap.mmap(file.fileno() if directory else -1, _GIB, mmap.MAP_PRIVATE) as memory:
            memory.madvise(mmap.MADV_HUGEPAGE)
            begun = time.process_time()
            memory[:: mmap.PAGESIZE] = b"x" * (_GIB // mmap.PAGESIZE)
            return time.process_time() - begun


def _fill(template, huge):
    """QEMU's CPU seconds while its guest fills a GiB. Its MiB in huge pages then go to `huge`."""
    with cluster(template) as job:
        (directory,) = load_settings().local("clusters").iterdir()
        every = psutil.Process(launcher_of(directory).pid).children(recursive=True)
        (qemu,) = (it for it in every if "qemu" in it.name())
        before = sum(qemu.cpu_times()[:2])
        seconds(VCLUST, "run", "-j", job, "--", "sh", "-c", _FILL)
        text = Path(f"/proc/{qemu.pid}/smaps_rollup").read_text()
        huge[template] = int(re.search(r"AnonHugePages: *(\d+)", text)[1]) >> 10
        return sum(qemu.cpu_times()[:2]) - before


def measure(runs, scratch):
    templates, huge = Path(os.environ["XDG_CONFIG_HOME"], "vclust/templates.d/large.yaml"), {}
    templates.parent.mkdir(exist_ok=True)
    templates.write_text(_TEMPLATES)
    starts = [command(VCLUST, *NEW, it, "--", "true") for it in ("large", "cloned")]
    with etcd_running():
        starts[1]()
        cold, warm = medians(runs, *starts)
        fills = medians(runs, lambda: _fill("large", huge), lambda: _fill("cloned", huge))
    touches = medians(2 * runs + 1, lambda: _first_touch(None), lambda: _first_touch(scratch))
    clone = "with warm: true"
    return [
        Row(f"run --new -- true, tiny with {LARGE} MiB", cold, "s", clone, warm),
        Row("  QEMU's CPU time as the guest fills 1 GiB", fills[0], "s", clone, fills[1]),
        Row("  QEMU's memory in huge pages then", huge["large"], "MiB", at_least=1024),
        Row(f"  the same {clone}", huge["cloned"], "MiB"),
        Row("first touch of 1 GiB on the host", touches[0], "s", "of a private file", touches[1]),
    ]
