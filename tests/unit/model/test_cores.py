import pytest
from hypothesis import given, strategies as st

from vclust.model.errors import UsageError
from vclust.model.hosts.cores import (
    EXCLUSIVE,
    WAITING,
    Claim,
    Core,
    CoresTaken,
    Demand,
    candidates,
    choose,
    has_turn,
    shares,
)

# Two memory nodes of three cores, each with two threads.
MACHINE = [Core((index, index + 6), index // 3) for index in range(6)]
demands = st.builds(
    Demand,
    vm_count=st.integers(1, 2),
    each=st.integers(1, 2),
    core_set=st.none() | st.sets(st.integers(0, 5), min_size=4).map(tuple),
    exclusive=st.booleans(),
    may_wait=st.just(True),
    spread=st.booleans(),
)


@given(st.lists(demands | st.integers(0, 9), max_size=12))
def test_no_job_ever_shares_a_core_with_an_exclusive_one(events):
    claims = []
    for number, event in enumerate(events, 1):
        if isinstance(event, int):
            claims = claims[:event] + claims[event + 1 :]
            continue
        # As the registry does, show it only the kinds that it says it looks at.
        claim = choose(
            str(number), MACHINE, event, [c for c in claims if c.kind in event.considers]
        )
        if claim.kind != WAITING:
            assert set(claim.cores) <= set(event.core_set or range(6))
            assert claim.pinned or not event.must_pin
            assert not claim.pinned or len(set(claim.cores)) == event.vm_count * event.each
            for other in claims:
                if other.kind != WAITING and EXCLUSIVE in (other.kind, claim.kind):
                    assert set(other.cores).isdisjoint(claim.cores)
        waiting = Claim(str(number), WAITING, tuple(event.core_set or range(6)))
        assert has_turn(waiting, event, claims) == (claim.kind != WAITING)
        claims.append(claim)


def test_a_vm_gets_whole_cores_on_one_memory_node():
    demand = Demand(2, 2, exclusive=True)
    assert shares(MACHINE, choose("1", MACHINE, demand, []), demand) == [
        (0, 1, 6, 7),
        (3, 4, 9, 10),
    ]


def test_shared_jobs_spread_over_the_least_loaded_cores():
    first = choose("1", MACHINE, Demand(4, 1, spread=True), [])
    assert set(choose("2", MACHINE, Demand(2, 1, spread=True), [], [first]).cores) == {4, 5}


def test_an_exclusive_job_does_not_overtake_an_earlier_one():
    waiting, demand = [Claim("9", WAITING, (0, 1, 2, 3, 4, 5))], Demand(1, 1, exclusive=True)
    with pytest.raises(CoresTaken, match="because of job 9"):
        choose("10", MACHINE, demand, waiting)
    assert choose("8", MACHINE, demand, waiting).kind == EXCLUSIVE


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5))
def test_vms_of_different_sizes_get_just_their_own_cores(sizes):
    machine = [Core((n,), n // 4) for n in range(sum(sizes))]
    demand = Demand(len(sizes), tuple(sizes), exclusive=True)
    found = shares(machine, choose("1", machine, demand, []), demand)
    assert [len(cpus) for cpus in found] == sizes
    assert sorted(cpu for cpus in found for cpu in cpus) == list(range(len(machine)))
    with pytest.raises(UsageError, match=f"needs {sum(sizes)} cores"):
        candidates(machine[1:], demand)
