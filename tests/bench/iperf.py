"""Rows for the private network's rate: between real guests, and in a busy switch."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from tests.support.lab.driver import Driver
from tests.support.lab.software import prepare
from tests.support.user import eventually
from vclust.network.forwarder import Forwarder

from .rows import VCLUST, Row, command, medians
from .switch import FULL_FRAMES, bundle_iperf3, offline, pumping, rate_of

PAIRS = 8
DIRECT = "two QEMUs joined directly"
# Each is a sitecustomize.py for a node agent. With the first, two QEMUs share one socket pair.
_JOIN_DIRECTLY = """
import os, socket, sys
if "vclust.node" in sys.orig_argv:
    from vclust.network.forwarder import Forwarder
    ends = socket.socketpair()

    def connect(self, rank, network=0):
        open(f"{os.path.dirname(__file__)}/joined-{rank}", "w").close()
        return ends[rank].detach()

    Forwarder.connect = connect
"""
# With this one, it has a second switch, whose ports it sends to a socket beside that file.
_LEND_PORTS = f"""
import os, socket, sys
if "vclust.node" in sys.orig_argv:
    from vclust.network.forwarder import Forwarder, Switch

    def connect(self, rank, network=0, real=Forwarder.connect):
        self._switches[1] = Switch(self._loop, 1)
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out:
            out.connect(os.path.dirname(__file__) + "/ports")
            socket.send_fds(out, [b"."], [real(self, it, 1) for it in range({2 * PAIRS})])
        return real(self, rank, network)

    Forwarder.connect = connect
"""


def _here(script):
    path = f"{os.path.dirname(VCLUST)}:{os.environ['PATH']}"
    return subprocess.check_output(
        script, shell=True, text=True, stdin=subprocess.DEVNULL, env=os.environ | {"PATH": path}
    ).strip()


@contextmanager
def _job(sh, arguments, hook=None):
    before = f"PYTHONPATH={hook}" if hook else ""
    job = sh(f"{before} vclust alloc -d {arguments}")
    try:
        yield job
    finally:
        sh(f"vclust cancel {job}")


def _write_hook(directory, text):
    directory.mkdir()
    directory.chmod(0o777)  # the lab's user leaves marks there
    (directory / "sitecustomize.py").write_text(text)


def _iperf3(sh, bundle, iperf3, arguments, hook=None):
    def measure():
        with _job(sh, f"{arguments} tiny:2", hook) as job:
            if hook:  # which fails if the QEMUs are on the switch after all
                sh(f"rm {hook}/joined-0 {hook}/joined-1")
            sh(f"vclust cp -j {job} {bundle} 'vm[0-1]:/tmp/iperf3'")
            sh(f"vclust service start -j {job} -w vm1 iperf3 -- {iperf3} -s")
            listening = "until grep -qs ':1451 ' /proc/net/tcp /proc/net/tcp6; do sleep 0.1; done"
            sh(f'vclust run -j {job} -w vm1 --timeout 60 -- sh -c "{listening}"')
            report = json.loads(sh(f"vclust run -j {job} -w vm0 -- {iperf3} -c vm1 -t 5 -O 1 -J"))
        return report["end"]["sum_received"]["bits_per_second"] / 1e6

    return measure


def on_one_host(runs, scratch):
    _write_hook(hook := scratch / "direct", _JOIN_DIRECTLY)
    bundle = scratch / "iperf3-files"
    tools = _here, bundle, bundle_iperf3(bundle)
    with offline():
        rate, base = medians(runs, _iperf3(*tools, ""), _iperf3(*tools, "", hook))
    return [Row("iperf3 between two VMs on one host", rate, "Mbit/s", DIRECT, base, at_least=0.8)]


def on_two_hosts(runs):
    prepare()
    with closing(Driver(("a", "b"), plugin=False)) as lab:
        lab.sh("mkdir -p .config/vclust && echo 'nat: false' >.config/vclust/config.yaml")
        _write_hook(lab.home / "direct", _JOIN_DIRECTLY)
        tools = lab.out, "iperf3-files", bundle_iperf3(lab.home / "iperf3-files")
        # Both nodes begin with the machine's first CPU. This leaves b's VM the second.
        blocker = lab.out("sbatch --parsable -w b --mem=1M -o /dev/null --wrap 'sleep 1d'")
        eventually(lambda: lab.slurm(blocker, "State") == "RUNNING")
        direct = _iperf3(*tools, "-N1 --nodelist=a", "/home/alice/direct")
        rate, base = medians(runs, _iperf3(*tools, "-N2"), direct)
    return [Row("  on two hosts", rate, "Mbit/s", DIRECT, base, at_least=0.6)]


def busy_pairs(runs):
    forwarder = Forwarder()
    rates = medians(3 * runs, *(rate_of(forwarder, FULL_FRAMES, it) for it in (PAIRS, 1)))
    many, one = (it * FULL_FRAMES[0] * 8 / 1e6 for it in rates)
    return [Row(f"switch with {PAIRS} busy pairs", many, "Gbit/s", "one pair", one, at_least=1)]


def run_meanwhile(runs, scratch):
    """The pairs also take CPU time from `run`, whichever process has their switch."""

    def beside(fds):
        def measure():
            with pumping(map(os.dup, fds), FULL_FRAMES):
                return run()

        return measure

    _write_hook(hook := scratch / "lending", _LEND_PORTS)
    with ExitStack() as held:
        inbox = held.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        inbox.bind(str(hook / "ports"))
        held.enter_context(offline())
        job = held.enter_context(_job(_here, "tiny", hook))
        own, other = socket.recv_fds(inbox, 1, 2 * PAIRS)[1], Forwarder()
        others = [other.connect(rank) for rank in range(2 * PAIRS)]
        for fd in own + others:
            held.callback(os.close, fd)
        run = command(VCLUST, "run", "-j", job, "--", "true")
        busy, elsewhere, idle = medians(3 * runs, beside(own), beside(others), run)
    return [
        Row("  run -- true meanwhile", busy, "s", "their switch in another job", elsewhere, 1.5),
        Row("  the same", busy, "s", "an idle machine", idle),
    ]


def measure(runs, scratch):
    with tempfile.TemporaryDirectory() as directory:
        rows = on_one_host(runs, Path(directory))
        if os.getuid():
            print("leaving out iperf3 on two hosts, whose lab needs root", file=sys.stderr)
        else:
            rows += on_two_hosts(runs)
        return rows + busy_pairs(runs) + run_meanwhile(runs, Path(directory))
