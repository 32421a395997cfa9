import pytest
from hypothesis import given, strategies as st

from vclust.model import lifecycle
from vclust.model.lifecycle import Lifecycle
from vclust.model.placement import Placement, Run, Slot
from vclust.model.states import State, VmState
from vclust.system.codec import decode, encode

slots = st.lists(
    st.builds(
        Slot, st.just("tiny"), st.sampled_from("cab"), st.just(1), st.just(256), st.just((0,))
    ),
    min_size=1,
)


def test_a_placement_answers_for_each_rank():
    placement = Placement(Slot("tiny", host, 1, 256, (0,)) for host in "bbaac")
    assert (placement.vm_count, placement.host_count, placement.hosts) == (5, 3, ("b", "a", "c"))
    assert [placement.host_index(rank) for rank in range(5)] == [0, 0, 1, 1, 2]
    assert [placement.index_on_host(rank) for rank in range(5)] == [0, 1, 0, 1, 0]
    assert list(placement.ranks_on("a")) == [2, 3]


@given(slots)
def test_a_placement_is_consistent_and_survives_storage(given_slots):
    placement = Placement.from_runs(decode(encode(Placement(given_slots).runs()), list[Run]))
    assert list(placement.slots) == given_slots
    for rank in range(placement.vm_count):
        host = placement.hosts[placement.host_index(rank)]
        assert placement.ranks_on(host)[placement.index_on_host(rank)] == rank


endings = [
    lifecycle.CANCELLED,
    lifecycle.TIMED_OUT,
    lifecycle.signalled(2),
    lifecycle.failed("x"),
]
events = st.lists(
    st.tuples(st.just("vm_changed"), st.integers(0, 1), st.sampled_from(VmState))
    | st.tuples(st.just("end"), st.sampled_from(endings))
    | st.tuples(st.just("command_ended"), st.sampled_from([0, 3]))
)


@given(events)
def test_a_job_only_moves_forward_and_the_first_cause_of_its_end_stands(sequence):
    life, order = Lifecycle(2, 1), [State.STARTING, State.RUNNING, State.ENDING]
    for name, *arguments in sequence:
        state, ending, ready = life.state, life.ending, life.ready
        getattr(life, name)(*arguments)
        assert order.index(life.state) >= order.index(state)
        assert ending in (None, life.ending)
        assert life.ready >= ready
    gone = {event[1] for event in sequence if event[2:] in ((VmState.OFF,), (VmState.FAILED,))}
    assert life.ending or len(gone) < 2
    if life.ending:
        state, status, _ = life.result()
        assert state.ended
        assert (state is State.COMPLETED) == (status == 0)


@pytest.mark.parametrize(
    ("changes", "result"),
    [
        ("0running 1off", (State.FAILED, 125)),
        ("0running 1running 1off 0off", (State.COMPLETED, 0)),
        ("0running 1running 1failed 0off", (State.FAILED, 125)),
        ("0running 1running 1failed 0booting", None),
    ],
)
def test_vms_end_a_job_by_not_starting_or_by_all_being_gone(changes, result):
    life = Lifecycle(2, 0)
    for change in changes.split():
        life.vm_changed(int(change[0]), VmState(change[1:]))
    assert (life.ending and life.result()[:2]) == result
