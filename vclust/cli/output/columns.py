"""Lays rows out in columns that fit a terminal."""

from collections.abc import Sequence
from typing import NamedTuple

from .widths import padded, shortened, width_of

_GAP = 2
_SHORT_PROSE = 24  # prose is cut to this before any column is left out
_LEAST = 8


class Priorities(NamedTuple):
    """What a table gives up on a narrow terminal. It names columns by their titles."""

    prose: Sequence[str] = ()  # they lose their ends first, such as a command or a description
    spare: Sequence[str] = ()  # then these are left out, in this order


class Columns:
    """The columns of one table, whose rows may come in several parts.

    Other columns than those of the priorities are cut only if that is not enough. The first one
    says what a row is, so it is never cut: a long cell of it may get a line of its own.
    """

    def __init__(self, titles: Sequence[str], priorities: Priorities, width: int | None) -> None:
        """With no `width`, nothing is given up."""
        self._width = width
        self._prose = [titles.index(it) for it in priorities.prose if it in titles]
        self._spare = [titles.index(it) for it in priorities.spare if it in titles]
        self._needed = dict.fromkeys(range(len(titles)), 0)  # of those that are still shown

    def lines(self, rows: Sequence[Sequence[str]]) -> list[str]:
        """The cells must be printable. For a later part, a column widens where it must."""
        for at, width in self._needed.items():
            self._needed[at] = max(width, *(width_of(row[at]) for row in rows))
        widths = self._fitted(rows, self._width) if self._width else self._needed
        self._spare = []  # the titles have been printed
        lines = []
        for row in rows:
            cells = (padded(shortened(row[at], width), width) for at, width in widths.items())
            first, *others = cells
            if width_of(row[0]) > widths[0]:
                lines.append(row[0])
                first = " " * widths[0]
            if (line := (" " * _GAP).join((first, *others)).rstrip()) or not row[0]:
                lines.append(line)
        return lines

    def _fitted(self, rows: Sequence[Sequence[str]], room: int) -> dict[int, int]:
        needed = self._needed

        def excess(widths: dict[int, int]) -> int:
            return sum(widths.values()) + _GAP * (len(widths) - 1) - room

        def capped(most: int, among: Sequence[int]) -> dict[int, int]:
            return {at: min(it, most) if at in among else it for at, it in needed.items()}

        def cut(among: Sequence[int], least: int) -> dict[int, int] | None:
            """The widest of those are cut, as little as will do."""
            caps = (capped(most, among) for most in range(max(room, least), least - 1, -1))
            return next((widths for widths in caps if excess(widths) <= 0), None)

        if excess(capped(_SHORT_PROSE, self._prose)) > 0 and needed[0] > room // 2:
            sizes = (width_of(row[0]) for row in rows)
            needed[0] = max((size for size in sizes if size <= room // 2), default=0)
        for at in self._spare:
            if excess(capped(_SHORT_PROSE, self._prose)) > 0:
                del needed[at]
        while not (widths := cut(self._prose, _LEAST) or cut([*needed][1:], _LEAST)):
            needed.popitem()
        return widths
