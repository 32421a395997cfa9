"""Completes `[LOCAL:]VM:PORT` from jobs' directories."""

import re

from ...jobs.directory import JobDirectory
from ...model.definition import vm_name
from ...model.errors import VclustError
from ...system.debug_log import ignored
from ..completion import meant_jobs


def port_words(begun: str, job_id: str | None, job_name: str | None) -> list[str]:
    """Each name of one VM, with each port that it publishes, or else with a colon."""
    local = found[0] if (found := re.match("[0-9]+:", begun)) else ""
    words = []
    with ignored(VclustError, OSError):
        for job in meant_jobs(job_id, job_name):
            roster = JobDirectory.of(job).read_roster()
            names = {vm_name(rank): [rank] for rank in range(len(roster.members))}
            for name, (rank, *others) in (names | roster.ranks_by_name()).items():
                ports = roster.members[rank].ports
                ends = [f"{it.target}/{it.protocol}".removesuffix("/tcp") for it in ports]
                words += [f"{local}{name}:{end}" for end in ends or [""] if not others]
    return [word for word in dict.fromkeys(words) if word.startswith(begun)]
