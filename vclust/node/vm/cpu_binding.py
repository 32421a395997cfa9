"""Binds a QEMU's threads to the cores of its rank."""

import os
from collections.abc import Sequence
from contextlib import suppress

from ...system import resources
from .guest import Guest


async def bind_threads(guest: Guest, cpus: Sequence[int]) -> None:
    """The first `emulator-cores` are for QEMU's own threads. With too few, they wrap around."""
    design, count = guest.design, guest.assembly.hardware.cpus
    if not design.bind_vcpus and not design.emulator_cores:
        return
    places = [core.cpus for core in resources.cores(cpus) if core.cpus]
    if len(places) < count + design.emulator_cores:
        places = [(cpu,) for core in places for cpu in core]
    own, rest = places[: design.emulator_cores], places[design.emulator_cores :] or places
    for thread in os.listdir(f"/proc/{guest.qemu.pid}/task") if own else ():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), [cpu for place in own for cpu in place])
    for vcpu in await guest.qemu.execute("query-cpus-fast"):
        chosen = [rest[vcpu["cpu-index"] % len(rest)]] if design.bind_vcpus else rest
        os.sched_setaffinity(vcpu["thread-id"], [cpu for place in chosen for cpu in place])
