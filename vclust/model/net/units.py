"""Delays, losses and rates, as tc and iperf write them."""

import re
from datetime import timedelta

from ..errors import UsageError
from ..text import quoted

MAX_DELAY = 60
MIN_RATE, MAX_RATE = 10**3, 10**11
MAX_SEED = 2**32 - 1
_NUMBER = r"([0-9]{1,15}(?:\.[0-9]{0,9})?|\.[0-9]{1,9}) ?"
_PER_SECOND = {"": 1, "m": 10**3, "u": 10**6}
_BITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}


def parse_delay(value: str | float | timedelta) -> float:
    """Read `100ms`, `1.5s` or `500us` as seconds. A number is seconds already."""
    hint = "Write 100ms, 1.5s or 500us."
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif not isinstance(value, str):
        seconds, hint = _number(value, "a time", hint), "A number is seconds."
    elif match := re.fullmatch(rf"{_NUMBER}([mu]?)s(?:ecs?)?", value):
        seconds = float(match[1]) / _PER_SECOND[match[2]]
    elif value == "0":
        seconds = 0
    else:
        raise UsageError(f"{quoted(value)} is not a time with a unit.", hint)
    if not 0 <= seconds <= MAX_DELAY:
        raise UsageError(f"{_shown(value)} is not a time from 0 to {MAX_DELAY} s.", hint)
    return round(float(seconds), 6)


def parse_percent(value: str | float) -> float:
    """Read `10%`, `0.5` or a number."""
    hint = "Write 10% or 0.5%."
    if not isinstance(value, str):
        percent = _number(value, "a percentage", hint)
    elif match := re.fullmatch(rf"{_NUMBER}%?", value):
        percent = float(match[1])
    else:
        raise UsageError(f"{quoted(value)} is not a percentage.", hint)
    if not 0 <= percent <= 100:
        raise UsageError(f"{_shown(value)} is not a percentage from 0 to 100.", hint)
    return float(percent)


def parse_rate(value: str | float) -> int:
    """Read `10mbit`, `10Mbit/s`, `10M` or a number as bits a second."""
    hint = "Write bits a second, as in 500kbit, 10mbit or 1gbit."
    pattern = rf"{_NUMBER}((?:[kmg]i?)?)(?:bits?(?:/s|/sec)?)?"
    if not isinstance(value, str):
        rate = _number(value, "a rate", hint)
    elif match := re.fullmatch(pattern, value, re.IGNORECASE | re.ASCII):
        rate = float(match[1]) * _BITS[match[2].lower()]
    elif value.lower().endswith("bps"):
        raise UsageError(f"{quoted(value)} is bytes to tc, and bits to most others.", hint)
    else:
        raise UsageError(f"{quoted(value)} is not a rate.", hint)
    if not MIN_RATE <= rate <= MAX_RATE:
        limits = f"{format_rate(MIN_RATE)} to {format_rate(MAX_RATE)}"
        raise UsageError(f"{_shown(value)} is not a rate from {limits}.", hint)
    return round(rate)


def checked_seed(seed: int) -> int:
    if type(seed) is not int or not 0 <= seed <= MAX_SEED:
        raise UsageError(f"{_shown(seed)} is not a seed.", f"Write 0 to {MAX_SEED}.")
    return seed


def format_delay(seconds: float) -> str:
    return f"{_digits(seconds)}s" if seconds >= 1 else f"{_digits(seconds * 1000)}ms"


def format_percent(percent: float) -> str:
    return f"{_digits(percent)}%"


def format_rate(rate: int) -> str:
    prefix = next((it for it in "gmk" if rate >= _BITS[it]), "")
    return f"{_digits(rate / _BITS[prefix])}{prefix}bit"


def _digits(number: float) -> str:
    return f"{number:.9f}".rstrip("0").rstrip(".")


def _number(value: object, what: str, hint: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise UsageError(f"{_shown(value)} is not {what}.", hint)
    return value


def _shown(value: object) -> str:
    return quoted(value) if isinstance(value, str) else repr(value)[:80]
