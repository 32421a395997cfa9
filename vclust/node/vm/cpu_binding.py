"""Gives a VM the shape of its rank's cores, and binds its QEMU's threads and memory to them."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property
from itertools import cycle, islice, repeat

from msgspec.structs import replace

from ...system.debug_log import ignored
from ...system.machine import numa, topology
from ...system.machine.resources import cpu_description
from ...vm.qemu.binary import Qemu, starts_with
from ...vm.qemu.process import QemuProcess
from ...vm.qemu.sizing import preferring
from ...vm.spec import Size, VmSpec
from ...vm.topology import HostMemory, Place, host_nodes, mirrored


class CpuBinding:
    """Where one VM runs on this host."""

    def __init__(self, size: Size, cpus: Sequence[int], has_own_cores: bool) -> None:
        self._size = size
        self._cpus = cpus
        self._is_pinned = size.bind_vcpus or (has_own_cores and not size.is_unbound)

    def shaped(self, spec: VmSpec, qemu: Qemu) -> VmSpec:
        """The spec of a new VM, with the topology of its places if it has one for each CPU."""
        size, is_emulated = self._size, qemu.accelerator == "tcg"
        if not self._is_pinned or size.cpus < 2 or spec.qemu.has_own_shape:
            return spec
        if len(places := self._guests_places[: size.cpus]) < size.cpus:
            return spec
        found = mirrored(places, size.memory, self._memory)
        if (found.for_emulation() if is_emulated else found).most_threads > 1:
            found = replace(found, cpu_options=_showing_threads(spec, is_emulated))
        return self.placed(replace(spec, size=replace(size, topology=found)), qemu)

    def placed(self, spec: VmSpec, qemu: Qemu) -> VmSpec:
        """The spec with this host's nodes for those of its guest, whichever host shaped that."""
        shape = spec.size.topology
        if shape and qemu.accelerator == "tcg":  # also one that was saved under KVM, while off
            shape = shape.for_emulation()
            spec = replace(spec, size=replace(spec.size, topology=shape))
        if not shape or not shape.nodes:
            return spec
        if not self._has_choice_of_nodes or not _can_bind(qemu.path, min(self._memory.sizes)):
            return spec.with_host_nodes(repeat(None))
        places = [*islice(cycle(self._guests_places), len(shape.cpus))]
        return spec.with_host_nodes(host_nodes(shape, places))

    def preferred_nodes(self, spec: VmSpec) -> set[int]:
        """The host's nodes for all of a guest's memory, unless it has nodes of its own."""
        if not spec.has_one_memory or len(self._memory.sizes) < 2:
            return set()
        if self._is_pinned:
            return {place.node for place in self._guests_places[: self._size.cpus]}
        # Threads that move between nodes are best served by the kernel's default: the local one.
        nodes = {place.node for place in self._guests_places}
        return nodes if len(nodes) == 1 else set()

    async def bind_threads(self, qemu: QemuProcess) -> None:
        """Give QEMU's own threads the first `emulator-cores`, and its virtual CPUs the rest."""
        size = self._size
        if not self._is_pinned and not size.emulator_cores:
            return
        own, rest = self._places[: size.emulator_cores], self._guests_places
        for thread in os.listdir(f"/proc/{qemu.pid}/task") if own else ():
            with ignored(ProcessLookupError):
                os.sched_setaffinity(int(thread), [cpu for place in own for cpu in place.cpus])
        vcpus = sorted(await qemu.execute("query-cpus-fast"), key=lambda it: it["cpu-index"])
        # `custom-args` may have added some, and one thread may emulate them all.
        is_pinned = size.bind_vcpus or (self._is_pinned and len(vcpus) <= len(rest))
        wanted = defaultdict[int, set[int]](set)
        for vcpu, place in zip(vcpus, cycle(rest)):
            chosen = [place] if is_pinned else rest
            wanted[vcpu["thread-id"]].update(cpu for it in chosen for cpu in it.cpus)
        for number, cpus in wanted.items():
            with ignored(OSError):  # its cpuset has changed meanwhile, or QEMU has ended
                os.sched_setaffinity(number, cpus)

    @property
    def _has_choice_of_nodes(self) -> bool:
        return self._is_pinned and len(self._memory.sizes) > 1

    @property
    def _guests_places(self) -> list[Place]:
        return self._places[self._size.emulator_cores :] or self._places

    @cached_property
    def _memory(self) -> HostMemory:
        sizes = numa.usable_nodes()
        return HostMemory(sizes, numa.node_distances() if len(sizes) > 1 else {})

    @cached_property
    def _places(self) -> list[Place]:
        """Its cores in order, or their threads if there are too few cores."""
        places = sorted(
            Place(self._nearest(core.node), numa.socket_of(core.cpus[0]), number, core.cpus)
            for number, core in enumerate(topology.cores(self._cpus))
            if core.cpus
        )
        if len(places) >= self._size.cpus + self._size.emulator_cores:
            return places
        return [place._replace(cpus=(cpu,)) for place in places for cpu in place.cpus]

    def _nearest(self, node: int) -> int:
        """That node, unless it has no memory or the cpuset forbids it."""
        sizes, distances = self._memory
        if node in sizes:
            return node
        return min(sizes, key=lambda other: distances.get(node, {}).get(other, 0), default=0)


def _showing_threads(spec: VmSpec, is_emulated: bool) -> str:
    """AMD's CPUs tell of threads by a feature that QEMU leaves off, and cannot emulate."""
    if spec.qemu.cpu_model not in ("", "host", "max"):
        return ""
    if is_emulated:
        return "vendor=GenuineIntel"
    return "topoext=on" if "topoext" in cpu_description().get("flags", "").split() else ""


@cache
def _can_bind(program: str, node: int) -> bool:
    """A QEMU may be built without libnuma, and a container may forbid its system call."""
    return starts_with(program, "-object", f"memory-backend-ram,id=ram,size=2M{preferring(node)}")
