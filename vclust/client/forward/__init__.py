"""Brings VMs' ports to this host, by the same way as `run`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ...jobs.record import Job
from ...model.errors import VclustError
from ...model.report import Reporter, describe
from .ports import Access, published_ports


@contextmanager
def forwarding_published(job: Job, reporter: Reporter) -> Iterator[None]:
    """Forward the ports of a ready job's Compose file, if it has any. A failure is only told."""
    with ExitStack() as stack:
        try:
            if wanted := published_ports(job, Access(), reporter):
                from .forwarder import forwarding

                for port in stack.enter_context(forwarding(job, wanted, Access(), reporter)):
                    reporter.notice(f"forwarding {port.local} to {port.remote}")
        except (VclustError, OSError) as error:
            reporter.notice(f"no port is forwarded: {describe(error)}")
        yield
