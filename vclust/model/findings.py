"""What `doctor` reports."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from .errors import VclustError
from .report import describe

OK, WARNING, FAILURE = "ok", "warning", "failure"


class Finding(NamedTuple):
    check: str
    status: str  # a warning limits what vclust can do; a failure stops jobs
    detail: str
    fix: str = ""  # all but `ok` have one


def examine(
    check: str, work: Callable[[], Iterable[Finding] | str], fix: str, status: str = FAILURE
) -> list[Finding]:
    """Run a check, which gives findings or says what is well. `fix` stands in for a hint."""
    try:
        found = work()
        return [Finding(check, OK, found)] if isinstance(found, str) else list(found)
    except OSError as error:
        return [Finding(check, status, describe(error).removesuffix("."), fix)]
    except VclustError as error:
        return [Finding(check, status, error.message.rstrip("."), error.hint or fix)]
