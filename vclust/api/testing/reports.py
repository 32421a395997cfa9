"""What a failed test's report shows of a cluster: all since the rewind that began the test."""

import re
from collections.abc import Iterator
from pathlib import Path

from ...client.console_logs import console_text
from ...jobs.directory import JobDirectory
from ...model.definition import vm_name
from ...model.service import older_log, since_rewind

_MOST_LINES = 100  # of each log


def failure_report(directory: JobDirectory, fixture: str, snapshot: str) -> list[tuple[str, str]]:
    """Titles and texts: the events with each fault, then the consoles and the services' logs."""
    events = console_text([directory.events]).splitlines()
    starts = [at for at, line in enumerate(events) if line.endswith(f" rewinding to {snapshot}")]
    sections = [(f"{fixture}: events and faults", events[max(starts, default=0) :])]
    for title, log in _logs(directory):
        text = since_rewind(console_text([older_log(log), log]), snapshot)
        sections.append((f"{fixture}: {title}", text.splitlines()))
    return [(f"vclust {title}", _end_of(lines, directory)) for title, lines in sections if lines]


def _logs(directory: JobDirectory) -> Iterator[tuple[str, Path]]:
    labels, services = directory.read_roster().labels(), sorted(directory.logs.glob("services/*"))
    for rank, label in enumerate(labels):
        vm = vm_name(rank)
        yield f"console of {vm} ({label})", directory.logs / f"{vm}.log"
        for log in services:
            if found := re.fullmatch(rf"(.+)\.{vm}\.log", log.name):
                yield f"service {found[1]} in {vm}", log


def _end_of(lines: list[str], directory: JobDirectory) -> str:
    more = len(lines) - _MOST_LINES
    head = [f"[{more} earlier lines are in {directory.logs}]"] if more > 0 else []
    return "\n".join((*head, *lines[-_MOST_LINES:]))
