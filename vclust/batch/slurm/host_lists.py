"""Lists of hosts, as Slurm writes them."""

import re
from collections.abc import Sequence
from itertools import groupby, product
from math import prod

from ...model.errors import VclustError
from ...model.hosts.counts import MAX_HOSTS
from ...model.text import quoted

_ENTRY = r"(?:[^\[\],\s]|\[[0-9,-]+\])+"


def parse_hosts(text: str) -> list[str]:
    """Expand a list such as `n[1-3],login` in Slurm's order, which ClusterShell does not keep."""
    fault = VclustError(f"{quoted(text)} is not a list of at most {MAX_HOSTS} hosts.")
    entries = re.findall(_ENTRY, text)
    if not entries or ",".join(entries) != text:
        raise fault
    hosts: list[str] = []
    for entry in entries:
        parts: list[list[str]] = []
        for index, part in enumerate(re.split(r"[\[\]]", entry)):
            parts.append(_numbers(part, fault) if index % 2 else [part])
            if len(hosts) + prod(map(len, parts)) > MAX_HOSTS:
                raise fault
        hosts += map("".join, product(*parts))
    return hosts


def _numbers(text: str, fault: VclustError) -> list[str]:
    numbers: list[str] = []
    for span in text.split(","):
        match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", span)
        values = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not match or not 0 < len(values) <= MAX_HOSTS - len(numbers):
            raise fault
        numbers += (str(value).zfill(len(match[1])) for value in values)
    return numbers


def format_counts(counts: Sequence[int]) -> str:
    runs = ((count, len(list(same))) for count, same in groupby(counts))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
