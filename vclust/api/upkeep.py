"""What `vclust doctor` and `vclust gc` do."""

from collections.abc import Sequence

from ..client.gc import Garbage, collect_garbage
from ..model.findings import Finding
from .arguments import several
from .notices import REPORTER


def doctor(*, backend: str | None = None, fix: bool = False, update: bool = False) -> list[Finding]:
    """Check this host. `fix` first fetches what is missing, and `update` also what was fetched."""
    from ..client.doctor import check_host, fix_host  # which loads gRPC

    fixes = fix_host(backend, update, REPORTER) if fix or update else []
    return [*fixes, *check_host(backend)]


def doctor_nodes(
    hosts: str | None = None, *, backend: str | None = None, scheduler_args: Sequence[str] = ()
) -> dict[str, list[Finding]]:
    """Check the compute nodes, all or those of a list such as `n[1-4]`, each in a short job."""
    from ..client.doctor import check_nodes

    return check_nodes(backend, hosts, several(scheduler_args))


def gc(*, everything: bool = False, dry_run: bool = False) -> list[Garbage]:
    """Clear what crashes have left on this host, and trim the caches. Return what has gone."""
    return list(collect_garbage(everything, dry_run, REPORTER))
