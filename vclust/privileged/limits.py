"""The cgroup v2 limits that a caller would leave behind, so that its job's cgroup can have them."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

_NUMBERS = ("memory.max", "memory.high", "memory.*swap.max", "pids.max", "hugetlb.*.max")
_TABLES = ("io.max", "rdma.max")  # a device, then NAME=LIMIT pairs


def tightest(cgroups: Iterable[Path]) -> list[tuple[str, str]]:
    """Pairs of a file's name and what to write to it."""
    lowest: dict[tuple[str, str], tuple[Fraction, str]] = {}

    def note(name: str, topic: str, amount: Fraction, text: str) -> None:
        lowest[name, topic] = min(lowest.get((name, topic), (amount, text)), (amount, text))

    for cgroup in cgroups:
        for path in _files(cgroup, (*_NUMBERS, "cpu.max")):
            text = path.read_text().strip()
            if not text.startswith("max"):  # cpu.max is a quota and a period
                quota, period = [*map(int, text.split()), 1][:2]
                note(path.name, "", Fraction(quota, period), text)
        for path in _files(cgroup, _TABLES):
            for device, *pairs in map(str.split, path.read_text().splitlines()):
                for topic, _, limit in (pair.partition("=") for pair in pairs):
                    if limit != "max":
                        note(
                            path.name, device + topic, Fraction(limit), f"{device} {topic}={limit}"
                        )
    return [(name, text) for (name, _), (_, text) in lowest.items()]


def _files(cgroup: Path, patterns: Iterable[str]) -> list[Path]:
    """In a delegated cgroup, a user may have made a directory of such a name."""
    return [path for pattern in patterns for path in cgroup.glob(pattern) if path.is_file()]
