"""Rows for the switch: its rate with no fault in force, and the faults as guests measure them."""

import fcntl
import json
import multiprocessing
import os
import re
import shutil
import socket
import statistics
import subprocess
import termios
import time
import types
from contextlib import contextmanager
from pathlib import Path

import vclust
from tests.support.accounts import CHECKOUT
from tests.support.user import eventually
from vclust.network.forwarder import Forwarder

from .rows import Row, medians

BEFORE_FAULTS = "b456b20"
FULL_FRAMES = [1514] * 64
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


def _pump(ends, number, sizes, counts, is_over):
    """In a process of its own, as QEMUs are: send frames of those sizes, and await them all."""
    (sender, receiver), near, far = ends, 2 * number, 2 * number + 1
    sender.sendall(_frame(near, near, 60))  # which teaches the switch, and goes nowhere
    _await_taken(sender)
    receiver.sendall(hello := _frame(near, far, 60))
    assert sender.recv(len(hello), socket.MSG_WAITALL) == hello
    batch = b"".join(_frame(far, near, size) for size in sizes)
    room = bytearray(len(batch))
    while not is_over.value:
        sender.sendall(batch)
        receiver.recv_into(room, len(room), socket.MSG_WAITALL)
        counts[number] += len(sizes)
    assert room == batch


def _await_taken(end):
    while any(fcntl.ioctl(end, termios.TIOCOUTQ, bytes(4))):
        os.sched_yield()


@contextmanager
def pumping(fds, sizes):
    """Keep those ports busy in pairs, and close them. Yield each pair's count of frames so far."""
    ends, processes = [socket.socket(fileno=it) for it in fds], multiprocessing.get_context("fork")
    pairs = list(zip(ends[::2], ends[1::2], strict=True))
    counts, is_over = processes.RawArray("q", len(pairs)), processes.RawValue("b")
    pumps = [
        processes.Process(target=_pump, args=(pair, number, sizes, counts, is_over), daemon=True)
        for number, pair in enumerate(pairs)
    ]
    for pump in pumps:
        pump.start()
    try:
        eventually(lambda: all(counts))
        yield counts
    finally:
        is_over.value = True
        for pump in pumps:
            pump.join(30)
        for end in ends:
            end.close()
    assert [pump.exitcode for pump in pumps] == [0] * len(pumps)


def rate_of(forwarder, sizes, pairs=1):
    """A measure of thousands of frames a second, for all pairs together."""

    def measured():
        with pumping(map(forwarder.connect, range(2 * pairs)), sizes) as counts:
            before, begun = sum(counts), time.perf_counter()
            time.sleep(_SECONDS)
            return (sum(counts) - before) / (time.perf_counter() - begun) / 1000

    return measured


def without_faults(runs, scratch):
    now, before, rows = Forwarder(), _earlier_forwarder()(), []
    for work, sizes in {
        "switch with no fault in force, full frames": FULL_FRAMES,
        "  frames of mixed sizes": [66, 1514, 590, 98] * 32,
        "  one frame at a time": [98],
    }.items():
        rate, base = medians(3 * runs, rate_of(now, sizes), rate_of(before, sizes))
        rows.append(Row(work, rate, "kframes/s", "before it had faults", base, at_least=0.95))
    return rows


@contextmanager
def offline():
    (settings := Path(os.environ["XDG_CONFIG_HOME"], "vclust/config.yaml")).write_text("nat: false")
    try:
        yield
    finally:
        settings.unlink()


def bundle_iperf3(bundle):
    """Put this host's iperf3 there, with its libraries. Return its command in /tmp/iperf3."""
    program = shutil.which("iperf3")
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", program], text=True))
    bundle.mkdir()
    for path in (program, *libraries):
        shutil.copy(path, bundle)
    loader = next(name for name in map(os.path.basename, libraries) if name.startswith("ld-"))
    return f"/tmp/iperf3/{loader} --library-path /tmp/iperf3 /tmp/iperf3/iperf3"


def _install_iperf3(cluster, scratch):
    iperf3 = bundle_iperf3(bundle := Path(scratch, "iperf3"))
    cluster.copy_to(bundle, "/tmp/iperf3")
    shutil.rmtree(bundle)
    return iperf3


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
    with offline(), vclust.allocate("tiny:2", backend="local") as cluster:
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
