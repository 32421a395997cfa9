"""The users and groups of the image that is the root of this process."""

from typing import NamedTuple

from ..files import read


class Account(NamedTuple):
    uid: int
    gid: int
    groups: list[int]
    home: str


def _rows(path: str, width: int) -> list[list[str]]:
    rows = ((line.strip() + ":" * width).split(":") for line in read(path).split("\n"))
    return [row for row in rows if row[2].isdecimal()]


def account_of(text: str) -> Account:
    """Read `USER[:GROUP]` as USER does. A number that has no account is in group 0."""
    user, _, group = text.partition(":")
    user = user or "0"
    rows = _rows("/etc/passwd", 6)
    found = next((it for it in rows if it[2 if user.isdecimal() else 0] == user), None)
    if not found and not user.isdecimal() and user != "root":
        raise OSError(f"there is no user {user!r} in the image's /etc/passwd")
    name, _, uid, gid, _, home, *_ = found or ["", "", user.replace("root", "0"), "0", "", ""]
    home = home or ("/" if int(uid) else "/root")
    if group:
        return Account(int(uid), number := _group(group), [number], home)
    others = (int(it[2]) for it in _rows("/etc/group", 3) if name and name in it[3].split(","))
    return Account(int(uid), int(gid or 0), [int(gid or 0), *others], home)


def owner_of(text: str) -> tuple[int, int]:
    """Read `USER[:GROUP]` as --chown does. A number alone is the group's too."""
    return (int(text), int(text)) if text.isdecimal() else account_of(text)[:2]


def _group(text: str) -> int:
    if text.isdecimal() or text == "root":
        return int(text.replace("root", "0"))
    for name, _, number, *_ in _rows("/etc/group", 3):
        if name == text:
            return int(number)
    raise OSError(f"there is no group {text!r} in the image's /etc/group")
