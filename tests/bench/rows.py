"""What is measured. Each function returns rows; work and baseline take turns."""

import os
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from vclust.config.settings import load_settings
from vclust.jobs.cluster_dir import launcher_of
from vclust.keystore.server.private import PrivateServer

from .bare import Bare

VCLUST = str(Path(sys.executable).with_name("vclust"))
NEW = ["run", "--backend", "local", "--new"]
ALLOC = ["alloc", "--backend", "local"]


class Row(NamedTuple):
    work: str
    value: float
    unit: str = "s"
    baseline: str | None = None
    baseline_value: float | None = None
    at_most: float | None = None  # of the ratio, or of the value where there is no baseline
    at_least: float | None = None

    @property
    def ratio(self):
        return self.value / self.baseline_value if self.baseline else None

    @property
    def met(self):
        figure = self.ratio or self.value
        if self.at_most:
            return figure <= self.at_most
        return figure >= self.at_least if self.at_least else None


def seconds(*argv):
    begun = time.perf_counter()
    subprocess.run(argv, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - begun


def command(*argv):
    return lambda: seconds(*argv)


def medians(count, *measures):
    rounds = [[measure() for measure in measures] for _ in range(count)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


@contextmanager
def etcd_running():
    server = PrivateServer(load_settings())
    server.wait(30)
    try:
        yield
    finally:
        server.release()


def stop_etcd():
    directory = str(load_settings().local("etcd"))
    for process in psutil.Process().children():
        if (
            process.status() != "zombie"
            and "vclust.keystore.server.supervisor" in process.cmdline()
        ):
            assert process.cwd() == directory
            process.terminate()
            process.wait(30)


def without_etcd(measure):
    def measured():
        stop_etcd()
        return measure()

    return measured


def with_etcd(measure):
    def measured():
        with etcd_running():
            return measure()

    return measured


@contextmanager
def cluster(*request):
    job = subprocess.check_output([VCLUST, *ALLOC, "--detach", *request], text=True).strip()
    try:
        yield job
    finally:
        subprocess.run([VCLUST, "cancel", job], check=True)


def first_use():
    argv = [VCLUST, *NEW, "tiny", "--", "true"]
    ever = seconds(*argv)
    seconds(VCLUST, "gc", "--all")
    return [
        Row("run --new tiny -- true, first ever (kernel, image, warm image)", ever),
        Row("  first on a host (warm image)", without_etcd(command(*argv))()),
    ]


def one_vm(runs, scratch):
    bare, name = Bare(), "bare QEMU cold boot"
    warm = command(VCLUST, *NEW, "tiny", "--", "true")
    cold = command(VCLUST, *NEW, "tiny", "--cold", "--", "true")
    warm()
    with bare.shell_image(scratch.parent / "memory") as clone_with_shell:
        stopped, running, slow, slow_running, base, floor = medians(
            2 * runs + 1,
            without_etcd(warm),
            with_etcd(warm),
            without_etcd(cold),
            with_etcd(cold),
            bare.cold_boot,
            clone_with_shell,
        )
    return [
        Row(
            "run --new tiny -- true, etcd running", running, "s", "with --cold", slow_running, 0.12
        ),
        Row("  the same", running, "s", "a bare clone's shell", floor),
        Row("  etcd not running", stopped, "s", "with --cold", slow, 0.12),
        Row("  with --cold, etcd not running", slow, "s", name, base, 1.35),
    ]


def many_vms(runs, scratch):
    bare = Bare()
    seconds(VCLUST, *NEW, "tiny", "--", "true")
    with etcd_running():
        work, base = medians(
            runs, command(VCLUST, *NEW, "tiny:16", "--", "true"), lambda: bare.clones(16)
        )
        with cluster("tiny:16") as job:
            seconds(VCLUST, "run", "-j", job, "--", "true")
            (directory,) = load_settings().local("clusters").iterdir()
            launcher = psutil.Process(launcher_of(directory).pid)
            pss = sum(p.memory_full_info().pss for p in [launcher, *launcher.children(True)])
        (largest,) = medians(runs // 2 + 1, command(VCLUST, *NEW, "tiny:64", "--", "true"))
    return [
        Row("run --new tiny:16 -- true, etcd running", work, "s", "16 bare clones", base, 1.15),
        Row("  PSS a VM, with launcher and node agent", pss / 16e6, "MB", at_most=60),
        Row("run --new tiny:64 -- true, etcd running", largest),
    ]


def host_ranks(runs, scratch):
    alloc, name = command(VCLUST, *ALLOC, "host", "--", "true"), "import grpc, yaml, jsonschema"
    alloc()
    stopped, running, imports = medians(
        2 * runs + 1, without_etcd(alloc), with_etcd(alloc), command(sys.executable, "-c", name)
    )
    with cluster("host") as one, cluster("host:64") as many:
        run_one, run_many, usage, python = medians(
            4 * runs + 1,
            command(VCLUST, "run", "-j", one, "--", "true"),
            command(VCLUST, "run", "-j", many, "--", "true"),
            command(VCLUST, "--help"),
            command(sys.executable, "-c", "pass"),
        )
    return [
        Row("alloc host -- true, etcd running", running, "s", name, imports, 3),
        Row("  etcd not running", stopped, "s", name, imports, 3),
        Row("run -- true on host", run_one, "s", "python -c pass", python, 5),
        Row("--help", usage, "s", "python -c pass", python, 8),
        Row("run -- true on host:64", run_many, "s", "the same on host:1", run_one, 4),
    ]


def peak_memory(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def _memory_for(job, size):
    """The peaks of client, node agent and guest agent together, once `size` bytes have passed."""
    argv = [VCLUST, "run", "-j", job, "--", "cat"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as client:
        for _ in range(size >> 20):
            client.stdin.write(bytes(1 << 20))
        (directory,) = load_settings().local("clusters").iterdir()
        agents = psutil.Process(launcher_of(directory).pid).children(recursive=True)
        return sum(map(peak_memory, [client, *agents])) / 1e6


def throughput(runs, scratch):
    data = scratch.parent / "data"
    with data.open("wb") as file:
        for _ in range(1024):
            file.write(os.urandom(1 << 20))
        os.fsync(file.fileno())
    with cluster("host") as job:
        seconds("sh", "-c", '"$2" run -j "$3" -- cat <"$1" | cmp - "$1"', "sh", data, VCLUST, job)
        small, large = _memory_for(job, 64 << 20), _memory_for(job, 1 << 30)
        work, base = medians(
            runs,
            command("sh", "-c", 'cat "$1" | "$2" run -j "$3" -- cat', "sh", data, VCLUST, job),
            command("sh", "-c", 'cat "$1" | cat', "sh", data),
        )
    name = "1 GiB through run -- cat on host"
    return [
        Row(name, 1024 / work, "MiB/s", "cat into cat", 1024 / base, at_least=0.25),
        Row("  peak memory of client and agents", large, "MB", "the same for 64 MiB", small, 1.1),
    ]


def copying(runs, scratch):
    (data := scratch.parent / "copied").write_bytes(os.urandom(200_000_000))
    (mount := scratch.parent / "mount").mkdir()
    with cluster("tiny", "--mem-per-cpu=1G", f"--mount={mount}:/mnt") as job:
        run = VCLUST, "run", "-j", job, "--"

        def copy_in():
            seconds(*run, "rm", "-f", "/tmp/data", "/mnt/a", "/mnt/b")
            return seconds(VCLUST, "cp", "-j", job, data, "vm0:/tmp/data")

        work, in_blocks, by_cp = medians(
            runs,
            copy_in,
            command(*run, "dd", "if=/tmp/data", "of=/mnt/a", "bs=1M", "status=none"),
            command(*run, "cp", "/tmp/data", "/mnt/b"),
        )
    seconds("cmp", data, mount / "a")
    return [
        Row("cp of 200 MB into tiny", work, "s", "dd bs=1M to a mount", in_blocks, 2),
        Row("  the same", work, "s", "the guest's cp to a mount", by_cp, 2),
    ]


GROUPS = {
    "vm": one_vm,
    "vms": many_vms,
    "host": host_ranks,
    "throughput": throughput,
    "cp": copying,
}
