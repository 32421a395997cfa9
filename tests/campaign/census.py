"""An arena's processes. They are read from its own /proc, so no other can be signalled."""

import os
import re
import signal
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

TAG = "CAMPAIGN_JOB"  # in the environment of a job's commands, and so of most that they start
_ROLES = {
    "launcher": r"\S*python\S* .*-m vclust\.launcher |\S*python\S* \S*/vclust alloc (?!--detach)",
    "client": r"\S*python\S* \S*/vclust ",
    "node agent": r"\S*python\S* .*-m vclust\.node\b",
    "QEMU": r"(\S+ --library-path \S+ )?\S*qemu-system\S* .*-nodefaults",
    "virtiofsd": r"(\S+ --library-path \S+ )?\S*/virtiofsd .*--fd",
    "skopeo": r"\S*/skopeo .* copy ",
    "registry": r"docker-registry serve ",
    "sge_shepherd": r"sge_shepherd-",
    "helper": r"\S*python\S* .*/vclust-setup ",
    "slurmstepd": r"slurmstepd: \[",
    "etcd": r"\S*/etcd ",
    "slurmctld": r"slurmctld( -f \S+)?$",
}


class Process(NamedTuple):
    path: Path
    parent: int
    uid: int
    started: str
    command: str

    @property
    def role(self):
        return next((role for role, sign in _ROLES.items() if re.match(sign, self.command)), None)

    @property
    def is_alive(self):
        return (now := _read(self.path)) is not None and now.started == self.started

    @property
    def variables(self):
        with suppress(OSError):
            pairs = os.fsdecode((self.path / "environ").read_bytes()).split("\0")
            return dict(pair.partition("=")[::2] for pair in pairs)
        return {}

    @property
    def cpus(self):
        """A mask."""
        with suppress(OSError):
            mask = re.search(r"Cpus_allowed:\s*(\S+)", (self.path / "status").read_text())[1]
            return int(mask.replace(",", ""), 16)
        return 0

    @property
    def network_ids(self):
        """From the names of the taps that it has open."""
        with suppress(OSError):
            texts = (path.read_text() for path in (self.path / "fdinfo").iterdir())
            return {int(it, 16) for it in re.findall(r"^iff:\s*vc(\w{6})t", "".join(texts), re.M)}
        return set()

    def send(self, number):
        """False if it has gone."""
        with suppress(OSError):
            fd = os.open(self.path, os.O_RDONLY)
            try:
                if self.is_alive:
                    signal.pidfd_send_signal(fd, number)
                    return True
            finally:
                os.close(fd)
        return False


def _read(path):
    with suppress(OSError):
        fields = (path / "stat").read_bytes().rpartition(b")")[2].decode().split()
        command = os.fsdecode((path / "cmdline").read_bytes()).replace("\0", " ").strip()
        if command:  # else it has ended
            return Process(path, int(fields[1]), path.stat().st_uid, fields[19], command)
    return None


def everyone(arena):
    proc = arena.root_of() / "proc"
    assert not (proc / "self").exists(), "this is not the arena's /proc, for it shows the driver"
    paths = (path for path in proc.iterdir() if path.name.isdigit())
    return {int(found.path.name): found for found in map(_read, paths) if found}


def scheduler_id(variables):
    """In a task, JOB_ID is the task's."""
    is_grid = "JOB_SCRIPT" in variables and "VCLUST_RANK" not in variables
    return variables.get("JOB_ID" if is_grid else "SLURM_JOB_ID")


def of_job(arena, tag):
    """Those with its tag, the scheduler's for its id, and all their descendants."""
    processes = everyone(arena)
    variables = {pid: process.variables for pid, process in processes.items()}
    found = {pid for pid in processes if variables[pid].get(TAG) == tag}
    for job_id in {scheduler_id(variables[pid]) for pid in found} - {None}:
        sign = rf"(slurmstepd: \[|step-\w+ ){job_id}\.|^sge_shepherd-{job_id} "
        found |= {pid for pid, process in processes.items() if re.search(sign, process.command)}
    while more := {pid for pid, process in processes.items() if process.parent in found} - found:
        found |= more
    # Between fork and exec, a child looks like its parent.
    return [
        process
        for process in map(processes.get, sorted(found))
        if process.parent not in processes or processes[process.parent].command != process.command
    ]
