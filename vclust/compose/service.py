"""Makes a `StackService` of a service's merged keys, and checks that they go together."""

import math
import os
import re
from collections import ChainMap

from ..model.container import Healthcheck
from ..model.definition import NAME
from ..model.errors import UsageError
from ..model.request import MAX_CPUS
from ..model.stack.project import AnyMount, Attachment, Build, Dependency, Restart, StackService
from ..model.text import quoted
from .env_file import parse_env, parse_raw_env, read_text
from .files import shown
from .nodes import Node, Report, Scope
from .selection import replicas
from .syntax.forms import is_text

_RANK = re.compile("vm[0-9]+", re.IGNORECASE)


def make_service(
    name: str,
    node: Node,
    depends_on: tuple[Dependency, ...],
    mounts: tuple[AnyMount, ...],
    networks: tuple[Attachment, ...],
    scope: Scope,
    report: Report,
) -> StackService:
    _check_names(name, node, report)
    _check_origin(node, report)
    links = (link.partition(":") for link in node.at("links").values())
    started = {dependency.service for dependency in depends_on}
    limits = node.at("ulimits").entries().items()
    return StackService(
        name=name,
        place=node.place,
        image=node.get("image", ""),
        image_place=node.at("image").place if node.get("image") else "",
        pull_policy=node.get("pull_policy", ""),
        build=_build(node.at("build"), report),
        template=node.at("x-vclust").get("template", ""),
        replicas=replicas(node),
        cpus=_cpus(node, report),
        memory=math.ceil(_size(node, "memory", report).value / (1 << 20)),
        entrypoint=node.get("entrypoint"),
        command=node.get("command"),
        environment=_environment(node, scope, report),
        working_dir=node.get("working_dir", ""),
        user=node.get("user", ""),
        groups=node.at("group_add").values(),
        has_terminal=node.get("tty", False),
        has_input=node.get("stdin_open", False),
        hostname=node.get("hostname", ""),
        domainname=node.get("domainname", ""),
        container_name=node.get("container_name", ""),
        depends_on=depends_on,
        healthcheck=_healthcheck(node.at("healthcheck")),
        restart=_restart(node),
        stop_signal=int(node.get("stop_signal", 0)),
        stop_grace=node.get("stop_grace_period", 10),
        mounts=mounts,
        read_only=node.get("read_only", False),
        networks=networks,
        links=tuple((other, alias or other) for other, _, alias in links if other in started),
        extra_hosts=node.at("extra_hosts").values(),
        dns=tuple(filter(None, node.at("dns").values())),
        dns_search=tuple(filter(None, node.at("dns_search").values())),
        dns_options=node.at("dns_opt").values(),
        ports=node.at("ports").values(),
        sysctls=_pairs(node.at("sysctls")),
        ulimits=tuple(
            (key, it.get("soft"), it.get("hard"))
            for key, it in limits
            if it.value and not key.startswith("x-")
        ),
    )


def _check_names(name: str, node: Node, report: Report) -> None:
    if name == "host" or name.isdigit() or _RANK.fullmatch(name):
        report.refuse(node, f"in vclust, {quoted(name)} stands for a rank. Rename the service.")
    elif not re.fullmatch(NAME, name):
        report.refuse(node, "a name has up to 64 characters, and does not begin with '.' or '-'.")
    others = [node.at("hostname"), node.at("container_name"), *node.at("links").entries().values()]
    for network in node.at("networks").entries().values():
        others += network.at("aliases").entries().values()
    for other in others:
        if other.value and _RANK.fullmatch(word := other.value.rpartition(":")[2]):
            report.refuse(other, f"in vclust, {quoted(word)} stands for a rank. Choose another.")
    if node.get("container_name") and replicas(node) > 1:
        message = f"{replicas(node)} replicas cannot have one name."
        report.refuse(node.at("container_name"), message)


def _check_origin(node: Node, report: Report) -> None:
    """A service is made of an image, a build or a template."""
    has_image = node.get("image") or node.has("build")
    if node.at("x-vclust").has("template"):
        if has_image:
            report.refuse(node.at("x-vclust"), "a template takes the place of `image` and `build`.")
    elif not has_image and not any(it.fault for it in node.walk()):
        report.refuse(node, "it needs `image`, `build`, or `x-vclust: {template: NAME}`.")
    if node.get("pull_policy") == "build" and not node.has("build"):
        report.refuse(node.at("pull_policy"), "the service has no `build`.")


def _pairs(node: Node) -> tuple[tuple[str, str], ...]:
    return tuple((key, it.value) for key, it in node.entries().items() if it.value is not None)


def _build(node: Node, report: Report) -> Build | None:
    if node.value is None:
        return None
    context, file = node.get("context", ""), node.get("dockerfile", "")
    if file and node.get("dockerfile_inline"):
        report.refuse(node.at("dockerfile_inline"), "it cannot stand beside `dockerfile`.")
    return Build(
        context,
        file and os.path.normpath(os.path.join(context, file)),
        node.get("dockerfile_inline", ""),
        node.get("target", ""),
        _pairs(node.at("args")),
        node.get("no_cache", False),
        node.get("pull", False),
        node.place,
    )


def _size(service: Node, kind: str, report: Report) -> Node:
    """The limit of `cpus` or `memory`, or else the reservation. Each has two spellings."""
    short_keys = ("cpus", "") if kind == "cpus" else ("mem_limit", "mem_reservation")
    found = []
    for key, section in zip(short_keys, ("limits", "reservations"), strict=True):
        short, long = service.at(key), service.at("deploy", "resources", section, kind)
        if short.value and long.value and short.value != long.value:
            report.refuse(short, f"it differs from the value in `deploy`, at {long.place}.")
        found += [it for it in (short, long) if it.value]
    return found[0] if found else service.part(0)


def _cpus(service: Node, report: Report) -> int:
    node = _size(service, "cpus", report)
    if node.value > MAX_CPUS:
        report.refuse(node, f"it is past the limit of {MAX_CPUS} CPUs.")
    return math.ceil(float(node.value))


def _environment(service: Node, scope: Scope, report: Report) -> tuple[tuple[str, str], ...]:
    own = service.at("environment")
    found = dict(_pairs(own))
    outer = ChainMap(scope.variables, dict(found))
    for entry in service.at("env_file").entries().values():
        path = entry.get("path")
        if not path or not (entry.get("required", True) or os.path.exists(path)):
            continue
        try:
            text = read_text(path, shown(path), scope.budget)
            if entry.get("format") == "raw":
                scope.budget.spend(text.count("\n"))
                parse_raw_env(text, shown(path), found, outer)
            else:
                parse_env(text, shown(path), found, outer, report, scope.budget)
        except UsageError as error:
            report.refuse(entry, str(error))
            break
    for name, value in found.items():
        if not is_text(name + value):
            message = f"{quoted(name)} holds a NUL, or bytes that are not UTF-8."
            report.refuse(service.at("env_file"), f"{message} Save its file as UTF-8 text.")
    merged = found | {name: it.value for name, it in own.entries().items()}
    return tuple((name, value) for name, value in merged.items() if value is not None)


def _healthcheck(node: Node) -> Healthcheck:
    if node.get("disable"):
        return Healthcheck(("NONE",))
    given = {key: node.get(key) for key in Healthcheck.__struct_fields__ if node.get(key)}
    return Healthcheck(**given)


def _restart(service: Node) -> Restart:
    policy = service.at("deploy", "restart_policy")
    if policy.value is None:
        restart: Restart = service.get("restart", Restart())
        return restart
    return Restart(
        policy.get("condition", "always"), policy.get("max_attempts", 0), policy.get("delay", 0)
    )
