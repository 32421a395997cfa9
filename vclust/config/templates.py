"""The site's templates and the user's, with what each inherits."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ..model.definition import BUILT_IN
from ..model.errors import UsageError, nearest
from ..model.text import printable, quoted
from ..system.directories import xdg
from ..system.files import digest, entries
from .cache import read_cached
from .files import SITE_DIR

_NOT_INHERITED = ("description", "placeholder")
_MAX_FILES = 1000


class Key(NamedTuple):
    """One key of a template, with its value or with what is wrong with that."""

    line: int
    value: Any = None  # as the schema allows
    problem: str = ""
    hint: str = ""


class Definition(NamedTuple):
    line: int
    keys: dict[str, Key]


class Value(NamedTuple):
    """A key's value after inheritance, with the template and the place that it came from."""

    value: Any
    template: str
    file: str  # empty for what an image or a built-in template gives
    line: int
    problem: str = ""
    hint: str = ""

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.file else self.template


class _Entry(NamedTuple):
    name: str
    level: int  # 1 for the site's, 2 for the user's
    file: str
    line: int
    keys: dict[str, Key]

    def values(self) -> dict[str, Value]:
        return {
            key: Value(it.value, self.name, self.file, it.line, it.problem, it.hint)
            for key, it in self.keys.items()
        }


class Templates:
    """All templates. `images` lists the names that serve as one without being defined."""

    def __init__(self, cache_dir: Path, images: Callable[[], list[str]]) -> None:
        self._images = images
        self._entries: dict[str, list[_Entry]] = {}
        self._resolved: dict[tuple[str, int], dict[str, Value] | UsageError] = {}
        for level, directory in enumerate((SITE_DIR, xdg("XDG_CONFIG_HOME", ".config")), 1):
            for path in _files(directory):
                cache = cache_dir / "template-files" / f"{digest(path)}.json"
                defined = read_cached(path, cache, _parse, dict[str, Definition]) or {}
                for name, found in defined.items():
                    entry = _Entry(name, level, str(path), found.line, found.keys)
                    self._entries.setdefault(name, []).append(entry)

    def names(self) -> list[str]:
        return sorted({*BUILT_IN, *self._entries, *self._images()})

    def source(self, name: str) -> str:
        if name in self._entries:
            return self._entries[name][-1].file
        return "built in" if name in BUILT_IN else "image"

    def resolve(self, name: str) -> dict[str, Value]:
        """A template's own and inherited values. A key set to nothing inherits none."""
        chain: dict[tuple[str, int], _Entry] = {}
        found: dict[str, Value] | UsageError
        try:
            found = self._climb(name, chain)
        except UsageError as error:
            found = error
        for key, entry in reversed(chain.items()):
            if isinstance(found, dict):
                found = {k: v for k, v in found.items() if k not in _NOT_INHERITED} | entry.values()
            self._resolved[key] = found
        if isinstance(found, UsageError):
            raise UsageError(found.message, found.hint)
        return {key: v for key, v in found.items() if v.value is not None or v.problem}

    def _climb(
        self, name: str, chain: dict[tuple[str, int], _Entry]
    ) -> dict[str, Value] | UsageError:
        """Add a template and its ancestors to `chain`, and return what the last inherits.

        One may inherit from the site's template, or the image, whose name it takes.
        """
        level, asker = 2, ""
        while entry := self._find(name, level):
            key = entry.name, entry.level
            if key in self._resolved:
                return self._resolved[key]
            if key in chain:
                cycle = [link for link, _ in (*list(chain)[list(chain).index(key) :], key)]
                names = cycle if len(cycle) <= 10 else [*cycle[:8], "...", cycle[-1]]
                raise UsageError(f"{asker}templates inherit in a cycle: {' -> '.join(names)}.")
            chain[key] = entry
            parent = entry.values().get("inherits")
            if not parent or not parent.value:
                return {}
            asker, level = f"{parent.place}: {name}: inherits: ", entry.level
            if parent.value == name and (self._find(name, level - 1) or name in self._images()):
                level -= 1
            name = parent.value
        if name == "host" and chain:
            raise UsageError(f"{asker}host is no VM, and cannot be inherited from.")
        if name in BUILT_IN:
            about = "A small Linux guest" if name == "tiny" else "A rank with no VM"
            given = {"description": about} | ({"image": name} if name == "tiny" else {})
            return {key: Value(value, "built in", "", 0) for key, value in given.items()}
        if name.partition("@")[0] in self._images():
            return {"image": Value(name, "image", "", 0)}
        advice = nearest(name[:80], self.names())
        raise UsageError(f"{asker}there is no template {quoted(name)}.", printable(advice))

    def _find(self, name: str, level: int) -> _Entry | None:
        *earlier, last = [None, *(e for e in self._entries.get(name, ()) if e.level <= level)]
        if last and name in BUILT_IN:
            raise UsageError(
                f"{last.file}:{last.line}: {name} is built in.",
                "Give yours another name, with `inherits: tiny`.",
            )
        if last and (twin := earlier[-1]) and twin.level == last.level:
            raise UsageError(
                f"{last.file}:{last.line}: {name} is also defined in {twin.file}.", "Keep one."
            )
        return last


def _files(directory: Path) -> list[Path]:
    try:
        found = entries(directory / "templates.d")
    except NotADirectoryError:
        found = []
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}.") from None
    found = [p for p in found if p.suffix in (".yaml", ".yml") and not p.name.startswith(".")]
    if len(found) > _MAX_FILES:
        raise UsageError(f"{directory}/templates.d is past the limit of {_MAX_FILES} files.")
    return [directory / "templates.yaml", *sorted(found)]


def _parse(path: Path, text: bytes) -> dict[str, Definition]:
    from .template_file import parse_templates

    return parse_templates(path, text)
