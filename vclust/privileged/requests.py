"""Reads a request to the helper, and checks it against its schema."""

import json
import os
import select
import time
from typing import Any, NoReturn

from ..jobs.record import Job
from ..model.errors import UsageError
from ..system.directories import host_name

VERBS = ("init", "create", "delete")  # that sudo lets users run
MAX_REQUEST = 64 << 10
_READ_SECONDS = 10


def read_request() -> bytes:
    text, deadline = b"", time.monotonic() + _READ_SECONDS
    while len(text) <= MAX_REQUEST and not os.isatty(0):
        if not select.select([0], [], [], max(0, deadline - time.monotonic()))[0]:
            raise UsageError(f"the request did not end within {_READ_SECONDS} s.")
        if not (piece := os.read(0, MAX_REQUEST)):
            break
        text += piece
    if len(text) > MAX_REQUEST:
        raise UsageError(f"the request is past the limit of {MAX_REQUEST >> 10} KiB.")
    return text


def parse_request(verb: str, text: bytes) -> dict[str, Any]:
    import jsonschema

    from ..config.document import load_schema

    def no_fraction(number: str) -> NoReturn:
        raise ValueError(number)

    schema = load_schema("setup-request")
    validator = jsonschema.Draft202012Validator(schema | {"$ref": f"#/$defs/{verb}"})
    try:
        request: dict[str, Any] = json.loads(
            text.strip() or b"{}", parse_float=no_fraction, parse_constant=no_fraction
        )
        error = jsonschema.exceptions.best_match(validator.iter_errors(request))
    except (ValueError, RecursionError):
        raise UsageError("the request is not JSON, with whole numbers.") from None
    if error:
        raise UsageError(f"the request is malformed at {error.json_path}: {error.message[:200]}.")
    return request


def job_of(request: dict[str, Any], job_id: str, user: str, vm_count: int) -> Job:
    """The job that a request to create asks for. Its id, owner, host and time are root's word."""
    return Job(
        id=job_id,
        user=user,
        host=host_name(),
        local_dir="",
        submitted_at=time.time(),
        vm_count=vm_count,
        **{key: request[key] for key in ("name", "definition", "cluster", "time_limit")},
    )
