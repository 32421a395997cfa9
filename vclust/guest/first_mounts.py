"""Whether tiny still has only the mounts of its init. All its files are then in its memory."""

import os
import select

IS_INIT = os.getpid() == 1  # the agent is
_changes = select.poll()
_are_all = IS_INIT
if IS_INIT:
    _changes.register(os.open("/proc/self/mounts", os.O_RDONLY), select.POLLPRI)


def are_all() -> bool:
    global _are_all
    _are_all = _are_all and not _changes.poll(0)  # which tells of a change only once
    return _are_all
