"""Starts etcd and a job's node agent while the client still loads, and checks the request."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from uuid import uuid4

from ...config.settings import Settings
from ...keystore.server.private import PrivateServer
from ...model.errors import VclustError
from ...system import limits, spawn
from ...system.debug_log import ignored
from ...system.processes import CLUSTER_MARK, unmarked_environment

_THREADS = 64  # that it must be able to start. With fewer, the request's check comes first


class EarlyAgent(NamedTuple):
    cluster: str
    process: spawn.Child  # it does nothing until its order, and exits when its stdin ends


def start_node_agent(settings: Settings, cluster: str, has_vms: bool) -> spawn.Child:
    env = unmarked_environment() | settings.absolute_paths() | {CLUSTER_MARK: cluster}
    return spawn.start_piped([*spawn.module("vclust.node"), *(["vms"] if has_vms else [])], env)


@contextmanager
def head_start(settings: Settings, has_vms: bool) -> Iterator[list[EarlyAgent]]:
    """Give the agent, if it could be started. Unless it is taken from the list, it is ended."""
    agents: list[EarlyAgent] = []
    with ExitStack() as held:
        with ignored(VclustError, OSError):  # it is tried again, and then reported
            limits.check_threads(_THREADS)
            cluster = str(uuid4())
            agents.append(EarlyAgent(cluster, start_node_agent(settings, cluster, has_vms)))
            held.callback((server := PrivateServer(settings)).release)
            server.request()
        try:
            yield agents
        finally:
            for unused in agents:
                with unused.process:
                    unused.process.kill()
