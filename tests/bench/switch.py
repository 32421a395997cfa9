"""Rows for the switch: its rate with no fault in force, and the faults as guests measure them."""

import json
import multiprocessing
import os
import re
import shutil
import socket
import statistics
import subprocess
import time
import types
from contextlib import contextmanager
from pathlib import Path

import vclust
from tests.support.accounts import CHECKOUT
from vclust.network.forwarder import Forwarder

from .rows import Row, medians

BEFORE_FAULTS = "b456b20"
_SECONDS = 0.5


def _earlier_forwarder():
    """The class as it was before the switch had faults, from the repository's history."""
    modules = {}
    for name in ("switch", "forwarder"):
        git = ["git", "-c", f"safe.directory={CHECKOUT}", "-C", CHECKOUT]
        source = subprocess.check_output(
            [*git, "show", f"{BEFORE_FAULTS}:vclust/network/{name}.py"]
        )
        modules[name] = module = types.ModuleType(f"vclust.network.earlier_{name}")
        module.__package__ = "vclust.network"
        exec(source, vars(module))
    modules["forwarder"].Switch = modules["switch"].Switch
    return modules["forwarder"].Forwarder


def _frame(destination, source, size):
    addresses = bytes([2 * destination + 2]) * 6 + bytes([2 * source + 2]) * 6
    return size.to_bytes(4) + addresses.ljust(size, b".")


def _pump(ends, sizes, results):
    """In a process of its own, as QEMUs are: send frames of those sizes, and await them all."""
    sender, receiver = ends
    receiver.sendall(hello := _frame(0, 1, 60))
    sender.recv(len(hello), socket.MSG_WAITALL)
    batch, count = b"".join(_frame(1, 0, size) for size in sizes), 0
    room, begun = bytearray(len(batch)), time.perf_counter()
    while (elapsed := time.perf_counter() - begun) < _SECONDS:
        sender.sendall(batch)
        receiver.recv_into(room, len(room), socket.MSG_WAITALL)
        count += len(sizes)
    assert room == batch
    results.send(count / elapsed / 1000)


def _rate(forwarder, sizes):
    def measured():
        ends = [socket.socket(fileno=forwarder.connect(rank)) for rank in range(2)]
        processes = multiprocessing.get_context("fork")
        ours, theirs = processes.Pipe()
        (pump := processes.Process(target=_pump, args=(ends, sizes, theirs))).start()
        for end in (*ends, theirs):
            end.close()
        rate = ours.recv()
        pump.join()
        return rate

    return measured


def without_faults(runs, scratch):
    now, before, rows = Forwarder(), _earlier_forwarder()(), []
    for work, sizes in {
        "switch with no fault in force, full frames": [1514] * 64,
        "  frames of mixed sizes": [66, 1514, 590, 98] * 32,
        "  one frame at a time": [98],
    }.items():
        rate, base = medians(3 * runs, _rate(now, sizes), _rate(before, sizes))
        rows.append(Row(work, rate, "kframes/s", "before it had faults", base, at_least=0.95))
    return rows


@contextmanager
def _offline():
    (settings := Path(os.environ["XDG_CONFIG_HOME"], "vclust/config.yaml")).write_text("nat: false")
    try:
        yield
    finally:
        settings.unlink()


def _install_iperf3(cluster, scratch):
    """Copy this host's iperf3 into the guests, with its libraries. Return the command for it."""
    program = shutil.which("iperf3")
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", program], text=True))
    (bundle := Path(scratch, "iperf3")).mkdir()
    for path in (program, *libraries):
        shutil.copy(path, bundle)
    cluster.copy_to(bundle, "/tmp/iperf3")
    shutil.rmtree(bundle)
    loader = next(name for name in map(os.path.basename, libraries) if name.startswith("ld-"))
    return f"/tmp/iperf3/{loader} --library-path /tmp/iperf3 /tmp/iperf3/iperf3"


def _output(cluster, command, vm="vm0"):
    result = cluster.run(command, vm, timeout=120)
    assert result.status == 0, result
    return result.stdout.decode()


def _round_trip(cluster):
    said = _output(cluster, "ping -c 21 -i 0.05 vm1")
    return statistics.median(map(float, re.findall(r"time=([0-9.]+)", said)))


def _lost(cluster):
    said = _output(cluster, "ping -q -c 10000 -i 0.002 -W 1 vm1")
    sent, received = map(int, re.search(r"(\d+) packets .* (\d+) packets", said).groups())
    return 100 * (sent - received) / sent


def _throughput(cluster, iperf3):
    report = json.loads(_output(cluster, f"{iperf3} -c vm1 -t 5 -J"))
    return report["end"]["sum_received"]["bits_per_second"] / 1e6


def faults_as_measured(runs, scratch):
    """Each figure is followed by its distance from what was asked."""
    found = []
    with _offline(), vclust.allocate("tiny:2", backend="local") as cluster:
        iperf3 = _install_iperf3(cluster, scratch)
        cluster.start_service("iperf3", f"{iperf3} -s", "vm1")
        for asked in (10, 100):
            plain = _round_trip(cluster)
            with cluster.net.delay("vm0", f"{asked}ms"):
                added = _round_trip(cluster) - plain
            found.append((f"net delay {asked}ms, added to ping", added, "ms", asked))
        for asked in (10, 30):
            with cluster.net.loss("vm0", asked):
                found.append((f"net loss {asked}%, by ping", _lost(cluster), "%", asked))
        for asked in (1, 10, 25):
            with cluster.net.rate("vm0", f"{asked}mbit"):
                rate = _throughput(cluster, iperf3)
            found.append((f"net rate {asked}mbit, by iperf3", rate, "Mbit/s", asked))
    rows = []
    for work, value, unit, asked in found:
        rows.append(Row(work, value, unit, "asked", asked))
        rows.append(Row("  off by", 100 * abs(value / asked - 1), "%", at_most=10))
    return rows


def measure(runs, scratch):
    return without_faults(runs, scratch) + faults_as_measured(runs, scratch)
