"""The debug log, which is the logger `vclust.debug`. No secret may be passed to it."""

import sys
from contextlib import suppress
from types import TracebackType

LOGGER = "vclust.debug"


def debug(text: str, *arguments: object, depth: int = 1) -> None:
    """Log a line. Until `logging` is imported nobody listens, which saves that import's time."""
    if "logging" in sys.modules:
        import logging

        logging.getLogger(LOGGER).debug(text, *arguments, stacklevel=depth + 1)


class ignored(suppress):
    """As `contextlib.suppress`, and the error goes to the debug log."""

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        is_ignored = super().__exit__(kind, error, traceback)
        if is_ignored:
            debug("ignored %s: %s", type(error).__name__, error, depth=2)
        return is_ignored
