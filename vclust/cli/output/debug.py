"""`-vv`: the debug log on stderr."""

import logging

from ...system.debug_files import log_to
from .messages import say


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record))


def show_debug_log() -> None:
    log_to(_ToStderr())
