"""Gives a VM, freshly booted or cloned, an identity of its own."""

import _socket
import errno
import fcntl
import os
import struct
import time
from contextlib import suppress
from typing import Any, NamedTuple

from ..files import read, write
from ..programs import run
from . import access, mounts, network_manager
from .names import BLANK_NAME, set_names

NETWORK = (10 << 24) | (200 << 16)  # 10.200.0.0/16 in every cluster, then 10.201.0.0/16 and so on
BLANK = 65_100  # the rank of a VM that is booted to be cloned
_NETMASK = 0xFFFF0000
_CONFIGURED = "/run/vclust/configured"  # until then, init-service.sh holds cloud-init up

_RNDADDENTROPY = 0x40085203
_RNDRESEEDCRNG = 0x5207
_SIOCSIFFLAGS = 0x8914
_SIOCSIFADDR = 0x8916
_SIOCSIFNETMASK = 0x891C
_SIOCSIFMTU = 0x8922
_SIOCSIFNAME = 0x8923
_SIOCSIFHWADDR = 0x8924
_UP_BROADCAST_MULTICAST = 0x1003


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
    own_names: list[str] | None = None  # from its user-data, the host name first
    aliases: dict[str, int] | None = None  # the rank of each name from any VM's user-data

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "Machine":
        return cls(**{name: value[name] for name in cls._fields if name in value})


def hostname(rank: int) -> str:
    return BLANK_NAME if rank == BLANK else f"vm{rank}"


def address(rank: int, card: int = 0) -> str:
    return ".".join(map(str, mac(rank, card)[2:]))


def mac(rank: int, card: int = 0) -> bytes:
    return b"\x52\x54" + (NETWORK + (card << 16) + rank + 1).to_bytes(4)


def configure(machine: Machine) -> None:
    """Set the guest up. Raise OSError, with a message for the user, on failure."""
    _reseed(bytes.fromhex(machine.seed), machine.is_clone)
    time.clock_settime(time.CLOCK_REALTIME, machine.time)
    if not machine.is_restored:
        _name(machine)
    if machine.is_clone and machine.ssh is not None:
        _renew_boot_id()
    access.add_user(*machine.user)
    if machine.account and not (machine.is_clone or machine.is_restored):
        access.adjust_user(machine.user[0], *machine.account)
    if machine.rank == BLANK:
        network_manager.leave_alone(_blank_cards())
    for card, mtu in enumerate(machine.mtus):
        _join_network(machine, card, mtu)
    if machine.ssh is not None:
        access.allow_sudo(machine.user[0])
        access.set_up_ssh(machine.user[0], machine.ssh)
    if machine.is_restored:
        mounts.put_back()
    else:
        for tag, path, read_only in machine.mounts:
            mounts.share(tag, path, read_only, machine.share_kind)
    if machine.ssh is not None:
        write(_CONFIGURED, "")


def _name(machine: Machine) -> None:
    own = machine.own_names or [hostname(machine.rank)]
    names = {rank: [hostname(rank)] for rank in range(machine.vm_count)}
    for name, rank in ((machine.aliases or {}) | dict.fromkeys(own, machine.rank)).items():
        if rank in names and name not in names[rank]:
            names[rank].append(name)
    if machine.rank in names:  # the first is what `hostname -f` says
        names[machine.rank].sort(key=lambda name: (name not in own, "." not in name))
    hosts = "127.0.0.1 localhost\n::1 localhost\n"
    if machine.rank == BLANK:
        hosts += f"127.0.1.1 {' '.join(own)}\n"
    hosts += "".join(f"{address(rank)} {' '.join(words)}\n" for rank, words in names.items())
    set_names(own[0], hosts, has_cloud_init=machine.ssh is not None)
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


def _cards() -> dict[str, str]:
    """The hardware address of each network card, by its name."""
    return {
        name: read(f"/sys/class/net/{name}/address").strip()
        for name in os.listdir("/sys/class/net")
        if os.path.exists(f"/sys/class/net/{name}/device")
    }


def _blank_cards() -> dict[str, str]:
    """The cards of a warm image that its clones will put on the cluster's networks."""
    cards = _cards()
    blank = [mac(BLANK, card).hex(":") for card in range(len(cards))]
    return {name: present for name, present in cards.items() if present in blank}


def _interface(rank: int, card: int) -> tuple[bytes, bool]:
    """A card's name, and whether it has the rank's hardware address yet."""
    own, blank = (mac(number, card).hex(":") for number in (rank, BLANK))
    for name, present in _cards().items():
        if present in (own, blank):
            return os.fsencode(name), present == own
    raise OSError(errno.ENODEV, "no such device")


def _rename(control: int, name: bytes, wanted: bytes) -> bytes:
    """Return the name that the card has now. It keeps its own if another card has the new one."""
    if name == wanted or os.path.exists(b"/sys/class/net/" + wanted):
        return name
    fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16s24x", name))
    fcntl.ioctl(control, _SIOCSIFNAME, struct.pack("16s24s", name, wanted))
    return wanted


def _join_network(machine: Machine, card: int, mtu: int) -> None:
    def internet(value: bytes) -> bytes:
        return struct.pack("H2x", _socket.AF_INET) + value

    own = mac(machine.rank, card)
    control = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    try:
        name, is_own = _interface(machine.rank, card)
        if not machine.is_restored:
            name = _rename(control.fileno(), name, b"eth%d" % card)
        steps = [(_SIOCSIFMTU, struct.pack("i", mtu))]
        if not machine.is_restored:
            if not is_own:
                steps.append((_SIOCSIFHWADDR, struct.pack("H", 1) + own))
            steps += [
                (_SIOCSIFADDR, internet(own[2:])),
                (_SIOCSIFNETMASK, internet(_NETMASK.to_bytes(4))),
                (_SIOCSIFFLAGS, struct.pack("H", _UP_BROADCAST_MULTICAST)),
            ]
        for request, value in steps:
            fcntl.ioctl(control.fileno(), request, struct.pack("16s24s", name, value))
        # With three tries, a packet is dropped if a peer on a busy host takes 3 s to answer ARP.
        with suppress(OSError):
            tries = min(max(machine.vm_count, 10), 60)
            write(f"/proc/sys/net/ipv4/neigh/{os.fsdecode(name)}/mcast_solicit", str(tries))
    except OSError as error:
        if not machine.is_restored:  # else the guest has changed its card, as it may
            raise OSError(
                f"cannot set up network card {card}: {error.strerror}; the kernel needs its "
                "driver, by default virtio_net"
            ) from None
    finally:
        control.close()
