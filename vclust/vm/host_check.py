"""Checks that this host can run a spec, and fills in the files that are this host's."""

import os
from pathlib import Path

from msgspec.structs import replace

from ..config.settings import Settings
from ..images.repository import set_aside
from ..model.errors import UsageError
from ..model.report import Reporter
from ..model.text import quoted
from .boot.disk import DiskBoot
from .devices import Drive, Share
from .qemu.binary import Qemu, explain_emulation, find_qemu
from .spec import VmSpec, is_late


def for_this_host(settings: Settings, spec: VmSpec, reporter: Reporter) -> tuple[Qemu, VmSpec]:
    """The QEMU to run, and the spec with this host's files. Raise UsageError if one is lacking."""
    qemu, spec = find_qemu(settings, spec.qemu.program), relocated(spec)
    _check_machine(spec, qemu)
    _check_shares(settings, spec, qemu)
    spec = with_cached_files(settings, spec, reporter)
    if isinstance(spec.boot, DiskBoot):
        from .firmware import with_firmware

        spec = with_firmware(settings, spec, qemu)
    for path in spec.files:
        if not os.path.isfile(path):
            raise UsageError(
                f"{spec.name} needs {path}, which is not there.",
                "It may have been deleted, or not be on shared storage; for images, see "
                "`image-dir` in config.yaml.",
            )
    explain_emulation(settings, qemu, reporter)
    if isinstance(spec.boot, DiskBoot):
        from .storage.drives import checked_drive

        for drive in spec.all(Drive):
            if not is_late(drive.path):
                checked_drive(drive)
    return qemu, spec


def _check_machine(spec: VmSpec, qemu: Qemu) -> None:
    kind = spec.qemu.machine.partition(",")[0].removeprefix("type=")
    if kind and kind not in qemu.machines:
        raise UsageError(
            f"{spec.name} needs the machine type {quoted(kind)}, which {qemu.path} lacks.",
            "A template's `machine-type` can be one that `-machine help` lists. A checkpoint needs "
            "the same distribution's QEMU as saved it, or a later one.",
        )


def _check_shares(settings: Settings, spec: VmSpec, qemu: Qemu) -> None:
    shares = spec.all(Share)
    if any(share.kind == "virtiofs" and share.slot is not None for share in shares):
        from .virtiofsd import share_choices

        found, obstacle = share_choices(settings, qemu, spec)
        if not found or not found[0].all(Share)[0].can_migrate:
            lack = obstacle or "that takes QEMU 8.2 and virtiofsd 1.11"
            raise UsageError(f"{spec.name} was saved with mounts through virtiofs, and {lack}.")
    if not qemu.can_share and any(share.kind == "9p" for share in shares):
        raise UsageError(
            f"{spec.name} needs 9p, which {qemu.path} lacks.",
            "Take `type: virtio-9p` out of its template. For a checkpoint, set VCLUST_QEMU to a "
            "QEMU like the one that saved it.",
        )


def savable(settings: Settings, qemu: Qemu, spec: VmSpec) -> VmSpec:
    """The spec for a job that must be able to save it at any moment. Raise UsageError."""
    from .virtiofsd import TO_INSTALL, share_choices

    shares = [share for share in spec.all(Share) if share.mount.host]
    if not shares:
        return spec
    if any(share.kind == "9p" for share in shares):
        raise UsageError(
            f"--ckpt cannot save {spec.name}, whose mounts are through 9p.",
            "They must be through virtiofs from the VM's first start.",
        )
    choices, obstacle = share_choices(settings, qemu, spec)
    if not any(choice.all(Share)[0].can_migrate for choice in choices):
        lack = obstacle or f"this host's QEMU ({qemu.version}) or its virtiofsd is too old"
        raise UsageError(f"--ckpt cannot save the mounts of {spec.name}: {lack}.", TO_INSTALL)
    return spec.with_share_kind("virtiofs", can_migrate=True)


def with_cached_files(settings: Settings, spec: VmSpec, reporter: Reporter) -> VmSpec:
    """The spec with its files from the cache, unless those that it names are on this host too."""
    if all(map(os.path.exists, spec.boot.cached_files)):
        return spec
    return replace(spec, boot=spec.boot.with_cached_files(settings, reporter))


def relocated(spec: VmSpec) -> VmSpec:
    """The spec with its image's files where they are now, if the image has since been deleted."""
    if all(map(os.path.exists, filter(None, spec.files))):
        return spec
    directories = [
        it for use in (spec.source, spec.kernel_source) if use and (it := set_aside(use))
    ]

    def moved(path: str) -> str:
        places = (directory / Path(path).name for directory in directories)
        return str(next(filter(Path.is_file, places), path))

    return spec.with_files(moved)
