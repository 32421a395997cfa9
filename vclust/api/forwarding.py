"""Forwarded ports, for `Cluster.forward`."""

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

    for text in (*ports, *(users := several(allow))):
        if not isinstance(text, str):
            raise UsageError(f"expected text, such as 'vm0:8888' or a user's name, not {text!r}.")
    access = parse_access(address, users, bool(public))
    with forwarding(job, chosen_ports(job, ports, access, REPORTER), access, REPORTER) as used:
        yield used
