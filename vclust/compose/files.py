"""Finds and reads a project's files, with all that they include and extend, into one tree."""

import os
from collections.abc import Mapping, Sequence

from ..model.errors import UsageError
from ..model.text import printable, quoted
from .env_file import parse_env, read_text
from .interpolation import interpolate
from .merging import merge, settled
from .nodes import Budget, Node, Report, Scope
from .syntax.document import document as document_form
from .syntax.forms import read
from .yaml_file import parse_yaml

MAX_CHAIN = 32  # of files that include, or services that extend, one another
_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")
_OVERRIDES = [f"{s}.override.{e}" for s in ("compose", "docker-compose") for e in ("yml", "yaml")]
RESOURCES = ("networks", "volumes", "secrets", "configs")  # that services use by name
SECTIONS = ("services", *RESOURCES)


def files_in(directory: str, report: Report) -> list[str]:
    """A directory's Compose file, and its override file if it has one."""
    chosen: list[str] = []
    for names in (_NAMES, _OVERRIDES):
        paths = [os.path.normpath(os.path.join(directory, name)) for name in names]
        found = list(filter(os.path.exists, paths))
        if not found and not chosen:
            raise UsageError(f"there is no compose.yaml in {shown(directory)}.", "Name the file.")
        if found[1:]:
            report.notice(f"{shown(found[0])} is read, and {shown(found[1])} is not.", found[0])
        chosen += found[:1]
    return chosen


def shown(path: str) -> str:
    """A path for a message: relative if it is below the working directory."""
    return printable(path.removeprefix(os.path.join(os.getcwd(), "")))


class Reader:
    def __init__(self, report: Report, budget: Budget) -> None:
        self._report, self._budget = report, budget
        self._extended: dict[tuple[str, int], tuple[Node, Scope]] = {}
        self.current = ""  # the file that was opened last

    def variables(
        self, files: Sequence[str], directory: str, outer: Mapping[str, str]
    ) -> dict[str, str]:
        """The variables of `outer`, over those of the files, or else of the directory's .env."""
        default = os.path.join(directory, ".env")
        if not files and os.path.exists(default) and not os.path.isdir(default):
            files = [default]
        found: dict[str, str] = {}
        for path in files:
            parse_env(self._text(path), shown(path), found, outer, self._report, self._budget)
        self._budget.spend(len(outer) // 100)
        return found | dict(outer)

    def _text(self, path: str) -> str:
        self.current = shown(path)
        return read_text(os.dup(0) if path == "-" else path, self.current, self._budget)

    def parse(self, path: str) -> list[Node]:
        documents = parse_yaml(self._text(path), shown(path), self._budget)
        for root in documents:
            if not isinstance(root.value, dict) or root.tag == "!reset":
                raise UsageError(f"{root.place}: this is no Compose file.", "It needs `services:`.")
        return documents or [Node({}, shown(path), 1)]

    def model(self, documents: Sequence[Node], scope: Scope, chain: tuple[str, ...] = ()) -> Node:
        """Merge documents in their order. `chain` has the files that have included them."""
        model = documents[0].having({}, scope=scope, tag="")
        for document in documents:
            root = self._including(self._checked(document, scope), scope, chain)
            services = root.at("services")
            if services.value:
                found = {name: self._service(services, name, scope, ()) for name in services.value}
                root = root.having(root.value | {"services": services.having(found)})
            model = settled(merge(model, root), self._budget)
        for service in model.at("services").entries().values():
            if isinstance((build := service.at("build")).value, dict) and not build.has("context"):
                build.value["context"] = build.part(scope.directory)
        return model

    def _checked(self, document: Node, scope: Scope) -> Node:
        return read(document_form, interpolate(document, scope, self._report))

    def _including(self, root: Node, scope: Scope, chain: tuple[str, ...]) -> Node:
        self._report.take(root.at("include"))
        below = root.part({})
        for entry in root.at("include").entries().values():
            if any(node.fault for node in entry.walk()) or not entry.get("path"):
                continue
            paths = entry.at("path").values()
            directory = entry.get("project_directory", os.path.dirname(paths[0]))
            try:
                if paths[0] in chain or len(chain) == MAX_CHAIN:
                    raise UsageError(f"{shown(paths[0])} {_endless('includes', paths[0] in chain)}")
                variables = self.variables(
                    entry.at("env_file").values(), directory, scope.variables
                )
                documents = [document for path in paths for document in self.parse(path)]
            except UsageError as error:
                self._report.refuse(entry, str(error))
                self._report.finish()  # all that refers to its services would be refused too
            inner = self.model(
                documents, Scope(directory, variables, self._budget), (*chain, paths[0])
            )
            sections = {key: it for key, it in inner.value.items() if key in SECTIONS}
            for key in inner.value.keys() - sections.keys():
                self._report.take(inner.at(key))
            below = merge(below, inner.having(sections))
        return merge(below, root)

    def _service(self, services: Node, name: str, scope: Scope, chain: tuple[Node, ...]) -> Node:
        """A service, merged over the one that it extends."""
        service: Node = services.value[name]
        extends = service.at("extends")
        if not extends.value or any(node.fault for node in extends.walk()):
            return service
        try:
            is_cycle = any(service is earlier for earlier in chain)
            if is_cycle or len(chain) == MAX_CHAIN:
                raise UsageError(f"{quoted(name)} {_endless('extends', is_cycle)}")
            if path := extends.get("file"):
                services = self._services_of(path, scope)
            known, wanted = services.value or {}, extends.get("service")
            if wanted not in known or known[wanted].tag == "!reset":
                where = f" in {shown(path)}" if path else ""
                hint = extends.hint(wanted, known)
                raise UsageError(f"there is no service {quoted(wanted)}{where}.", hint)
        except UsageError as error:
            return service.having(service.value | {"extends": extends.failing(str(error))})
        base = settled(self._service(services, wanted, scope, (*chain, service)), self._budget)
        if base.fault:
            return base
        own = {key: it for key, it in service.value.items() if key != "extends"}
        return service.having(merge(base, service.having(own, tag="")).value)

    def _services_of(self, path: str, scope: Scope) -> Node:
        key = path, id(scope)  # the entry keeps the scope alive, and so its id unique
        if key not in self._extended:
            inner = Scope(os.path.dirname(path), scope.variables, self._budget)
            documents = self.parse(path)
            services = documents[0].part({})
            for document in documents:
                services = merge(services, self._checked(document, inner).at("services"))
            self._extended[key] = services, scope
        return self._extended[key][0]


def _endless(verb: str, is_cycle: bool) -> str:
    if is_cycle:
        return f"{verb} itself, directly or through others."
    return f"is past the limit of {MAX_CHAIN} in a chain."
