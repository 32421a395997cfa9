"""A service's `deploy`."""

from ...model.hosts.counts import MAX_RANKS
from .forms import Form, choice, only, record, refused, warned
from .mounts import labels
from .scalars import amount, duration, integer, size

NO_DEVICES = "a VM gets no device of the host's"
replicas = integer(0, MAX_RANKS)
_ROLLOUT = record(
    {
        "parallelism": integer(),
        "delay": duration,
        "failure_action": choice("continue", "rollback", "pause"),
        "monitor": duration,
        "max_failure_ratio": amount,
        "order": choice("start-first", "stop-first"),
    }
)
_SIZE = {"cpus": amount, "memory": size}
pids = warned(integer(-1), "only the VM's memory limits its processes")
DEPLOY: dict[str, Form] = {
    "replicas": replicas,
    "resources": record(
        {
            "limits": record(_SIZE, pids=pids),
            "reservations": record(
                _SIZE, devices=refused(NO_DEVICES), generic_resources=refused(NO_DEVICES)
            ),
        }
    ),
    "restart_policy": record(
        {
            "condition": choice("no", "always", "on-failure", none="no", any="always"),
            "delay": duration,
            "max_attempts": integer(0, 10**9),
            "window": warned(duration, "every restart counts towards `max_attempts`"),
        }
    ),
    # Accepted
    "labels": labels,
    "mode": only(("replicated",), "a service has as many VMs as `replicas`"),
    "endpoint_mode": only(("dnsrr",), "a service's name stands for its VMs' own addresses"),
    "update_config": _ROLLOUT,
    "rollback_config": _ROLLOUT,
    # Refused
    "placement": refused("vclust places the VMs"),
}
