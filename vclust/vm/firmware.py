"""Finds the UEFI firmware for a VM, and the file that its variables start from."""

import lzma
import os
import re
from pathlib import Path

from ..model.errors import UsageError, os_errors_as
from ..system.debug_log import ignored
from .boot.disk import DiskBoot
from .qemu.binary import Qemu
from .spec import VmSpec

# Distributions' builds that need no SMM, with their variables.
_KNOWN = (
    ("OVMF/OVMF_CODE_4M.fd", "OVMF_VARS_4M.fd"),
    ("OVMF/OVMF_CODE.fd", "OVMF_VARS.fd"),
    ("edk2/ovmf/OVMF_CODE.fd", "OVMF_VARS.fd"),
    ("edk2/ovmf/OVMF_CODE.cc.fd", "OVMF_VARS.fd"),  # RHEL 8
    ("edk2/x64/OVMF_CODE.4m.fd", "OVMF_VARS.4m.fd"),
    ("qemu/edk2-x86_64-code.fd", "edk2-i386-vars.fd"),
)
# EDK II's GUIDs, as they are stored: of a section that LZMA has packed, and of the SMM core.
_PACKED_SECTION = bytes.fromhex("98584eee 1439 5942 9d6edc7bd79403cf")
_SMM_CORE = bytes.fromhex("cd544fe9 eb81 ed47 aec3856f5dc157a9")
_SECTION_HEADER = 20  # bytes, from its GUID on
_MAX_SIZE = 64 << 20


def with_firmware(spec: VmSpec, qemu: Qemu) -> VmSpec:
    """The spec with the files of its firmware on this host, unless it has them or needs none."""
    boot = spec.boot
    if not isinstance(boot, DiskBoot) or not boot.firmware or boot.firmware_variables:
        return spec
    for code, name in _candidates(boot.firmware, qemu):
        variables = os.path.join(os.path.dirname(code), name)
        if code != variables and os.path.isfile(code) and os.path.isfile(variables):
            if boot.firmware != "uefi" and not _has_smm(spec) and _needs_smm(code):
                raise UsageError(
                    f"{spec.name}: firmware: {code} needs SMM, which vclust's VMs have off.",
                    "Use `firmware: uefi`, or a build without Secure Boot.",
                )
            return spec.with_boot(firmware=code, firmware_variables=variables)
    raise UsageError(
        f"{spec.name}: firmware: cannot find {boot.firmware}.",
        "Install ovmf (RHEL family: edk2-ovmf), or give the path of an OVMF_CODE.fd that needs no "
        "SMM and has its OVMF_VARS.fd beside it.",
    )


def _candidates(wanted: str, qemu: Qemu) -> list[tuple[str, str]]:
    """Paths of firmware, each with the name of its variables."""
    if wanted == "uefi":
        roots = (os.path.join(os.path.dirname(qemu.path), "../share"), "/usr/share")
        return [(f"{root}/{code}", variables) for root in roots for code, variables in _KNOWN]
    name = os.path.basename(wanted).replace("CODE", "VARS")
    # Builds such as OVMF_CODE.cc.fd share the plain one's variables.
    return [(wanted, name), (wanted, re.sub(r"\.\w+\.fd$", ".fd", name))]


def _has_smm(spec: VmSpec) -> bool:
    return any("smm=on" in word for word in (spec.qemu.machine, *spec.qemu.custom_args))


def _needs_smm(path: str) -> bool:
    """Whether it has the SMM core. Such a build hangs without a word on a machine without SMM."""
    with os_errors_as(UsageError, f"cannot read {path}"), Path(path).open("rb") as file:
        image = file.read(_MAX_SIZE)
    for section in re.finditer(re.escape(_PACKED_SECTION), image):
        with ignored(lzma.LZMAError):  # the code that unpacks has the same GUID
            packed = image[section.start() + _SECTION_HEADER :]
            if _SMM_CORE in lzma.LZMADecompressor(lzma.FORMAT_ALONE).decompress(packed, _MAX_SIZE):
                return True
    return False
