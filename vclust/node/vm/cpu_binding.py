"""Binds a QEMU's threads to the cores of its rank."""

import os
from collections.abc import Sequence
from contextlib import suppress

from ...system import topology
from .guest import Guest


async def bind_threads(guest: Guest, cpus: Sequence[int]) -> None:
    """Give QEMU's own threads the first `emulator-cores`, and its virtual CPUs the rest."""
    size = guest.spec.size
    if not size.bind_vcpus and not size.emulator_cores:
        return
    places = [core.cpus for core in topology.cores(cpus) if core.cpus]
    if len(places) < size.cpus + size.emulator_cores:
        places = [(cpu,) for core in places for cpu in core]
    own, rest = places[: size.emulator_cores], places[size.emulator_cores :] or places
    for thread in os.listdir(f"/proc/{guest.qemu.pid}/task") if own else ():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), [cpu for place in own for cpu in place])
    for vcpu in await guest.qemu.execute("query-cpus-fast"):
        chosen = [rest[vcpu["cpu-index"] % len(rest)]] if size.bind_vcpus else rest
        os.sched_setaffinity(vcpu["thread-id"], [cpu for place in chosen for cpu in place])
