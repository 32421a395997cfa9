"""What the fan-out and its shims agree on.

pbsdsh carries neither stdin nor stdout, so no launcher is asked to. Each shim calls back over
TLS and gives its index. It gets one line that describes its node agent, and then that agent's
stdin; it sends the agent's output. Either side ends its part with END, and the shim adds a
report. An agent does not outlive that connection.
"""

import resource

END = b"\0"  # no JSON has it
HOST_VARIABLE = "VCLUST_HOST"
FAR_USAGE = "usage.json"  # in the launcher's directory


def stop_seconds(grace: float) -> float:
    """What a node agent may take to end."""
    return 2 * grace + 10


def usage() -> dict[str, float]:
    """Of this process, and of all that it has waited for."""
    both = list(map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)))
    return {
        "cpu_seconds": sum(used.ru_utime + used.ru_stime for used in both),
        "max_rss_mib": max(used.ru_maxrss for used in both) >> 10,
    }
