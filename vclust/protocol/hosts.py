"""What a backend tells its node agents about the hosts that they run on."""

from collections.abc import Mapping

from msgspec import field

from ..model.units import PortRange
from .envelope import Message


class LauncherHost(Message, frozen=True):
    """The one agent runs beside its launcher, and shares that one's directory."""

    host: str
    cluster_dir: str
    # For each VM in turn, the addresses in each IOMMU group that the site's helper has lent it.
    devices: list[list[list[str]]] = field(default_factory=list)


class ScheduledHosts(Message, frozen=True):
    """A scheduler starts the agents, and each learns its host's name from a variable."""

    host_variable: str
    variables: dict[str, str]  # for every command
    has_helper: bool = False  # the plugin has set the host up
    # By host: which CPUs are the job's if the scheduler says so, and else how many.
    cpus: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    slots: Mapping[str, int] = field(default_factory=dict)
    may_share_cpus: bool = False  # with other jobs, or with other clusters of this job
    gpus_per_rank: int = 0  # without it, a host's ranks share its GPUs
    ports: PortRange | None = None  # to listen on
    # The scheduler's signals reach every process, and are meant for the ranks' commands.
    signals_warn: bool = False


Hosts = LauncherHost | ScheduledHosts
