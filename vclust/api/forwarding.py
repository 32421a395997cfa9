"""Forwarded ports, for `Cluster.forward` and `Cluster.display`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from ..client.forward.ports import ForwardedPort, chosen_ports, parse_access
from ..jobs.record import Job
from ..model.errors import UsageError
from .arguments import several
from .notices import REPORTER


@contextmanager
def forwarded(
    job: Job, ports: Sequence[str], allow: str | Iterable[str], public: bool, address: str | None
) -> Iterator[list[ForwardedPort]]:
    from ..client.forward.forwarder import forwarding

    access = parse_access(address, _texts(several(allow)), bool(public))
    with forwarding(
        job, chosen_ports(job, _texts(ports), access, REPORTER), access, REPORTER
    ) as used:
        yield used


@contextmanager
def displayed(
    job: Job,
    rank: int,
    port: int | None,
    allow: str | Iterable[str],
    public: bool,
    address: str | None,
) -> Iterator[ForwardedPort]:
    from ..client.forward.forwarder import forwarding
    from ..client.forward.screens import screen_port

    access = parse_access(address, _texts(several(allow)), bool(public))
    with forwarding(job, [screen_port(job, rank, port, access)], access, REPORTER) as (used,):
        yield used


def _texts(given: Sequence[str]) -> Sequence[str]:
    for text in given:
        if not isinstance(text, str):
            raise UsageError(f"expected text, such as 'vm0:8888' or a user's name, not {text!r}.")
    return given
