"""How library code tells its caller what is going on, since it never prints."""

from collections.abc import Iterator
from contextlib import contextmanager

from .errors import UsageError, VclustError
from .measure import Measure, Meter


class Reporter:
    """Ignores everything. Methods may be called from any thread."""

    shows_measures = False  # if not, a measure that costs something is not worth taking

    def notice(self, text: str) -> None:
        """Something that the user should read."""

    def progress(self, text: str | None) -> None:
        """What is being waited for now, or None when nothing is."""

    def measure(self, measure: Measure) -> None:
        """How far the work has come. It holds until other progress is reported."""
        self.progress(str(measure))

    def meter(self, what: str, total: int | None = None) -> Meter:
        """Begin work of that many bytes."""
        return Meter(self.measure).begin(what, total)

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
