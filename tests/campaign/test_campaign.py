"""A short campaign. `./bootstrap campaign` runs a long one."""

from types import SimpleNamespace

import pytest

from .arena import ARENAS
from .campaign import account, rounds
from .faults import KINDS
from .plan import draw

SEED = 1


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "name",
    [
        "local",
        pytest.param("local-site", marks=pytest.mark.slow),
        pytest.param("slurm", marks=pytest.mark.slow),
        "slurm-site",
    ],
)
def test_a_round_of_faults_breaks_no_promise(name):
    (verdict,) = rounds(name, SEED, [1])
    assert not verdict.failures, account(verdict)
    assert verdict.game.faults


def test_a_seed_gives_the_same_rounds_and_a_few_deal_every_kind_of_fault():
    dealt = set()
    for name in ARENAS:
        arena = SimpleNamespace(name=name, is_slurm="slurm" in name, nodes=["a", "b", "c"])
        plans = [draw(SEED, arena, number) for number in range(4)]
        assert plans == [draw(SEED, arena, number) for number in range(4)]
        assert plans[0] != draw(SEED + 1, arena, 0)
        assert not any(KINDS[fault.kind].strands for fault in draw(SEED, arena, 4).faults)
        dealt |= {fault.kind for plan in plans for fault in plan.faults}
    assert dealt == set(KINDS)
