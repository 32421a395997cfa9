"""All that is checked or made before a job is allocated."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from ...batch.manager import BatchManager
from ...config.settings import Settings
from ...model.errors import UsageError
from ...model.report import Reporter
from ...model.request import Request
from ...model.stack.wiring import has_own_networks, roster_for
from ...node.plan import Plan
from ...system.machine import limits
from ...vm.spec import SavedVm, VmSpec
from ...vm.templates.catalogue import Catalogue
from ..jobs import Jobs
from .backend import Backend

if TYPE_CHECKING:
    from ...checkpoints.store import Checkpoint
    from .succession import Succession


class Prepared(NamedTuple):
    jobs: Jobs
    manager: BatchManager
    request: Request
    plan: Plan
    restored: "Checkpoint | None"


def prepare(
    backend: Backend,
    request: Request,
    reporter: Reporter,
    may_nest: bool,
    script: bytes | None = None,
) -> Prepared:
    """Check a request and plan its job. A batch job's `script` may hold scheduler options."""
    with reporter.working():
        return _prepare(backend, request, reporter, may_nest, script)


def succession_of(
    prepared: Prepared, is_batch: bool, reporter: Reporter
) -> "AbstractContextManager[Succession | None]":
    """The block in which to start a job. It gives its claims, if it has to do with a checkpoint."""
    if not (prepared.restored or prepared.request.ckpt):
        return nullcontext()
    from .succession import Succession

    return Succession(prepared, is_batch, reporter)


def _prepare(
    backend: Backend, request: Request, reporter: Reporter, may_nest: bool, script: bytes | None
) -> Prepared:
    settings, manager = backend
    jobs = Jobs(settings, manager)
    if outer := None if may_nest else jobs.enclosing():
        raise UsageError(
            f"this is already inside vclust job {outer.label}.",
            "Use `vclust run` here, or leave the job first.",
        )
    if request.compose:
        from ..stack.preparation import with_stack

        request = with_stack(settings, request, reporter)
    if request.image is not None:
        from .image import with_image

        request = with_image(request, reporter).request
    request, saved, specs = replace(request, backend=manager.name), list[SavedVm](), {}
    restored = None
    if request.restore is not None:
        from .restore import restoring

        request, restored = restoring(
            settings, request, manager.has_site_networks, reporter, is_waited_for=script is None
        )
        request, saved = manager.refine(request, script or b""), restored.vms
    else:
        catalogue = Catalogue(settings)
        request = manager.refine(catalogue.size(request, manager.has_resource_sets), script or b"")
    request.templates()
    manager.check(request)
    limits.check_threads(_threads(request, manager))
    if has_own_networks(request):
        roster_for(request)
    if request.stack and not saved:
        from ..stack.preparation import make_storage

        # A job in a scheduler's queue may well start after the one that has them now.
        make_storage(settings, request.stack, must_be_free=manager.runs_here or script is None)
    if not saved:
        found = catalogue.specs(request).items()
        if request.built_disk:
            from ...vm.building import for_building

            found = {name: for_building(spec, request, settings) for name, spec in found}.items()
        specs = {name: _checked(settings, manager, spec, reporter) for name, spec in found}
    for vm in saved if manager.runs_here else ():
        _checked(settings, manager, vm.spec, reporter)
    seconds = [spec.boot_timeout for spec in (*specs.values(), *(vm.spec for vm in saved))]
    longest = max(seconds, default=request.boot_timeout or settings.boot_timeout)
    plan = Plan(specs, longest, settings.grace_period, request, tuple(saved))
    uses = {use for spec in specs.values() for use in spec.uses}
    return Prepared(jobs, manager, replace(request, uses=tuple(uses)), plan, restored)


def _threads(request: Request, manager: BatchManager) -> int:
    """A generous count of the threads that the job starts on this host."""
    launcher = 12 + min(os.cpu_count() or 1, 16)  # gRPC has one for each core, up to that
    if not manager.runs_here:
        return launcher + 12  # the scheduler's commands
    ranks = sum(5 + request.cpus_of(it) if it.is_vm else 1 for it in request.templates())
    return launcher + 16 + ranks  # etcd and the node agent


def _checked(settings: Settings, manager: BatchManager, spec: VmSpec, reporter: Reporter) -> VmSpec:
    """Complete a spec. vclust's own files are always made here, as other hosts may be offline."""
    from ...vm.host_check import for_this_host, with_cached_files

    if manager.runs_here:
        return for_this_host(settings, spec, reporter)[1]
    return with_cached_files(settings, spec, reporter)
