"""Who is asking, according to sudo and the kernel."""

import os
import pwd
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..model.errors import Denied
from ..system.handles import Handle

_SCHEDULER_CGROUP = re.compile(
    rb"/(slurm(_[^/]*)?|[^/]*slurmstepd\.scope|job_[0-9]+|pbs_jobs[^/]*|pbspro[^/]*|torque"
    rb"|htcondor|lsf|[su]ge)(/|$)",
    re.IGNORECASE | re.MULTILINE,
)
_SCHEDULER_DAEMONS = ("slurmstepd", "sge_shepherd", "pbs_mom", "condor_starter", "sbatchd")
_SCHEDULER_VARIABLES = {"SLURM_JOB_ID", "PBS_JOBID", "SGE_TASK_ID", "LSB_JOBID"}


class _Ancestor(NamedTuple):
    handle: Handle
    name: str
    uids: set[int]

    @property
    def is_sudo(self) -> bool:
        with suppress(OSError):  # psutil's exe() would fall back on argv[0], which a user chooses
            program = os.path.basename(os.readlink(f"/proc/{self.handle.pid}/exe"))
            return 0 in self.uids and program.startswith("sudo")
        return False


def user_of(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except (KeyError, OverflowError):
        raise Denied(f"uid {uid} has no account on this host.") from None


def _uids(pid: int) -> set[int]:
    """A process's uids. psutil would take them from its name, if it were named `Uid:` and some."""
    row = Path(f"/proc/{pid}/status").read_bytes().partition(b"\nUid:")[2].partition(b"\n")[0]
    return set(map(int, row.split()))


def _ancestors() -> Iterator[_Ancestor]:
    import psutil

    pid, started = os.getppid(), float("inf")
    while handle := Handle.of(pid):
        try:
            process = psutil.Process(pid)
            name, uids, parent = process.name(), _uids(pid), process.ppid()
        except (psutil.Error, OSError):
            return
        if not handle.alive or handle.start_time > started:  # then the pid has been reused
            return
        yield _Ancestor(handle, name, uids)
        pid, started = parent, handle.start_time


class Caller(NamedTuple):
    uid: int
    user: str
    process: Handle  # the one that ran sudo; a request cannot name another
    sudo: list[Handle]  # those between it and the helper

    @classmethod
    def identify(cls, sudo_uid: str | None) -> "Caller":
        """Find the process that ran sudo. Without `sudo_uid`, root has run the helper itself."""
        if sudo_uid is not None and not re.fullmatch(r"[0-9]{1,10}", sudo_uid):
            raise Denied("SUDO_UID is not a number.")
        uid, between = int(sudo_uid or 0), []
        for process in _ancestors():
            if sudo_uid is not None and process.is_sudo:
                between.append(process.handle)
            elif process.uids == {uid} and (between or sudo_uid is None):
                return cls(uid, user_of(uid), process.handle, between)
            else:
                break
        raise Denied(f"the process that asked is gone, or is not one of uid {uid} running sudo.")

    def refuse_if_scheduled(self) -> None:
        """Refuse a caller in a scheduler's job, whose limits a move would take it out of."""
        import psutil

        if (
            _SCHEDULER_CGROUP.search(Path(f"/proc/{self.process.pid}/cgroup").read_bytes())
            or any(process.name.startswith(_SCHEDULER_DAEMONS) for process in _ancestors())
            or _SCHEDULER_VARIABLES & psutil.Process(self.process.pid).environ().keys()
        ):
            raise Denied(
                "this is inside a scheduler's job, where the setup helper makes no cpuset."
            )
