"""Who is asking, according to sudo and the kernel."""

import os
import pwd
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..model.errors import Denied
from ..system.debug_log import ignored
from ..system.processes import Handle

_SCHEDULER_CGROUP = re.compile(
    rb"/(slurm(_[^/]*)?|[^/]*slurmstepd\.scope|job_[0-9]+|pbs_jobs[^/]*|pbspro[^/]*|torque"
    rb"|htcondor|lsf|[su]ge)(/|$)",
    re.IGNORECASE | re.MULTILINE,
)
_SCHEDULER_DAEMONS = ("slurmstepd", "sge_shepherd", "pbs_mom", "condor_starter", "sbatchd")
_SCHEDULER_VARIABLES = (b"SLURM_JOB_ID=", b"PBS_JOBID=", b"SGE_TASK_ID=", b"LSB_JOBID=")


class _Status(NamedTuple):
    handle: Handle
    name: str
    parent: int
    uids: set[int]


def user_of(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except (KeyError, OverflowError):
        raise Denied(f"uid {uid} has no account on this host.") from None


def _ancestors() -> Iterator[_Status]:
    pid, started = os.getppid(), float("inf")
    while handle := Handle.of(pid):
        try:
            rows = Path(f"/proc/{pid}/status").read_text(errors="replace").split("\n")
        except OSError:
            return
        if not handle.alive or handle.start_time > started:  # then the pid has been reused
            return
        fields = {name: value.strip() for name, _, value in (row.partition(":") for row in rows)}
        uids = set(map(int, fields["Uid"].split()))
        yield _Status(handle, fields["Name"], int(fields["PPid"]), uids)
        pid, started = int(fields["PPid"]), handle.start_time


def _is_sudo(process: _Status) -> bool:
    with ignored(OSError):
        program = os.path.basename(os.readlink(f"/proc/{process.handle.pid}/exe"))
        return 0 in process.uids and program.startswith("sudo")
    return False


class Caller(NamedTuple):
    uid: int
    user: str
    process: Handle  # the one that ran sudo; a request cannot name another
    sudo: list[Handle]  # those between it and the helper

    @classmethod
    def identify(cls, sudo_uid: str | None) -> "Caller":
        """Without `sudo_uid`, root has run the helper itself."""
        if sudo_uid is not None and not re.fullmatch(r"[0-9]{1,10}", sudo_uid):
            raise Denied("SUDO_UID is not a number.")
        uid, between = int(sudo_uid or 0), []
        for process in _ancestors():
            if sudo_uid is not None and _is_sudo(process):
                between.append(process.handle)
            elif process.uids == {uid} and (between or sudo_uid is None):
                return cls(uid, user_of(uid), process.handle, between)
            else:
                break
        raise Denied(f"the process that asked is gone, or is not one of uid {uid} running sudo.")

    def refuse_if_scheduled(self) -> None:
        """Moving it would take it out of the scheduler's limits, and out of its sight."""
        directory = Path(f"/proc/{self.process.pid}")
        variables = (directory / "environ").read_bytes().split(b"\0")
        if (
            _SCHEDULER_CGROUP.search((directory / "cgroup").read_bytes())
            or any(process.name.startswith(_SCHEDULER_DAEMONS) for process in _ancestors())
            or any(variable.startswith(_SCHEDULER_VARIABLES) for variable in variables)
        ):
            raise Denied(
                "this is inside a scheduler's job, where the setup helper makes no cpuset."
            )
