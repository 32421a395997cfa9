"""The order by which guest/stack/furnishing.py gives a service's VM what its file says."""

import os
import stat
from typing import Any, assert_never

from ...model.stack import volumes
from ...model.stack.project import AnyMount, Bind, GivenFile, StackService, Tmpfs, VolumeMount
from ...model.stack.roster import Member
from ...vm.devices import VolumeDisk
from ...vm.spec import VmSpec
from ...vm.templates.services import linked_file
from ..rank import Node
from . import files

Fields = dict[str, Any]
_LOOPBACK = "127.0.0.1"


def copied_files(service: StackService) -> dict[int, str]:
    """The host's files that are copied in, by the numbers of their mounts."""
    return {
        number: it.source
        for number, it in enumerate(service.mounts)
        if (isinstance(it, GivenFile) and it.source) or (isinstance(it, Bind) and it.way == "copy")
    }


def order_for(node: Node, rank: int, service: StackService, spec: VmSpec) -> Fields | None:
    """The order for a VM. None if there is nothing to do. This reads files."""
    project = node.plan.request.stack
    assert project
    owners = volumes.owners(project)
    numbers = {name: number for number, name in enumerate(owners)}
    disks = {it.volume: f"drive{it.index}" for it in spec.all(VolumeDisk)}
    needed = [
        {
            "number": numbers[name],
            "disk": disks.get(name, ""),
            **_sharing(node, rank, name, owners[name]),
        }
        for name in dict.fromkeys(it.volume for it in volumes.named_volumes(service))
    ]
    steps = (_step(number, mount, numbers) for number, mount in enumerate(service.mounts))
    order = {
        "volumes": needed,
        "mounts": [*filter(None, steps)],
        "sysctls": service.sysctls,
        "workdir": service.working_dir,
        "resolver": _resolver(service),
        "read_only": service.read_only,
    }
    shares = [it.target for it in service.mounts if isinstance(it, Bind) and it.way == "share"]
    shares += [it.guest for it in node.plan.request.mounts]
    more = {"shares": shares, "seconds": 2 * node.plan.boot_timeout}
    return order | more if any(order.values()) else None


def _sharing(node: Node, rank: int, volume: str, owner: int) -> Fields:
    """The addresses to which the VM serves a volume, and the one from which it gets it."""
    members, project = node.roster.members, node.plan.request.stack
    assert project
    if rank != owner:
        return {"users": [], "server": _addresses(members[owner], members[rank])[0]}
    others = {at: it for at, it in volumes.users_of(project, volume).items() if at != rank}
    users = [_addresses(members[rank], members[at])[1] for at in others]
    # A `flock` on the disk itself would not keep out one that comes through NFS.
    if any(volumes.writes(it, volume) for it in others.values()):
        return {"users": [*users, _LOOPBACK], "server": _LOOPBACK}
    return {"users": users, "server": ""}


def _addresses(owner: Member, user: Member) -> tuple[str, str]:
    """The addresses of the two VMs on a network that they share."""
    pairs = ((ours, theirs) for ours in owner.links for theirs in user.links)
    return next((a.address, b.address) for a, b in pairs if a.number == b.number)


def _resolver(service: StackService) -> list[str]:
    lists = {"search": service.dns_search, "options": service.dns_options}
    rows = [f"nameserver {address}" for address in service.dns]
    return rows + [" ".join((name, *words)) for name, words in lists.items() if words]


def _step(number: int, mount: AnyMount, volume_numbers: dict[str, int]) -> Fields | None:
    step: Fields = {"target": mount.target, "number": number}
    match mount:
        case VolumeMount():
            step |= {"read_only": mount.read_only, "copies": mount.copies, "subpath": mount.subpath}
            if not mount.volume:
                return step | {"kind": "anonymous"}
            return step | {"kind": "volume", "number": volume_numbers[mount.volume]}
        case Tmpfs():
            return step | {"kind": "tmpfs", "options": mount.options}
        case GivenFile():
            content = files.read(mount.source)[0] if mount.source else os.fsencode(mount.content)
            return step | _copy(content, mount.uid, mount.gid, mount.mode)
        case Bind(way="copy"):
            content, found = files.read(mount.source)
            facts = found.st_uid, found.st_gid, stat.S_IMODE(found.st_mode)
            return step | _copy(content, *facts)
        case Bind(way="link"):
            source = f"{linked_file(number, mount).guest}/{files.LINK}"
            return step | {"kind": "linked", "source": source}
        case Bind():
            return None
    assert_never(mount)


def _copy(content: bytes, uid: int, gid: int, mode: int) -> Fields:
    text = content.decode("latin-1")
    return {"kind": "copy", "content": text, "uid": uid, "gid": gid, "mode": mode}
