from contextlib import suppress
from datetime import timedelta

import pytest
from hypothesis import given, strategies as st

from vclust.model.errors import UsageError
from vclust.model.net import units
from vclust.model.net.units import parse_delay, parse_percent, parse_rate


@pytest.mark.parametrize(
    ("parse", "spellings", "value"),
    [
        (parse_delay, ["100ms", ".1s", "100000us", "100msec", 0.1, timedelta(seconds=0.1)], 0.1),
        (parse_delay, ["0", "0ms", 0], 0),
        (parse_percent, ["0.5%", ".5", 0.5], 0.5),
        (parse_rate, ["10mbit", "10Mbit/s", "10M", "10 Mbits/sec", "0.01gbit", 1e7], 10**7),
        (parse_rate, ["1kibit", "1024bit", "1024"], 1024),
    ],
)
def test_spellings(parse, spellings, value):
    assert {parse(it) for it in spellings} == {value}


@pytest.mark.parametrize(
    ("parse", "wrong"),
    [
        (parse_delay, ["100", "1m", "61s", "-1ms", "", 100, -1, float("nan"), True, None]),
        (parse_percent, ["101%", "-1", "nan", "1e1", "%", float("inf"), 10**400, b"1"]),
        (parse_rate, ["10mbps", "10MB", "0", "999bit", "101gbit", "mbit", float("nan")]),
        (units.checked_seed, [-1, 2**32, 1.0, True, "1"]),
    ],
)
def test_refusals(parse, wrong):
    for value in wrong:
        with pytest.raises(UsageError):
            parse(value)


@given(st.integers(0, 60 * 10**6), st.integers(0, 10**6), st.integers(10**3, 10**11))
def test_what_is_shown_reads_back(microseconds, share, rate):
    assert parse_delay(units.format_delay(microseconds / 1e6)) == microseconds / 1e6
    assert parse_percent(units.format_percent(share / 1e4)) == share / 1e4
    assert parse_rate(units.format_rate(rate)) == rate


@given(st.from_regex(r"[-0-9.e]{0,20} ?[kmgu]?(s|%|bit)?", fullmatch=True) | st.text(max_size=9))
def test_any_text_is_refused_or_within_the_limits(text):
    for parse, least, most in (
        (parse_delay, 0, 60),
        (parse_percent, 0, 100),
        (parse_rate, 1e3, 1e11),
    ):
        with suppress(UsageError):
            assert least <= parse(text) <= most
