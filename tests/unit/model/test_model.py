import errno

import pytest
from hypothesis import given, strategies as st

from vclust.model import lifecycle
from vclust.model.errors import Cause, UsageError, VclustError
from vclust.model.hosts.placement import Placement, Run, Slot
from vclust.model.lifecycle import Lifecycle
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
    lifecycle.failed("x", Cause.OTHER),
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
    last = {event[1]: event[2] for event in sequence if event[0] == "vm_changed"}
    assert life.ending or sum(it in (VmState.OFF, VmState.FAILED) for it in last.values()) < 2
    if life.ending:
        state, status, _ = life.result()
        assert state.ended
        assert (state is State.COMPLETED) == (status == 0)


@given(st.lists(st.tuples(st.integers(0, 1), st.sampled_from(VmState), st.booleans())))
def test_no_vm_ends_a_job_on_purpose_by_going_back_or_while_there_is_a_snapshot(changes):
    for has_snapshot in (False, True):
        life = Lifecycle(2, 0)
        for rank in range(2):
            life.vm_changed(rank, VmState.RUNNING)
        life.note_snapshots(has_snapshot)
        for rank, state, is_earlier in changes:
            ending = life.ending
            life.vm_changed(rank, state, "", is_earlier)
            if has_snapshot or is_earlier or state not in (VmState.OFF, VmState.FAILED):
                assert life.ending == ending


@pytest.mark.parametrize(
    ("changes", "result"),
    [
        ("0running 1off", (State.FAILED, 125)),
        ("0running 1running 1off 0off", (State.COMPLETED, 0)),
        ("0running 1running 1failed 0off", (State.FAILED, 125)),
        ("0running 1running 1failed 0booting", None),
        ("0running 1running 1killed 0shut-down", None),
        ("0running 1running 1killed 0off", None),
        ("0running 1running 1off 1booting 0off", None),
        ("0running 1running 1failed 1booting 1running 1off 0off", (State.COMPLETED, 0)),
    ],
)
def test_vms_end_a_job_by_not_starting_or_by_all_being_gone(changes, result):
    life = Lifecycle(2, 0)
    for change in changes.split():
        life.vm_changed(int(change[0]), VmState(change[1:]))
    assert (life.ending and life.result()[:2]) == result


def test_an_error_that_is_raised_in_the_place_of_another_has_its_cause():
    def cause_after(first, **own):
        with pytest.raises(VclustError) as caught:
            try:
                raise first
            except Exception:
                raise UsageError("it failed.", **own) from None
        return caught.value.cause

    assert cause_after(OSError(errno.EDQUOT, "")) is Cause.NO_SPACE
    assert cause_after(VclustError(cause=Cause.ETCD)) is Cause.ETCD
    assert cause_after(VclustError(cause=Cause.ETCD), cause=Cause.HELPER) is Cause.HELPER
    assert cause_after(ValueError()) is cause_after(FileNotFoundError()) is Cause.OTHER
