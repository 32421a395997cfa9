"""The messages between a launcher, its fan-out and the shim on each host.

pbsdsh carries neither stdin nor stdout, so no launcher is asked to. Each shim calls back over
TLS and gives its index. It gets a `Brief`, and then its node agent's
stdin; it sends the agent's output. Either side's last line begins with END, and the shim's goes
on with a `Report`. An agent does not outlive that connection.
"""

import resource

from msgspec import Struct

from ...protocol.envelope import Message

END = b"\0"  # no JSON has it
HOST_VARIABLE = "VCLUST_HOST"
FAR_USAGE = "usage.json"  # in the launcher's directory


class Brief(Message, frozen=True):
    """How a shim starts its node agent."""

    arguments: list[str]
    variables: dict[str, str]
    grace: float

    @property
    def stop_seconds(self) -> float:
        """How long the node agent may take to end."""
        return 2 * self.grace + 10


class Setup(Message, frozen=True):
    """The launcher's first line to the fan-out."""

    job_dir: str
    cluster_dir: str
    commands: dict[str, list[str]]  # by host, what starts its shim
    near: str | None  # the launcher's own host, if it is one of them
    brief: Brief


class Usage(Struct, frozen=True):
    cpu_seconds: float = 0
    max_rss_mib: float = 0

    @classmethod
    def own(cls) -> "Usage":
        """What this process has used, with all that it has waited for."""
        both = list(map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)))
        seconds = sum(used.ru_utime + used.ru_stime for used in both)
        return cls(seconds, max(used.ru_maxrss for used in both) >> 10)

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(self.cpu_seconds + other.cpu_seconds, max(self.max_rss_mib, other.max_rss_mib))


class Report(Message, frozen=True):
    """A shim's last line: how its node agent has exited."""

    code: int
    usage: Usage
