"""Times, sizes and number sets, as Slurm writes them."""

import math
import re

from .errors import UsageError
from .text import quoted

PortRange = tuple[int, int]  # the first and the last
MAX_SECONDS = 3650 * 86400
_MAX_OFFSET_YEARS = 50  # Linux takes no time before 1970
_MEBIBYTES = {"K": 1 / 1024, "M": 1, "G": 1 << 10, "T": 1 << 20}
_SIZE_UNIT = r"|[kmgt]i?b?|megs?|gigs?|(kilo|kibi|mega|mebi|giga|gibi|tera|tebi)bytes?"
_TIME_UNIT = r"|[smhd]|(sec|second|min|minute|hour|day)s?"
_WITH_UNIT = rf"([0-9]{{1,9}}(?:\.[0-9]{{0,9}})?|\.[0-9]{{1,9}}) ?({_TIME_UNIT})"
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_time_limit(text: str) -> int | None:
    """Read M, M:S, H:M:S, D-H, D-H:M, D-H:M:S or such as 2h as seconds. None means no limit."""
    if text.upper() in ("UNLIMITED", "INFINITE", "-1"):
        return None
    if (with_unit := re.fullmatch(_WITH_UNIT, text)) and with_unit[2]:
        return math.ceil(round(parse_timeout(text), 6)) or 1
    match = re.fullmatch(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", text)
    if not match:
        raise UsageError(
            f"{quoted(text)} is not a time.", "Write MINUTES, M:S, H:M:S, D-H[:M[:S]], 90s or 2h."
        )
    fields = [int(field) for field in match[2].split(":")]
    weights = (3600, 60, 1) if match[1] or len(fields) == 3 else (60, 1)
    seconds = 86400 * int(match[1] or 0) + sum(f * w for f, w in zip(fields, weights, strict=False))
    _check_length(text, seconds)
    return seconds or None


def parse_timeout(text: str) -> float:
    """Read a bare number, one with a unit such as m, or a time with `:` or `-`, as seconds."""
    seconds: float = 0
    if match := re.fullmatch(_WITH_UNIT, text):
        seconds = float(match[1]) * _SECONDS[match[2][:1] or "s"]
    elif re.fullmatch(r"[0-9]+[-:][0-9:]+", text):
        seconds = parse_time_limit(text) or 0
    if not seconds:
        raise UsageError(
            f"{quoted(text)} is not a time above zero.", "Write 30, 1.5, 10m or 1:30:00."
        )
    _check_length(text, seconds)
    return seconds


def parse_offset(text: str) -> float:
    """Read a time with a sign, such as +90, -1.5s, 10m or -2d, as seconds."""
    match = re.fullmatch(r"([+-]?(?:[0-9]{1,12}(?:\.[0-9]{0,9})?|\.[0-9]{1,9}))(ms|[smhd]?)", text)
    if not match:
        raise UsageError(f"{quoted(text)} is not an offset.", "Write +90s, -250ms, 10m, -2d or 0.")
    return checked_offset(float(match[1]) * (_SECONDS | {"ms": 0.001})[match[2] or "s"])


def checked_offset(seconds: float) -> float:
    if not abs(seconds) <= _MAX_OFFSET_YEARS * 365 * 86400:
        raise UsageError(f"a clock can be off by {_MAX_OFFSET_YEARS} years at most.")
    return seconds + 0.0  # which has no negative zero


def _check_length(text: str, seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise UsageError(f"{quoted(text)} is longer than the limit of {MAX_SECONDS // 86400} days.")


def format_duration(seconds: float) -> str:
    minutes, second = divmod(max(0, int(seconds)), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}-{hour:02}:{minute:02}:{second:02}"
    return f"{hour}:{minute:02}:{second:02}" if hour else f"{minute}:{second:02}"


def parse_size(text: str) -> int:
    """Read a size such as 512, 2G or 1.5 GiB as mebibytes, rounded up. All units are binary."""
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]{1,9})?|\.[0-9]{1,9})\s*([A-Za-z]*)", text.strip())
    if not match or not re.fullmatch(_SIZE_UNIT, match[2].lower()):
        raise UsageError(f"{quoted(text)} is not a size.", "Write mebibytes, or 512M, 4G, 1T.")
    return int(-(-float(match[1]) * _MEBIBYTES[match[2][:1].upper() or "M"] // 1))


def format_size(mebibytes: float) -> str:
    return f"{mebibytes:.0f} MiB" if mebibytes < 10240 else f"{mebibytes / 1024:.1f} GiB"


def format_bytes(count: int) -> str:
    return format_size(count / 2**20)


def parse_numbers(text: str, below: int) -> tuple[int, ...]:
    """The numbers in a list such as `0-3,8`, sorted."""
    numbers: set[int] = set()
    for part in set(text.split(",")):
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part.strip())
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise UsageError(f"{quoted(text)} is not a list of numbers such as 0-3,8.")
        last = int(match[2] or match[1])
        if last >= below:
            raise UsageError(f"{last} in {quoted(text)} is past the limit of {below - 1}.")
        numbers.update(range(int(match[1]), last + 1))
    return tuple(sorted(numbers))


def parse_ports(text: str) -> PortRange:
    match = re.fullmatch(r"([0-9]{1,5}) *- *([0-9]{1,5})", text)
    if not match or not 1024 <= int(match[1]) < int(match[2]) <= 65535:
        raise UsageError(
            f"{quoted(text)} is not a range of ports.", "Write FIRST-LAST, within 1024-65535."
        )
    return int(match[1]), int(match[2])
