"""The children of an asyncio process, adopted orphans included."""

import asyncio
import os
import signal
from contextlib import suppress

from .spawn import Child


class Children:
    """Reaps every child, so nothing else in the process may wait for one."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._watched: dict[int, tuple[Child, asyncio.Future[int]]] = {}
        self._loop.add_signal_handler(signal.SIGCHLD, self._reap)

    def watch(self, child: Child) -> "asyncio.Future[int]":
        """A future of a child's exit code. Call it straight after starting the child."""
        exited: asyncio.Future[int] = self._loop.create_future()
        self._watched[child.pid] = child, exited
        return exited

    def send_signal(self, child: Child, number: int) -> None:
        if child.returncode is None:  # so its pid is still its own
            os.kill(child.pid, number)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                if found[0] in self._watched:
                    child, exited = self._watched.pop(found[0])
                    child.returncode = os.waitstatus_to_exitcode(found[1])
                    exited.set_result(child.returncode)
