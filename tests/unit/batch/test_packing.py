"""VMs of different sizes: what Slurm is asked for, and how they then fit."""

from itertools import product

from hypothesis import given, settings, strategies as st

from vclust.batch.scheduled import packing
from vclust.batch.scheduled.packing import UNLIMITED, Size
from vclust.batch.scheduled.placement import HOST_OVERHEAD, Share, hosts_in, place, sizes_of
from vclust.batch.slurm.request import unequal
from vclust.batch.slurm.request.memory import Grant
from vclust.batch.slurm.step import dealt_counts
from vclust.model.definition import Template
from vclust.model.hosts.placement import Placement, Slot
from vclust.model.request import Request
from vclust.model.scheduler_options import Option, value_of

SIZES = st.builds(Size, st.integers(1, 5), st.sampled_from([128, 256, 700, 1024, 4096]), st.just(1))
FEW = st.lists(SIZES, min_size=1, max_size=6)
MIXES = st.lists(st.tuples(SIZES, st.integers(1, 4) | st.just(70)), min_size=2, max_size=4)


def request_for(mix):
    catalogue = [
        Template(f"t{n}", True, it.memory, 128, 64, it.cpus) for n, (it, _) in enumerate(mix)
    ]
    definition = ",".join(f"t{n}:{count}" for n, (_, count) in enumerate(mix))
    return Request(definition, catalogue=tuple(catalogue))


def ask(request, stated=(), node=(1 << 20, 1 << 30), nodes=1000, trials=None):
    """The hosts, CPUs and memory that a site of equal nodes is asked for."""

    def shape(options):
        names = ("nodes", "ntasks-per-node", "mem")
        return tuple(int(value_of(options, it).rstrip("M")) for it in names)

    def try_out(options):
        hosts, cpus, memory = shape(options)
        if trials is not None:
            trials.append(options)
        fits = hosts <= nodes and cpus <= node[0] and memory <= node[1]
        return Grant(hosts * cpus, hosts) if fits else None

    chosen = unequal.choose(request, stated, try_out, lambda _: None, sizes_memory=True)
    return chosen and shape(chosen)


def every_packing(sizes, host_count):
    return product(range(host_count), repeat=len(sizes))


@given(
    FEW,
    st.lists(
        st.tuples(st.integers(1, 9), st.integers(1, 6000), st.integers(1, 6)),
        min_size=1,
        max_size=3,
    ),
)
def test_a_few_ranks_are_packed_if_any_packing_exists(sizes, rooms):
    rooms = [Size(*it) for it in rooms]
    found = packing.pack(sizes, rooms)
    assert bool(found) == any(
        packing.holds(sizes, it, rooms) for it in every_packing(sizes, len(rooms))
    )
    for host, room in enumerate(rooms if found else ()):
        here = [size for size, it in zip(sizes, found, strict=True) if it == host]
        assert sum(it.cpus for it in here) <= room.cpus
        assert sum(it.memory for it in here) <= room.memory
        assert len(here) <= room.ranks


@settings(max_examples=50)
@given(FEW, st.integers(1, 3))
def test_for_a_few_ranks_no_packing_needs_fewer_cpus_or_less_memory(sizes, host_count):
    planned = [packing.peak(sizes, it) for it in packing.plans(sizes, host_count)]
    possible = [packing.peak(sizes, it) for it in every_packing(sizes, host_count)]
    assert min(it.cpus for it in planned) == min(it.cpus for it in possible)
    assert min(it.memory for it in planned) == min(it.memory for it in possible)


@settings(max_examples=40)
@given(MIXES, st.integers(1, 5), st.booleans(), st.data())
def test_whatever_holds_what_was_asked_for_holds_the_vms_at_their_sizes(mix, hosts, is_even, data):
    sizes = sizes_of(request := request_for(mix))
    hosts = min(hosts, len(sizes))
    most = -(-len(sizes) // hosts) if is_even else UNLIMITED
    stated = [Option("nodes", str(hosts)), *[Option("ntasks-per-node", str(most))][:is_even]]
    asked = ask(request, stated)
    assert bool(asked) == (len(set(sizes)) > 1)
    if not asked:
        return
    more = st.sampled_from([0, 0, 1, 8])
    shares = {
        f"h{n}": Share(range(asked[1] + data.draw(more)), asked[2] + 64 * data.draw(more))
        for n in range(hosts)
    }
    tasks = [asked[1]] * hosts
    placement = place(request, shares, hosts_in(request, [*shares.values()], tasks, 0, most))
    assert [(it.cpus, it.memory + 64, 1) for it in placement.slots] == sizes
    assert placement.hosts == tuple(shares)
    for host, share in shares.items():
        load = packing.total([sizes[rank] for rank in placement.ranks_on(host)])
        assert load.fits(Size(len(share.cpus), share.memory - HOST_OVERHEAD, most))


def test_one_host_is_asked_for_the_sum_and_more_only_if_need_be():
    request = request_for([(Size(4, 4096), 1), (Size(1, 256), 4)])
    assert ask(request) == (1, 8, 4160 + 4 * 320 + HOST_OVERHEAD)
    assert ask(request, node=(6, 8000)) == (2, 4, 4160 + HOST_OVERHEAD)
    assert ask(request, [Option("nodelist", "n[1-3]")])[0] == 3
    assert ask(request, node=(3, 8000)) is None


def test_a_large_cluster_takes_few_trials_and_no_spare_host():
    request, trials = request_for([(Size(5, 4096), 100), (Size(1, 256), 300)]), []
    assert ask(request, node=(8, 8000), nodes=100, trials=trials)[:2] == (100, 8)
    assert len(trials) < 30


@given(st.lists(st.sampled_from("abcd"), min_size=1, max_size=12), st.permutations("abcd"))
def test_ranks_in_any_order_keep_their_hosts_and_cores_and_the_hosts_their_order(hosts, order):
    placement = Placement((Slot("t", host, 1, 1, ()) for host in hosts), order)
    by_host = [rank for host in placement.hosts for rank in placement.ranks_on(host)]
    stored = Placement.from_runs(placement.with_cores((rank,) for rank in by_host).runs())
    assert stored.hosts == tuple(host for host in order if host in hosts)
    assert [(it.host, *it.cores) for it in stored.slots] == [*zip(hosts, range(12), strict=False)]
    counts = dealt_counts(stored)
    turns = stored.hosts * (len(counts) // stored.host_count)
    assert [host for host, count in zip(turns, counts, strict=True) for _ in range(count)] == hosts
