"""A short campaign. `./bootstrap campaign` runs a long one."""

import pytest

from .arena import ARENAS
from .campaign import account, rounds
from .faults import KINDS
from .plan import draw
from .works import PLAYERS_BY_WORK

SEED = 1


@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    "name", [it if it == "local" else pytest.param(it, marks=pytest.mark.slow) for it in ARENAS]
)
def test_a_round_of_faults_breaks_no_promise(name):
    (verdict,) = rounds(name, SEED, [2])
    assert not verdict.failures, account(verdict)
    assert verdict.game.faults


def test_a_seed_gives_the_same_rounds_and_a_few_deal_every_kind_of_fault_and_of_job():
    dealt = []
    for name in ARENAS:
        plans = [draw(SEED, name, number) for number in range(30)]
        assert plans == [draw(SEED, name, number) for number in range(30)]
        assert plans[0] != draw(SEED + 1, name, 0)
        assert not any(KINDS[fault.kind].strands for fault in plans[4].faults)
        dealt += plans
    assert {fault.kind for plan in dealt for fault in plan.faults} == set(KINDS)
    jobs = [job for plan in dealt for job in plan.jobs]
    assert {job.work for job in jobs} == set(PLAYERS_BY_WORK)
    assert {job.guest for job in jobs} >= {"host", "tiny", "container", "debian"}
    assert {job.source for job in jobs} == {"", "pull", "build"}
    assert {store for job in jobs for store in job.stores} == {"mount", "drive"}
