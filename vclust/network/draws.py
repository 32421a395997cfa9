"""The random numbers of losses and jitters.

Each link has a sequence of its own, so its n-th frame fares the same whatever else is sent and
wherever its VMs run. The generator is SplitMix64, whose whole state is one number.
"""

from collections.abc import Iterable

from ..model.net.fault import NetFault

_MASK = (1 << 64) - 1
_STEP = 0x9E3779B97F4A7C15


class Draws:
    def __init__(self) -> None:
        self._states: dict[str, dict[tuple[int, ...], int]] = {}  # by token, and then by link

    def keep_only(self, faults: Iterable[NetFault]) -> None:
        """The sequences of all other faults begin anew."""
        self._states = {it.token: self._states.get(it.token, {}) for it in faults}

    def draw(self, fault: NetFault, link: tuple[int, ...]) -> float:
        """The fault's next number for that link, from 0 to just below 1."""
        states = self._states.setdefault(fault.token, {})
        if (state := states.get(link)) is None:
            state = fault.seed or 0
            for part in (fault.kind == "loss", *link):
                state = _mixed((state + _STEP) & _MASK) ^ part
            state = _mixed(state)
        states[link] = state = (state + _STEP) & _MASK
        return (_mixed(state) >> 11) / (1 << 53)


def _mixed(state: int) -> int:
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    state = (state ^ state >> 27) * 0x94D049BB133111EB & _MASK
    return state ^ state >> 31
