"""Checks that this host can run a spec, and fills in the files that are this host's."""

import os
from pathlib import Path

from msgspec.structs import replace

from ..config.settings import Settings
from ..images.repository import set_aside
from ..model.errors import UsageError
from ..model.report import Reporter
from .boot.disk import DiskBoot
from .devices import Drive, Share
from .qemu.binary import Qemu, explain_emulation, find_qemu
from .spec import VmSpec, is_late

_FIRMWARE = (
    ("OVMF/OVMF_CODE_4M.fd", "OVMF_VARS_4M.fd"),
    ("OVMF/OVMF_CODE.fd", "OVMF_VARS.fd"),
    ("edk2/ovmf/OVMF_CODE.fd", "OVMF_VARS.fd"),
    ("edk2/x64/OVMF_CODE.4m.fd", "OVMF_VARS.4m.fd"),
    ("qemu/edk2-x86_64-code.fd", "edk2-i386-vars.fd"),
)


def for_this_host(settings: Settings, spec: VmSpec, reporter: Reporter) -> tuple[Qemu, VmSpec]:
    """The QEMU to run, and the spec with this host's files. Raise UsageError if one is lacking."""
    qemu, spec = find_qemu(settings, spec.qemu.program), relocated(spec)
    if spec.mounts and not qemu.can_share:
        if any(share.kind == "9p" for share in spec.all(Share)):
            raise UsageError(
                f"mounts need 9p, which {qemu.path} lacks.", "Set VCLUST_QEMU to another."
            )
        spec = spec.with_share_kind("virtiofs")
    spec = _with_firmware(with_cached_files(settings, spec, reporter), qemu)
    for path in spec.boot.files:
        if not os.path.isfile(path):
            raise UsageError(
                f"{spec.name} needs {path}, which is not there.",
                "It may have been deleted, or not be on shared storage; for images, see "
                "`image-dir` in config.yaml.",
            )
    explain_emulation(settings, qemu, reporter)
    if isinstance(spec.boot, DiskBoot):
        from ..images.disks import find_qemu_img
        from .drives import checked_drive

        for drive in spec.all(Drive):
            if not is_late(drive.path):
                checked_drive(drive)
        find_qemu_img(settings)
    return qemu, spec


def with_cached_files(settings: Settings, spec: VmSpec, reporter: Reporter) -> VmSpec:
    """The spec with its files from the cache, unless those that it names are on this host too."""
    if all(map(os.path.exists, spec.boot.cached_files)):
        return spec
    return replace(spec, boot=spec.boot.with_cached_files(settings, reporter))


def relocated(spec: VmSpec) -> VmSpec:
    """The spec with its image's files where they are now, if the image has since been deleted."""
    is_in_place = all(map(os.path.exists, filter(None, spec.boot.files)))
    if is_in_place or not spec.source or not (directory := set_aside(spec.source)):
        return spec

    def moved(path: str) -> str:
        return str(new) if (new := directory / Path(path).name).is_file() else path

    return spec.with_files(moved)


def _with_firmware(spec: VmSpec, qemu: Qemu) -> VmSpec:
    boot = spec.boot
    if not isinstance(boot, DiskBoot) or not boot.firmware or boot.firmware_variables:
        return spec
    roots = (os.path.join(os.path.dirname(qemu.path), "../share"), "/usr/share")
    pairs = [(f"{root}/{code}", variables) for root in roots for code, variables in _FIRMWARE]
    if boot.firmware != "uefi":
        pairs = [(boot.firmware, os.path.basename(boot.firmware).replace("CODE", "VARS"))]
    for code, name in pairs:
        variables = os.path.join(os.path.dirname(code), name)
        if code != variables and os.path.exists(code) and os.path.exists(variables):
            return spec.with_boot(firmware=code, firmware_variables=variables)
    raise UsageError(
        f"{spec.name}: firmware: cannot find {boot.firmware}.",
        "Install ovmf (RHEL family: edk2-ovmf), or give the path of an OVMF_CODE.fd that has its "
        "OVMF_VARS.fd beside it.",
    )
