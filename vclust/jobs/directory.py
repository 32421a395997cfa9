"""A job's directory, with what is known of it without etcd. It may be on NFS, so nothing locks."""

import os
from pathlib import Path

from msgspec.structs import replace

from ..model.errors import VclustError
from ..model.hosts.placement import Endpoint, Placement, Run
from ..model.stack.roster import Member, Roster
from ..protocol.certificates import MEMBER
from ..system.debug_log import ignored
from ..system.directories import make_directory
from ..system.files import await_shared, entries, refresh, remove_tree
from ..system.privacy import make_private
from ..system.records import Stored, read_record, update_record, write_record
from .record import Job

# Each has one writer: the launcher, the submitter, and readers who learn of the end elsewhere.
# Only a launcher that can make no file writes into the submitter's.
RECORD, SUBMITTED, OUTCOME = "job.json", "submitted.json", "outcome.json"
LINKS_PREFIX = ".vclust-"  # of such a directory, if it has to be beside the file
ELSEWHERE = "Set `job-dir` in config.yaml, or VCLUST_JOB_DIR, to a place that can be private."


class JobDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.logs = path / "logs"
        self.events = self.logs / "vclust.log"
        self.request = path / "request.json"
        self.default_task_log = str(path / "tasks.jsonl")
        self.debug_logs = path / "debug"
        self.linked_files = path / "files"  # a directory for each single file that a VM shares
        self.spool = path / "spool"
        self.ssh = path / "ssh"
        self.ssh_secret = Stored(self.ssh / "secret.json", "secret", str)
        # The node agents', in the order of the hosts, once all have started.
        self.endpoints = Stored(path / "endpoints.json", "hosts", list[Endpoint])
        # The submitter's, until its job starts.
        self.environment = Stored(path / "environment.json", "variables", dict[str, str])
        # What the launcher has said while starting, for a client on another host.
        self.notices = Stored(path / "notices.json", "texts", list[str])
        # A batch job's stdout file, and its stderr file if that is another.
        self.outputs = Stored(path / "outputs.json", "files", list[str])
        # When it was last seen shutting down in order, so that its end must not be forced.
        self.shutting_down_at = Stored(path / "shutdown.json", "at", float)
        self.task_logs = Stored(path / "task-logs.json", "logs", list[str])
        self._placement = Stored(path / "placement.json", "slots", list[Run])
        # Only with a Compose file: whether its services' logs are the job's output too.
        self.echoes_services = Stored(path / "services.json", "echoes", bool)
        self.roster = Stored(path / "roster.json", "roster", Roster)

    @classmethod
    def of(cls, job: Job) -> "JobDirectory":
        return cls(Path(job.job_dir))

    def make(self) -> None:
        """Make the directory, for this user alone, before anything is written there."""
        make_private(self.path, ELSEWHERE)
        make_directory(self.logs)

    def read(self) -> Job | None:
        """The job's latest record."""
        refresh(path := self.path)
        job = read_record(path / RECORD, Job) or read_record(path / SUBMITTED, Job)
        if job and not job.is_scheduled:  # it may have been set aside, or be from release 0.1.0
            return replace(job, job_dir=str(path))
        return job if not job or job.state.ended else read_record(path / OUTCOME, Job) or job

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
        if not (runs := self._placement.read()):
            raise VclustError(f"{self._placement.path} is missing or damaged.")
        return Placement.from_runs(runs)

    def write_placement(self, placement: Placement) -> None:
        self._placement.write(placement.runs())

    def read_roster(self) -> Roster:
        """Its VMs' names. Until it starts, at most their templates are known."""
        if roster := self.roster.read():
            return roster
        slots = Placement.from_runs(self._placement.read() or ()).slots
        return Roster(tuple(Member(slot.template) for slot in slots))

    def read_launcher(self) -> Endpoint | None:
        """Where clients on other hosts reach the launcher, once its agents have started."""
        return read_record(self.path / "launcher.json", Endpoint)

    def write_launcher(self, endpoint: Endpoint) -> None:
        write_record(self.path / "launcher.json", endpoint, durable=False)

    def cancel_mark(self, job_id: str) -> Path:
        """In a submission's directory: the file that keeps a job with --ckpt from restarting."""
        return self.path / f"cancelled-{job_id}"

    def grace_mark(self, job_id: str) -> Path:
        """In a submission's directory: the file that says that Slurm will requeue it at its end."""
        return self.path / f"preempted-{job_id}"

    def make_ssh_secret(self) -> str:
        make_directory(self.ssh)
        self.ssh_secret.write(secret := os.urandom(32).hex())
        return secret

    def await_key(self) -> None:
        """Wait until the cluster's key, which the launcher has just made, shows on this host."""
        if not await_shared(self.path / MEMBER):
            raise VclustError(
                f"the job directory {self.path} is not on storage that this host shares.",
                "Set `job-dir` in config.yaml, or VCLUST_JOB_DIR, to a place that is.",
            )

    def forget_key(self) -> None:
        """Remove what must not outlast the job: its secrets, and its links to the user's files."""
        for place in entries(self.linked_files):
            if place.is_symlink() and place.readlink().name.startswith(LINKS_PREFIX):
                remove_tree(place.readlink())
        if self.linked_files.exists():
            remove_tree(self.linked_files)
        if self.ssh.exists():
            remove_tree(self.ssh)
        for secret in (self.path / MEMBER, self.environment.path):
            with ignored(OSError):
                secret.unlink()
