"""Capturing a cluster's traffic in a pcap file."""

import os
import stat
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import BinaryIO

from ...model.errors import UsageError, VclustError, os_errors_as
from ...protocol import net_calls
from ...protocol.blocking import Connection
from ..launcher_calls import LauncherClient
from . import pcap

_PAUSE_SECONDS = 0.1
_BUSY_BYTES = 1 << 20  # after a reading of that size, the next follows at once


class Capture:
    """A capture's counts, which are final once its block has ended."""

    def __init__(self) -> None:
        self.frames = 0  # in the file
        self.dropped = 0  # as they came faster than they were written

    def __repr__(self) -> str:
        return f"<vclust.Capture: {self.frames} frames, {self.dropped} dropped>"


class Capturer(LauncherClient):
    """Makes one capture. A thread writes it, so that no signal can cut a record short."""

    @contextmanager
    def capturing(self, target: str | BinaryIO, ranks: Sequence[int]) -> Iterator[Capture]:
        """Capture during the block what those ranks send and are sent; with none, everything."""
        self.ask(net_calls.ShowFaults())  # which waits for the job, or says that it has ended
        self._counts, self._stop, self._done = Capture(), threading.Event(), threading.Event()
        self._error: Exception | None = None
        self._name = target if isinstance(target, str) else "the capture"
        with ExitStack() as held:
            link = held.enter_context(self._connected())
            number = next(link.updates(net_calls.OpenCapture(tuple(ranks))))
            file = held.enter_context(_created(target)) if isinstance(target, str) else target
            self._write(file, pcap.HEADER)
            work = link, number, file, held.pop_all()
            threading.Thread(target=self._run, args=work, daemon=True).start()
        try:
            yield self._counts
        finally:
            self._stop.set()
            self._done.wait()
        if self._counts.dropped:
            self._reporter.notice(
                f"the capture lacks {self._counts.dropped} frames, which came faster than they "
                "could be written"
            )
        if self._error:
            raise self._error

    def wait(self) -> None:
        """Return when the job has ended, or the capture has failed."""
        self._done.wait()

    def _run(self, link: Connection, number: int, file: BinaryIO, held: ExitStack) -> None:
        try:
            with held:
                self._copy(link, number, file)
        except Exception as error:
            self._error = error
        finally:
            self._done.set()

    def _copy(self, link: Connection, number: int, file: BinaryIO) -> None:
        records, size, is_last = pcap.Records(), 0, False
        while not is_last:
            is_last = self._stop.wait(0 if size > _BUSY_BYTES else _PAUSE_SECONDS)
            try:
                hosts = link.call(net_calls.ReadCapture(number))
            except VclustError as error:
                hosts, is_last = [], True
                if self.has_ended():
                    self._reporter.notice(f"the capture is over, as {self.job.end_message}")
                else:
                    self._error = error
            data = records.of(hosts) + (records.of([]) if is_last else b"")
            self._write(file, data)
            size, self._counts.frames = len(data), records.frames
            self._counts.dropped += sum(it.dropped for it in hosts)

    def _write(self, file: BinaryIO, data: bytes) -> None:
        left = memoryview(data)
        try:
            while left:
                left = left[file.write(left) :]
            file.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise VclustError(f"cannot write {self._name}: {error.strerror or error}.") from None


@contextmanager
def _created(path: str) -> Iterator[BinaryIO]:
    """An empty file that only its owner can read, since traffic has secrets. A FIFO also serves."""
    with ExitStack() as held:
        with os_errors_as(UsageError, f"cannot write {path}"):
            fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
            file = held.enter_context(open(fd, "wb", buffering=0))
            if stat.S_ISREG(os.fstat(fd).st_mode):
                with open(path, "rb") as earlier:
                    if earlier.read(len(pcap.HEADER)) not in (b"", pcap.HEADER):
                        raise UsageError(
                            f"{path} exists, and is no capture of vclust's.", "Choose another name."
                        )
                os.fchmod(fd, 0o600)
                file.truncate()
        yield file
