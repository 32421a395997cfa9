"""Whether tiny still has only the mounts of its init. No use of a program or a file hangs then."""

import os
import select


class FirstMounts:
    def __init__(self, is_init: bool) -> None:
        self._changes = select.poll()
        self._are_all = is_init
        if self._are_all:
            self._changes.register(os.open("/proc/self/mounts", os.O_RDONLY), select.POLLPRI)

    def are_all(self) -> bool:
        self._are_all = self._are_all and not self._changes.poll(0)
        return self._are_all
