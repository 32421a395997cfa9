"""Rows for container images, hostfs and mounts."""

import ctypes
import gzip
import os
import shutil
import subprocess
import sysconfig
import time
from contextlib import chdir, contextmanager
from itertools import count
from pathlib import Path
from unittest.mock import patch

from tests.support import current_qemu
from tests.support.containers import Layout, entry, host_program, layer, small_system, write_image

from .rows import NEW, VCLUST, Row, cluster, command, etcd_running, medians, seconds

IMAGE = [VCLUST, "run", "--backend", "local", "--image"]
_NEW_NETWORK = 0x40000000
_NETWORK = """link set lo up
link add out type veth peer name far
link set far up
link set out up
address add 192.0.2.1/24 dev out
route add default via 192.0.2.9
"""


@contextmanager
def _qemu(is_current):
    with patch.dict(os.environ, current_qemu.environment() if is_current else {}):
        yield ", QEMU 10" if is_current else ""


@contextmanager
def no_way_out():
    """Guests get their NAT, in a network namespace that leads nowhere. Without root, none."""
    if os.getuid():
        (settings := Path(os.environ["XDG_CONFIG_HOME"], "vclust/config.yaml")).write_text(
            "nat: no"
        )
        yield
        settings.unlink()
        return
    current_qemu.obtain()
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as outside:
        assert libc.unshare(_NEW_NETWORK) == 0
        try:
            subprocess.run(["ip", "-batch", "-"], input=_NETWORK, text=True, check=True)
            yield
        finally:
            assert libc.setns(outside.fileno(), _NEW_NETWORK) == 0


def containers(runs, scratch):
    numbers, rows = count(), []

    def imported():
        name = f"small{next(numbers)}"
        write_image(scratch / name, small_system(), host_program("/bin/true"), [entry(name)])
        seconds(VCLUST, "image", "import", scratch / name, name)
        return command(*IMAGE, name, "--", "true")

    tiny, hostfs = (command(VCLUST, *NEW, it, "--", "true") for it in ("tiny", "hostfs"))
    later, name = imported(), "run --new tiny -- true"
    tiny()
    with chdir(scratch), no_way_out(), etcd_running():
        for is_current in (False, True):
            with _qemu(is_current) as suffix:
                tiny()
                first, again, base = medians(2 * runs + 1, lambda: imported()(), later, tiny)
                hostfs()
                host, other_base = medians(2 * runs + 1, hostfs, tiny)
            rows += [
                Row(f"run --image NAME -- true{suffix}", again, "s", name, base, 1.5),
                Row("  an image's first run", first, "s", "its later runs", again, 1.5),
                Row(f"run --new hostfs -- true{suffix}", host, "s", name, other_base, 2),
            ]
    return rows


def _real_files(size):
    """This machine's own programs, libraries and modules of Python, up to that many bytes."""
    for top in (sysconfig.get_path("stdlib"), "/usr/include", "/usr/bin", "/usr/share", "/usr/lib"):
        for path in sorted(Path(top).rglob("*")):
            is_plain = path.is_file() and not path.is_symlink() and os.access(path, os.R_OK)
            if is_plain and (size := size - path.stat().st_size) >= 0:
                yield path
            elif is_plain:
                return


def _large_image(path, layer_count):
    """Each layer has 500 MB of files, in a directory of its own."""
    layout, files = Layout(path), list(_real_files(520_000_000))
    # The layers are made one at a time, to spare memory.
    digests, descriptors = [], []
    for number in range(layer_count):
        entries = (entry(f"{number}{it}", it.read_bytes()) for it in files)
        layout.manifest([layer(entries)], pack=lambda data: gzip.compress(data, 1))
        descriptors += layout.layers
        digests += layout.diff_ids
    return layout.tag(layout.manifest_of(descriptors, digests)), len(files)


def _import(path):
    """Its seconds, and its peak memory in MB."""
    script = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)"
    argv = ["python", "-Sc", script + "[2].ru_maxrss)", VCLUST, "image", "import", path, "large"]
    begun = time.perf_counter()
    label, kibibytes = subprocess.check_output(argv, text=True).split()
    taken = time.perf_counter() - begun
    seconds(VCLUST, "image", "delete", label)
    return taken, int(kibibytes) * 1024 / 1e6


def importing(runs, scratch):
    _, file_count = _large_image(scratch / "large", 1)

    def umoci():
        rootless = ["--rootless"] if os.getuid() else []
        taken = seconds(
            "umoci", "unpack", *rootless, "--image", scratch / "large", scratch / "tree"
        )
        shutil.rmtree(scratch / "tree")
        return taken

    work, base = medians(runs, lambda: _import(scratch / "large")[0], umoci)
    memory = _import(scratch / "large")[1]
    _large_image(scratch / "huge", 10)
    huge, huge_memory = _import(scratch / "huge")
    for name in ("large", "huge"):
        shutil.rmtree(scratch / name)
    return [
        Row(f"importing 500 MB in {file_count:,} files", work, "s", "umoci unpack", base, 3),
        Row("  peak memory", memory, "MB", at_most=300),
        Row("  5 GB, in ten times the files", huge, "s", "500 MB", work, 12),
        Row("  peak memory then", huge_memory, "MB", at_most=300),
    ]


def mounts(runs, scratch):
    (tree := scratch / "tree").mkdir()
    for number in range(5000):
        (path := tree / f"{number % 10}/{number % 100}/{number}").parent.mkdir(0o755, True, True)
        path.write_text(f"{number}\n")
    author = "-c user.name=bench -c user.email=bench@localhost"
    subprocess.run(f"git init -q; git add .; git {author} commit -qm .", shell=True, cwd=tree)
    seconds(VCLUST, *NEW, "tiny", "--", "true")
    with chdir(tree), no_way_out(), _qemu(is_current=True):
        found = []
        for daemon in ({}, {"VCLUST_VIRTIOFSD": "/none"}):
            with patch.dict(os.environ, daemon), cluster("hostfs") as job:
                status = command(VCLUST, "run", "-j", job, "--", "git", "status")
                status()  # which brings the index up to date
                found += medians(runs, status)
    shutil.rmtree(tree)
    return [Row("git status of 5,000 files, virtiofs", found[0], "s", "9p", found[1], 1)]
