"""The untyped way to values.py and keys.py, for job_status.py."""

import json
from typing import Any

from ..jobs.record import Job
from . import job_values, keys, values

FORMAT = 1
JOBS, ENDED = keys.JOBS, keys.ENDED


def encode(**fields: Any) -> bytes:
    return json.dumps({"format": FORMAT, **fields}, separators=(",", ":")).encode()


def decode(value: bytes) -> dict[str, Any]:
    """Empty if it is not a record of this format. A user can put anything in a key of their own."""
    try:
        fields = json.loads(value)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) and fields.get("format") == FORMAT else {}


ended_key, claims_tree, claim_from = keys.ended, keys.claims, values.claim_from


def status_key(job: Job) -> str:
    return keys.status(job.user, job.id)


def heartbeat_key(job: Job) -> str:
    return keys.heartbeat(job.user, job.id)


def status(job: Job) -> dict[str, Any]:
    return values.fields_of(job_values.status_of(job))


def job_from(value: bytes) -> Job | None:
    identity = values.decode(value, values.Identity)
    status = values.decode(value, values.Status) or values.Status()
    return job_values.job_from(identity, status) if identity else None


def with_status(job: Job, value: bytes | None) -> Job:
    return job_values.job_from(job_values.identity_of(job), values.status_from(value or b""))
