"""The request that a checkpoint stands for."""

import os
from pathlib import Path

from msgspec.structs import replace

from ...checkpoints import store
from ...config.settings import Settings
from ...images.blobs import Progress
from ...model.definition import Template
from ...model.errors import UsageError
from ...model.report import Reporter
from ...model.request import Request
from ...model.scheduler_options import parse_options
from ...system.debug_log import ignored
from ...vm.devices import Drive, NatCard
from ...vm.spec import checked_mount, is_late
from ...vm.storage import drives
from ...vm.templates.catalogue import Catalogue

_FIXED = {
    "cpus": "-c",
    "memory_per_cpu": "--mem-per-cpu",
    "mounts": "--mount",
    "kernel": "--kernel",
    "append": "--append",
    "gdb": "--gdb",
    "on_panic": "--on-panic",
    "cold": "--cold",
    "image": "--image",
    "disks": "--disk",
    "user_data": "--user-data",
}
# They say where a job may run, and not where it happened to.
_KEPT_OPTIONS = ("partition", "account", "qos", "constraint")


def is_checkpoint(path: str) -> bool:
    return os.path.isfile(os.path.join(path, store.MANIFEST))


def restoring(
    settings: Settings,
    request: Request,
    has_site_networks: bool,
    reporter: Reporter,
    is_waited_for: bool,
) -> tuple[Request, store.Checkpoint]:
    for field in _FIXED.keys() & request.stated:
        raise UsageError(
            f"a checkpoint's VMs come back as they were, so {_FIXED[field]} cannot apply."
        )
    reporter.progress("checking the checkpoint")
    found = store.load(Path(os.path.abspath(request.restore or "")))
    earlier, vms = found.request, found.vms
    for vm in vms:
        for mount in vm.spec.mounts:
            if not is_late(mount.host):
                checked_mount(mount)
        # Its host checks in any case. A job that may wait may find a later checkpoint.
        if is_waited_for and all(os.path.isfile(drive.path) for drive in vm.spec.all(Drive)):
            drives.check_unchanged(vm, Progress())
    names = {vm.spec.name for vm in vms for card in vm.spec.all(NatCard) if card.kind == "user"}
    opened = _with_user_network(settings, names)
    for rank, vm in enumerate(vms):
        spec = vm.spec.with_user_network(True) if vm.spec.name in opened else vm.spec
        seconds = request.boot_timeout or spec.boot_timeout
        vms[rank] = replace(vm, spec=replace(spec, boot_timeout=seconds))
    sizes: dict[str, Template] = {}
    for template, vm in zip(earlier.templates(), vms, strict=True):
        known = sizes.get(template.name, template._replace(cpus=0, memory=0, full_node=False))
        size = vm.spec.size
        cpus, memory = size.cpus + size.emulator_cores, max(known.memory, size.memory)
        sizes[template.name] = known._replace(
            cpus=max(known.cpus, cpus), memory=memory, least_memory=memory, is_fixed=True
        )
    options = parse_options((*earlier.directives, *earlier.scheduler_args))
    kept = [word for it in options if it.name in _KEPT_OPTIONS for word in it.words]
    stack = earlier.stack
    if stack and is_waited_for:  # only a batch job goes on to a batch job's end
        stack = replace(stack, exit_code_from="")
    request = replace(
        request,
        definition=earlier.definition,
        stack=stack,
        catalogue=tuple(sizes.values()),
        resource_set=request.resource_set or (earlier.resource_set if has_site_networks else None),
        directives=tuple(kept) if request.backend == earlier.backend else (),
    )
    return request, found


def _with_user_network(settings: Settings, names: set[str]) -> set[str]:
    """Of those templates, the ones that ask for QEMU's user network today."""
    found = set()
    for name in names:
        with ignored(UsageError, KeyError):
            if Catalogue(settings).templates.resolve(name)["nat"].value == "user":
                found.add(name)
    return found
