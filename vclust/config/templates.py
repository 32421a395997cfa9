"""The site's templates and the user's, with what each inherits."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..model.definition import BUILT_IN, HOSTFS
from ..model.errors import UsageError, nearest, os_errors_as
from ..model.text import printable, quoted
from ..system.directories import xdg
from ..system.files import digest, entries
from .cache import read_cached
from .files import SITE_DIR

_NOT_INHERITED = ("description", "placeholder")
_MAX_FILES = 1000
_ABOUT = {
    "tiny": "A small Linux guest",
    "host": "A rank with no VM",
    HOSTFS: "A VM whose root is its host's own",
}


class Value(NamedTuple):
    """A key's value or what is wrong with that, and the template and the place that it is from."""

    value: Any
    template: str
    file: str  # empty for what an image or a built-in template gives
    line: int
    problem: str = ""
    hint: str = ""

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.file else self.template


class Definition(NamedTuple):
    """One template as its file has it."""

    file: str
    line: int
    values: dict[str, Value]


class Templates:
    """All templates. `images` lists the names that serve as one without being defined."""

    def __init__(self, cache_dir: Path, images: Callable[[], list[str]]) -> None:
        self._images = images
        self._entries: dict[str, list[tuple[int, Definition]]] = {}  # level 1 is the site's
        self._resolved: dict[tuple[str, int], dict[str, Value] | UsageError] = {}
        for level, directory in enumerate((SITE_DIR, xdg("XDG_CONFIG_HOME", ".config")), 1):
            for path in _files(directory):
                cache = cache_dir / "template-files" / f"{digest(path)}.json"
                defined = read_cached(path, cache, _parse, dict[str, Definition]) or {}
                for name, found in defined.items():
                    self._entries.setdefault(name, []).append((level, found))

    def names(self) -> list[str]:
        return sorted({*BUILT_IN, HOSTFS, *self._entries, *self._images()})

    def source(self, name: str) -> str:
        if name in self._entries:
            return self._entries[name][-1][1].file
        return "built in" if name in BUILT_IN or name not in self._images() else "image"

    def resolve(self, name: str) -> dict[str, Value]:
        """A template's own and inherited values. A key set to nothing inherits none."""
        chain: dict[tuple[str, int], Definition] = {}
        found: dict[str, Value] | UsageError
        try:
            found = self._climb(name, chain)
        except UsageError as error:
            found = error
        for key, entry in reversed(chain.items()):
            if isinstance(found, dict):
                found = {k: v for k, v in found.items() if k not in _NOT_INHERITED} | entry.values
            self._resolved[key] = found
        if isinstance(found, UsageError):
            raise UsageError(found.message, found.hint)
        return {key: v for key, v in found.items() if v.value is not None or v.problem}

    def _climb(
        self, name: str, chain: dict[tuple[str, int], Definition]
    ) -> dict[str, Value] | UsageError:
        """Add a template and its ancestors to `chain`, and return what the last inherits.

        One may inherit from the site's template, or the image, whose name it takes.
        """
        level, asker = 2, ""
        while found := self._find(name, level):
            level, entry = found
            key = name, level
            if key in self._resolved:
                return self._resolved[key]
            if key in chain:
                cycle = [link for link, _ in (*list(chain)[list(chain).index(key) :], key)]
                names = cycle if len(cycle) <= 10 else [*cycle[:8], "...", cycle[-1]]
                raise UsageError(f"{asker}templates inherit in a cycle: {' -> '.join(names)}.")
            chain[key] = entry
            parent = entry.values.get("inherits")
            if not parent or not parent.value:
                return {}
            asker = f"{parent.place}: {name}: inherits: "
            if parent.value == name and (
                self._find(name, level - 1) or name in (HOSTFS, *self._images())
            ):
                level -= 1
            name = parent.value
        if name == "host" and chain:
            raise UsageError(f"{asker}host is no VM, and cannot be inherited from.")
        if name in BUILT_IN or (name == HOSTFS and name not in self._images()):
            given = {"description": _ABOUT[name]} | ({"image": name} if name != "host" else {})
            return {key: Value(value, "built in", "", 0) for key, value in given.items()}
        if name.partition("@")[0] in self._images():
            return {"image": Value(name, "image", "", 0)}
        advice = nearest(name[:80], self.names())
        raise UsageError(f"{asker}there is no template {quoted(name)}.", printable(advice))

    def _find(self, name: str, most: int) -> tuple[int, Definition] | None:
        if not (found := [it for it in self._entries.get(name, ()) if it[0] <= most]):
            return None
        level, last = found[-1]
        place = f"{last.file}:{last.line}: {name}"
        if name in BUILT_IN:
            raise UsageError(
                f"{place} is built in.", "Give yours another name, with `inherits: tiny`."
            )
        if twins := [it.file for its_level, it in found[:-1] if its_level == level]:
            raise UsageError(f"{place} is also defined in {twins[-1]}.", "Keep one.")
        return level, last


def _files(directory: Path) -> list[Path]:
    found = []
    with (
        os_errors_as(UsageError, f"cannot read {directory}/templates.d"),
        suppress(NotADirectoryError),
    ):
        found = entries(directory / "templates.d")
    found = [p for p in found if p.suffix in (".yaml", ".yml") and not p.name.startswith(".")]
    if len(found) > _MAX_FILES:
        raise UsageError(f"{directory}/templates.d is past the limit of {_MAX_FILES} files.")
    return [directory / "templates.yaml", *sorted(found)]


def _parse(path: Path, text: bytes) -> dict[str, Definition]:
    from .template_file import parse_templates

    return parse_templates(path, text)
