"""A network fault in words, for a job's events and for `net show`."""

from ..model.net.fault import NetFault
from ..model.net.units import format_delay, format_percent, format_rate
from .vm_sets import fold


def describe_fault(fault: NetFault) -> str:
    """As in `delay of 100ms from vm0 to vm[1-2]`."""
    if fault.kind == "partition":
        sides = [fold([*side]) for side in fault.sides]
        if fault.is_one_way:
            return f"one-way partition from {sides[0]} to {sides[1]}"
        return f"partition {' | '.join(sides)}"
    if fault.kind == "delay":
        amount = format_delay(fault.delay)
        if fault.jitter:
            amount += f" with jitter of {format_delay(fault.jitter)}"
    else:
        amount = format_percent(fault.percent) if fault.kind == "loss" else format_rate(fault.rate)
    receivers = f" to {fold([*fault.receivers])}" if fault.receivers else ""
    seed = "" if fault.seed is None else f", seed {fault.seed}"
    return f"{fault.kind} of {amount} from {fold([*fault.senders])}{receivers}{seed}"
