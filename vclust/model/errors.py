"""Every error that vclust reports."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import StrEnum


class Cause(StrEnum):
    """The kind of an error, by which another process raises it again."""

    FAILED = "failed"
    USAGE = "usage"
    FINISHED = "finished"
    UNREACHABLE = "unreachable"
    BUSY = "busy"
    DENIED = "denied"


class VclustError(Exception):
    """vclust itself failed. The message says what went wrong, and the hint what to do next."""

    status = 125
    cause = Cause.FAILED

    def __init__(self, message: str = "", hint: str = "") -> None:
        super().__init__(f"{message} {hint}" if hint else message)
        self.message = message
        self.hint = hint


class UsageError(VclustError):
    """The request or the configuration is wrong; nothing was started."""

    status = 2
    cause = Cause.USAGE


class Finished(VclustError):
    """No failure: there is nothing more to do, as after a dry run."""

    status = 0
    cause = Cause.FINISHED


class Unreachable(VclustError):
    """A service did not answer. That says nothing about any job."""

    cause = Cause.UNREACHABLE


class Busy(Unreachable):
    """It has as many clients as it can take."""

    cause = Cause.BUSY


class Denied(VclustError):
    """A service answered, and refused. Trying again will not help."""

    cause = Cause.DENIED


@contextmanager
def os_errors_as(kind: type[VclustError], failure: str, hint: str = "") -> Iterator[None]:
    """Raise an OSError of the block as `kind`, with a message such as "cannot read X: why"."""
    try:
        yield
    except OSError as error:
        raise kind(f"{failure}: {error.strerror or error}.", hint) from None


def closest(word: str, known: Iterable[str]) -> str | None:
    from difflib import get_close_matches

    return next(iter(get_close_matches(word.lower(), sorted(known), 1)), None)


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest of `known`, or lists them."""
    close = closest(word, choices := sorted(known))
    return f"Did you mean {close!r}?" if close else f"Choose from: {', '.join(choices)}."
