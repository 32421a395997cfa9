"""What a host has for making the VMs of one design."""

import os
import socket
from contextlib import suppress
from typing import NamedTuple

from ..config.settings import Settings
from ..images.repository import relocated
from ..images.tiny.build import completed
from ..model.errors import UsageError
from ..model.report import Reporter
from ..system import spawn
from .qemu.binary import Qemu, explain_emulation, find_qemu
from .spec import VmSpec, is_late

_FIRMWARE = (
    ("OVMF/OVMF_CODE_4M.fd", "OVMF_VARS_4M.fd"),
    ("OVMF/OVMF_CODE.fd", "OVMF_VARS.fd"),
    ("edk2/ovmf/OVMF_CODE.fd", "OVMF_VARS.fd"),
    ("edk2/x64/OVMF_CODE.4m.fd", "OVMF_VARS.4m.fd"),
    ("qemu/edk2-x86_64-code.fd", "edk2-i386-vars.fd"),
)
# The addresses are those of QEMU's user network. Nothing leads to the host's loopback.
_PASST = (
    "--foreground --quiet --ipv4-only --no-map-gw --tcp-ports none --udp-ports none "
    "--address 10.0.2.15 --netmask 24 --gateway 10.0.2.2 --dns-forward 10.0.2.3"
)


class HostTools(NamedTuple):
    design: VmSpec
    qemu: Qemu
    qemu_img: str = ""
    nat: str = ""
    passt: tuple[str, ...] = ()  # its command, but for --fd


def equip(
    settings: Settings, design: VmSpec, reporter: Reporter, is_trial: bool = False
) -> HostTools:
    """Raise UsageError if this host lacks something."""
    qemu, design = find_qemu(settings, design.qemu_bin), relocated(design)
    if design.mounts and not qemu.can_share and design.share_kind != "virtiofs":
        if design.share_kind:
            raise UsageError(
                f"mounts need 9p, which {qemu.path} lacks.", "Set VCLUST_QEMU to another."
            )
        design = design._replace(share_kind="virtiofs")
    design = _with_firmware(completed(settings, design, reporter), qemu)
    for path in design.files:
        if not os.path.isfile(path):
            raise UsageError(
                f"{design.name} needs {path}, which is not there.",
                "It may have been deleted, or not be on shared storage; for images, see "
                "`image-dir` in config.yaml.",
            )
    explain_emulation(settings, qemu, reporter)
    if not design.layers:
        return HostTools(design, qemu)
    from ..images.disks import find_qemu_img
    from .drives import checked_drive

    for drive in design.drives:
        if not is_late(drive.path):
            checked_drive(drive)
    kit = HostTools(design, qemu, find_qemu_img(settings), "closed")
    return _with_nat(kit, reporter) if design.nat and settings.nat and not is_trial else kit


def _with_firmware(design: VmSpec, qemu: Qemu) -> VmSpec:
    if not design.firmware or design.firmware_variables:
        return design
    roots = (os.path.join(os.path.dirname(qemu.path), "../share"), "/usr/share")
    pairs = [(f"{root}/{code}", variables) for root in roots for code, variables in _FIRMWARE]
    if design.firmware != "uefi":
        pairs = [(design.firmware, os.path.basename(design.firmware).replace("CODE", "VARS"))]
    for code, name in pairs:
        variables = os.path.join(os.path.dirname(code), name)
        if code != variables and os.path.exists(code) and os.path.exists(variables):
            return design._replace(firmware=code, firmware_variables=variables)
    raise UsageError(
        f"{design.name}: firmware: cannot find {design.firmware}.",
        "Install ovmf (RHEL family: edk2-ovmf), or give the path of an OVMF_CODE.fd that has its "
        "OVMF_VARS.fd beside it.",
    )


def _with_nat(kit: HostTools, reporter: Reporter) -> HostTools:
    """Without a passt that works there is no way out, rather than one to the host's loopback."""
    if kit.design.user_network:
        return kit._replace(nat="user")
    try:
        argv = (spawn.find_program(None, ["passt"], "", ""), *_PASST.split())
    except UsageError:
        reporter.notice(
            f"{kit.design.name} has no way out of its cluster, as passt is not installed. Install "
            "it, or put `nat: user` in the template, which opens the host's loopback to the guest"
        )
        return kit
    ours, theirs = socket.socketpair()
    with ours, theirs:
        fd = theirs.fileno()
        child = spawn.start([*argv, "--fd", str(fd)], stderr=spawn.PIPE, fds=[fd])
    error_text = b"it did not end"
    with child:
        with suppress(spawn.TimeoutExpired):
            error_text = child.communicate(timeout=10)[1]
        child.kill()
    if child.returncode:
        cause = spawn.excerpt(error_text, 2)
        reporter.notice(f"{kit.design.name} has no way out of its cluster, as passt fails{cause}")
        return kit
    return kit._replace(nat="passt", passt=argv)
