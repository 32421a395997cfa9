"""Which QEMU to run, and what it can do."""

import os
import re
from typing import Any, NamedTuple

from ...config.settings import Settings
from ...model.errors import UsageError, VclustError
from ...model.report import Reporter
from ...system import spawn
from ...system.debug_log import ignored
from ...system.directories import host_name, make_directory
from ...system.files import digest, fingerprint
from ...system.records import read_record, write_record
from ...system.resources import cpu_description

_PROGRAMS = ("qemu-system-x86_64", "qemu-kvm")


class Qemu(NamedTuple):
    path: str
    version: str
    machine: str
    accelerator: str
    can_share: bool
    can_sandbox: bool


def kvm_obstacle() -> str | None:
    """QEMU's own test is not enough: /dev/kvm can open on a CPU that cannot run a guest."""
    if not {"vmx", "svm"} & set(cpu_description().get("flags", "").split()):
        return "this CPU offers no hardware virtualisation"
    try:
        os.close(os.open("/dev/kvm", os.O_RDWR))
    except OSError as error:
        return f"/dev/kvm cannot be opened ({error.strerror})"
    return None


def find_qemu(settings: Settings, chosen: str = "") -> Qemu:
    if os.uname().machine != "x86_64":
        raise UsageError(
            f"VMs need an x86-64 host, not {os.uname().machine}.", "`host` ranks work."
        )
    what = "the template's qemu-bin" if chosen else "QEMU"
    path = spawn.find_program(chosen or settings.qemu, _PROGRAMS, what, "qemu")
    obstacle = kvm_obstacle()
    if settings.accelerator == "kvm" and obstacle:
        raise UsageError(f"config.yaml asks for KVM, but {obstacle}.", "Set `accelerator: auto`.")
    accelerator = "tcg" if obstacle or settings.accelerator == "tcg" else "kvm"
    cache, identity = settings.local("probes") / f"qemu-{digest(path)}.json", fingerprint(path)
    record = read_record(cache)
    if not record or record["identity"] != identity:
        record = {"identity": identity, "abilities": _probe(path)}
        write_record(cache, record, durable=False)
    return Qemu(path=path, accelerator=accelerator, **record["abilities"])


def explain_emulation(settings: Settings, qemu: Qemu, reporter: Reporter) -> None:
    """Once for each host."""
    told = settings.state_dir / "notices" / f"emulation-{host_name()}"
    if qemu.accelerator == "tcg" and settings.accelerator == "auto" and not told.exists():
        reporter.notice(f"VMs here are emulated, and so slower, because {kvm_obstacle()}")
        with ignored(OSError, VclustError):
            make_directory(told.parent)
            told.touch()


def _probe(path: str) -> dict[str, Any]:
    def ask(*options: str) -> str:
        return spawn.run([path, *options]).decode(errors="replace")

    def accepts(*options: str) -> bool:
        with ignored(VclustError):
            return bool(ask(*options, "-version"))
        return False

    version = re.search(r"QEMU emulator version (\d+).*", ask("-version"))
    if not version or int(version[1]) < 6:
        raise UsageError(f"{path} is not QEMU 6.0 or newer.", "Set VCLUST_QEMU to one that is.")
    machines = re.findall(r"^(q35|pc) ", ask("-machine", "help"), re.MULTILINE)
    if not machines:
        raise UsageError(f"{path} has neither a q35 nor a pc machine.", "Set VCLUST_QEMU.")
    return {
        "version": version[0],
        "machine": "q35" if "q35" in machines else "pc",
        "can_share": '"virtio-9p-pci"' in ask("-device", "help"),
        "can_sandbox": accepts("-sandbox", "on"),
    }
