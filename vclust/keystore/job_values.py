"""Converts between a job's record and the two values that stand for it in etcd."""

from itertools import islice

from msgspec import UNSET, convert
from msgspec.structs import asdict

from ..jobs.record import Job
from ..model.console import CONSOLE_FOLLOWS
from ..model.states import State, VmState
from ..model.tasks.task import TaskState
from .values import MAX_REASON, MAX_VM_STATES, Identity, Status


def identity_of(job: Job) -> Identity:
    return convert(job, Identity, from_attributes=True)


def status_of(job: Job) -> Status:
    reason = job.reason.partition("\n")[0].removesuffix(f" {CONSOLE_FOLLOWS}:")[:MAX_REASON]
    vms, tasks = dict(islice(job.vm_states.items(), MAX_VM_STATES)), dict(job.tasks) or UNSET
    return Status(job.state, job.exit_status, reason, job.started_at, job.ended_at, vms, tasks)


def job_from(identity: Identity, status: Status) -> Job:
    """The job that etcd describes. States that this release does not know are left out."""
    vms, tasks = status.vm_states.items(), () if status.tasks is UNSET else status.tasks.items()
    fields = asdict(identity) | asdict(status)
    fields["state"] = State(status.state) if status.state in list(State) else State.STARTING
    fields["vm_states"] = {rank: it for rank, it in vms if rank.isdigit() and it in list(VmState)}
    fields["tasks"] = {state: count for state, count in tasks if state in list(TaskState)}
    return Job(**fields, local_dir="")
