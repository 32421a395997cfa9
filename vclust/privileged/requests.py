"""Reads a request to the helper, and checks it against its schema."""

import json
import os
import select
import time
from socket import gethostname
from typing import Any, NoReturn

from ..keystore.values import Identity
from ..model.errors import UsageError
from ..system.package import load_schema
from .messages import Malformed, NewJob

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


def parse_request(verb: str, text: bytes) -> Any:
    """Return the JSON of a request that has passed its schema, for `codec.convert`."""
    import jsonschema

    def refuse(number: str) -> NoReturn:
        raise ValueError(number)

    schema = load_schema("setup-request")
    validator = jsonschema.Draft202012Validator(schema | {"$ref": f"#/$defs/{verb}"})
    try:
        request = json.loads(text.strip() or b"{}", parse_float=refuse, parse_constant=refuse)
        error = jsonschema.exceptions.best_match(validator.iter_errors(request))
    except (ValueError, RecursionError):
        raise UsageError("the request is not JSON, with whole numbers.") from None
    if error:
        raise Malformed(f"the request is malformed at {error.json_path}: {error.message[:200]}.")
    return request


def job_of(request: NewJob, job_id: str, user: str, vm_count: int) -> Identity:
    """The job that a request asks for. Its id, owner, host and time are root's word."""
    shown = request.name, user, gethostname(), request.definition, vm_count
    return Identity(job_id, *shown, request.cluster, time.time(), request.time_limit)
