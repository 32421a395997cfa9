"""Every error that vclust reports. A message gives the cause, and what to do next."""

from collections.abc import Iterable


class VclustError(Exception):
    """vclust itself failed."""

    status = 125


class UsageError(VclustError):
    """The request or the configuration is wrong; nothing was started."""

    status = 2


class UnknownOption(UsageError):
    """It is not vclust's, and there is no scheduler to pass it to."""

    def __init__(self, word: str) -> None:
        super().__init__(f"No such option: {word}")
        self.word = word


class Finished(VclustError):
    """No failure: a dry run has given its answer, and there is nothing more to do."""

    status = 0


class Unreachable(VclustError):
    """A service did not answer. That says nothing about any job."""


class Busy(Unreachable):
    """It has as many clients as it can take."""


class Denied(VclustError):
    """A service answered, and refused. Trying again will not help."""


class Interrupted(KeyboardInterrupt):
    """A signal asks the program to end."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


def describe(error: VclustError | OSError) -> str:
    if isinstance(error, VclustError):
        return str(error)
    return f"{error.filename}: {error.strerror}." if error.filename else f"{error}."


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest of `known`, or lists them."""
    from difflib import get_close_matches

    choices = sorted(known)
    if close := get_close_matches(word.lower(), choices, 1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(choices)}."
