"""For any node shape, partition limit and mix of templates, what Slurm grants holds the VMs."""

import json
import random
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.lab.fixtures import lab_with
from tests.support.lab.profiles import Setting
from vclust.batch.scheduled.placement import HOST_OVERHEAD
from vclust.batch.slurm.host_lists import parse_hosts
from vclust.model.units import parse_numbers

NODES = "abcd"
OVERHEAD = 64


class Node(NamedTuple):
    sockets: int
    cores: int
    threads: int
    memory: int

    @property
    def cpus(self):
        return self.sockets * self.cores * self.threads


class Partition(NamedTuple):
    nodes: list
    is_exclusive: bool
    limit: str


def random_site(seed):
    pick = random.Random(seed)
    shapes = [
        Node(*map(pick.choice, ((1, 2), (2, 3, 4, 8), (1, 2, 2, 4), (2000, 4096, 8192, 30000))))
        for _ in NODES
    ]
    nodes = dict(zip(NODES, [shapes[0], *shapes[:-1]], strict=True))  # two are alike
    limits = ("", "MaxMemPerCPU=500", "MaxMemPerCPU=1000", "MaxMemPerNode=3000", "")
    partitions = [
        Partition(sorted(pick.sample(NODES, pick.randint(1, 4))), is_exclusive, limit)
        for limit in limits
        for is_exclusive in (False, True)
    ]

    def configure(lab):
        text = lab.read(path := lab.slurm_dir / "slurm.conf")
        for name, it in nodes.items():
            shape = f"Sockets={it.sockets} CoresPerSocket={it.cores} ThreadsPerCore={it.threads}"
            text = re.sub(f"(host-{name}) .*", rf"\1 {shape} RealMemory={it.memory}", text)
        for number, it in enumerate(partitions):
            sharing = "OverSubscribe=EXCLUSIVE" if it.is_exclusive else ""
            text += f"PartitionName=p{number} Nodes={','.join(it.nodes)} {sharing} {it.limit}\n"
        lab.put(path, text)

    return nodes, partitions, Setting("random", "EnforcePartLimits=ALL", prepare=configure)


def fits_plainly(ranks, nodes, partition, hosts):
    """Whether an even spread of the largest rank fits within every limit, with room to spare."""
    cpus, memory = max(it[0] for it in ranks), max(it[1] for it in ranks) + OVERHEAD
    name, _, limit = partition.limit.partition("=")

    def holds(node, count):
        needed = count * memory + HOST_OVERHEAD
        # Slurm rounds up the CPUs that it adds for memory, for each task.
        added = count * -(-needed // count // int(limit)) + count if name == "MaxMemPerCPU" else 0
        most = min(node.memory, int(limit)) if name == "MaxMemPerNode" else node.memory
        return max(count * cpus, added) <= node.cpus and needed <= most

    return any(
        sum(holds(nodes[it], -(-len(ranks) // count)) for it in partition.nodes) >= count
        for count in ([hosts] if hosts else range(1, min(len(ranks), len(NODES)) + 1))
    )


def granted(lab, job):
    """Each host's CPUs and memory, as root sees them."""
    text = lab.as_root(f"scontrol --details show job {job}")
    lines = re.findall(r"Nodes=(\S+) CPU_IDs=(\S+) Mem=(\d+)", text)
    return {
        host: (len(parse_numbers(cpus, 1000)), int(memory))
        for hosts, cpus, memory in lines
        for host in parse_hosts(hosts)
    }


def random_request(pick, partitions):
    sizes = (128, 256, 700, 1500, 2500, 5120)
    mix = [
        ((pick.choice((1, 1, 2, 3, 4)), pick.choice(sizes)), pick.randint(1, 4))
        for _ in range(pick.choice((1, 1, 2, 3)))
    ]
    return pick.randrange(len(partitions)), mix, pick.choice((0, 0, 1, 2)), pick.random() < 0.25


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("seed", "examples", "profile"),
    [
        (1, 25, []),
        *(
            pytest.param(n, 100, ["private-data"][: n % 2], marks=pytest.mark.slow)
            for n in (2, 3, 4)
        ),
    ],
)
def test_what_slurm_grants_holds_the_vms_as_placed(seed, examples, profile):
    nodes, partitions, setting = random_site(seed)
    outcomes = Counter()
    with lab_with(setting, *profile, nodes=NODES) as lab:
        lab.write("allocator.py", Path(__file__).with_name("allocator.py").read_text())
        allocator = lab.start("exec /opt/vclust/bin/python -u allocator.py")

        def check(partition, mix, hosts, is_exclusive):
            ranks = [template for template, count in mix for _ in range(count)]
            hosts = min(hosts, len(ranks))
            options = [f"-pp{partition}", *([f"-N{hosts}"] if hosts else [])]
            order = {"mix": mix, "options": options, "exclusive": is_exclusive}
            print(json.dumps(order), file=allocator.stdin, flush=True)
            answer = json.loads(allocator.stdout.readline() or allocator.stderr.read())
            outcomes[next(iter(answer))] += 1
            if "refused" in answer:
                assert not fits_plainly(ranks, nodes, partitions[partition], hosts), (order, answer)
                return
            assert [(cpus, memory) for _, cpus, memory in answer.get("slots", ())] == ranks, answer
            for host, (cpus, memory) in granted(lab, answer["job"]).items():
                here = [slot for slot in answer["slots"] if slot[0] == host]
                assert sum(slot[1] for slot in here) <= cpus, answer
                assert sum(slot[2] + OVERHEAD for slot in here) + HOST_OVERHEAD <= memory, answer

        try:
            pick = random.Random(seed)
            for _ in range(examples):
                check(*random_request(pick, partitions))
        finally:
            lab.finish(allocator)
    assert outcomes["slots"] > examples / 8, outcomes
