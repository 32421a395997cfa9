"""Which services run, and which wait for which."""

from collections.abc import Collection, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

from ..model.errors import UsageError
from ..model.stack.project import Dependency
from ..model.text import quoted
from .nodes import Node, Report


def replicas(service: Node) -> int:
    count: int = service.get("scale", service.at("deploy").get("replicas", 1))
    return count


def needs(service: Node) -> Iterator[tuple[str, Node]]:
    """The services that one depends on, each with the node that says so."""
    yield from service.at("depends_on").entries().items()
    for key in ("links", "volumes_from"):
        for node in service.at(key).entries().values():
            yield node.value.partition(":")[0], node


def choose(
    services: Mapping[str, Node], profiles: Collection[str], wanted: str, report: Report
) -> dict[str, Node]:
    """The services that the profiles enable, with `wanted` and what it needs of its profiles."""
    own = {name: set(it.at("profiles").values()) for name, it in services.items()}
    known = set().union(*own.values())
    for profile in sorted(set(profiles) - known - {"*", ""}):
        report.notice(f"no service has the profile {quoted(profile)}.", ("profile", profile))
    profiles = profiles or [""]  # a service that lists "" runs if no profile is chosen
    enabled = {n for n in services if not own[n] or "*" in profiles or own[n] & set(profiles)}
    if wanted and wanted not in services:
        hint = services[next(iter(services))].hint(wanted, services) if services else ""
        raise UsageError(f"--exit-code-from: there is no service {quoted(wanted)}.", hint)
    waiting, seen = [wanted] if wanted else [], {wanted}
    while waiting:
        enabled.add(name := waiting.pop())
        for other, _ in needs(services[name]):
            if other in services and other not in seen and own[other] & own[wanted]:
                seen.add(other)
                waiting.append(other)
    for name, service in services.items():
        report.take(service.at("profiles"))
        if name in enabled:
            _check_replicas(service, name == wanted, report)
    return {name: it for name, it in services.items() if name in enabled and replicas(it)}


def _check_replicas(service: Node, is_wanted: bool, report: Report) -> None:
    scale, deployed = service.at("scale"), service.at("deploy", "replicas")
    report.take(scale)
    report.take(deployed)
    if None not in (scale.value, deployed.value) and scale.value != deployed.value:
        report.refuse(scale, f"it differs from deploy.replicas, at {deployed.place}.")
    if is_wanted and (count := replicas(service)) != 1:
        message = f"--exit-code-from needs a service with one replica, not {count}."
        report.refuse(deployed if scale.value is None else scale, message)


def dependencies(
    services: Mapping[str, Node], running: Mapping[str, Node], report: Report
) -> dict[str, tuple[Dependency, ...]]:
    """What each running service waits for, with the services in an order in which they start."""
    found: dict[str, dict[str, Dependency]] = {name: {} for name in running}
    for name, service in running.items():
        for other, node in needs(service):
            is_required = node.get("required", True)
            if other in running:
                condition = node.get("condition", "service_started")
                found[name].setdefault(other, Dependency(other, condition, is_required, node.place))
            elif other not in services:
                hint = node.hint(other, services)
                report.refuse(node, f"there is no service {quoted(other)}. {hint}")
            elif is_required and replicas(services[other]):
                profile = services[other].at("profiles").values()[-1]
                report.refuse(node, f"profiles leave {other} out. Add --profile {profile}.")
    try:
        order = list(TopologicalSorter(found).static_order())
    except CycleError as error:
        cycle, order = error.args[1][::-1], list(found)
        node = next(node for other, node in needs(running[cycle[0]]) if other == cycle[1])
        report.refuse(node, f"these services wait for each other: {' -> '.join(cycle)}.")
    return {name: tuple(found[name].values()) for name in order}
