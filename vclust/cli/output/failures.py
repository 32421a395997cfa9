"""Failures on stderr: in words, or with VCLUST_JSON_ERRORS as a JSON object on each line."""

import json
import os
from typing import TYPE_CHECKING

from ...model.errors import Cause, UsageError
from ...system.debug_log import ignored
from .messages import say

if TYPE_CHECKING:  # `main` imports this module, and msgspec must wait for `plain_run`
    from ...jobs.record import Job


class NotVerbose(UsageError):
    """The user meant something else by -v, and so has asked for no traceback."""


def say_failure(text: str, cause: Cause | None) -> None:
    if not os.environ.get("VCLUST_JSON_ERRORS"):
        say(text)
        return
    line = json.dumps({"cause": cause or Cause.OTHER, "message": text}, separators=(",", ":"))
    with ignored(OSError):
        os.write(2, f"{line}\n".encode())


def say_late(text: str) -> int:
    """Report that a wait has reached its --timeout, and return the status for that."""
    say_failure(text, Cause.DEADLINE)
    return 124


def say_end(job: "Job") -> None:
    say_failure(job.end_message, job.cause)
