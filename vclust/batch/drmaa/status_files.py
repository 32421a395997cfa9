"""What a job's directory has beside its record, for hosts that cannot ask the scheduler."""

import os
import socket
import time
from pathlib import Path

from msgspec import Struct

from ...jobs.record import Job
from ...model.errors import VclustError
from ...system.debug_log import ignored
from ...system.files import refresh
from ...system.records import read_record, write_record

BEAT_SECONDS = 2
_PROBE_SECONDS = 1


class Exit(Struct):
    """DRMAA's exit information of a job."""

    status: int | None = None
    signal: str = ""
    aborted: bool = False
    usage: dict[str, float] = {}


class StatusFiles:
    """A launcher's beat, a request to cancel it, and the scheduler's account of its exit."""

    def __init__(self, job: Job) -> None:
        self._address = job.scheduler.address, job.scheduler.port
        self._directory = Path(job.job_dir)
        self._beat = self._directory / "pulse"
        self._cancel = self._directory / "cancel.json"
        self._exit = self._directory / "exit.json"

    def beat(self) -> None:
        with ignored(OSError):
            self._beat.touch(0o600)

    def silence(self) -> float:
        """Seconds since the launcher's last beat, or since there could have been a first."""
        for path in (self._beat, self._directory):
            with ignored(OSError):
                fd = os.open(path, os.O_RDONLY)  # NFS would answer a bare stat from its cache
                try:
                    return time.time() - os.fstat(fd).st_mtime
                finally:
                    os.close(fd)
        return 0

    def is_port_closed(self) -> bool:
        """Whether the launcher's host refuses a connection to its port. Silence proves nothing."""
        try:
            socket.create_connection(self._address, _PROBE_SECONDS).close()
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
        return False

    def note_cancel(self) -> None:
        with ignored(VclustError):  # a full disk must not keep a job from ending
            write_record(self._cancel, {}, durable=False)

    def is_cancelled(self) -> bool:
        refresh(self._directory)
        return os.path.exists(self._cancel)

    def note_exit(self, information: Exit) -> None:
        """Keep the exit information, which DRMAA tells only once."""
        with ignored(VclustError):
            write_record(self._exit, information)

    def read_exit(self) -> Exit:
        return read_record(self._exit, Exit) or Exit()
