"""A cluster in a job of Grid Engine or PBS, from its start to its release."""

import os
import re
import shlex
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from ...config.grid import fill
from ...config.settings import Settings
from ...jobs.record import Job
from ...model import lifecycle
from ...model.errors import UsageError
from ...model.placement import Placement
from ...model.request import Request
from ...model.scheduler_options import parse_options, value_of
from ...model.states import State
from ...protocol import tls
from ...protocol.hosts import Hosts, ScheduledHosts
from ...system import sockets, spawn
from ...system.directories import host_name
from ...system.processes import unmarked_environment
from ...system.records import read_record
from ..manager import Observer
from ..scheduled.allocation import ScheduledAllocation
from ..scheduled.placement import Share, counts_in, first_hosts, place
from ..scheduled.store import origin_of
from . import environment, launch_protocol, remote
from .host_files import Host, find_host
from .status_files import BEAT_SECONDS, Traces

# Grid Engine would run the job again for 99, and keep it in the queue for 100.
_SPECIAL_STATUSES = (99, 100)
_OUTLIVED = lifecycle.Ending(State.CANCELLED, "the job that it ran in has ended", None)


def fit(request: Request, job: Job, hosts: Sequence[Host]) -> Placement:
    """A slot is a CPU. Neither host file says how much memory the job has."""
    shares = {host.name: Share(range(host.slots), 0) for host in hosts}
    if origin_of(job).is_borrowed:
        nodes = value_of(parse_options(request.scheduler_args), "nodes")
        shares = first_hosts(shares, nodes, job.id)
    try:
        return place(request, shares, counts_in(request, list(shares.values()), ()))
    except UsageError as error:
        held = ", ".join(f"{len(share.cpus)} on {name}" for name, share in list(shares.items())[:8])
        raise UsageError(f"{error} Its slots: {held}{', ...' * (len(shares) > 8)}.") from None


def launch_command(words: Sequence[str], host: Host, command: Sequence[str]) -> list[str]:
    """With %{command}, a shell will read it. Without, its words follow the launcher's."""
    number = re.search(r"([0-9]+)[^0-9]*$", host.name.partition(".")[0])
    if not number and any("%{number}" in word for word in words):
        raise UsageError(f"the launcher needs a host's number, and {host.name} has none.")
    values = {
        "host": host.name,
        "index": host.first_entry,
        "number": number and int(number[1]),
        "slots": host.slots,
        "command": shlex.join(command),
    }
    is_quoted = any("%{command}" in word for word in words)
    return [*(fill(word, values) for word in words), *(() if is_quoted else command)]


class DrmaaAllocation(ScheduledAllocation):
    def __init__(self, settings: Settings, request: Request, job: Job) -> None:
        self._env = dict(os.environ)
        hosts = environment.hosts(self._env)
        placement = fit(request, job, hosts)
        self._hosts = {host.name: host for host in hosts}
        self._near = find_host(list(self._hosts), host_name())
        self._begun, self._used_before = time.monotonic(), launch_protocol.usage()
        self.time_limit = request.time_limit or None
        self._port = tls.listen()
        notes = {
            "native_id": environment.native_id(self._env),
            "address": self._near or host_name(),
            "port": self._port.getsockname()[1],
        }
        try:
            job = replace(job, scheduler={**job.scheduler, **notes})
            Traces(job).beat()
            super().__init__(settings, request, job, placement)
        except BaseException:
            self._port.close()
            raise

    def begin(self, observer: Observer) -> None:
        self._observer = observer
        threading.Thread(target=self._beat, daemon=True).start()
        observer.on_turn(False)

    def launch(self) -> tuple[spawn.Child, Hosts]:
        hosts = self.placement.hosts
        setup = sockets.line(
            job_dir=self.job.job_dir,
            cluster_dir=str(self.cluster_dir),
            commands=[(host, self._command(index, host)) for index, host in enumerate(hosts)],
            near=self._near,
            grace=self._settings.grace_period,
            agent=["vms"] * self._has_vms + ["remote"],
            variables=remote.agent_variables() | self._settings.absolute_paths(),
        )
        child = spawn.start(
            [*spawn.module(f"{__package__}.fanout"), str(self._port.fileno())],
            stdin=spawn.PIPE,
            stdout=spawn.PIPE,
            stderr=spawn.MERGED,
            env=unmarked_environment(),
            cwd="/",
            fds=[self._port.fileno()],
            session=True,
        )
        self._admit_agents()
        assert child.stdin
        with suppress(BrokenPipeError):
            child.stdin.write(setup)
            child.stdin.flush()
        slots = {host: self._hosts[host].slots for host in hosts}
        variables = environment.for_guests(self._env)
        return child, ScheduledHosts(launch_protocol.HOST_VARIABLE, variables, slots=slots)

    def revise(self, job: Job) -> Job:
        """The scheduler cannot count what ssh has started."""
        near, far = (
            launch_protocol.usage(),
            read_record(self.cluster_dir / launch_protocol.FAR_USAGE) or {},
        )
        cpu = near["cpu_seconds"] - self._used_before["cpu_seconds"] + far.get("cpu_seconds", 0)
        usage = {
            "wall_seconds": round(time.monotonic() - self._begun, 2),
            "cpu_seconds": round(cpu, 2),
            "max_rss_mib": max(near["max_rss_mib"], far.get("max_rss_mib", 0)),
        }
        return replace(job, usage=usage)

    def release(self, job: Job) -> None:
        with self._port:
            super().release(job)

    def exit_status(self, job: Job) -> int:
        return 1 if job.exit_status in _SPECIAL_STATUSES else super().exit_status(job)

    def _host_addresses(self) -> dict[str, str]:
        """On a Cray, the file has the nodes' numbers."""
        return {host: host for host in self.placement.hosts if not host.isdecimal()}

    def _command(self, index: int, host: str) -> list[str]:
        address = "127.0.0.1" if host == self._near else self.job.scheduler["address"]
        shim = remote.command("remote_shim", self.job.job_dir)
        shim += [address, str(self.job.scheduler["port"]), str(index)]
        if host == self._near:
            return shim
        return launch_command(self._settings.batch.grid.launcher_words, self._hosts[host], shim)

    def _beat(self) -> None:
        traces = Traces(self.job)
        while True:
            traces.beat()
            if traces.is_cancelled():
                self._observer.on_end(lifecycle.cancelled())
            elif environment.has_ended(self._env):
                self._observer.on_end(_OUTLIVED)
            if self._released.wait(BEAT_SECONDS):
                return
