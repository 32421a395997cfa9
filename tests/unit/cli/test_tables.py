"""Tables on a real terminal of any width, and in a pipe."""

import os
import termios
from contextlib import redirect_stdout
from io import StringIO
from unittest.mock import patch

import pytest
from hypothesis import given, strategies as st

from tests.support.terminal import columns, texts
from vclust.cli.output import tables
from vclust.cli.output.widths import terminal_width
from vclust.model.text import printable


def printed(width, function, *arguments):
    """The lines, as for a terminal of that width, or else for a pipe."""
    ends = os.openpty() if width else os.pipe()
    try:
        if width:
            termios.tcsetwinsize(ends[1], (24, width))
        with (
            patch.object(tables, "terminal_width", lambda _: terminal_width(ends[1])),
            patch.object(tables, "AT_ONCE", 3),
            redirect_stdout(StringIO()) as output,
        ):
            function(*arguments)
    finally:
        for end in ends:
            os.close(end)
    return output.getvalue().split("\n")[:-1]


@st.composite
def any_table(draw):
    titles = [f"T{number}" for number in range(draw(st.integers(1, 7)))]
    rest = st.lists(texts(), min_size=len(titles) - 1, max_size=len(titles) - 1)
    rows = draw(st.lists(st.tuples(texts(60).map("<{}>".format), rest), max_size=6))
    some = st.permutations(titles[1:]).flatmap(lambda it: st.sampled_from([it, it[:1], it[:3], []]))
    return [titles, *([first, *others] for first, others in rows)], draw(some), draw(some)


@given(any_table(), st.integers(1, 200))
def test_a_table_fits_and_keeps_what_names_its_rows(table, width):
    names, lines = (
        [printable(row[0]) for row in table[0]],
        printed(width, tables.print_table, *table),
    )
    assert [line for line in lines if columns(line) > width and line not in names] == []
    starts = [line for line in lines if not line.startswith(" ")]
    assert all(line.startswith(name) for line, name in zip(starts, names, strict=True))


@given(any_table())
def test_nothing_is_given_up_in_a_pipe_or_where_there_is_room(table):
    lines = printed(None, tables.print_table, *table)
    assert lines == printed(10_000, tables.print_table, *table)
    for line, row in zip(lines, table[0], strict=True):
        assert line.replace(" ", "") == "".join(map(printable, row)).replace(" ", "")


@given(st.lists(texts(30), min_size=2, max_size=2), st.none() | st.integers(70, 200))
def test_a_column_begins_at_one_place(cells, width):
    rows = [["A", "B", "C"], *(["a", cell, "end"] for cell in cells)]
    lines = printed(width, tables.print_table, rows, ["B"])
    assert len({columns(line.removesuffix("C").removesuffix("end")) for line in lines}) == 1


@pytest.mark.parametrize(
    ("width", "line"),
    [
        (80, "7   a-name-to-type-again  node1  0:05  ./solve --input 漢字漢字漢字漢字.dat"),
        (64, "7   a-name-to-type-again  node1  0:05  ./solve --input 漢字漢..."),
        (60, "7   a-name-to-type-again  node1  ./solve --input 漢字漢字..."),
        (40, "7   a-name-to-type-again  ./solve --i..."),
        (24, "7   a-name...  ./solv..."),
    ],
)
def test_the_least_useful_goes_first(width, line):
    titles = ["ID", "NAME", "HOST", "TIME", "COMMAND"]
    row = [7, "a-name-to-type-again", "node1", "0:05", "./solve --input 漢字漢字漢字漢字.dat"]
    lines = printed(width, tables.print_table, [titles, row], ["COMMAND"], ["TIME", "HOST"])
    assert lines[1] == line


@given(st.dictionaries(st.sampled_from(["id", "exit status"]), texts()), st.integers(14, 100))
def test_facts_are_broken_between_words_and_never_cut(facts, width):
    lines = printed(width, tables.print_facts, facts)
    assert [line for line in lines if columns(line) > width and " " in line] == []
    words = [word for key, it in facts.items() for word in f"{key}: {printable(it)}".split()]
    assert " ".join(lines).split() == words
