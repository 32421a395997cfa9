"""Patterns in a VM's paths. The VM only lists candidates; this host decides which of them match."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase


def is_pattern(path: str) -> bool:
    return bool(re.search(r"[*?]|\[[^/]+\]", path))


def loosened(pattern: str) -> str:
    """A pattern that every shell reads alike, and that matches all that `pattern` does."""
    steps = pattern.split("/")
    any_name = (".*" if step.startswith(".") else "*" for step in steps)
    pairs = zip(steps, any_name, strict=True)
    return "/".join(wide if re.search(r"[*?[\\]", step) else step for step, wide in pairs)


def matches(pattern: str, candidates: Iterable[str]) -> list[str]:
    """The paths that fit, in order. If a file has the pattern itself as its path, only that."""
    found, wanted = set[str](), _steps(pattern)
    for path in candidates:
        if path == pattern:
            return [path]
        if len(steps := _steps(path)) == len(wanted) and all(map(_fits, steps, wanted)):
            found.add(("/" if pattern.startswith("/") else "") + "/".join(steps))
    return sorted(found)


def _steps(path: str) -> list[str]:
    return [step for step in path.split("/") if step]


def _fits(name: str, step: str) -> bool:
    if not is_pattern(step):
        return name == step
    if name in (".", "..") or (name.startswith(".") and not step.startswith(".")):
        return False
    return fnmatchcase(name, step.replace("[^", "[!"))
