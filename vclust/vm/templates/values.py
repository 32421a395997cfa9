"""A template's values, with their placeholders. Each error names the line that is at fault."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...config.templates import Value
from ...model.errors import UsageError
from ...model.text import printable, quoted
from ...system.directories import user_name
from ..spec import CLUSTER_DIR, is_late


class Problems(UsageError):
    """Several faults of one template, each on a line."""

    def __init__(self, each: list[UsageError]) -> None:
        super().__init__("\n".join(map(str, each)))
        self.each = each


class TemplateValues:
    def __init__(self, values: dict[str, Value]) -> None:
        self.values = values
        problems = [self._blame(key, v.problem, v.hint) for key, v in values.items() if v.problem]
        if problems:
            raise Problems(problems[:20])

    @contextmanager
    def blaming(self, key: str) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            if key not in self.values or not self.values[key].file:
                raise
            raise self._blame(key, error.message, error.hint) from None

    def _get(self, key: str, default: Any = None) -> Any:
        return self.values[key].value if key in self.values else default

    def _is_on(self, key: str, default: bool = False) -> bool:
        return self._get(key) == "yes" if key in self.values else default

    def _path(self, key: str, text: str) -> str:
        """The path in a key's value. A relative one starts beside the file, not a link to it."""
        path = os.path.expanduser(expand(text))
        if path.startswith(CLUSTER_DIR):
            return path
        if os.path.islink(file := self.values[key].file):
            file = os.path.realpath(file)
        return os.path.join(os.path.dirname(file), path)

    def _file(self, key: str) -> str:
        with self.blaming(key):
            path = self._path(key, self._get(key)) if key in self.values else ""
            if is_late(path):
                raise UsageError("it must be the same for all VMs and jobs.")
        return path

    def _refuse(self, keys: list[str], cause: str, hint: str = "") -> None:
        if found := [self._blame(key, cause, hint) for key in keys if key in self.values]:
            raise Problems(found)

    def _blame(self, key: str, cause: str, hint: str) -> UsageError:
        value = self.values[key]
        return UsageError(f"{value.place}: {value.template}: {printable(key[:80])}: {cause}", hint)


def expand(text: str) -> str:
    def value(found: re.Match[str]) -> str:
        name = found[1]
        if name.startswith("env:") and name[4:] not in os.environ:
            raise UsageError(f"it uses the variable {quoted(name[4:])}, which is not set.")
        if name.startswith("env:"):
            return os.environ[name[4:]]
        if name not in ("user", "homedir") and not is_late(found[0]):
            raise UsageError(
                f"{quoted(found[0])} is unknown.",
                "Choose from: %{user}, %{homedir}, %{env:NAME}, %{vm_rank}, %{clusterdir}.",
            )
        return {"user": user_name(), "homedir": os.path.expanduser("~")}.get(name, found[0])

    return re.sub(r"%\{([^}]*)\}", value, text)
