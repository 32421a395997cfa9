"""How a client reaches the node agents that hold some ranks."""

import socket
from collections.abc import Sequence
from pathlib import Path

from ..guest.command import Result
from ..model.errors import Cause, VclustError
from ..model.hosts.placement import Endpoint
from ..protocol.certificates import MEMBER
from ..system import sockets
from ..system.directories import host_name
from .directory import JobDirectory
from .record import Job

# Ranks of one host, and the connection to it or why there is none. Hosts may share a connection.
Route = tuple[list[int], socket.socket | str]
LOST_WITH_AGENT = Result.lost("was lost, with its node agent")


def open_routes(job: Job, ranks: Sequence[int]) -> list[Route]:
    ending = VclustError(
        f"job {job.label} is ending, and takes no more commands.", cause=Cause.JOB_ENDING
    )
    directory, wanted = JobDirectory.of(job), dict[Endpoint, list[int]]()
    endpoints, placement = directory.endpoints.read(), directory.read_placement()
    if not endpoints:
        raise VclustError(
            f"{directory.path} does not say where the job's hosts are.",
            "If an earlier release of vclust has started the job, use that one.",
        )
    for rank in ranks:
        wanted.setdefault(endpoints[placement.host_index(rank)], []).append(rank)
    found: dict[Endpoint, socket.socket | str] = {}
    for endpoint in wanted:
        is_here = not endpoint.port or endpoint.hostname == host_name()
        if is_here and (near := sockets.connect(Path(endpoint.socket))):
            found[endpoint] = near
        elif not endpoint.port:
            raise ending
    if far := {endpoint: here for endpoint, here in wanted.items() if endpoint not in found}:
        try:
            found |= zip(far, _open_far(directory.path, far), strict=True)
        except FileNotFoundError:  # the key goes with the cluster
            raise ending from None
    return [(ranks, found[endpoint]) for endpoint, ranks in wanted.items()]


def _open_far(job_dir: Path, ranks: dict[Endpoint, list[int]]) -> list[socket.socket | str]:
    from ..protocol.tls import Purpose
    from .tunnels import has_files_for, open_tunnels

    if has_files_for(len(ranks)):
        return open_tunnels(job_dir, [*ranks], Purpose.STREAMS)
    from .bundle import open_bundle

    (job_dir / MEMBER).stat()  # its carriers need the key
    return open_bundle(job_dir, ranks)
