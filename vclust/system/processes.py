"""Finding and ending processes that are not our children, without trusting a pid alone."""

import os
import select
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from .debug_log import ignored

# Whatever has this in its environment belongs to that cluster, and ends with it.
CLUSTER_MARK = "VCLUST_CLUSTER"
# The same for the command of an `alloc`, unless it has left the launcher's session, as tmux does.
SESSION_MARK = "VCLUST_ALLOCATION"
_KILL_SECONDS = 10


def unmarked_environment() -> dict[str, str]:
    """For a process that does not belong to the job that this one runs in."""
    return {k: v for k, v in os.environ.items() if k not in (CLUSTER_MARK, SESSION_MARK)}


def _stat(pid: int) -> list[bytes] | None:
    """The fields of a living process, from its state on."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return None
    # A zombie whose other threads are still exiting has not let go of its memory yet.
    return fields if fields and (fields[0] not in b"ZX" or int(fields[17]) > 1) else None


class Handle(NamedTuple):
    pid: int
    start_time: int

    @classmethod
    def of(cls, pid: int) -> "Handle | None":
        fields = _stat(pid)
        return cls(pid, int(fields[19])) if fields else None

    @property
    def alive(self) -> bool:
        return self.of(self.pid) == self

    def _pidfd(self) -> int | None:
        try:
            return os.pidfd_open(self.pid)
        except (OSError, AttributeError):  # it is gone, or the kernel is older than 5.3
            return None

    def send_signal(self, number: int) -> None:
        fd = self._pidfd()
        with suppress(ProcessLookupError, PermissionError):
            if self.alive and fd is not None:
                signal.pidfd_send_signal(fd, number)
            elif self.alive:
                os.kill(self.pid, number)
        if fd is not None:
            os.close(fd)

    def wait(self, deadline: float) -> None:
        poll, fd = select.poll(), self._pidfd()
        if fd is not None:
            poll.register(fd)
        while self.alive and (left := deadline - time.monotonic()) > 0:
            poll.poll(1000 * left if fd is not None else 20)  # an old kernel has no event for it
        if fd is not None:
            os.close(fd)


def _own_pids() -> Iterator[int]:
    uid, own = os.getuid(), os.getpid()
    for entry in os.scandir("/proc"):
        with ignored(OSError):
            if entry.name.isdigit() and entry.stat().st_uid == uid and int(entry.name) != own:
                yield int(entry.name)


def marked(cluster: str, session: int, in_session_only: bool = False) -> set[Handle]:
    """The processes of a cluster whose launcher ran in `session`."""
    always, in_session = (f"{mark}={cluster}".encode() for mark in (CLUSTER_MARK, SESSION_MARK))
    found = set()
    for pid in _own_pids():
        with ignored(OSError):
            # The file stays tied to its process, so the handle cannot be that of a successor.
            with open(f"/proc/{pid}/environ", "rb") as file:
                handle, env = Handle.of(pid), file.read().split(b"\0")
            if handle and (always in env or in_session in env):
                anywhere = always in env and not in_session_only
                if anywhere or os.getsid(pid) == session:
                    found.add(handle)
    return found


def family(root: Handle, own_session_only: bool) -> set[Handle]:
    """A process and its descendants."""
    top = _stat(root.pid)
    if not top or not root.alive:
        return set()
    children: dict[int, list[Handle]] = {}
    for pid in _own_pids():
        if (fields := _stat(pid)) and (fields[3] == top[3] or not own_session_only):
            children.setdefault(int(fields[1]), []).append(Handle(pid, int(fields[19])))
    members = [root]
    for member in members:
        members += children.pop(member.pid, [])
    return set(members)


def session_members() -> set[Handle]:
    """The others in this process's session, but for any shell that a scheduler runs it in."""
    own, ancestors = str(os.getsid(0)).encode(), [os.getppid()]
    while (parent := _stat(ancestors[-1])) and parent[3] == own:
        ancestors.append(int(parent[1]))
    found = ((pid, _stat(pid)) for pid in _own_pids() if pid not in ancestors)
    return {Handle(pid, int(fields[19])) for pid, fields in found if fields and fields[3] == own}


def descendants() -> set[Handle]:
    own = Handle.of(os.getpid())
    assert own
    return family(own, own_session_only=False) - {own}


def terminate(find: Callable[[], set[Handle]], grace: float) -> None:
    """TERM what `find` returns, and KILL what is left of it, or new, after the grace period."""
    targets = find()
    deadline = time.monotonic() + grace
    for target in sorted(targets, key=lambda handle: (handle.start_time, handle.pid)):
        target.send_signal(signal.SIGTERM)
        target.send_signal(signal.SIGCONT)
    while targets and time.monotonic() < deadline:
        for target in targets:
            target.wait(deadline)
        targets = {target for target in targets if target.alive} | find()  # what their traps start
    deadline = time.monotonic() + _KILL_SECONDS
    while targets and time.monotonic() < deadline:
        targets = {target for target in targets if target.alive} | find()
        for target in targets:
            target.send_signal(signal.SIGKILL)
        for target in targets:
            target.wait(deadline)
