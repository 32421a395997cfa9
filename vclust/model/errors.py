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


class UnknownOption(UsageError):
    """It is not vclust's, and there is no scheduler to pass it to."""

    def __init__(self, word: str) -> None:
        super().__init__(f"No such option: {word}")
        self.word = word


class Finished(VclustError):
    """No failure: a dry run has given its answer, and there is nothing more to do."""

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


def error_for(cause: Cause, message: str, hint: str = "") -> VclustError:
    kinds = (VclustError, UsageError, Finished, Unreachable, Busy, Denied)
    return next(kind for kind in kinds if kind.cause is cause)(message, hint)


@contextmanager
def os_errors_as(kind: type[VclustError], failure: str, hint: str = "") -> Iterator[None]:
    """Raise an OSError of the block as `kind`, with a message such as "cannot read X: why"."""
    try:
        yield
    except OSError as error:
        raise kind(f"{failure}: {error.strerror or error}.", hint) from None


@contextmanager
def blamed_on(source: str) -> Iterator[None]:
    """Begin a UsageError of the block with the option or the file that is its `source`."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{source}: {error.message}", error.hint) from None


def describe(error: VclustError | OSError) -> str:
    if isinstance(error, VclustError):
        return str(error)
    return f"{error.filename}: {error.strerror}." if error.filename else f"{error}."


def closest(word: str, known: Iterable[str]) -> str | None:
    from difflib import get_close_matches

    return next(iter(get_close_matches(word.lower(), sorted(known), 1)), None)


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest of `known`, or lists them."""
    close = closest(word, choices := sorted(known))
    return f"Did you mean {close!r}?" if close else f"Choose from: {', '.join(choices)}."
