"""The text of progress. tests/integration has it on terminals, with real work."""

import pytest
from hypothesis import given, strategies as st

from tests.support.terminal import columns, texts
from vclust.cli.output.progress import Pace, bar_line, plain_line, spinner_line
from vclust.model.measure import Measure, Unit, combined

MIB = 1 << 20


def paced(*samples, **fields):
    (begun, done), *later = samples
    pace = Pace(Measure("work", done, **fields), begun)
    for moment, done in later:
        pace.note(Measure("work", done, **fields), moment)
    return pace


def test_the_rate_of_bytes_is_recent_and_falls_to_nothing_in_a_stall():
    fast = [(second, 100 * MIB * second) for second in range(10)]
    slow = [(10 + second, (1000 + 2 * second) * MIB) for second in range(31)]
    pace = paced(*fast, *slow, total=1260 * MIB)
    assert plain_line(pace, 40) == "work: 1060 MiB of 1260 MiB, 2.0 MiB/s, 1:40 left"
    assert plain_line(pace, 61) == "work: 1060 MiB of 1260 MiB, 0.0 B/s"


@pytest.mark.parametrize(
    ("samples", "unit", "figures"),
    [
        ([(0, 90), (600, 95)], Unit.TASKS, "95 of 100 tasks, 30.0/h, 10:00 left"),
        ([(0, 90), (600, 90)], Unit.TASKS, "90 of 100 tasks"),
        ([(0, 90), (590, 10), (600, 40)], Unit.TASKS, "40 of 100 tasks, 3.0/s, 0:20 left"),
        ([(0, 0), (600, 20)], Unit.STEPS, "20 of 100 steps, 2.0/min"),
    ],
    ids=["resumed", "none has ended", "retried", "steps"],
)
def test_only_what_was_seen_to_end_counts_for_a_rate(samples, unit, figures):
    assert plain_line(paced(*samples, total=100, unit=unit), 600) == f"work: {figures}"


def test_a_total_is_known_only_if_every_host_knows_its_own():
    known, unknown = Measure("", 1, 4), Measure("", 2)
    assert combined("all", [known, known]) == Measure("all", 2, 8)
    assert combined("all", [known, unknown]) == Measure("all", 3, None)


counts = st.integers(0, 1 << 45)


@given(
    st.builds(Measure, texts(), counts, st.none() | counts, st.sampled_from(Unit), texts()),
    counts,
    st.floats(0, 1e6),
    st.integers(-3, 150),
)
def test_any_measure_is_one_line_that_fits(measure, more, seconds, width):
    (pace := Pace(measure, 0)).note(measure._replace(done=measure.done + more), seconds)
    for line in (bar_line(pace, seconds, width), spinner_line(measure.what, seconds, width)):
        assert line.isprintable() and columns(line) <= max(width, 0)
    assert plain_line(pace, seconds).isprintable()
    if width >= 60:
        assert f"] {pace.measure.amount}" in bar_line(pace, seconds, width)
