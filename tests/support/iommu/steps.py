"""Slurm steps that ask the helper for PCI devices, as that of the node agents does."""

import json
import shlex


def step(resource_set, options, script="true", vms=1):
    """A command for the shell. Each run of it is a new cluster."""
    request = {"cluster": "NEW", "name": None, "definition": "tiny", "time_limit": None}
    request |= {"counts": str(vms), "resource_set": resource_set, "password": False}
    request["devices"] = {"resource_set": resource_set, "vms": [vms], "memory": 256}
    text = shlex.quote(json.dumps(request)).replace("NEW", "'$(cat /proc/sys/kernel/random/uuid)'")
    return f"srun {options} --vm={text} sh -ec {shlex.quote(script)}"
