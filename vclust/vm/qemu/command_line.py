"""QEMU's arguments for one VM."""

from collections.abc import Sequence
from itertools import chain

from ..display import display_arguments
from ..spec import VmSpec
from .binary import Qemu
from .options import Options
from .sizing import cpu_arguments, memory_arguments


def command_line(
    qemu: Qemu, spec: VmSpec, name: str, backends: Sequence[str], ram: str = ""
) -> list[str]:
    """The arguments for a spec that is laid out, with a backend for each of its devices."""
    options = [("-name", name), *_machine(qemu, spec, ram), *display_arguments(qemu, spec)]
    options += spec.boot.arguments(qemu.accelerator == "tcg")
    for device, backend in zip(spec.devices, backends, strict=True):
        options += device.arguments(backend)
    if qemu.can_sandbox:
        options += [("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny")]
    argv = [qemu.path, "-nodefaults", "-no-user-config", "-no-shutdown", "-S", *chain(*options)]
    own = argv.index("-append") + 1 if "-append" in argv else 0
    argv = _with_custom_args(argv, own, spec.qemu.custom_args)
    if own:
        argv[own] = spec.debugging.kernel_arguments(argv[own])
    return argv


def with_control(argv: Sequence[str], monitor: int, console: int) -> list[str]:
    """The command line with its monitor and its console on those descriptors."""
    return [
        argv[0],
        *("-chardev", f"socket,id=monitor,fd={monitor}", "-mon", "chardev=monitor,mode=control"),
        *("-chardev", f"socket,id=console,fd={console}", "-serial", "chardev:console"),
        *argv[1:],
    ]


def ram_in_file(fd: int, is_written: bool) -> str:
    """The `ram` of a VM whose memory is mapped from a file."""
    return f"file,mem-path=/proc/self/fd/{fd},share={'on' if is_written else 'off'}"


def _with_custom_args(argv: list[str], own: int, custom: Sequence[str]) -> list[str]:
    """Add the user's arguments. QEMU heeds only the last -append, so theirs joins that at `own`."""
    words = iter(custom)
    for word in words:
        if own and word in ("-append", "--append"):
            argv[own] += " " + next(words, "")
        else:
            argv.append(word)
    return argv


def _machine(qemu: Qemu, spec: VmSpec, ram: str) -> Options:
    is_emulated = qemu.accelerator == "tcg"
    kind, *users = (spec.qemu.machine or qemu.machine).split(",")
    own = ["memory-backend=ram"] if spec.has_one_memory else []
    own += ["smm=off", "usb=off", "vmport=off"]
    if "q35" in kind:
        own += ["sata=off", "smbus=off"]
    yield "-machine", ",".join([kind, *own, *spec.boot.machine_properties, *users])
    yield "-accel", _emulator(qemu, spec) if is_emulated else "kvm"
    yield from cpu_arguments(spec, is_emulated)
    yield from memory_arguments(spec, ram)


def _emulator(qemu: Qemu, spec: VmSpec) -> str:
    # The default cache of translated code is 1 GiB for each VM.
    emulator = f"tcg,tb-size={128 if spec.boot.has_init else 32}"
    may_have_several_cpus = spec.size.cpus > 1 or spec.qemu.has_own_shape
    if may_have_several_cpus and not qemu.can_emulate_in_parallel:
        return f"{emulator},thread=single"
    return emulator
