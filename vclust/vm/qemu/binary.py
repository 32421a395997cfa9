"""Which QEMU to run, and what it can do."""

import os
import re

from msgspec import Struct
from msgspec.structs import replace

from ...config.cache import cached
from ...config.settings import Settings
from ...model.errors import UsageError, VclustError
from ...model.report import Reporter
from ...programs.catalogue import FIX, QEMU
from ...programs.lookup import find_program
from ...system import spawn
from ...system.debug_log import ignored
from ...system.directories import host_name, make_directory
from ...system.files import digest, fingerprint
from ...system.machine.resources import cpu_description


class Qemu(Struct, frozen=True):
    """One QEMU program, and what it can do on this host."""

    path: str
    version: str
    machine: str
    accelerator: str
    can_share: bool
    can_sandbox: bool
    has_user_network: bool = True  # it is built with slirp
    has_video: bool = True
    machines: tuple[str, ...] = ()  # all the types that it has
    has_vnc: bool = False

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.version)[:2]))

    @property
    def has_file_uri(self) -> bool:
        """Whether it can migrate to a file by its name."""
        return self.release >= (8, 2)

    @property
    def can_emulate_in_parallel(self) -> bool:
        """Whether each emulated CPU may have a thread of its own.

        Before 8.1, a thread can keep its translation of code that another has just rewritten.
        Linux rewrites itself as it boots and loads modules, and then hangs without a word.
        """
        return self.release >= (8, 1)


def kvm_obstacle() -> str | None:
    """Why KVM cannot work here, if so. /dev/kvm can open on a CPU that cannot run a guest."""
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
    path = find_program(settings, QEMU, chosen, "the template's qemu-bin" if chosen else "")
    obstacle = kvm_obstacle()
    if settings.accelerator == "kvm" and obstacle:
        raise UsageError(f"config.yaml asks for KVM, but {obstacle}.", "Set `accelerator: auto`.")
    accelerator = "tcg" if obstacle or settings.accelerator == "tcg" else "kvm"
    cache = settings.local("probes") / f"qemu-probe-{digest(path)}.json"
    key = digest(fingerprint(path), Qemu.__struct_fields__)
    try:
        found = cached(cache, key, lambda: _probe(path), Qemu)
    except VclustError as error:
        hint = "Set VCLUST_QEMU to one that works." if chosen or settings.qemu else FIX
        raise type(error)(error.message, error.hint or hint) from None
    return replace(found, accelerator=accelerator)


def explain_emulation(settings: Settings, qemu: Qemu, reporter: Reporter) -> None:
    """Tell the user why VMs are emulated, once for each host."""
    told = settings.state_dir / "notices" / f"emulation-{host_name()}"
    if qemu.accelerator == "tcg" and settings.accelerator == "auto" and not told.exists():
        reporter.notice(f"VMs here are emulated, and so slower, because {kvm_obstacle()}")
        with ignored(OSError, VclustError):
            make_directory(told.parent)
            told.touch()


def _probe(path: str) -> Qemu:
    def ask(*options: str) -> str:
        return spawn.run([path, *options]).decode(errors="replace")

    def accepts(*options: str) -> bool:
        with ignored(VclustError):
            return bool(ask(*options, "-version"))
        return False

    version = re.search(f"{QEMU.answer}.*", ask(*QEMU.probe))
    if not version or (int(version[1]),) < QEMU.oldest:
        raise UsageError(f"{path} is not QEMU 6.0 or newer.")
    machines = re.findall(r"^([a-z]\S*) ", ask("-machine", "help"), re.MULTILINE)
    if not {"q35", "pc"} & set(machines):
        raise UsageError(f"{path} has neither a q35 nor a pc machine.", "Set VCLUST_QEMU.")
    devices, rom_places = ask("-device", "help"), ask("-L", "help").splitlines()
    has_video_rom = any(os.path.exists(f"{place}/vgabios-stdvga.bin") for place in rom_places)
    return Qemu(
        path,
        version[0],
        machine="q35" if "q35" in machines else "pc",
        accelerator="",
        can_share='"virtio-9p-pci"' in devices,
        can_sandbox=accepts("-sandbox", "on"),
        has_user_network="user" in ask("-netdev", "help").split(),
        has_video='"VGA"' in devices and has_video_rom,
        machines=tuple(machines),
        has_vnc=starts_with(path, "-vnc", "none"),
    )


def starts_with(program: str, *options: str) -> bool:
    """Whether that QEMU starts with those options, and no machine."""
    plain = "-nodefaults", "-no-user-config", "-machine", "none", "-display", "none"
    with ignored(VclustError):
        spawn.run([program, *plain, "-monitor", "stdio", *options], feed=b"quit\n")
        return True
    return False
