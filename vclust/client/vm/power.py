"""The power and the clocks of a job's VMs."""

from collections.abc import Sequence

from ...model.units import checked_offset
from ...protocol.vm_calls import SkewClock, SwitchPower, Verb
from ..launcher_calls import LauncherClient


class Power(LauncherClient):
    def switch(self, verb: Verb, ranks: Sequence[int]) -> None:
        """Return when it is done. VMs that are started then take commands."""
        self._ask_showing(SwitchPower([*ranks], verb))

    def skew_clock(self, ranks: Sequence[int], offset: float) -> None:
        self._ask_showing(SkewClock([*ranks], checked_offset(offset)))
