"""A cluster in a job of Grid Engine or PBS, from its start to its release."""

import os
import re
import shlex
import threading
import time
from collections.abc import Sequence

from msgspec.structs import replace

from ...config.grid import fill
from ...config.settings import Settings
from ...jobs.record import Job
from ...model import lifecycle
from ...model.errors import UsageError
from ...model.hosts.placement import Placement
from ...model.request import Request
from ...protocol import envelope, tls
from ...protocol.hosts import Hosts, ScheduledHosts
from ...system import spawn
from ...system.debug_log import ignored
from ...system.directories import host_name
from ...system.processes import unmarked_environment
from ...system.records import read_record
from ..allocation import Observer
from ..scheduled.allocation import ScheduledAllocation
from ..scheduled.placement import Share, first_hosts, hosts_in, place
from . import environment, launch_protocol, remote
from .host_files import Host, find_host
from .launch_protocol import Brief, Setup, Usage
from .status_files import BEAT_SECONDS, StatusFiles

# Grid Engine would run the job again for 99, and keep it in the queue for 100.
_SPECIAL_STATUSES = (99, 100)
_OUTLIVED = lifecycle.imposed("the job that it ran in has ended")


def fit(request: Request, job: Job, hosts: Sequence[Host]) -> Placement:
    """Place the ranks on a job's hosts. A slot is a CPU, and memory is not counted."""
    shares = {host.name: Share(range(host.slots), 0) for host in hosts}
    if job.scheduler.is_borrowed:
        shares = first_hosts(request, shares, job.id)
    try:
        return place(request, shares, hosts_in(request, list(shares.values()), ()))
    except UsageError as error:
        held = ", ".join(f"{len(share.cpus)} on {name}" for name, share in list(shares.items())[:8])
        more = ", ..." if len(shares) > 8 else ""
        raise UsageError(f"{error} Its slots: {held}{more}.") from None


def launch_command(words: Sequence[str], host: Host, command: Sequence[str]) -> list[str]:
    """Fill in the site's way to run a command on a host. With %{command}, a shell reads it."""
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
        self._released = threading.Event()
        hosts = environment.hosts(self._env)
        placement = fit(request, job, hosts)
        self._hosts = {host.name: host for host in hosts}
        self._near = find_host(list(self._hosts), host_name())
        self._begun, self._used_before = time.monotonic(), Usage.own()
        self.time_limit = request.time_limit or None
        self._port = tls.listen(settings.port_range)
        try:
            job = job.noting(
                native_id=environment.native_id(self._env),
                address=self._near or host_name(),
                port=self._port.getsockname()[1],
            )
            StatusFiles(job).beat()
            super().__init__(settings, request, job, placement)
        except BaseException:
            self._port.close()
            raise

    def begin(self, observer: Observer) -> None:
        super().begin(observer)
        threading.Thread(target=self._beat, daemon=True).start()

    def launch(self) -> tuple[spawn.Child, Hosts]:
        hosts, port = self.placement.hosts, self._port.fileno()
        commands = {host: self._command(index, host) for index, host in enumerate(hosts)}
        variables = remote.agent_variables() | self._settings.absolute_paths()
        arguments = ["vms", "remote"] if self._has_vms else ["remote"]
        brief = Brief(arguments, variables, self._settings.grace_period)
        setup = Setup(self.job.job_dir, str(self.cluster_dir), commands, self._near, brief)
        argv = [*spawn.module(f"{__package__}.fanout"), str(port)]
        child = spawn.start_piped(argv, unmarked_environment(), [port])
        self._issue_certificate()
        assert child.stdin
        with ignored(BrokenPipeError):  # its exit says why
            child.stdin.write(envelope.line(setup))
            child.stdin.flush()
        slots = {host: self._hosts[host].slots for host in hosts}
        variables = environment.for_guests(self._env)
        name = launch_protocol.HOST_VARIABLE
        return child, ScheduledHosts(name, variables, slots=slots, ports=self.ports)

    def revise(self, job: Job, ending: lifecycle.Ending) -> Job:
        # The scheduler cannot count what ssh has started.
        far = read_record(self.cluster_dir / launch_protocol.FAR_USAGE, Usage)
        used = Usage.own() + (far or Usage())
        usage = {
            "wall_seconds": round(time.monotonic() - self._begun, 2),
            "cpu_seconds": round(used.cpu_seconds - self._used_before.cpu_seconds, 2),
            "max_rss_mib": used.max_rss_mib,
        }
        return replace(job, usage=usage)

    def release(self, job: Job) -> None:
        self._released.set()
        with self._port:
            super().release(job)

    def exit_status(self, job: Job) -> int:
        return 1 if job.exit_status in _SPECIAL_STATUSES else super().exit_status(job)

    def _host_addresses(self) -> dict[str, str]:
        # On a Cray, the file has the nodes' numbers.
        return {host: host for host in self.placement.hosts if not host.isdecimal()}

    def _command(self, index: int, host: str) -> list[str]:
        address = "127.0.0.1" if host == self._near else self.job.scheduler.address
        shim = remote.command("remote_shim", self.job.job_dir)
        shim += [address, str(self.job.scheduler.port), str(index)]
        if host == self._near:
            return shim
        return launch_command(self._settings.batch.grid.launcher_words, self._hosts[host], shim)

    def _beat(self) -> None:
        files = StatusFiles(self.job)
        while True:
            files.beat()
            if files.is_cancelled():
                self._observer.on_end(lifecycle.CANCELLED)
            elif environment.has_ended(self._env):
                self._observer.on_end(_OUTLIVED)
            if self._released.wait(BEAT_SECONDS):
                return
