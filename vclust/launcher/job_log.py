"""What a launcher has to say: to its own user, to clients that follow its start, and in its log."""

import threading
import time
from collections.abc import Callable

from ..jobs.directory import JobDirectory
from ..model.definition import vm_name
from ..model.errors import VclustError
from ..model.report import Reporter
from ..protocol.calls import News
from ..protocol.envelope import Notice, Working
from ..system.debug_log import debug, ignored


class JobLog:
    """A launcher's messages. Only `write` can block on files, so it can be left to a thread."""

    def __init__(self, directory: JobDirectory, reporter: Reporter) -> None:
        self._directory = directory
        self._reporter = reporter
        self._unwritten: list[str] = []
        self._notices: list[str] = []  # of the start; clients that poll read them from a file
        self._untold: list[str] = []
        self._progress = ""
        self._writing = threading.Lock()
        self.followers: set[Callable[[News], None]] = set()
        self.is_starting = True
        self.is_restart = False

    def follow(self, follower: Callable[[News], None]) -> None:
        """Add a follower, which first gets what it has missed."""
        if self._progress and self.is_starting:
            follower(Working(self._progress))
        for text in self._notices:
            follower(Notice(text))
        self.followers.add(follower)

    def progress(self, text: str) -> None:
        self._progress = text
        self._reporter.progress(text)
        for follower in self.followers:
            follower(Working(text))

    def notice(self, text: str, is_vital: bool = False) -> None:
        if self.is_starting and self.is_restart and not is_vital:  # its output has had it before
            self.record(text)
            return
        if self.is_starting:
            if text in self._notices:  # each host may have the same to say
                return
            self._notices.append(text)
        self.record(text)
        self._untold.append(text)
        for follower in self.followers:
            follower(Notice(text))

    def stall(self, rank: int, reason: str, last_words: str) -> None:
        self.notice(f"{vm_name(rank)} {reason}")
        self.last_words(rank, last_words)

    def last_words(self, rank: int, text: str) -> None:
        if text:
            self.record(f"{vm_name(rank)}'s last words:\n{text.rstrip()}")

    def vanished(self, rank: int, path: str) -> None:
        text = f"{vm_name(rank)} has {path} open, which has vanished since the checkpoint"
        self.notice(text, is_vital=True)

    def record(self, text: str) -> None:
        debug("%s", text, depth=2)
        self._unwritten.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")

    def write(self) -> None:
        with self._writing:
            self._write()

    def _write(self) -> None:
        if notices := self._untold[:]:
            del self._untold[: len(notices)]
            if not set(notices).isdisjoint(self._notices):
                with ignored(VclustError):
                    self._directory.notices.write(self._notices[:], durable=False)
            for text in notices:
                self._reporter.notice(text)
        if lines := self._unwritten[:]:
            del self._unwritten[: len(lines)]
            with ignored(OSError), self._directory.events.open("a", errors="replace") as log:
                log.writelines(lines)
