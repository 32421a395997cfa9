"""Jobs as etcd holds them. doc/internals/architecture.md lists the keys."""

import json
from itertools import islice
from typing import Any

from msgspec.structs import replace

from ..jobs.record import Job
from ..model.cores import Claim
from ..model.states import State, VmState
from ..model.task import TaskState
from . import keys

FORMAT = 1
COUNTER = keys.GLOBAL + "ids/counter"
OFFSET = keys.GLOBAL + "ids/offset"
COMPACTION = keys.GLOBAL + "compaction"
JOBS = keys.GLOBAL + "jobs/"
ENDED = keys.GLOBAL + "ended/"
_IDENTITY = ("id", "name", "user", "host", "definition", "vm_count", "cluster", "submitted_at")
_MAX_STATUS_SIZE = 64 << 10
_MAX_VM_STATES = 1000


def encode(**fields: Any) -> bytes:
    return json.dumps({"format": FORMAT, **fields}, separators=(",", ":")).encode()


def decode(value: bytes) -> dict[str, Any]:
    """Empty if it is not a record of this format. A user can put anything in a key of their own."""
    try:
        fields = json.loads(value)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) and fields.get("format") == FORMAT else {}


def ended_key(job_id: str) -> str:
    """Numbers are padded, so that the oldest come first. A scheduler's ids come after them."""
    return ENDED + (job_id.zfill(20) if job_id.isdigit() else job_id)


def name_key(job: Job) -> str:
    return keys.GLOBAL + keys.tree("names", job.user, job.host) + (job.name or "")


def cluster_key(job: Job) -> str:
    return f"{keys.GLOBAL}clusters/{job.cluster}"


def claim_from(key: str, value: bytes) -> Claim:
    kind, job_id = key.split("/")[-2:]
    fields = decode(value)
    return Claim(job_id, kind, tuple(fields.get("cores", ())), bool(fields.get("pinned")))


def claims_tree(host: str, kind: str = "") -> str:
    return keys.GLOBAL + keys.tree("hosts", host, *([kind] if kind else []))


def status_key(job: Job) -> str:
    return f"{keys.public(job.user)}status/{job.id}"


def heartbeat_key(job: Job) -> str:
    return f"{keys.public(job.user)}heartbeats/{job.id}"


def identity(job: Job) -> dict[str, Any]:
    """What root vouches for."""
    return {name: getattr(job, name) for name in (*_IDENTITY, "time_limit")}


def status(job: Job) -> dict[str, Any]:
    """What the owner says. All users read it, so it has no console output."""
    return {
        "state": job.state,
        "started_at": job.started_at,
        "ended_at": job.ended_at,
        "exit_status": job.exit_status,
        "reason": job.reason.partition("\n")[0].removesuffix(" Its console ends with:")[:300],
        "vm_states": dict(islice(job.vm_states.items(), _MAX_VM_STATES)),
        **({"tasks": job.tasks} if job.tasks else {}),
    }


def job_from(value: bytes) -> Job | None:
    """From one of root's records. That of an ended job has its status too."""
    fields = decode(value)
    if not fields.keys() >= set(_IDENTITY):
        return None
    known = {name: fields[name] for name in _IDENTITY}
    return _with(Job(**known, local_dir="", time_limit=fields.get("time_limit")), fields)


def with_status(job: Job, value: bytes | None) -> Job:
    return _with(job, decode(value)) if value and len(value) <= _MAX_STATUS_SIZE else job


def _with(job: Job, fields: dict[str, Any]) -> Job:
    """Only what has the right type is believed."""

    def moment(name: str) -> float | None:
        value: Any = fields.get(name)
        return value if type(value) in (int, float) and 0 < value < 1e11 else None

    code, reason, vms = (fields.get(name) for name in ("exit_status", "reason", "vm_states"))
    state = fields.get("state")
    vms = vms if isinstance(vms, dict) else {}
    tasks = fields["tasks"] if isinstance(fields.get("tasks"), dict) else {}
    return replace(
        job,
        state=State(str(state)) if state in list(State) else job.state,
        started_at=moment("started_at"),
        ended_at=moment("ended_at"),
        exit_status=code if type(code) is int and 0 <= code <= 255 else None,
        reason=reason[:300] if isinstance(reason, str) else "",
        vm_states={k: v for k, v in vms.items() if k.isdigit() and v in list(VmState)},
        tasks={k: v for k, v in tasks.items() if k in list(TaskState) and type(v) is int},
    )
