"""One signal for a child when this process ends, however it ends.

`PR_SET_PDEATHSIG` will not do for a signal that the child handles: it comes when the thread that
started the child ends, and again for each further thread of a process that is killed.
"""

import fcntl
import os
from typing import Self


class Lifeline:
    """A pipe that signals a child when its other end closes.

    Start the child within the block, with `fd`, which it must keep open; then `tie` it.
    """

    def __init__(self) -> None:
        self.fd, ours = os.pipe()
        self._ours = os.fdopen(ours, "wb", 0)
        os.register_at_fork(after_in_child=self._ours.close)  # a fork may outlive this process

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        os.close(self.fd)
        if failure:
            self.cut()

    def tie(self, pid: int, number: int) -> None:
        fcntl.fcntl(self.fd, fcntl.F_SETOWN, pid)
        fcntl.fcntl(self.fd, fcntl.F_SETSIG, number)
        fcntl.fcntl(self.fd, fcntl.F_SETFL, os.O_ASYNC)

    def cut(self) -> None:
        """Send the signal now, unless it has been sent or the child has ended."""
        self._ours.close()
