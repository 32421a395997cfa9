"""Waits until a service that has no healthcheck is past its start."""

import time

from ..files import read

_PAUSE_SECONDS = 0.01
_QUIET_SAMPLES = 2


def await_idle(seconds: str) -> None:
    """Return when no other process runs or waits for a disk. One that computes gets that long."""
    deadline, quiet = time.monotonic() + float(seconds), 0
    while quiet < _QUIET_SAMPLES and time.monotonic() < deadline:
        time.sleep(_PAUSE_SECONDS)
        counts = read("/proc/stat").partition("procs_running")[2].split(None, 3)
        quiet = quiet + 1 if (counts[0], counts[2]) == ("1", "0") else 0
