"""Gives a VM, freshly booted or cloned, an identity of its own."""

import fcntl
import os
import struct
import time
from contextlib import suppress
from typing import Any, NamedTuple

from ..files import read, write
from ..inode_limit import forget_files
from ..programs import run
from . import access, mounts, network, network_manager, root
from .names import BLANK_NAME, set_names
from .network import BLANK

_CONFIGURED = "/run/vclust/configured"  # until then, init-service.sh holds cloud-init up

_RNDADDENTROPY = 0x40085203
_RNDRESEEDCRNG = 0x5207


class Machine(NamedTuple):
    """A VM's identity. Agents in old checkpoints get it too, so fields are only ever added."""

    rank: int
    vm_count: int
    time: float
    seed: str  # hexadecimal
    is_clone: bool
    machine_id: str
    user: tuple[str, int, int]  # the job's owner: name, uid, gid
    mounts: list[tuple[str, str, bool]]  # tag, path, read-only
    mtus: list[int]  # of each network card
    share_kind: str = "9p"
    ssh: dict[str, str] | None = None  # None in tiny
    is_restored: bool = False
    account: list[str] | None = None  # the owner's shell and groups, from its user-data
    own_names: list[str] | None = None  # the host name first
    hosts: str = ""  # the lines for its /etc/hosts
    root: dict[str, Any] | None = None  # a `Root`, if it is to leave its initramfs
    disks: list[tuple[str, str]] | None = None  # the serial number and the path of each blank one
    has_late_devices: bool = False  # which its warm image lacks
    resolver: str = ""  # its resolv.conf, if the agent is to set its NAT up
    max_inodes: int = 0  # that its virtiofsd can keep open
    ends_commands: bool = False  # those that have lost their clients, which are about to run again
    addresses: list[tuple[str, int]] | None = None  # of each network card, with the prefix

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "Machine":
        return cls(**{name: value[name] for name in cls._fields if name in value})


def hostname(rank: int) -> str:
    return BLANK_NAME if rank == BLANK else f"vm{rank}"


def configure(machine: Machine) -> None:
    """Set the guest up. Raise OSError, with a message for the user, on failure."""
    _reseed(bytes.fromhex(machine.seed), machine.is_clone)
    time.clock_settime(time.CLOCK_REALTIME, machine.time)
    if machine.is_clone and machine.has_late_devices:
        write("/sys/bus/pci/rescan", "1")
    if not machine.is_restored:
        if machine.root:
            root.enter(root.Root(**machine.root), machine.share_kind)
        _name(machine)
    if machine.is_clone and machine.ssh is not None:
        _renew_boot_id()
    access.add_user(*machine.user, home=(machine.root or {}).get("home", ""))
    if machine.account and not (machine.is_clone or machine.is_restored):
        access.adjust_user(machine.user[0], *machine.account)
    if machine.rank == BLANK:
        network_manager.leave_alone(network.blank_cards())
        mounts.load_drivers()
    for card, (mtu, own) in enumerate(zip(machine.mtus, machine.addresses or (), strict=False)):
        network.join(machine.rank, machine.vm_count, card, mtu, own, machine.is_restored)
    if machine.resolver and not machine.is_restored:
        network.set_up_nat(machine.resolver)
    if machine.ssh is not None:
        access.allow_sudo(machine.user[0])
        access.set_up_ssh(machine.user[0], machine.ssh)
    if machine.is_restored:
        mounts.put_back()
        if machine.share_kind == "virtiofs":  # this host may lack files that it has only looked at
            forget_files()
    else:
        mounts.mount_all(machine.mounts, machine.share_kind, machine.disks or [])
    if machine.ssh is not None:
        write(_CONFIGURED, "")


def set_clock(now: float, seed: str) -> None:
    """All that a VM needs after a pause. After a rewind it also gets a `seed`."""
    time.clock_settime(time.CLOCK_REALTIME, now)
    if seed:
        with suppress(OSError):  # a user may have removed /dev/urandom
            _reseed(bytes.fromhex(seed), required=False)


def _name(machine: Machine) -> None:
    own = machine.own_names or [hostname(machine.rank)]
    hosts = "127.0.0.1 localhost\n::1 localhost\n"
    if machine.rank == BLANK:
        hosts += f"127.0.1.1 {' '.join(own)}\n"
    set_names(own[0], hosts + machine.hosts, has_cloud_init=machine.ssh is not None)
    earlier = read("/etc/machine-id").strip()
    with suppress(OSError):  # an image may have it read-only
        write("/etc/machine-id", f"{machine.machine_id}\n")
        for journals in ("/var/log/journal", "/run/log/journal"):  # journald stays with the old id
            if earlier and os.path.isdir(f"{journals}/{earlier}"):
                os.symlink(earlier, link := f"{journals}/{machine.machine_id}")
                _show_to_services(link)


def _show_to_services(link: str) -> None:
    """Under SELinux, give a link the label of /run/vclust, which confined services may read."""
    with suppress(OSError):
        label = os.getxattr("/run/vclust", "security.selinux")
        os.setxattr(link, "security.selinux", label, follow_symlinks=False)


def _renew_boot_id() -> None:
    """Give a clone its own boot id. A guest with an init has drawn one as it booted."""
    write("/run/vclust/boot_id", read("/proc/sys/kernel/random/uuid"), 0o444)
    # A user's container may mount /proc only while one is mounted that has nothing covered.
    script = """
        mkdir -p -m 700 /run/vclust/whole && mkdir /run/vclust/whole/proc &&
            mount -t proc proc /run/vclust/whole/proc
        mount --bind /run/vclust/boot_id /proc/sys/kernel/random/boot_id || exit
        systemctl try-restart systemd-journald >/dev/null 2>&1 &
    """
    if error_text := run("sh", "-c", script):
        raise OSError(f"cannot give a clone its own boot id ({error_text}); use --cold")


def _reseed(seed: bytes, required: bool) -> None:
    """Reseed the kernel's random numbers, which are the same in all clones until then."""
    fd = os.open("/dev/urandom", os.O_WRONLY)
    try:
        fcntl.ioctl(fd, _RNDADDENTROPY, struct.pack("ii", 8 * len(seed), len(seed)) + seed)
        fcntl.ioctl(fd, _RNDRESEEDCRNG)
    except OSError as error:
        if required:
            raise OSError(f"this kernel cannot reseed a clone ({error}); use --cold") from None
    finally:
        os.close(fd)
