"""A job's directory, with what is known of it without etcd. It may be on NFS, so nothing locks."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from ..model.errors import VclustError
from ..model.placement import Endpoint, Placement, StoredPlacement
from ..protocol.certificates import MEMBER
from ..system.debug_log import ignored
from ..system.directories import make_directory
from ..system.files import await_shared, refresh, remove_tree
from ..system.records import read_record, update_record, write_record
from .record import Job
from .record_files import OUTCOME, RECORD, SUBMITTED, latest_record


class _Endpoints(Struct):
    hosts: list[Endpoint]


class _TaskLogs(Struct):
    logs: list[str]


class _Outputs(Struct):
    files: Sequence[str]


class _Notices(Struct):
    texts: Sequence[str]


class _Shutdown(Struct):
    at: float


class _Overdue(Struct):
    since: float


class _SshSecret(Struct):
    secret: str


class JobDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.logs = path / "logs"
        self.events = self.logs / "vclust.log"
        self.request = path / "request.json"
        self.environment = path / "environment.json"  # a submitter's, until its job starts
        self.default_task_log = str(path / "tasks.jsonl")
        self.debug_logs = path / "debug"
        self.ssh = path / "ssh"

    @classmethod
    def of(cls, job: Job) -> "JobDirectory":
        return cls(Path(job.job_dir))

    def read(self) -> Job | None:
        return latest_record(self.path)

    def write(self, job: Job) -> None:
        update_record(self.path / RECORD, job)

    def write_submission(self, job: Job) -> None:
        write_record(self.path / SUBMITTED, job)

    def write_outcome(self, job: Job) -> None:
        """Record an end of which the launcher has not told."""
        self.forget_key()
        with ignored(VclustError):
            write_record(self.path / OUTCOME, job)

    def write_failure(self, job: Job) -> None:
        """Record a failure to start. On a full disk, it overwrites the submission's record."""
        try:
            self.write(job)
        except VclustError:
            update_record(self.path / SUBMITTED, job)

    def read_placement(self) -> Placement:
        record = read_record(self.path / "placement.json", StoredPlacement)
        if not record:
            raise VclustError(f"{self.path}/placement.json is missing or damaged.")
        return Placement.from_runs(record.slots)

    def write_placement(self, placement: Placement) -> None:
        write_record(self.path / "placement.json", StoredPlacement(placement.runs()))

    def read_endpoints(self) -> list[Endpoint]:
        """The node agents' endpoints in the order of the hosts, or none until all have started."""
        record = read_record(self.path / "endpoints.json", _Endpoints)
        return record.hosts if record else []

    def write_endpoints(self, endpoints: list[Endpoint]) -> None:
        write_record(self.path / "endpoints.json", _Endpoints(endpoints), durable=False)

    def read_launcher(self) -> Endpoint | None:
        """Where clients on other hosts reach the launcher, once its agents have started."""
        return read_record(self.path / "launcher.json", Endpoint)

    def write_launcher(self, endpoint: Endpoint) -> None:
        write_record(self.path / "launcher.json", endpoint, durable=False)

    def read_task_logs(self) -> list[str]:
        record = read_record(self.path / "task-logs.json", _TaskLogs)
        return record.logs if record else []

    def write_task_logs(self, paths: list[str]) -> None:
        write_record(self.path / "task-logs.json", _TaskLogs(paths))

    def read_outputs(self) -> list[str]:
        """A batch job's stdout file, and its stderr file if that is another."""
        record = read_record(self.path / "outputs.json", _Outputs)
        return list(record.files) if record else []

    def write_outputs(self, files: Sequence[str]) -> None:
        write_record(self.path / "outputs.json", _Outputs(files))

    def read_notices(self) -> list[str]:
        """What the launcher has said while starting, for a client on another host."""
        record = read_record(self.path / "notices.json", _Notices)
        return list(record.texts) if record else []

    def write_notices(self, texts: Sequence[str]) -> None:
        with ignored(VclustError):
            write_record(self.path / "notices.json", _Notices(texts), durable=False)

    def note_shutdown(self) -> None:
        """Note that VMs are still writing to their drives, so the job's end must not be forced."""
        with ignored(VclustError):
            write_record(self.path / "shutdown.json", _Shutdown(time.time()), durable=False)

    def last_shutdown_note(self) -> float | None:
        refresh(self.path)
        record = read_record(self.path / "shutdown.json", _Shutdown)
        return record.at if record else None

    def overdue_since(self) -> float:
        """When its scheduler was first seen to hold it past its end. The first call notes that."""
        path = self.path / "overdue.json"
        if not (record := read_record(path, _Overdue)):
            write_record(path, record := _Overdue(time.time()), durable=False)
        return record.since

    def make_ssh_secret(self) -> str:
        secret = os.urandom(32).hex()
        write_record(make_directory(self.ssh) / "secret.json", _SshSecret(secret))
        return secret

    def read_ssh_secret(self) -> str | None:
        record = read_record(self.ssh / "secret.json", _SshSecret)
        return record.secret if record else None

    def await_key(self) -> None:
        """Wait until the cluster's key, which the launcher has just made, shows on this host."""
        if not await_shared(self.path / MEMBER):
            raise VclustError(
                f"the job directory {self.path} is not on storage that this host shares.",
                "Set `job-dir` in config.yaml, or VCLUST_JOB_DIR, to a place that is.",
            )

    def forget_key(self) -> None:
        if self.ssh.exists():
            remove_tree(self.ssh)
        for secret in (self.path / MEMBER, self.environment):
            with ignored(OSError):
                secret.unlink()
