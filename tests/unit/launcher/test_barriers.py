import asyncio

import pytest
from hypothesis import given, strategies as st

from vclust.launcher.keys import Barriers
from vclust.model.errors import UsageError


@given(st.integers(1, 4), st.lists(st.booleans(), max_size=20))
def test_callers_pass_in_whole_groups_and_one_that_leaves_no_longer_counts(count, arrives):
    async def play():
        barriers, waiting = Barriers(), []
        for is_arrival in arrives:
            if is_arrival:
                waiting.append(asyncio.create_task(barriers.meet("b", count, None)))
            elif waiting:
                waiting.pop(0).cancel()
            for _ in range(3):
                await asyncio.sleep(0)
            if len(waiting) == count:
                assert [task.result() for task in waiting] == [count] * count
                waiting.clear()
            assert not any(task.done() for task in waiting)

    asyncio.run(play())


def test_callers_must_agree_on_the_count():
    async def play():
        barriers = Barriers()
        first = asyncio.create_task(barriers.meet("b", 3, 0.01))
        await asyncio.sleep(0)
        with pytest.raises(UsageError, match="for 3, not for 2"):
            await barriers.meet("b", 2, None)
        assert await first == 1
        assert await barriers.meet("b", 1, None) == 1

    asyncio.run(play())
