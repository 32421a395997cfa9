"""Finds and signals the agent's descendants: its children, or all that one command has started."""

import os
from contextlib import suppress

from ..command import MARK
from ..files import read
from ..kernel import pids, stat_of
from . import cgroups


def has_child(kind: int = os.P_ALL, number: int = 0) -> bool:
    """Whether a child is running or unreaped. The arguments are those of `waitid`."""
    try:
        os.waitid(kind, number, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def signal_children(number: int) -> None:
    """Signal the agent's children and their groups. An unreaped child's id is never reused.

    The rest become children as their parents die. One that has just been forked is still in the
    agent's own group.
    """
    groups = {pid: os.getpgid(pid) for pid in pids() if has_child(os.P_PID, pid)}
    for target in {pid if group == os.getpgrp() else -group for pid, group in groups.items()}:
        with suppress(OSError):
            os.kill(target, number)


class ProcessTree:
    """All processes that one command has started.

    Without a cgroup, those are the agent's descendants that are in the command's session or carry
    its mark, and theirs.
    """

    def __init__(self, leader: int, mark: str, cgroup: str) -> None:
        self._leader = str(leader)
        self._mark = f"{MARK}={mark}"
        self._cgroup = cgroup
        self._known: dict[int, list[str]] = {}  # with the time of each one's start

    def find(self) -> list[int]:
        found = cgroups.members(self._cgroup) if self._cgroup else self._search()
        self._known = {pid: started for pid in found if (started := stat_of(pid)[19:20])}
        return list(self._known)

    def send_signals(self, *numbers: int) -> None:
        for pid in self.find():
            for number in numbers:
                with suppress(OSError):
                    if stat_of(pid)[19:20] == self._known[pid]:
                        os.kill(pid, number)

    def _search(self) -> list[int]:
        stats = {pid: stat_of(pid) for pid in pids()}
        children: dict[int, list[int]] = {}
        for pid, fields in stats.items():
            if fields:
                children.setdefault(int(fields[1]), []).append(pid)
        family = [(os.getpid(), False)]
        for parent, is_ours in family:
            family += (
                (pid, is_ours or self._belongs(pid, stats[pid])) for pid in children.pop(parent, ())
            )
        return [pid for pid, is_ours in family if is_ours]

    def _belongs(self, pid: int, fields: list[str]) -> bool:
        if fields[3] == self._leader or self._known.get(pid) == fields[19:20]:
            return True
        with suppress(OSError):
            return self._mark in read(f"/proc/{pid}/environ").split("\0")
        return False
