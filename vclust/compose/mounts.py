"""What a service has mounted: its volumes, binds, tmpfs, secrets and configs."""

import os
import stat
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from ..model.request import is_reserved
from ..model.stack.project import (
    MAX_COPIED,
    MAX_VOLUMES,
    AnyMount,
    Bind,
    GivenFile,
    StackService,
    Tmpfs,
    VolumeMount,
)
from ..model.stack.volumes import named_volumes
from ..model.text import quoted
from .nodes import Node, Report
from .syntax.forms import read
from .syntax.mounts import volume_name

MAX_TARGETS = 256  # of one service
_ENGINES = ("docker.sock", "podman.sock", "containerd.sock")


def declared(model: Node, section: str, name: str, user: Node, report: Report) -> Node | None:
    """The top-level volume, network, secret or config that `user` names, unless it is faulty."""
    known = model.get(section, {})
    if name in known:
        return None if known[name].fault else model.at(section, name)
    if not model.at(section).fault:
        hint = user.hint(name, known) or "Declare it there."
        if section == "volumes" and "/" in name:
            hint = "A relative path begins with ./"
        report.refuse(user, f"the top-level `{section}` has no {quoted(name)}. {hint}")
    return None


class Mounts:
    """Gives the mounts of services, each after those that it takes volumes from."""

    def __init__(self, model: Node, project: str, report: Report) -> None:
        self._model, self._project, self._report = model, project, report
        self._done: dict[str, tuple[AnyMount, ...]] = {}

    def of(self, name: str, service: Node) -> tuple[AnyMount, ...]:
        found: dict[str, tuple[AnyMount, Node]] = {}
        for mount, node in self._own(service):
            may_cover = mount.target == "/run" and isinstance(mount, Tmpfs | VolumeMount)
            if is_reserved(mount.target) and not may_cover:
                self._report.refuse(node, f"nothing can be mounted over the VM's {mount.target}.")
            elif mount.target in found:
                other = found[mount.target][1].place
                self._report.refuse(node, f"{quoted(mount.target)} is mounted at {other} too.")
            found[mount.target] = mount, node
        taken: dict[str, AnyMount] = {}
        for node in service.at("volumes_from").entries().values():
            taken |= {mount.target: mount for mount in self._taken(node, found)}
        mounts = (*taken.values(), *(mount for mount, _ in found.values()))
        volumes = {it.volume for it in mounts if isinstance(it, VolumeMount) and it.volume}
        if len(volumes) > MAX_VOLUMES:
            message = f"{len(volumes)} named volumes are past the limit of {MAX_VOLUMES}."
            self._report.refuse(service.at("volumes"), message)
        if len(mounts) > MAX_TARGETS:
            message = f"{len(mounts)} mounts are past the limit of {MAX_TARGETS}."
            self._report.refuse(service, message)
        self._done[name] = mounts[:MAX_TARGETS]
        return mounts

    def _own(self, service: Node) -> Iterator[tuple[AnyMount, Node]]:
        for key in ("volumes", "secrets", "configs"):
            for node in service.at(key).entries().values():
                if not any(it.fault for it in node.walk()):
                    mount = self._mount(node) if key == "volumes" else self._given(key, node)
                    if mount:
                        yield mount, node
        for node in service.at("tmpfs").entries().values():
            yield Tmpfs(*node.value), node
        if size := service.get("shm_size"):
            yield Tmpfs("/dev/shm", (f"size={size}",)), service.at("shm_size")

    def _mount(self, node: Node) -> AnyMount | None:
        kind, source, target = node.get("type"), node.get("source", ""), node.get("target")
        read_only, options = node.get("read_only", False), node.at(kind)
        if kind == "tmpfs":
            words = [f"size={options.get('size')}"] if options.get("size") else []
            words += [f"mode={options.get('mode'):o}"] if options.get("mode") else []
            return Tmpfs(target, (*words, "ro") if read_only else tuple(words))
        if kind == "bind":
            may_create = options.get("create_host_path", options.value is not None)
            if fault := _bind_fault(source, may_create):
                self._report.refuse(node, f"{quoted(source)} {fault}")
            return Bind(source, target, read_only, may_create, node.place)
        copies, subpath = not options.get("nocopy"), options.get("subpath", "")
        if not source:
            return VolumeMount("", target, read_only, copies, subpath, place=node.place)
        if not (volume := declared(self._model, "volumes", source, node, self._report)):
            return None
        is_external = volume.get("external", False) is not False
        default = source if is_external else f"{self._project}_{source}"
        name = volume.get("name") or volume.at("external").get("name", default)
        self._report.take(read(volume_name, volume.part(name)))
        return VolumeMount(name, target, read_only, copies, subpath, is_external, node.place)

    def _given(self, section: str, node: Node) -> GivenFile | None:
        given = declared(self._model, section, node.get("source"), node, self._report)
        if not given or any(it.fault for it in given.walk()):
            return None
        ways = ("file", "environment", "content")[: 2 if section == "secrets" else 3]
        if sum(map(given.has, ways)) != 1:
            self._report.refuse(given, f"it needs exactly one of: {', '.join(ways)}.")
        elif (path := given.get("file")) and not os.path.isfile(path):
            self._report.refuse(given.at("file"), f"there is no regular file {quoted(path)}.")
        content = given.get("content", given.get("environment", ""))
        given.context.budget.spend(text=len(content))
        if len(content.encode()) > MAX_COPIED:
            self._report.refuse(given, f"it is past the limit of {MAX_COPIED >> 20} MiB.")
        return GivenFile(
            given.get("file", ""),
            node.get("target"),
            content,
            node.get("uid", 0),
            node.get("gid", 0),
            node.get("mode", 0o444),
            node.place,
        )

    def _taken(self, node: Node, own: Mapping[str, object]) -> Iterator[AnyMount]:
        other, _, mode = node.value.partition(":")
        if other not in self._done:
            if self._model.at("services").has(other):
                self._report.refuse(node, f"{other} does not start before this service.")
            return
        mounts = [it for it in self._done[other] if isinstance(it, Bind | VolumeMount)]
        node.context.budget.spend(len(mounts))
        if not mounts:
            self._report.refuse(node, f"{other} has no `volumes`. Name those of its image there.")
        else:
            self._report.warn(node, f"it gives the `volumes` of {other}, and not its image's.")
        for mount in mounts:
            if mount.target in own:
                continue
            if isinstance(mount, VolumeMount) and not mount.volume:
                message = f"the volume on {quoted(mount.target)} needs a name to be shared."
                self._report.refuse(node, message)
            yield replace(mount, read_only=mount.read_only or mode == "ro", place=node.place)


