"""Finding and ending processes that are not our children, without trusting a pid alone."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from .handles import Handle

if TYPE_CHECKING:
    from psutil import Process

# Whatever has this in its environment belongs to that cluster, and ends with it.
CLUSTER_MARK = "VCLUST_CLUSTER"
# The same for the command of an `alloc`, unless it has left the launcher's session, as tmux does.
SESSION_MARK = "VCLUST_ALLOCATION"
_KILL_SECONDS = 10
T = TypeVar("T")


def unmarked_environment() -> dict[str, str]:
    """The environment for a child that must outlive the job that this process runs in."""
    return {k: v for k, v in os.environ.items() if k not in (CLUSTER_MARK, SESSION_MARK)}


def _scan(read: "Callable[[Process], T]") -> list[tuple["Process", T]]:
    """Read something of each of this user's other processes, unless it goes or refuses."""
    import psutil

    found = []
    for pid in set(psutil.pids()) - {os.getpid()}:
        with suppress(psutil.Error, OSError):
            if os.stat(f"/proc/{pid}").st_uid == os.getuid():  # far quicker than psutil's uids()
                found.append((process := psutil.Process(pid), read(process)))
    return found


def _handles(processes: list["Process"]) -> set[Handle]:
    """Handles on those that still run, and so have not left their pid to another."""
    return {handle for it in processes if (handle := Handle.of(it.pid)) and it.is_running()}


def marked(cluster: str, session: int, in_session_only: bool = False) -> set[Handle]:
    """The processes that carry the mark of a cluster whose launcher ran in `session`."""

    def is_marked(process: "Process") -> bool:
        marks = list(map(process.environ().get, (CLUSTER_MARK, SESSION_MARK)))
        is_marked_anywhere = marks[0] == cluster and not in_session_only
        return is_marked_anywhere or (cluster in marks and os.getsid(process.pid) == session)

    return _handles([process for process, has_mark in _scan(is_marked) if has_mark])


def family(root: Handle, own_session_only: bool) -> set[Handle]:
    """A process and its descendants."""

    def parent_of(process: "Process") -> int | None:
        has_left = own_session_only and os.getsid(process.pid) != os.getsid(root.pid)
        return None if has_left else process.ppid()

    if not root.alive:
        return set()
    children: dict[int | None, list[Process]] = {}
    for process, parent in _scan(parent_of):
        children.setdefault(parent, []).append(process)
    members = children.pop(root.pid, [])
    for member in members:
        members += children.pop(member.pid, [])
    return {root} | _handles(members) if root.alive else set()


def session_members() -> set[Handle]:
    """The other processes of this session, except any shell that a scheduler runs this one in."""
    import psutil

    own, ancestors = os.getsid(0), [os.getppid()]
    with suppress(psutil.Error, OSError):
        while ancestors[-1] and os.getsid(ancestors[-1]) == own:
            ancestors.append(psutil.Process(ancestors[-1]).ppid())
    sessions = _scan(lambda process: os.getsid(process.pid))
    return _handles([it for it, session in sessions if session == own and it.pid not in ancestors])


def descendants() -> set[Handle]:
    try:  # this reaps nothing, and saves a scan if there is no child
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return set()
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
