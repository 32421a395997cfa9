"""Runs a service's healthcheck, on Docker's schedule."""

import asyncio
from collections.abc import Callable

from ...guest.command import Command
from ...model.container import Healthcheck
from ...model.service import HEALTHCHECK_MARK
from ..rank import Rank
from .inside import run_inside

_DEFAULT_SECONDS = 30  # of the interval and the timeout
_DEFAULT_START_INTERVAL = 5
_DEFAULT_RETRIES = 3


async def watch_health(
    rank: Rank, check: Healthcheck, is_starting: bool, on_verdict: Callable[[bool, str], None]
) -> None:
    """Give `on_verdict` each pass, and each failure past the retries with what it said."""
    timeout = check.timeout or _DEFAULT_SECONDS
    command = Command([*check.test[1:]], {HEALTHCHECK_MARK: "1"}, timeout=timeout, cores=1)
    now, failures = asyncio.get_running_loop().time, 0
    lenient_until = now() + check.start_period if is_starting else 0
    while True:
        if now() < lenient_until:
            await asyncio.sleep(check.start_interval or _DEFAULT_START_INTERVAL)
        else:
            await asyncio.sleep(check.interval or _DEFAULT_SECONDS)
        counts = now() >= lenient_until
        result, said = await run_inside(rank, command)
        if not result.status:
            failures = lenient_until = 0
            on_verdict(True, "")
        elif (failures := failures + counts) >= (check.retries or _DEFAULT_RETRIES):
            how = result.reason or f"status {result.status}"
            on_verdict(False, f"its healthcheck failed ({how})" + (f":\n{said}" if said else ""))
