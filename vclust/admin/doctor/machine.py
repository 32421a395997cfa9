"""What VMs need of a host: programs, KVM, cgroups and room."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ...config.settings import Settings
from ...images.disks import find_qemu_img
from ...images.tiny.build import find_busybox
from ...model.errors import UsageError
from ...model.findings import FAILURE, OK, WARNING, Finding, examine
from ...model.units import format_size
from ...privileged.cgroups import origin_of
from ...programs.catalogue import FIX
from ...system.directories import make_directory
from ...system.files import file_system, is_in_memory
from ...system.machine.resources import cpu_description
from ...system.machine.topology import cgroup_of
from ...vm.qemu.binary import Qemu, find_qemu, kvm_obstacle
from ...vm.storage import scratch
from ...vm.virtiofsd import find_virtiofsd

_SCRATCH_MIB = 256, 2048  # a job's etcd takes half of the first; warm images may take the second
_JOB_DIR_MIB = 16, 256
_SHARED = ("nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb3", "panfs", "9p")
_MOVE = "Set `local-dir` in config.yaml, or VCLUST_LOCAL_DIR, to a place on this host's own disk."


def check_vms(settings: Settings) -> Iterator[Finding]:
    yield from examine("qemu", partial(_qemu, settings), FIX)
    yield from examine("qemu-img", partial(find_qemu_img, settings), FIX, WARNING)
    yield _kvm(settings)
    yield from examine("cgroups", partial(_cgroups, settings), "Boot with the cpuset controller.")


def check_tiny(settings: Settings) -> list[Finding]:
    """Check what `tiny` needs of the host that submits a job, where that image is made."""
    return examine("busybox", partial(find_busybox, settings), FIX, WARNING)


def check_room(settings: Settings) -> Iterator[Finding]:
    yield from examine("scratch", partial(_scratch, settings), _MOVE)
    fix = "Make room there, or set `job-dir` in config.yaml."
    yield from examine(
        "job-dir", lambda: [_room("job-dir", settings.job_dir, _JOB_DIR_MIB, fix)], fix
    )


def _qemu(settings: Settings) -> Iterator[Finding]:
    qemu = find_qemu(settings)
    yield Finding("qemu", OK, f"{qemu.path}, version {qemu.version.split()[3]}")
    yield _mounts(settings, qemu)
    if qemu.accelerator == "tcg" and not qemu.can_emulate_in_parallel:
        fix = "Use KVM, or set VCLUST_QEMU to QEMU 8.1 or newer."
        yield Finding("qemu", WARNING, "it emulates all of a VM's CPUs in one thread", fix)
    if not qemu.has_video:
        fix = "Install seabios (RHEL family: seavgabios-bin)."
        yield Finding("qemu", WARNING, "it has no VGA card, which some boot loaders want", fix)
    if not qemu.can_sandbox:
        fix = "Set VCLUST_QEMU to a build with seccomp."
        yield Finding("qemu", WARNING, "it has no sandbox", fix)


def _mounts(settings: Settings, qemu: Qemu) -> Finding:
    try:
        daemon = find_virtiofsd(settings, is_read_only=True)
    except UsageError as error:
        if qemu.can_share:
            return Finding("mounts", OK, f"through 9p alone, as {error}")
        fix = "Install virtiofsd 1.13, or as root set the sysctl user.max_user_namespaces above 0."
        return Finding("mounts", WARNING, f"QEMU has no 9p, and {error}", fix)
    if daemon.can_migrate(qemu):
        return Finding("mounts", OK, f"through virtiofs, with {daemon.path}")
    old = f"virtiofs with {daemon.path}, which is too old for warm start and checkpoints"
    return Finding(
        "mounts", OK, f"through 9p, or else {old}" if qemu.can_share else f"through {old}"
    )


def _kvm(settings: Settings) -> Finding:
    if settings.accelerator == "tcg":
        return Finding("kvm", OK, "not used, as config.yaml asks for emulation")
    if not (obstacle := kvm_obstacle()):
        return Finding("kvm", OK, "/dev/kvm can be used")
    if not {"vmx", "svm"} & set(cpu_description().get("flags", "").split()):
        fix = "Turn on VT-x or AMD-V in the firmware; in a VM, nested virtualisation."
    elif os.path.exists("/dev/kvm"):
        fix = "As root, add users to the group that owns /dev/kvm, or give it mode 666 in udev."
    else:
        fix = "As root: modprobe kvm_intel || modprobe kvm_amd"
    if settings.accelerator == "kvm":
        return Finding("kvm", FAILURE, obstacle, fix)
    return Finding("kvm", WARNING, f"{obstacle}, so VMs are emulated", fix)


def _cgroups(settings: Settings) -> str | list[Finding]:
    if settings.batch.type == "local" and settings.batch.setup_helper:
        return f"{'v2' if origin_of(os.getpid()).unified else 'v1'}, with cpusets for the helper"
    if (on_v1 := cgroup_of("self", "cpu")) or cgroup_of("self", ""):
        version = "v1" if on_v1 else "v2"
        return f"{version}; without the helper, VMs are kept to their CPUs by affinity"
    detail = "none are mounted, so memory limits cannot be read, and host ranks' tasks get none"
    return [Finding("cgroups", WARNING, detail, "As root, mount cgroup2 on /sys/fs/cgroup.")]


def _scratch(settings: Settings) -> Iterator[Finding]:
    path = settings.local("probes").parent
    yield _room("scratch", path, _SCRATCH_MIB, f"Run `vclust gc --all`. {_MOVE}")
    kind = file_system(path)
    if kind in _SHARED:
        yield Finding(
            "scratch", FAILURE, f"{path} is on {kind}, and needs sockets and locks", _MOVE
        )
    elif is_in_memory(large := scratch.directory(settings)):
        detail = f"{large} is in memory, so VMs' disks are too, and under a scheduler VMs boot cold"
        yield Finding("scratch", WARNING, detail, _MOVE)


def _room(check: str, path: Path, bounds: tuple[int, int], fix: str) -> Finding:
    """Check the free space in a directory, and write there, since a quota does not show in it."""
    with tempfile.TemporaryFile(dir=make_directory(path), buffering=0) as file:
        file.write(bytes(4096))
        os.fsync(file.fileno())
    free = shutil.disk_usage(path).free >> 20
    status = FAILURE if free < bounds[0] else WARNING if free < bounds[1] else OK
    return Finding(
        check, status, f"{path} has {format_size(free)} free", "" if status == OK else fix
    )
