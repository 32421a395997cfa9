"""Waits for cloud-init, which has no event for its end. Its `status --wait` is slow to start."""

import json
import os
import signal
import time
from contextlib import suppress

from ..files import read
from ..kernel import pids
from ..programs import run
from . import access, names

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 60
_PLANNED_SECONDS = 330  # a reboot that is due within five minutes is part of the boot


def await_end() -> None:
    """Wait for cloud-init to end. If the user's data reboots the guest, this never returns."""
    while not (text := read("/run/cloud-init/result.json")).endswith("}\n"):
        time.sleep(_POLL_SECONDS)
    access.keep_host_key()
    names.restore_names()
    if errors := json.loads(text)["v1"]["errors"]:
        output = read("/var/log/cloud-init-output.log").splitlines()[-12:]
        raise OSError("\n".join(line[:300] for line in (*output, *map(str, errors[:8]))))
    deadline = time.monotonic() + _EXIT_SECONDS
    while _is_running() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    if _is_going_down():
        signal.pause()


def _is_running() -> bool:
    """Whether cloud-init still runs. With `power_state`, a fork of it calls `shutdown` later."""
    for pid in pids():
        with suppress(OSError):
            words = read(f"/proc/{pid}/cmdline").split("\0")
            is_cloud_init = "cloud-init" in map(os.path.basename, words[:3])
            if is_cloud_init and ("modules" in words or "--all-stages" in words):
                return True
    return False


def _is_going_down() -> bool:
    plan = dict(row.partition("=")[::2] for row in read("/run/systemd/shutdown/scheduled").split())
    if plan.get("USEC", "").isdecimal():
        seconds = int(plan["USEC"]) / 1e6 - time.time()
        if seconds < (_PLANNED_SECONDS if plan.get("MODE") == "reboot" else 5):
            return True
    is_stopping = '[ "$(systemctl is-system-running 2>/dev/null)" = stopping ]'
    return not run("sh", "-c", f"{is_stopping} || runlevel 2>/dev/null | grep -q ' [06]$'")
