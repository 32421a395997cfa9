"""A guest's topology, for hosts of random shapes, and QEMU's own reading of its arguments."""

import json
import random
import subprocess
from itertools import chain, combinations

import pytest
from msgspec.structs import replace

from tests.support.specs import tiny_spec
from vclust.model.request import Mount
from vclust.node.vm.cpu_binding import CpuBinding
from vclust.system.machine import numa, topology
from vclust.vm import huge_pages
from vclust.vm.qemu.binary import Qemu
from vclust.vm.qemu.sizing import cpu_arguments, memory_arguments
from vclust.vm.spec import QemuChoices, Size
from vclust.vm.topology import HostMemory, Place, Socket, mirrored

TINY = tiny_spec("kernel", "initramfs")
NO_BINDING = Qemu("/bin/false", "7.2", "q35", "kvm", False, False)


def host_memory(*sizes):
    nodes = range(len(sizes))
    distances = {a: {b: 10 + 11 * abs(a - b) for b in nodes} for a in nodes}
    return HostMemory(dict(enumerate(sizes)), distances)


def random_grant(rng, cores=(1, 2, 3, 6)):
    """Some threads of a host of up to four nodes, with one or two of those in a socket."""
    nodes, each, cores, threads = (rng.choice(it) for it in ((1, 2, 4), (1, 2), cores, (1, 2)))
    machine = [
        Place(node, node // each, node * cores + core, (thread,))
        for node in range(nodes)
        for core in range(cores)
        for thread in range(threads)
    ]
    count = min(rng.choice((len(machine), rng.randint(1, len(machine)))), 255)
    return sorted(rng.sample(machine, count)), host_memory(*[1 << 20] * nodes)


@pytest.mark.parametrize("is_emulated", [False, True])
def test_a_guest_is_never_told_of_sharing_that_its_host_lacks(is_emulated):
    rng = random.Random(1)
    for _ in range(150):
        places, host = random_grant(rng, (1, 2, 3, 6, 36, 64))
        found = mirrored(places, memory := rng.randrange(16384, 99999), host)
        found = found.for_emulation() if is_emulated else found
        pairs = list(zip(found.cpus, places, strict=True))
        is_exact = not is_emulated and len(places) <= 64
        for (a, at), (b, to) in combinations(rng.sample(pairs, min(len(pairs), 24)), 2):
            seen = a.socket == b.socket, a[:2] == b[:2]
            real = at[:2] == to[:2], at.core == to.core
            assert seen == real if is_exact else seen[0] <= real[0] and seen[1] <= real[1]
        assert found.apic_id(found.last_possible) < 255
        assert not is_emulated or found.apic_id(found.cpus[-1]) < len(places)
        if len({it.node for it in places}) > 1:
            assert sum(it.size for it in found.nodes) == memory
            assert not any(it.size % 2 for it in found.nodes[:-1])
            homes = [found.nodes[found.sockets[cpu.socket].node].host_node for cpu, _ in pairs]
            assert homes == [it.node for it in places]


@pytest.mark.parametrize(
    ("memory", "room", "sizes"),
    [(4096, 8192, [3072, 1024]), (4096, 2048, [818, 3278]), (100, 8192, [])],
)
def test_memory_goes_by_cpus_unless_a_node_is_too_small(memory, room, sizes):
    places = [Place(core // 3, core // 3, core, (core,)) for core in range(4)]
    found = mirrored(places, memory, host_memory(room, 8192))
    assert [node.size for node in found.nodes] == sizes
    assert [socket.node for socket in found.sockets] == [0, len(sizes) // 2]


@pytest.mark.parametrize(("count", "cores", "sockets"), [(130, 64, 65), (192, 48, 2)])
def test_absent_cpus_count_against_qemus_limit(count, cores, sockets):
    places = [Place(0, it // 2 // cores, it // 2, (it,)) for it in range(count)]
    found = mirrored(places, 4096, host_memory(8192))
    assert (len(found.sockets), found.most_threads, len(found.cpus)) == (sockets, 2, count)


@pytest.mark.parametrize("seed", range(8))
def test_qemu_puts_each_cpu_where_the_topology_has_it(seed):
    places, host = random_grant(random.Random(seed))
    found = mirrored(places, 2048, host)
    found = replace(found, nodes=tuple(replace(it, host_node=None) for it in found.nodes))
    spec = replace(TINY, size=Size(len(places), 2048, topology=found))
    argv = ["qemu-system-x86_64", "-nodefaults", "-S", "-display", "none", "-qmp", "stdio"]
    argv += chain(("-M", "q35"), *cpu_arguments(spec, True), *memory_arguments(spec, ""))
    asked = "".join(json.dumps({"execute": it}) for it in ("qmp_capabilities", "query-cpus-fast"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(argv, text=True, **pipes) as qemu:
        print(asked, file=qemu.stdin, flush=True)
        lines = [qemu.stdout.readline() for _ in range(3)]
        qemu.kill()
    cpus = sorted(json.loads(lines[2])["return"], key=lambda it: it["cpu-index"])
    names = "socket-id", "core-id", "thread-id", "node-id"
    assert [[it["props"].get(name, 0) for name in names] for it in cpus] == [
        [*cpu, found.sockets[cpu.socket].node] for cpu in found.cpus
    ]


@pytest.fixture
def odd_host(tmp_path, monkeypatch):
    """Three nodes of one core. Threads are numbered as Intel's are, and node 1 has no memory."""
    files = {"node/online": "0-2", "node/has_memory": "0,2"}
    for node, distances in enumerate(("10 32 32", "32 10 12", "32 12 10")):
        cpus = f"{node},{node + 3}"
        files |= {
            f"node/node{node}/cpulist": cpus,
            f"node/node{node}/distance": distances,
            f"node/node{node}/meminfo": f"Node {node} MemTotal: 4194304 kB",
        }
        for cpu in (node, node + 3):
            files[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = cpus
            files[f"cpu/cpu{cpu}/topology/physical_package_id"] = str(min(node, 1))
    for name, text in (files | {"status": "Mems_allowed:\t00000000,00000007"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    for module in (numa, topology):
        monkeypatch.setattr(module, "_SYSTEM", tmp_path)
    monkeypatch.setattr(numa, "_STATUS", tmp_path / "status")


def shaped(cpus, **choices):
    spec = replace(TINY, size=Size(cpus, 600), qemu=QemuChoices(**choices))
    return CpuBinding(spec.size, range(6), True).shaped(spec, NO_BINDING).size.topology


def test_a_node_without_memory_joins_the_nearest_and_a_qemu_may_lack_binding(odd_host):
    found = shaped(6)
    assert found.sockets == (Socket((2,), 0), Socket((2, 2), 1))
    assert [(it.size, it.distances, it.host_node) for it in found.nodes] == [
        (200, (10, 32), None),
        (400, (32, 10), None),
    ]
    assert shaped(3).sockets == (Socket((1,), 0), Socket((1, 1), 1))
    assert shaped(7) is None


def test_a_vm_that_kvm_has_shaped_loses_its_gaps_only_on_a_host_that_emulates(odd_host):
    spec = replace(TINY, size=Size(3, 600, topology=shaped(3)))
    binding = CpuBinding(spec.size, range(6), True)
    assert binding.placed(spec, NO_BINDING) == spec
    found = binding.placed(spec, replace(NO_BINDING, accelerator="tcg")).size.topology
    assert found.sockets == (Socket((1,), 0), Socket((1,), 1), Socket((1,), 1))


def test_a_vm_that_is_not_pinned_prefers_the_one_node_of_its_cpus(odd_host):
    assert CpuBinding(TINY.size, (1, 2), False).preferred_nodes(TINY) == {2}
    assert CpuBinding(TINY.size, range(6), False).preferred_nodes(TINY) == set()


def test_a_templates_own_cpus_and_memory_are_left_alone(odd_host):
    for arguments in ("-smp 6", "--numa node", "-m 1G", "-cpu host", "-machine smp.cores=2"):
        assert shaped(6, custom_args=tuple(arguments.split())) is None
    assert shaped(6, machine="microvm") is shaped(6, machine="q35,smp.sockets=2") is None
    assert shaped(6, machine="pc-q35-7.2,smm=on", custom_args=("-name", "m")) == shaped(6)


@pytest.mark.parametrize("setting", ["[always] madvise never", "always madvise [never]"])
def test_a_large_vm_maps_no_file_where_that_would_cost_it_huge_pages(
    setting, tmp_path, monkeypatch
):
    (tmp_path / "enabled").write_text(setting)
    monkeypatch.setattr(numa, "_HUGE_PAGES", tmp_path / "enabled")
    large = replace(TINY, size=Size(1, 4096))
    sharing = tiny_spec("", "", (Mount("/a", "/a", True),)).with_share_kind("virtiofs")
    assert huge_pages.prefers_quick_start(large) == ("[never]" in setting)
    assert huge_pages.prefers_quick_start(replace(large, size=Size(1, 4095)))
    assert huge_pages.prefers_quick_start(replace(large, insists_on_warm=True))
    assert huge_pages.prefers_quick_start(replace(sharing, size=large.size))