def _bind_fault(source: str, may_create: bool) -> str:
    if os.path.basename(source) in _ENGINES:
        return "cannot be honoured: there is no container engine for a VM to use."
    parts = os.path.realpath(source).split("/")
    if parts[1] in ("dev", "proc", "sys") and parts[1:3] != ["dev", "shm"]:
        return "cannot be honoured: a VM has a kernel and devices of its own."
    try:
        mode = os.stat(source).st_mode
    except FileNotFoundError:
        return "" if may_create else "does not exist."
    except OSError as error:
        return f"cannot be reached: {error.strerror}."
    if stat.S_ISDIR(mode) or stat.S_ISREG(mode):
        return ""
    return "cannot be honoured: a socket, a pipe or a device does not reach into a VM."


def check_sharing(
    services: Sequence[StackService], nodes: Mapping[str, Node], report: Report
) -> None:
    """One VM serves a volume to the others that use it, so it needs a network with each."""
    users: dict[str, dict[str, StackService]] = {}
    for service in services:
        for mount in named_volumes(service):
            users.setdefault(mount.volume, {})[service.name] = service
    for volume, group in users.items():
        networks = {frozenset(it.network for it in user.networks) for user in group.values()}
        is_shared = sum(user.replicas for user in group.values()) > 1
        if is_shared and not any(all(one & other for other in networks) for one in networks):
            last = nodes[list(group)[-1]]
            report.refuse(
                last.at("volumes" if last.has("volumes") else "volumes_from"),
                f"the volume {volume} is used by {', '.join(group)}. One of their VMs serves it, "
                "and so must share a network with each of the others.",
            )
