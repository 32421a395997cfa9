"""Failures on stderr: in words, or with VCLUST_JSON_ERRORS as a JSON object on each line."""

import os

from ...jobs.record import Job
from ...model.errors import Cause, UsageError
from ...system import codec
from ...system.debug_log import ignored
from .messages import say


class NotVerbose(UsageError):
    """The user meant something else by -v, and so has asked for no traceback."""


def say_failure(text: str, cause: Cause | None) -> None:
    if not os.environ.get("VCLUST_JSON_ERRORS"):
        say(text)
        return
    with ignored(OSError):
        os.write(2, codec.encode({"cause": cause or Cause.OTHER, "message": text}) + b"\n")


def say_end(job: Job) -> None:
    say_failure(job.end_message, job.cause)
