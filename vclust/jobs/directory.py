"""Job directories: what is known of a job without etcd. They may be on NFS, so nothing locks."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from ..model.errors import VclustError
from ..model.placement import Endpoint, Placement, Run
from ..system.certificates import MEMBER
from ..system.debug_log import ignored
from ..system.directories import make_directory
from ..system.files import await_shared, entries, refresh, remove_tree
from ..system.records import read_record, update_record, write_record
from .record import RETENTION_SECONDS, Job
from .record_files import RECORD, SUBMITTED, read_job


class _Slots(Struct):
    slots: list[Run]


class _Endpoints(Struct):
    hosts: list[Endpoint]


class _TaskLogs(Struct):
    logs: list[str]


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

    def read(self) -> Job | None:
        return read_job(self.path / RECORD)

    def write(self, job: Job) -> None:
        update_record(self.path / RECORD, job)

    def write_failure(self, job: Job) -> None:
        """On a full disk, a job that has no record of its own takes that of its submission."""
        try:
            self.write(job)
        except VclustError:
            update_record(self.path / SUBMITTED, job)

    def read_placement(self) -> Placement:
        record = read_record(self.path / "placement.json", _Slots)
        if not record:
            raise VclustError(f"{self.path}/placement.json is missing or damaged.")
        return Placement.from_runs(record.slots)

    def write_placement(self, placement: Placement) -> None:
        write_record(self.path / "placement.json", _Slots(placement.runs()))

    def read_endpoints(self) -> list[Endpoint]:
        """In the order of the hosts; none until all have started."""
        record = read_record(self.path / "endpoints.json", _Endpoints)
        return record.hosts if record else []

    def write_endpoints(self, endpoints: list[Endpoint]) -> None:
        write_record(self.path / "endpoints.json", _Endpoints(endpoints))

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
        return list((read_record(self.path / "outputs.json") or {}).get("files", ()))

    def write_outputs(self, files: Sequence[str]) -> None:
        write_record(self.path / "outputs.json", {"files": files})

    def read_notices(self) -> list[str]:
        """What the launcher has said while starting, for a client on another host."""
        return list((read_record(self.path / "notices.json") or {}).get("texts", ()))

    def write_notices(self, texts: Sequence[str]) -> None:
        with ignored(VclustError):
            write_record(self.path / "notices.json", {"texts": texts}, durable=False)

    def note_shutdown(self) -> None:
        """VMs are still writing to their drives, so the job's end must not be forced."""
        with ignored(VclustError):
            write_record(self.path / "shutdown.json", {"at": time.time()}, durable=False)

    def last_shutdown_note(self) -> float | None:
        refresh(self.path)
        return (read_record(self.path / "shutdown.json") or {}).get("at")

    def overdue_since(self) -> float:
        """When its scheduler was first seen to hold it past its end. The first call notes that."""
        path = self.path / "overdue.json"
        if not (record := read_record(path)):
            write_record(path, record := {"since": time.time()}, durable=False)
        return float(record["since"])

    def make_ssh_secret(self) -> str:
        secret = os.urandom(32).hex()
        write_record(make_directory(self.ssh) / "secret.json", {"secret": secret})
        return secret

    def read_ssh_secret(self) -> str | None:
        return (read_record(self.ssh / "secret.json") or {}).get("secret")

    def await_key(self) -> None:
        """On a host that the launcher has just started something on."""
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


class JobStore:
    """The directories of jobs whose ids are numbers."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def directory(self, job_id: str) -> JobDirectory:
        return JobDirectory(self._root / job_id)

    def ids(self) -> list[str]:
        names = (path.name for path in entries(self._root))
        return sorted((name for name in names if name.isascii() and name.isdigit()), key=int)

    def create(self, job_id: str) -> JobDirectory | None:
        """None if the id is taken."""
        directory = self.directory(job_id)
        make_directory(self._root)
        try:
            directory.path.mkdir(0o700)
        except FileExistsError:
            return None
        directory.logs.mkdir(0o700)
        return directory

    def set_aside(self, job_id: str) -> None:
        """A site whose etcd was replaced gives old ids again. The old job gets a leading zero."""
        older = self.directory(job_id).path
        if older.exists():
            self.set_aside("0" + job_id)
            older.rename(self.directory("0" + job_id).path)

    def is_old(self, job_id: str) -> bool:
        """Whether nothing has been recorded there for as long as results are kept."""
        try:
            return time.time() - self.directory(job_id).path.stat().st_mtime > RETENTION_SECONDS
        except FileNotFoundError:
            return False
