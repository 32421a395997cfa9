"""Runs in the lab: takes an allocation for each line of stdin, and prints the ranks' places.

It starts no VM, and holds each job until the next line.
"""

import json
import subprocess
import sys
import time

from vclust.batch.backends import open_backend
from vclust.config.settings import load_settings
from vclust.model.definition import Template
from vclust.model.errors import VclustError
from vclust.model.report import Reporter
from vclust.model.request import Request

manager, held = open_backend(load_settings(), "slurm"), []


def release():
    while held:
        allocation = held.pop()
        allocation.release(allocation.job.as_cancelled("it was only placed"))
    for _ in range(600):
        if not subprocess.check_output(["squeue", "--noheader"]):
            return
        time.sleep(0.02)


def place(mix, options, exclusive):
    templates = [
        Template(f"t{n}", True, memory, 128, 64, cpus) for n, ((cpus, memory), _) in enumerate(mix)
    ]
    request = Request(
        ",".join(f"t{n}:{count}" for n, (_, count) in enumerate(mix)),
        exclusive=exclusive,
        scheduler_args=(*options, "--immediate=3"),
        catalogue=tuple(templates),
    )
    try:
        held.append(allocation := manager.allocate(request, Reporter()))
    except VclustError as error:
        return {"refused" if "salloc" in str(error) else "failed": str(error)}
    slots = [(slot.host, slot.cpus, slot.memory) for slot in allocation.placement.slots]
    return {"slots": slots, "job": allocation.job.id}


for line in sys.stdin:
    release()
    sys.stdout.write(json.dumps(place(**json.loads(line))) + "\n")
release()
