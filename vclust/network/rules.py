"""Which of the faults in force apply to a sender's card, or to a link from one rank to another."""

from collections.abc import Sequence
from typing import NamedTuple

from ..model.net.fault import NetFault


class Treatment(NamedTuple):
    """What happens to the frames on their way."""

    is_cut: bool = False
    is_severed: bool = False  # cut, and for address resolution too
    loss: NetFault | None = None
    rate: NetFault | None = None
    delay: NetFault | None = None


UNTOUCHED = Treatment()


class Rules:
    """The faults in force. Partitions add up; of each other kind, the newest on a link holds."""

    def __init__(self, faults: Sequence[NetFault]) -> None:
        self._partitions = [
            ({rank: index for index, side in enumerate(it.sides) for rank in side}, it.is_one_way)
            for it in faults
            if it.kind == "partition"
        ]
        self._others = [(it, {*it.senders}, {*it.receivers}) for it in faults if it.senders]

    def of_card(self, sender: int) -> Treatment:
        rates = [it for it, senders, _ in self._others if it.limits_card and sender in senders]
        return Treatment(rate=rates[-1]) if rates else UNTOUCHED

    def of_link(self, sender: int, receiver: int) -> Treatment:
        is_cut = False
        for sides, is_one_way in self._partitions:
            if sender in sides and receiver in sides and sides[sender] != sides[receiver]:
                if not is_one_way:
                    return Treatment(is_cut=True, is_severed=True)
                is_cut |= sides[sender] < sides[receiver]
        if is_cut:
            return Treatment(is_cut=True)
        newest = {
            it.kind: it
            for it, senders, receivers in self._others
            if sender in senders and (receiver in receivers or not receivers) and not it.limits_card
        }
        return Treatment(False, False, newest.get("loss"), newest.get("rate"), newest.get("delay"))
