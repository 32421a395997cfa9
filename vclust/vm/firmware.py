"""Finds the UEFI firmware for a VM, and the file that its variables start from."""

import lzma
import os
import re
from pathlib import Path

from ..config.settings import Settings
from ..model.errors import UsageError, os_errors_as
from ..programs.catalogue import FIX, OVMF
from ..programs.lookup import uefi_builds
from ..programs.store import Store
from ..system.debug_log import ignored
from .boot.disk import DiskBoot
from .qemu.binary import Qemu
from .spec import VmSpec

# EDK II's GUIDs, as they are stored: of a section that LZMA has packed, and of the SMM core.
_PACKED_SECTION = bytes.fromhex("98584eee 1439 5942 9d6edc7bd79403cf")
_SMM_CORE = bytes.fromhex("cd544fe9 eb81 ed47 aec3856f5dc157a9")
_SECTION_HEADER = 20  # bytes, from its GUID on
_MAX_SIZE = 64 << 20


def with_firmware(settings: Settings, spec: VmSpec, qemu: Qemu) -> VmSpec:
    """The spec with the files of its firmware on this host, unless it has them or needs none."""
    boot = spec.boot
    if not isinstance(boot, DiskBoot) or not boot.firmware or boot.firmware_variables:
        return spec
    for code, variables in _candidates(settings, boot.firmware, qemu):
        if boot.firmware != "uefi" and not _has_smm(spec) and _needs_smm(code):
            raise UsageError(
                f"{spec.name}: firmware: {code} needs SMM, which vclust's VMs have off.",
                "Use `firmware: uefi`, or a build without Secure Boot.",
            )
        return spec.with_boot(firmware=code, firmware_variables=variables)
    own = "Give the path of an OVMF_CODE.fd that needs no SMM and has its OVMF_VARS.fd beside it."
    raise UsageError(
        f"{spec.name}: firmware: cannot find {boot.firmware}.",
        FIX if boot.firmware == "uefi" else own,
    )


def _candidates(settings: Settings, wanted: str, qemu: Qemu) -> list[tuple[str, str]]:
    """Paths of firmware that is there, each with the path of its variables."""
    if wanted == "uefi":
        roots = [Path(qemu.path).parent / "../share", Path("/usr/share")]
        if bundle := Store(settings).bundle_of(OVMF):
            roots.append(bundle / "root/usr/share")
        return uefi_builds(*roots)
    name = os.path.basename(wanted).replace("CODE", "VARS")
    # Builds such as OVMF_CODE.cc.fd share the plain one's variables.
    names = (name, re.sub(r"\.\w+\.fd$", ".fd", name))
    paths = (os.path.join(os.path.dirname(wanted), it) for it in names)
    return [(wanted, it) for it in paths if it != wanted and all(map(os.path.isfile, (wanted, it)))]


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
