"""A job as its directory has it, for all that must know whether it has ended."""

from pathlib import Path

from ..system.files import refresh
from ..system.records import read_record
from .record import Job

# Each has one writer: the launcher, the submitter, and readers who learn of the end elsewhere.
# Only a launcher that can make no file writes into the submitter's.
RECORD, SUBMITTED, OUTCOME = "job.json", "submitted.json", "outcome.json"


def read_job(path: Path) -> Job | None:
    return read_record(path, Job)


def latest_record(directory: Path) -> Job | None:
    refresh(directory)
    job = read_job(directory / RECORD) or read_job(directory / SUBMITTED)
    return job if not job or job.state.ended else read_job(directory / OUTCOME) or job
