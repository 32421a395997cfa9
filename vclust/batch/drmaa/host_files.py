"""The files in which Grid Engine and PBS name a job's hosts."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ...model.errors import UsageError
from ...model.hosts.counts import MAX_HOSTS
from ...model.text import quoted

MAX_SLOTS = 1 << 16  # on one host
# It becomes an argument of ssh, so it cannot look like an option.
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")


class Host(NamedTuple):
    name: str
    slots: int
    first_entry: int  # from 0; pbsdsh knows a host by this


def parse_pe_hostfile(text: str) -> list[Host]:
    """Read Grid Engine's file: for each queue of a host, its name, slots, queue and binding."""
    entries = []
    for number, (name, *rest) in _lines(text):
        if not rest or not re.fullmatch(r"0*[1-9][0-9]{0,8}", rest[0]):
            raise UsageError(f"line {number}: expected a host and then its number of slots.")
        entries.append((name, int(rest[0].lstrip("0"))))
    return _merged(entries)


def parse_nodefile(text: str) -> list[Host]:
    """Read PBS's file, which has a line with a host's name for each slot."""
    entries = []
    for number, (name, *rest) in _lines(text):
        if rest:
            raise UsageError(f"line {number}: expected one host, and {quoted(rest[0])} follows it.")
        entries.append((name, 1))
    return _merged(entries)


def find_host(hosts: Sequence[str], name: str) -> str | None:
    """Find the host that is `name`, where either may lack its domain."""
    key = _key(name)
    found = [host for host in hosts if _key(host) == key]
    found = found or [host for host in hosts if _short(host) == key or _key(host) == _short(name)]
    return found[0] if len(found) == 1 else None


def _lines(text: str) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(text.splitlines(), 1):
        if words := line.partition("#")[0].split():
            if not _NAME.fullmatch(words[0]):
                raise UsageError(f"line {number}: {quoted(words[0])} is not a host's name.")
            yield number, words


def _key(name: str) -> str:
    return name.lower().rstrip(".")


def _short(name: str) -> str:
    is_address = re.fullmatch(r"[0-9.]+", name)
    return _key(name) if is_address else _key(name).partition(".")[0]


def _merged(entries: Sequence[tuple[str, int]]) -> list[Host]:
    """Add up each host's slots, in order. A bare name is the host that has it with a domain."""
    whole = _only_domains({_key(name) for name, _ in entries})
    hosts: dict[str, Host] = {}
    for index, (name, slots) in enumerate(entries):
        key = whole.get(_key(name), _key(name))
        known = hosts.get(key, Host(name, 0, index))
        hosts[key] = known._replace(slots=known.slots + slots)
        if hosts[key].slots > MAX_SLOTS:
            raise UsageError(f"{name} is past the limit of {MAX_SLOTS} slots.")
    if not 0 < len(hosts) <= MAX_HOSTS:
        raise UsageError(f"it names {len(hosts)} hosts, where 1 to {MAX_HOSTS} are possible.")
    return list(hosts.values())


def _only_domains(keys: Iterable[str]) -> dict[str, str]:
    qualified = [key for key in keys if key != _short(key)]
    counts = Counter(map(_short, qualified))
    return {_short(key): key for key in qualified if counts[_short(key)] == 1}
