"""Reads a job's record from its directory."""

from pathlib import Path

from msgspec.structs import replace

from ..system.files import refresh
from ..system.records import read_record
from .record import Job

# Each has one writer: the launcher, the submitter, and readers who learn of the end elsewhere.
# Only a launcher that can make no file writes into the submitter's.
RECORD, SUBMITTED, OUTCOME = "job.json", "submitted.json", "outcome.json"


def latest_record(directory: Path) -> Job | None:
    refresh(directory)
    job = read_record(directory / RECORD, Job) or read_record(directory / SUBMITTED, Job)
    if job and not job.is_scheduled:  # it may have been set aside, and 0.1.0 did not record this
        return replace(job, job_dir=str(directory))
    return job if not job or job.state.ended else read_record(directory / OUTCOME, Job) or job
