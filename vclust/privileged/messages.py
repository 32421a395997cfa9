"""The requests to `vclust-setup`, its answers, and the file that it hands to a node agent.

schemas/setup-request.schema.json is the check on requests, and describes their fields.
"""

from msgspec import Struct

from ..keystore.values import Result
from ..model.errors import Cause, ErrorKind, UsageError

Lent = list[list[list[str]]]  # for each VM of a host, the addresses in each of its IOMMU groups


class Init(Struct, omit_defaults=True):
    """Sweep this host, and tell the caller their password."""

    rejected: bool = False


class DeviceDemand(Struct):
    """Asks for the PCI devices of a resource set."""

    resource_set: str
    vms: list[int]  # on each host
    memory: int  # MiB of the largest


class NewJob(Struct, omit_defaults=True):
    cluster: str
    name: str | None
    definition: str
    time_limit: int | None


class Create(NewJob):
    """Register a local job, and with `enter` move the caller into its cgroup."""

    vm_count: int
    cpus: int | tuple[int, ...]
    core_set: tuple[int, ...] | None
    exclusive: bool
    may_wait: bool
    memory: int | None
    enter: bool
    devices: DeviceDemand | None = None


class CreateStep(NewJob):
    """Set up one host's part of a Slurm step."""

    counts: str
    resource_set: str | None
    password: bool
    devices: DeviceDemand | None = None


class Resume(Struct):
    """Move a registered job's launcher into its cgroup, or see whether its turn has come."""

    cluster: str
    job: str


class Delete(Struct, omit_defaults=True):
    """End a job. Its launcher names only the cluster, so that this works while etcd is away."""

    cluster: str
    job: str | None = None
    force: bool = False
    result: Result | None = None


class Initialised(Struct, omit_defaults=True):
    swept: list[str]  # the ids of the jobs that were released
    password: str | None = None


class Admitted(Struct, omit_defaults=True):
    id: str
    waiting: bool
    shares: list[tuple[int, ...]]  # each rank's CPUs; one entry if they all have the same
    password: str | None = None
    devices: Lent = []


class Malformed(UsageError):
    """A request does not fit its schema."""


class Refusal(Struct, omit_defaults=True):
    """The answer to a request that has failed."""

    error: str
    kind: ErrorKind = ErrorKind.FAILED
    cause: Cause = Cause.OTHER
    hint: str = ""
    is_malformed: bool = False  # all was well until the request met its schema
    is_full: bool = False  # etcd is


class HostNetwork(Struct):
    taps: list[str]  # one for each rank of this host
    mtu: int
    spare_tap: str  # leads nowhere, for the boot of a warm image


class Handover(Struct, omit_defaults=True):
    """What the helper leaves in a file for a Slurm step's node agent."""

    networks: list[HostNetwork]
    password: str | None = None
    is_etcd_full: bool = False  # so the job has neither the site's etcd nor its networks
    devices: Lent = []
