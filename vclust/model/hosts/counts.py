"""A count for each host of a job, as Slurm writes such lists: `2(x3),1` is 2, 2, 2, 1."""

import re

from ..errors import VclustError
from ..text import quoted

MAX_HOSTS = 65_536
MAX_RANKS = 65_000  # the private network is a /16


def parse_counts(text: str) -> list[int]:
    counts: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:\(x([1-9][0-9]{0,8})\))?", part)
        if not match or len(counts) + int(match[2] or 1) > MAX_HOSTS:
            raise VclustError(f"{quoted(text)} is not a list of counts such as 2(x3),1.")
        counts += [int(match[1])] * int(match[2] or 1)
    return counts
