"""QEMU's arguments for a VM's CPUs and memory.

The names and sizes of the blocks of memory are a part of a checkpoint's stream, and must stay.
"""

from itertools import accumulate, pairwise, permutations

from ..spec import VmSpec
from ..topology import Topology
from .options import Options


def cpu_arguments(spec: VmSpec, is_emulated: bool) -> Options:
    model = spec.qemu.cpu_model or ("max,la57=off" if is_emulated else "host")
    if not (topology := spec.size.topology):
        yield from (("-cpu", model), ("-smp", str(spec.size.cpus)))
        return
    yield "-cpu", ",".join(filter(None, (model, topology.cpu_options)))
    sockets, cores, threads = len(topology.sockets), topology.most_cores, topology.most_threads
    shape, cpus = f"sockets={sockets},cores={cores},threads={threads}", topology.cpus
    if len(cpus) == (most := sockets * cores * threads):
        yield "-smp", f"{most},{shape}"
        return
    # -smp knows only equal sockets and cores, so some of theirs stay empty.
    yield "-smp", f"1,maxcpus={most},{shape}"
    for cpu in cpus[1:]:
        address = f"socket-id={cpu.socket},core-id={cpu.core},thread-id={cpu.thread}"
        yield "-device", f"{model.partition(',')[0]}-x86_64-cpu,{address}"


def memory_arguments(spec: VmSpec, ram: str) -> Options:
    yield "-m", f"{spec.size.memory}M"
    backend = "memory-backend-" + (ram or ("memfd,share=on" if spec.uses_virtiofs else "ram"))
    if spec.has_one_memory:
        yield "-object", f"{backend},id=ram,size={spec.size.memory}M"
    elif spec.size.topology:
        yield from _nodes(spec.size.topology, backend)


def preferring(host_node: int) -> str:
    """A backend's properties for memory that is on that node while there is room."""
    return f",host-nodes={host_node},policy=preferred"


def _nodes(topology: Topology, backend: str) -> Options:
    each = topology.most_cores * topology.most_threads
    owners = [socket.node for socket in topology.sockets]
    counts = (each * owners.count(number) for number in range(len(topology.nodes)))
    for number, (first, end) in enumerate(pairwise(accumulate(counts, initial=0))):
        node = topology.nodes[number]
        policy = "" if node.host_node is None else preferring(node.host_node)
        yield "-object", f"{backend},id=ram{number},size={node.size}M{policy}"
        yield "-numa", f"node,nodeid={number},cpus={first}-{end - 1},memdev=ram{number}"
    for (source, node), (target, _) in permutations(enumerate(topology.nodes), 2):
        yield "-numa", f"dist,src={source},dst={target},val={node.distances[target]}"
