"""The values of a Compose file, each with the line that gave it, and what is wrong with them.

A fault stays in its node until all files are merged: a later file may replace the value, or a
profile may leave its service out.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from ..model.errors import UsageError, nearest
from ..model.text import printable

MAX_VALUES = 200_000  # in all files, with each use of an anchor counted
MAX_TEXT = 16 << 20
_MAX_PROBLEMS = 30
_MAX_HINTS = 200


class Budget:
    """Stops files that grow without bound through anchors, variables, ranges or `extends`."""

    def __init__(self) -> None:
        self.values = self.text = self._hints = 0

    def hint(self, word: str, known: Collection[str]) -> str:
        """Suggest the nearest word. That is slow, and so only done for the first faults."""
        self._hints += 1
        if self._hints > _MAX_HINTS or not 0 < len(known) < 1000:
            return ""
        hint = nearest(word[:80], (it[:80] for it in known if isinstance(it, str) and it))
        return printable(hint) if len(hint) < 160 else "Check its spelling and its indentation."

    def spend(self, values: int = 0, text: int = 0) -> None:
        self.values += values
        self.text += text
        if self.values > MAX_VALUES:
            raise TooLarge(f"the project grows past the limit of {MAX_VALUES} values.")
        if self.text > MAX_TEXT:
            raise TooLarge(f"the project grows past the limit of {MAX_TEXT >> 20} MiB of text.")


class TooLarge(Exception):
    """The budget is spent. Unlike a fault, this ends the reading at once."""


class Scope(Struct, frozen=True):
    """What a file's relative paths and variables refer to."""

    directory: str
    variables: dict[str, str]
    budget: Budget


class Node(Struct, frozen=True):
    value: Any  # None, a list or dict of nodes, or else a scalar
    file: str
    line: int
    field: str = ""  # as in services.web.image
    scope: Scope | None = None
    tag: Literal["", "!reset", "!override"] = ""
    is_plain: bool = False  # not quoted, so that YAML may read it as a number
    is_whole: bool = False  # it replaces an earlier file's value, and is not merged with it
    fault: str = ""
    warning: str = ""

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def context(self) -> Scope:
        assert self.scope, "its variables have been replaced"
        return self.scope

    def hint(self, word: str, known: Collection[str]) -> str:
        return self.context.budget.hint(word, known)

    def having(self, value: Any, **changes: Any) -> "Node":
        return replace(self, value=value, **changes)

    def part(self, value: Any) -> "Node":
        """A node for a piece of this one's short syntax."""
        return Node(value, self.file, self.line, self.field, self.scope)

    def failing(self, fault: str) -> "Node":
        return self.having(None, fault=fault)

    def has(self, key: str) -> bool:
        """Whether the key is given, rightly or wrongly."""
        child = self.value.get(key) if isinstance(self.value, dict) else None
        return child is not None and (child.value is not None or bool(child.fault))

    def at(self, *keys: str) -> "Node":
        """The node below this one. It has no value if it is missing or faulty."""
        node = self
        for key in keys:
            child = node.value.get(key) if isinstance(node.value, dict) else None
            node = child or node.part(None)
        return node

    def get(self, key: str, default: Any = None) -> Any:
        value = self.at(key).value
        return default if value is None else value

    def entries(self) -> dict[Any, "Node"]:
        """The children of a mapping, but for the faulty ones."""
        found = self.value if isinstance(self.value, dict) else {}
        return {key: child for key, child in found.items() if not child.fault}

    def values(self) -> tuple[Any, ...]:
        return tuple(child.value for child in self.entries().values())

    def walk(self) -> Iterator["Node"]:
        yield self
        if isinstance(self.value, dict | list):
            for child in self.value.values() if isinstance(self.value, dict) else self.value:
                yield from child.walk()

    def says(self, message: str) -> str:
        field = f" {printable(self.field[:120])}:" if self.field else ""
        return f"{self.place}:{field} {message}".rstrip()


class Report:
    """Gathers refusals, so that the user sees them together, and passes warnings on once."""

    def __init__(self, notice: Callable[[str], None]) -> None:
        self._notice = notice
        self._said: set[object] = set()
        self._problems: dict[tuple[str, int, str], Node] = {}

    def refuse(self, node: Node, message: str) -> None:
        self._problems.setdefault((node.file, node.line, message), node)

    def warn(self, node: Node, message: str) -> None:
        self.notice(node.says(message), (node.place, message))

    def notice(self, message: str, topic: object) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._notice(message)

    def take(self, root: Node) -> None:
        """Take the faults and warnings of a node and of all below it."""
        for node in root.walk():
            if node.fault:
                self.refuse(node, node.fault)
            elif node.warning:
                self.warn(node, node.warning)

    def finish(self) -> None:
        lines = [self._problems[key].says(key[2]) for key in sorted(self._problems)]
        if len(lines) > _MAX_PROBLEMS:
            lines[_MAX_PROBLEMS:] = [f"There are {len(lines) - _MAX_PROBLEMS} more."]
        if lines:
            raise UsageError("\n".join(lines))
