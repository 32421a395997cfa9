"""The queue's answers to a client, while its log is on slow storage."""

import asyncio
import json
import socket
from types import SimpleNamespace

import pytest

from vclust.model.task import UNFINISHED, Choice
from vclust.tasks.client_session import Caller


async def wait_briefly(counts):
    queue = SimpleNamespace(counts=counts, listeners=set(), sync=lambda: asyncio.sleep(0.1))
    ours, theirs = socket.socketpair()
    serving = asyncio.create_task(Caller(theirs.detach(), queue, None).serve())
    reader, writer = await asyncio.open_unix_connection(sock=ours)
    request = {"do": "wait", "choice": Choice(), "states": UNFINISHED, "seconds": 0.01}
    writer.write(json.dumps(request).encode() + b"\n")
    answer = json.loads(await reader.readline())
    writer.close()
    await serving
    return answer["done"]


@pytest.mark.parametrize(("state", "more"), [("succeeded", {}), ("running", {"is_late": True})])
def test_a_wait_is_late_only_if_a_task_has_not_ended(state, more):
    assert asyncio.run(wait_briefly({state: 1})) == {state: 1} | more
