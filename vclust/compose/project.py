"""Turns Compose files into a `Project`. It starts nothing, and changes nothing."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from ..model.errors import UsageError
from ..model.hosts.counts import MAX_RANKS
from ..model.stack.project import Project
from ..model.text import quoted
from .files import RESOURCES, SECTIONS, Reader, files_in, shown
from .interpolation import interpolate
from .mounts import Mounts, check_sharing
from .networks import attachments, networks
from .nodes import Budget, Node, Report, Scope, TooLarge
from .selection import choose, dependencies
from .service import make_service
from .syntax.forms import read, text


def load(
    files: Sequence[str],
    *,
    profiles: Sequence[str] = (),
    env_files: Sequence[str] = (),
    name: str = "",
    exit_code_from: str = "",
    environment: Mapping[str, str],
    notice: Callable[[str], None],
) -> Project:
    """Read files, or the directories that hold them, as `docker compose -f FILE...` does.

    Raise a UsageError with a line for each thing that is wrong or cannot be honoured.
    """
    report, budget = Report(notice), Budget()
    reader = Reader(report, budget)
    try:
        paths, directory, variables = _locate(
            reader, files or ["."], env_files, environment, report
        )
        documents = [document for path in paths for document in reader.parse(path)]
        scope = Scope(directory, variables, budget)
        name = variables["COMPOSE_PROJECT_NAME"] = _project_name(name, documents, scope, report)
        model = reader.model(documents, scope, tuple(map(os.path.abspath, paths)))
        profiles = profiles or _split(variables.get("COMPOSE_PROFILES", ""))
        return _project(name, model, profiles, exit_code_from, scope, report)
    except TooLarge as error:
        raise UsageError(
            f"{reader.current}: {error}", "Each use of an anchor, a variable or a file counts."
        ) from None


def _split(words: str, separator: str = ",") -> list[str]:
    return [word.strip() for word in words.split(separator) if word.strip()]


def _locate(
    reader: Reader,
    files: Sequence[str],
    env_files: Sequence[str],
    environment: Mapping[str, str],
    report: Report,
) -> tuple[list[str], str, dict[str, str]]:
    """The project's files, its directory and its variables."""
    is_directory = os.path.isdir(files[0])
    directory = os.path.abspath(files[0] if is_directory else os.path.dirname(files[0]))
    env_files = env_files or _split(environment.get("COMPOSE_ENV_FILES", ""))
    if not env_files and environment.get("COMPOSE_DISABLE_ENV_FILE", "").lower() in ("1", "true"):
        variables = dict(environment)
    else:
        variables = reader.variables(env_files, directory, environment)
    separator = variables.get("COMPOSE_PATH_SEPARATOR") or ":"
    if is_directory and (listed := _split(variables.get("COMPOSE_FILE", ""), separator)):
        if "\0" in variables["COMPOSE_FILE"]:
            raise UsageError("COMPOSE_FILE holds a NUL.", "Save its file as UTF-8 text.")
        files = [*(os.path.join(directory, path) for path in listed), *files[1:]]
        directory = os.path.dirname(os.path.abspath(files[0]))
        variables = reader.variables(env_files, directory, variables)
    paths = [p for it in files for p in (files_in(it, report) if os.path.isdir(it) else [it])]
    return paths, directory, variables


def _project_name(given: str, documents: Sequence[Node], scope: Scope, report: Report) -> str:
    def normal(word: str) -> str:
        return re.sub("[^a-z0-9_-]", "", word.lower()).lstrip("_-")

    hint = "Use small letters, digits, '_' and '-', and begin with a letter or a digit."
    if given := given or scope.variables.get("COMPOSE_PROJECT_NAME", ""):
        if normal(given) != given:
            raise UsageError(f"{quoted(given)} is not a project's name.", hint)
        return given
    for document in reversed(documents):
        if document.get("name"):
            node = read(text, interpolate(document.at("name"), scope, report, "name"))
            if name := normal(node.value or ""):
                return name
            break
    if name := normal(os.path.basename(scope.directory)):
        return name
    raise UsageError(
        f"the directory {shown(scope.directory)} gives the project no name.",
        f"Put `name: NAME` in the file. {hint}",
    )


def _project(
    name: str, model: Node, profiles: Sequence[str], wanted: str, scope: Scope, report: Report
) -> Project:
    written = model.get("services", {})
    running = choose(written, profiles, wanted, report)
    _take_faults(model, running, report)
    mounts, made = Mounts(model, name, report), {}
    for key, needed in dependencies(written, running, report).items():
        if not (node := running[key]).fault:
            cards = attachments(model, node, report)
            made[key] = make_service(key, node, needed, mounts.of(key, node), cards, scope, report)
    services = tuple(made[key] for key in running if key in made)
    owners: dict[str, str] = {}
    for it in services:
        if it.container_name and owners.setdefault(it.container_name, it.name) != it.name:
            message = f"{owners[it.container_name]} has this name too."
            report.refuse(running[it.name].at("container_name"), message)
    if (count := sum(it.replicas for it in services)) > MAX_RANKS:
        report.refuse(model.at("services"), f"{count} VMs are past the limit of {MAX_RANKS}.")
    check_sharing(services, running, report)
    project = Project(name, services, networks(model, services, running, report), wanted)
    report.finish()
    if not services:
        hint = "Each has no replicas, or a profile that needs --profile." if written else ""
        raise UsageError(f"{model.file}: there is no service to run.", hint)
    return project


def _take_faults(model: Node, running: Mapping[str, Node], report: Report) -> None:
    """Report on all but the services that are left out, and what only they use."""
    left_out = (it for key, it in model.get("services", {}).items() if key not in running)
    unused = _used(left_out) - _used(running.values())
    for key, section in model.value.items():
        if key in SECTIONS and section.value:
            for name, node in section.value.items():
                if name in running if key == "services" else (key, name) not in unused:
                    report.take(node)
        else:
            report.take(section)


def _used(services: Iterable[Node]) -> set[tuple[str, object]]:
    found: set[tuple[str, object]] = set()
    for service in services:
        found |= {("networks", name) for name in service.get("networks") or ["default"]}
        for key in RESOURCES[1:]:
            found |= {(key, it.get("source")) for it in service.at(key).entries().values()}
    return found
