"""Rows for checkpoints, against bare QEMU's migration to a file."""

import os
import re
import shutil
import subprocess
import time
from contextlib import closing
from statistics import median

from msgspec.structs import replace

from vclust.guest import wire
from vclust.guest.command import Command
from vclust.guest.wire import Kind
from vclust.system.files import disk_usage
from vclust.vm.spec import Size

from .bare import Bare, BareVm
from .rows import VCLUST, Row, etcd_running, seconds

# Each fills 1 GiB: with noise, or with copies of the kernel's modules, which are like programs.
_MOUNT = "mkdir /fill; mount -t tmpfs -o size=1100M fill /fill; "
_FILLS = {
    "random data": "head -c 8388608 /dev/urandom >/part",
    "programs": "dd if=/dev/vdb of=/part bs=1M skip=50 count=8 2>/dev/null",
}
_COPY = "; for n in $(seq 128); do cat /part; done >/fill/data"
_BUSY = "while :; do dd if=/fill/data of=/fill/busy bs=1M count=64 conv=notrunc 2>/dev/null; done"
_BIG = ["--backend", "local", "--mem-per-cpu", "2G", "tiny"]


def _vclust(*words):
    return subprocess.run([VCLUST, *words], check=True, capture_output=True, text=True).stdout


def _bare(bare, fill, path):
    """The seconds that QEMU takes to save to a synced file, and to start and load that."""
    spec = replace(bare.spec, size=Size(1, 2048))
    with closing(BareVm(bare.qemu, spec)) as vm, path.open("wb") as file:
        vm.greet()
        start = {"window": 4096, "command": Command(["sh", "-ec", fill], {})._asdict()}
        assert not vm.exchange(wire.frame(Kind.START, 1, wire.encode(start)), Kind.RESULT)["status"]
        vm.ask("qmp_capabilities")
        os.sync()
        begun = time.perf_counter()
        vm.ask("stop")
        vm.migrate("migrate", file)
        os.fsync(file.fileno())
        saving = time.perf_counter() - begun
    begun = time.perf_counter()
    with closing(BareVm(bare.qemu, spec, is_incoming=True)) as vm, path.open("rb") as file:
        vm.ask("qmp_capabilities")
        vm.migrate("migrate-incoming", file)
        vm.ask("cont")
        vm.greet()
        loading = time.perf_counter() - begun
    path.unlink()
    return saving, loading


def _own(fill, place):
    """The seconds of `ckpt`, of a restore, and of the pause in a save that lets the VM go on."""
    _vclust("alloc", "--detach", *_BIG)
    _vclust("run", "--", "sh", "-ec", fill)
    os.sync()
    saving = seconds(VCLUST, "ckpt", place)
    restoring = seconds(
        VCLUST, "alloc", "--detach", "--backend", "local", "-J", "restored", "-r", place
    )
    _vclust("service", "start", "busy", "--", "sh", "-c", _BUSY)
    _vclust("ckpt", "--continue", place)
    _vclust("cancel")
    pause = float(re.search(r"pause of (\S+) s", _vclust("logs", "-J", "restored"))[1])
    shutil.rmtree(place)
    return saving, restoring, pause


def measure(runs, scratch):
    place, rows = scratch / "ck", []
    with etcd_running():
        _vclust("alloc", "--backend", "local", "tiny:3", "--", VCLUST, "ckpt", place)
        rows.append(Row("checkpoint of idle tiny:3", disk_usage(place) / 2**20, "MiB", at_most=120))
        shutil.rmtree(place)
        bare, base = Bare(), "QEMU's migration to a synced file"
        for name, part in _FILLS.items():
            fill = _MOUNT + part + _COPY
            rounds = [(*_bare(bare, fill, place), *_own(fill, place)) for _ in range(runs)]
            migration, load, saving, restoring, pause = map(median, zip(*rounds, strict=True))
            rows += [
                Row(f"ckpt of 2 GiB, with 1 GiB of {name}", saving, "s", base, migration, 1.5),
                Row("  its restore", restoring, "s", base, migration, 1.5),
                Row("  the same", restoring, "s", "QEMU's start and load", load),
                Row("  the pause of a periodic one", pause, "s", "that ckpt", saving, 0.25),
            ]
    return rows
