"""How long before its time limit a job must begin to save."""

import os
import tempfile
import time
from pathlib import Path

from ..model.errors import UsageError, os_errors_as
from ..model.units import format_duration

_PROBE = 32 << 20
_FASTEST = 400 << 20  # bytes a second, which QEMU can be trusted to deliver
_FIXED_SECONDS = 3  # for the steps that write nothing
_SAFETY = 2


def speed_of(directory: Path) -> float:
    """The bytes a second that this host writes there, durably."""
    data = os.urandom(1 << 20)
    with (
        os_errors_as(UsageError, f"cannot write to {directory}"),
        tempfile.TemporaryFile(dir=directory, prefix=".manifest.json.") as file,
    ):
        begun = time.monotonic()
        file.writelines([data] * (_PROBE // len(data)))
        file.flush()
        os.fsync(file.fileno())
        return min(_PROBE / (time.monotonic() - begun), _FASTEST)


def margin_for(save_seconds: float, grace: float) -> float:
    """With time for a slower disk, and for the job's commands to end."""
    return _SAFETY * save_seconds + _FIXED_SECONDS + grace


def check_limit(limit: float, margin: float, save_seconds: float) -> None:
    """Refuse a limit that leaves no time for work, between a restore and the next save."""
    if limit < (least := margin + save_seconds + _FIXED_SECONDS):
        raise UsageError(
            f"a time limit of {format_duration(limit)} is too short to make progress: saving "
            f"begins {format_duration(margin)} before it, and a restore takes time too.",
            f"Give well over {format_duration(least + 1)}, or a shorter --ckpt-margin.",
        )
