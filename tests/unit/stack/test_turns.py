import asyncio

from vclust.node.stack.turns import Turns


def test_services_start_only_on_cpus_that_no_boot_needs():
    async def play():
        turns = Turns(2)
        turns.note(0, is_booting=True)
        takers = [asyncio.create_task(turns.take()) for _ in range(3)]
        await asyncio.sleep(0)
        assert [it.done() for it in takers] == [True, False, False]
        turns.note(0, is_booting=False)
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        assert all(it.done() for it in takers)

    asyncio.run(play())
