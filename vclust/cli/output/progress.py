"""The text that shows how far long work has come, and how fast it goes."""

from collections import deque

from ...model.measure import Measure, Unit
from ...model.text import printable
from ...model.units import format_duration
from .widths import clipped, shortened, width_of

FRAME_SECONDS = 0.25
_SPINNER = "|/-\\"
_BYTES_WINDOW_SECONDS = 20
_STALL_SECONDS = 1  # after which no news means that nothing has been done
_LEAST_SECONDS = 0.2  # for a rate
_BAR, _LEAST_BAR, _LEAST_WHAT, _LEAST_DETAIL = 20, 5, 10, 8  # columns
_RUNNER = "<=>"  # goes to and fro in the bar of work whose total is not known


class Pace:
    """One piece of work, and the history from which its rate follows.

    That of bytes is over the last seconds. Tasks and steps end in bursts, so theirs is over all
    the time that they have been watched.
    """

    def __init__(self, measure: Measure, now: float) -> None:
        self.measure, self._noted_at = measure, now
        self._samples = deque([(now, measure.done)])

    def note(self, measure: Measure, now: float) -> None:
        self.measure, self._noted_at, samples = measure, now, self._samples
        if measure.done < samples[0][1]:  # it has begun again
            samples.clear()
        if not samples or (measure.unit is Unit.BYTES and now >= samples[-1][0] + 1):
            samples.append((now, measure.done))

    def rate(self, now: float) -> float | None:
        """Units a second."""
        if now < self._noted_at + _STALL_SECONDS:
            now = self._noted_at
        while len(self._samples) > 1 and self._samples[1][0] <= now - _BYTES_WINDOW_SECONDS:
            self._samples.popleft()
        then, done = self._samples[0]
        return (
            max(self.measure.done - done, 0) / (now - then)
            if now - then >= _LEAST_SECONDS
            else None
        )

    def figures(self, now: float) -> list[str]:
        """The amount, and then the rate and the time left, as far as they are known."""
        measure, rate = self.measure, self.rate(now)
        found = [measure.amount]
        if rate or (rate == 0 and measure.unit is Unit.BYTES):
            found.append(_format_rate(rate, measure.unit))
        left = (measure.total or 0) - measure.done
        if rate and left > 0 and measure.unit is not Unit.STEPS:  # no two steps are alike
            found.append(f"{format_duration(left / rate + 0.999)} left")
        return found


def plain_line(pace: Pace, now: float) -> str:
    what, detail = pace.measure.what, pace.measure.detail
    return printable(f"{what}: {', '.join(pace.figures(now))}" + (detail and f"; {detail}"))


def bar_line(pace: Pace, now: float, width: int) -> str:
    """A narrow line gives up the detail, then most of the bar and the name, then the figures."""
    measure, figures = pace.measure, pace.figures(now)
    what = printable(measure.what)
    least_what = min(width_of(what), _LEAST_WHAT)
    while (room := width - len(f": [] {', '.join(figures)}")) < least_what + _LEAST_BAR:
        if len(figures) == 1:
            return clipped(figures[0], width)
        figures.pop()
    # The bar's length does not follow the figures' while it can be helped, or it would flicker.
    length = max(_LEAST_BAR, min(_BAR, width // 6, room - least_what))
    line = f"{shortened(what, room - length)}: [{_bar(measure, length, now)}] {', '.join(figures)}"
    if measure.detail and (room := width - width_of(line) - 2) >= _LEAST_DETAIL:
        line += f"; {shortened(printable(measure.detail), room)}"
    return line


def spinner_line(text: str, seconds: float, width: int) -> str:
    spinner = _SPINNER[int(seconds / FRAME_SECONDS) % len(_SPINNER)]
    return clipped(printable(f"{spinner} {text} ({seconds:.0f} s)"), width)


def _bar(measure: Measure, length: int, now: float) -> str:
    if measure.total:
        return ("#" * (length * min(measure.done, measure.total) // measure.total)).ljust(
            length, "-"
        )
    way = length - len(_RUNNER)
    return (" " * abs(int(now / FRAME_SECONDS) % (2 * way) - way) + _RUNNER).ljust(length)


def _format_rate(rate: float, unit: Unit) -> str:
    if unit is Unit.BYTES:
        scales = [(2**30, " GiB/s"), (2**20, " MiB/s"), (2**10, " KiB/s")]
        value, name = next(((rate / n, it) for n, it in scales if rate >= n), (rate, " B/s"))
    else:
        scales = [(1, "/s"), (60, "/min")]
        value, name = next(
            ((rate * n, it) for n, it in scales if rate * n >= 1), (rate * 3600, "/h")
        )
    return f"{value:.{1 if value < 100 else 0}f}{name}"
