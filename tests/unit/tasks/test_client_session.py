"""The queue's answers to a client, while its log is on slow storage."""

import asyncio
from types import SimpleNamespace

import pytest

from vclust.model.tasks.ids import Choice
from vclust.model.tasks.task import UNFINISHED
from vclust.protocol.task_calls import AwaitTasks, Tally
from vclust.tasks.client_session import ClientSession


@pytest.mark.parametrize(("state", "is_late"), [("succeeded", False), ("running", True)])
def test_a_wait_is_late_only_if_a_task_has_not_ended(state, is_late):
    queue = SimpleNamespace(counts={state: 1}, listeners=set(), sync=lambda: asyncio.sleep(0.1))
    answer = ClientSession(queue, None, None).answer(AwaitTasks(Choice(), UNFINISHED, 0.01), None)
    assert asyncio.run(answer) == Tally({state: 1}, is_late)
