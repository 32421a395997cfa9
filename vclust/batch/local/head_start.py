"""Starts a job's node agent and etcd while its client is still loading."""

from uuid import uuid4

from ...config.settings import Settings
from ...keystore.server.private import PrivateServer
from ...system import spawn
from ...system.debug_log import ignored
from ...system.processes import CLUSTER_MARK, unmarked_environment
from ..manager import HeadStart


def start_node_agent(settings: Settings, cluster: str, has_vms: bool) -> spawn.Child:
    """Start a node agent. It does nothing until its order, and exits when its stdin ends."""
    env = unmarked_environment() | settings.absolute_paths() | {CLUSTER_MARK: cluster}
    return spawn.start_piped([*spawn.module("vclust.node"), *(["vms"] if has_vms else [])], env)


class LocalHeadStart(HeadStart):
    def __init__(self, settings: Settings, has_vms: bool) -> None:
        self._settings = settings
        self._server: PrivateServer | None = None
        self.cluster = str(uuid4())
        self._agent: spawn.Child | None = None
        with ignored(OSError):  # the allocation tries again, and reports that
            self._agent = start_node_agent(settings, self.cluster, has_vms)

    def note_checked(self) -> None:
        self._server = PrivateServer(self._settings)
        self._server.request()

    def take_agent(self) -> spawn.Child | None:
        agent, self._agent = self._agent, None
        return agent

    def close(self) -> None:
        if self._server:
            self._server.release()
        if unused := self.take_agent():
            with unused:
                unused.kill()
