"""Gives up on a node agent that has been stopped.

One that has taken a command is waited for, up to the command's timeout: it may be continued.
"""

import fcntl
import socket
import termios

from ...config.settings import load_settings
from ...guest.command import TIMED_OUT, Result

SILENCE_SECONDS = 60
_LOOKS = 2  # at the first, input may have been sent that very moment


class Watchdog:
    def __init__(self, connections: list[socket.socket], timeout: float | None) -> None:
        self._doubted = set(connections)
        self._timeout = timeout
        self._looks = self._quiet_looks = 0

    @property
    def interval(self) -> float | None:
        """The seconds of silence after which to call `look`."""
        return SILENCE_SECONDS / _LOOKS if self._doubted or self._timeout else None

    def hear(self, connection: socket.socket) -> None:
        self._doubted.discard(connection)
        self._quiet_looks = 0

    def look(self, connections: list[socket.socket]) -> dict[socket.socket, Result]:
        """Return a result for each connection that is now given up."""
        self._looks += 1
        self._quiet_looks += 1
        self._doubted = set(filter(_is_unread, self._doubted))
        if self._doubted and self._looks >= _LOOKS:
            lost, self._doubted = self._doubted, set()
            reason = f"got no answer from its node agent for {SILENCE_SECONDS} s"
            return dict.fromkeys(lost, Result.lost(reason))
        beyond = (self._quiet_looks / _LOOKS - 1) * SILENCE_SECONDS
        if self._timeout and beyond > self._timeout + load_settings().grace_period:
            reason = "timed out, with no answer from its node agent"
            return dict.fromkeys(connections, Result(TIMED_OUT, 124, reason))
        return {}


def _is_unread(connection: socket.socket) -> bool:
    """Whether a local agent has left its request unread. TLS shows that a far one is there."""
    return any(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4)))
