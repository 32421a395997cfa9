"""The registry under many writers, and `ps` over many jobs, on a one-member etcd on loopback."""

import multiprocessing
import socket
import statistics
import subprocess
import time
import uuid
from contextlib import ExitStack, contextmanager
from functools import partial

from vclust.config.settings import load_settings
from vclust.keystore import keys
from vclust.keystore.client import Client, UserConnection
from vclust.keystore.connection import Members
from vclust.keystore.operations import delete, grpc, put, rpc, unchanged
from vclust.keystore.registry import Registry
from vclust.keystore.server.private import find_etcd
from vclust.keystore.values import Identity, Status, encode
from vclust.model.hosts import cores
from vclust.model.states import State

from .rows import VCLUST, Row, command, medians

_NO_PROXY = [("grpc.enable_http_proxy", 0)]
WRITERS = 32
BURST = 10  # operations of each writer between two clean-ups, so that the jobs present stay few
MACHINE, DEMAND = [cores.Core((cpu,), 0) for cpu in range(2)], cores.Demand(1, 1, spread=True)


def connect(endpoint):
    return Client(UserConnection(Members((endpoint,)), 30), "")


def allocate(registry):
    cluster = str(uuid.uuid4())
    job = Identity(registry.next_id(), cluster, "user", "host", "tiny", 1, cluster, time.time())
    registry.register(job, partial(cores.choose, job.id, MACHINE, DEMAND), DEMAND.considers)
    return job


def writer(endpoint, pipe):
    client, jobs = connect(endpoint), []
    registry, stub = Registry(client), rpc.KVStub(grpc.insecure_channel(endpoint, _NO_PROXY))
    while order := pipe.recv():
        kind, count = order
        for _ in range(count):
            if kind == "bare":
                key = f"/bare/{uuid.uuid4()}"
                stub.Txn(rpc.TxnRequest(compare=[unchanged(key, 0)], success=[put(key, b"x")]))
            elif kind == "allocate":
                jobs.append(allocate(registry))
            elif kind == "release":
                registry.release(jobs.pop(), Status(), 0, keep_record=False)
            else:  # a job to stay, with the keys that its launcher would write
                job = allocate(registry)
                status = put(keys.status(job.user, job.id), encode(Status(State.RUNNING)))
                client.transact([status, put(keys.heartbeat(job.user, job.id), encode())])
        pipe.send(True)


@contextmanager
def etcd(directory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        endpoint = f"127.0.0.1:{probe.getsockname()[1]}"
    argv = [
        find_etcd(load_settings()),
        "--data-dir=data",
        "--initial-cluster=default=unix://peer:0",
    ]
    argv += [f"--{x}-client-urls=http://{endpoint}" for x in ("listen", "advertise")]
    argv += [f"--{x}-peer-urls=unix://peer:0" for x in ("listen", "initial-advertise")]
    directory.mkdir()
    with subprocess.Popen(argv, cwd=directory, stderr=subprocess.DEVNULL) as server:
        try:
            yield endpoint
        finally:
            server.terminate()


def measure(runs, scratch):
    with ExitStack() as held:
        endpoint = held.enter_context(etcd(scratch.parent / "etcd"))
        context, pipes = multiprocessing.get_context("spawn"), []
        for _ in range(WRITERS):
            ours, theirs = context.Pipe()
            process = context.Process(target=writer, args=(endpoint, theirs))
            process.start()
            held.callback(process.join)
            held.callback(ours.send, None)
            pipes.append(ours)

        def rate(kind, total=WRITERS * BURST):
            begun = time.perf_counter()
            for index, pipe in enumerate(pipes):
                pipe.send((kind, len(range(index, total, WRITERS))))
            for pipe in pipes:
                pipe.recv()
            return total / (time.perf_counter() - begun)

        def allocations():
            found = rate("allocate")
            rate("release")
            return found

        configuration = scratch.parent / "site/vclust"
        configuration.mkdir(parents=True)
        (configuration / "batch.yaml").write_text(
            f"type: local\nsettings:\n  etcd-servers: {endpoint}"
        )
        ps = command("env", f"XDG_CONFIG_HOME={configuration.parent}", VCLUST, "ps", "--all")
        client, rounds = connect(endpoint), []
        allocations()
        for _ in range(runs):
            rate("stay", 10)
            few = medians(3, allocations)
            rate("stay", 990)
            rounds.append(few + medians(3, allocations, partial(rate, "bare", 3 * WRITERS * BURST)))
            client.transact(
                [delete("/vclust/global/" + tree, True) for tree in ("jobs/", "names/", "hosts/")]
            )
            client.transact([delete(tree, True) for tree in ("/vclust/public/", "/bare/")])
        few, many, bare = map(statistics.median, zip(*rounds, strict=True))
        rate("stay", 1000)
        (thousand,) = medians(runs, ps)
        rate("stay", 9000)
        (ten_thousand,) = medians(runs, ps)
    name = f"allocations, {WRITERS} writers, 1,000 jobs present"
    return [
        Row(name, many, "/s", "bare transactions", bare, at_least=0.25),
        Row("  the same", many, "/s", "with 10 jobs present", few, at_least=0.8),
        Row("ps --all, 10,000 jobs", ten_thousand, "s", "with 1,000 jobs", thousand, 10),
    ]
