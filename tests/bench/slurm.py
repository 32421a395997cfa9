"""Rows for the Slurm backend, measured in the lab. They need root."""

import gc
import re
import shlex
import time
from contextlib import closing

from tests.support.lab.driver import Driver
from tests.support.lab.software import prepare
from vclust.batch.scheduled.placement import Share, in_blocks, place
from vclust.model.hosts.placement import Placement, Run
from vclust.model.request import Request
from vclust.system.codec import decode, encode

from .rows import Row, medians

BASELINE = "salloc -N3 srun /opt/vclust/bin/python -c 'import grpc, yaml, jsonschema'"
_NAME = "salloc srun python imports"
_TIMED = """
import subprocess, time
begun = time.perf_counter()
subprocess.run({argv!r}, stdin=subprocess.DEVNULL, check=True)
print(time.perf_counter() - begun)
"""
_METRICS = """
import json, os, ssl, time, urllib.request
from vclust.client.jobs import Jobs
directory = Jobs().select().job_dir
first = json.load(open(directory + "/endpoints.json"))["hosts"][0]
tls = ssl.create_default_context(cafile=directory + "/authority.pem")
tls.check_hostname, tls.verify_flags = False, 0
tls.load_cert_chain(directory + "/member.pem")
time.sleep(2)
url = "https://{address}:{etcd_port}/metrics".format(**first)
print(urllib.request.urlopen(url, context=tls).read().decode())
"""
_SITE_METRICS = """
import urllib.request
print(urllib.request.urlopen("http://127.0.0.1:2382/metrics").read().decode())
"""
# Those of the user's commands. slurmd's own, such as the end of each epilog, are root's.
_CALLS = r"sdiag | sed -n 's/^\s*alice .*count:\([0-9]*\).*/\1/p'"


def _timed(lab, command):
    def measure():
        lab.await_nodes()  # the last job's epilog is no part of this one
        return float(lab.python(_TIMED.format(argv=shlex.split(command))))

    return measure


def _times(lab, mode, runs):
    hosts, vms = (
        _timed(lab, f"vclust alloc -N3 {what} -- true") for what in ("host:3", "-c2 tiny:6")
    )
    vms()
    work, base = medians(2 * runs + 1, hosts, _timed(lab, BASELINE))
    return [
        Row(f"alloc -N3 host:3 -- true, {mode}", work, "s", _NAME, base, 4),
        Row("  with tiny:6", *medians(runs, vms), "s", _NAME, base),
    ]


def _sixty_hosts(runs):
    imports = "import asyncio, ssl"
    with closing(Driver([f"n{index}" for index in range(60)], False)) as lab:
        work = _timed(lab, "vclust alloc -N60 host:60 -- vclust run -- true")
        work()
        base = _timed(lab, f"salloc -N60 srun /opt/vclust/bin/python -c '{imports}'")
        work, base = medians(runs, work, base)
    name = "alloc -N60 host:60 -- vclust run -- true"
    return Row(name, work, "s", f"salloc srun {imports}", base, 1.6)


def _requests(metrics):
    return sum(map(int, re.findall(r"^grpc_server_started_total\S* (\d+)$", metrics, re.M)))


def _counts(lab, hosts, ranks):
    """Calls to slurmctld, and requests to etcd, of one job that has a network."""
    network = "--resource-set vxlan" if lab.has_plugin else ""
    alloc = f"vclust alloc -N{hosts} {network} --mem=2G tiny,host:{ranks - 1} -- "
    lab.await_nodes()
    calls = -int(lab.as_root(_CALLS) or 0)
    if lab.has_plugin:
        requests = -_requests(lab.python(_SITE_METRICS))
        lab.sh(alloc + "true")
        lab.await_nodes()
        requests += _requests(lab.python(_SITE_METRICS))
    else:
        requests = _requests(lab.out(alloc + f"/opt/vclust/bin/python -c {shlex.quote(_METRICS)}"))
    return calls + int(lab.as_root(_CALLS)), requests


def _growth(lab, mode):
    _counts(lab, 3, 3)  # a user's first job also makes their account
    (few, small), (many, large) = _counts(lab, 3, 3), _counts(lab, 24, 48)
    base = "3 hosts, 3 ranks"
    return [
        Row(f"calls to slurmctld, 24 hosts, 48 ranks, {mode}", many, "calls", base, few, 1),
        Row("  requests to etcd", large, "requests", base, small, 8),
    ]


def _placing(ranks):
    shares = {f"n{index}": Share((0, 1), 4096) for index in range(ranks // 2)}

    def measure():
        gc.collect()  # or one size pays for the garbage of the other
        begun = time.perf_counter()
        placement = place(Request(f"tiny:{ranks}"), shares, in_blocks([2] * len(shares)))
        Placement.from_runs(decode(encode(placement.runs()), list[Run]))
        return 1000 * (time.perf_counter() - begun)

    return measure


def measure(runs, scratch):
    prepare()
    rows = []
    for plugin, mode in ((False, "no admin"), (True, "plugin")):
        with closing(Driver(plugin=plugin)) as lab:
            rows += _times(lab, mode, runs)
        with closing(Driver([f"n{index}" for index in range(24)], plugin)) as lab:
            rows += _growth(lab, mode)
    rows.append(_sixty_hosts(runs))
    many, few = medians(21, _placing(10_000), _placing(1000))
    return [*rows, Row("placing and storing 10,000 ranks", many, "ms", "1,000 ranks", few, 12)]
