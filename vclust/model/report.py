"""How library code tells its caller what is going on, since it never prints."""

from collections.abc import Iterator
from contextlib import contextmanager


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
