"""What a job's directory has beside its record, for hosts that cannot ask the scheduler."""

import os
import socket
import time
from pathlib import Path
from typing import NamedTuple

from ...jobs.record import Job
from ...model.errors import VclustError
from ...system.debug_log import ignored
from ...system.files import refresh
from ...system.records import read_record, write_record
from ...system.sockets import Message

BEAT_SECONDS = 2
_PROBE_SECONDS = 1


class Notes(NamedTuple):
    """In the job's record, with its Origin."""

    native_id: str = ""  # the scheduler's own
    contact: str = ""  # of the DRMAA session that submitted it
    cell: str = ""  # to which it was submitted
    address: str = ""  # where its launcher listens for as long as it lives
    port: int = 0


def notes_of(job: Job) -> Notes:
    return Notes(**{k: v for k, v in job.scheduler.items() if k in Notes._fields})


class Traces:
    def __init__(self, job: Job) -> None:
        self._notes = notes_of(job)
        self._directory = Path(job.job_dir)
        self._pulse = self._directory / "pulse"
        self._cancel = self._directory / "cancel.json"
        self._exit = self._directory / "exit.json"

    def beat(self) -> None:
        with ignored(OSError):
            self._pulse.touch(0o600)

    def silence(self) -> float:
        """Seconds since the launcher's last beat, or since there could have been a first."""
        for path in (self._pulse, self._directory):
            with ignored(OSError):
                fd = os.open(path, os.O_RDONLY)  # NFS would answer a bare stat from its cache
                try:
                    return time.time() - os.fstat(fd).st_mtime
                finally:
                    os.close(fd)
        return 0

    def is_port_closed(self) -> bool:
        """Only its host's refusal says so. Silence proves nothing."""
        try:
            socket.create_connection(
                (self._notes.address, self._notes.port), _PROBE_SECONDS
            ).close()
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
        return False

    def note_cancel(self) -> None:
        with ignored(VclustError):  # a full disk must not keep a job from ending
            write_record(self._cancel, {}, durable=False)

    def is_cancelled(self) -> bool:
        refresh(self._directory)
        return os.path.exists(self._cancel)

    def note_exit(self, information: Message) -> None:
        """DRMAA tells it once."""
        with ignored(VclustError):
            write_record(self._exit, information)

    def read_exit(self) -> Message:
        return read_record(self._exit) or {}
