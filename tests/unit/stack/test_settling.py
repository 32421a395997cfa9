"""When a service without a healthcheck is past its start."""

import asyncio
import subprocess
import sys

import psutil

from vclust.node.stack import settling


def test_time_without_a_cpu_does_not_count_as_computing(monkeypatch):
    monkeypatch.setattr(settling, "_BUSY_SECONDS", 0.1)

    async def watch(process):
        process.suspend()
        waiting = asyncio.create_task(settling.await_idle(process.pid))
        assert not (await asyncio.wait([waiting], timeout=0.5))[0]
        process.resume()
        await waiting

    monkeypatch.setattr(settling, "_MOST_SECONDS", 600)
    with subprocess.Popen([sys.executable, "-c", "for _ in range(10**10): pass"]) as busy:
        try:
            asyncio.run(watch(psutil.Process(busy.pid)))
            assert busy.poll() is None
        finally:
            busy.kill()
