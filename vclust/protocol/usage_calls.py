"""What a cluster's VMs use."""

from .calls import RankCall
from .envelope import Message


class Counters(Message, frozen=True):
    """What a rank has used since its process began. None is unknown. Sizes are bytes."""

    pid: int  # of its QEMU, or of a host rank's agent
    at: float  # by its host's monotonic clock
    cpu_seconds: float
    resident: int
    disk_read: int | None = None
    disk_written: int | None = None
    net_received: int | None = None
    net_sent: int | None = None


class RankUsage(Message, frozen=True):
    rank: int
    template: str
    host: str
    cpus: int
    memory: int  # MiB
    counters: Counters | None  # None if it is off
    lacks_space: bool = False  # a write to one of its disks has found the host's full


class MeasureUsage(RankCall[RankUsage], frozen=True):
    pass
