"""Sends what the command line would print on stderr to the logger `vclust`."""

import logging

from ..model.report import Reporter

_logger = logging.getLogger("vclust")
_logger.addHandler(logging.NullHandler())  # nothing is printed unless the program sets logging up


class _ToLogger(Reporter):
    def notice(self, text: str) -> None:
        _logger.warning("%s", text)

    def progress(self, text: str | None) -> None:
        if text:
            _logger.debug("%s", text)


REPORTER = _ToLogger()
