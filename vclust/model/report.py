"""How library code tells its caller what is going on, since it never prints."""

from collections.abc import Iterator
from contextlib import contextmanager

from .errors import UsageError, VclustError


class Reporter:
    """Ignores everything. Methods may be called from any thread."""

    def notice(self, text: str) -> None:
        """Something that the user should read."""

    def progress(self, text: str | None) -> None:
        """What is being waited for now, or None when nothing is."""

    @contextmanager
    def working(self, text: str | None = None) -> Iterator[None]:
        """`text`, and any progress that is reported within the block, ends with it."""
        try:
            if text:
                self.progress(text)
            yield
        finally:
            self.progress(None)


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
