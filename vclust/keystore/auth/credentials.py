"""Where etcd passwords come from."""

import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ...config.reading import SITE_DIR
from ...model.errors import Denied, UsageError
from ...system.directories import make_directory
from ...system.files import write_atomically
from ..keys import ROOT_USER, account_name

ROOT_PASSWORD = SITE_DIR / "etcd-password"


class Login(NamedTuple):
    user: str
    password: str


def read_secret(path: Path) -> str | None:
    """None if there is none. Refuse one that anybody else could have read."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            found = os.fstat(file.fileno())
            text = file.read(4096) if stat.S_ISREG(found.st_mode) else b""
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    if found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise UsageError(
            f"{path} holds a password, so it must be yours with mode 600, and it has uid "
            f"{found.st_uid} and mode {stat.S_IMODE(found.st_mode):o}.",
            f"Run: chmod 600 {path}",
        )
    return text.decode("utf-8-sig", errors="replace").strip("\r\n") or None


class RootCredentials:
    def __init__(self, password: str | None = None) -> None:
        self._password = password

    def login(self, rejected: bool) -> Login:
        password = self._password or read_secret(ROOT_PASSWORD)
        if not password:
            raise UsageError(f"{ROOT_PASSWORD} is missing.", "Run: vclust admin init")
        if rejected:
            raise Denied("etcd refused root's password.", f"Put the right one in {ROOT_PASSWORD}.")
        return Login(ROOT_USER, password)


class UserCredentials:
    """`fetch` asks root, and is told if etcd refused the last answer. `file` keeps the answer."""

    def __init__(self, user: str, fetch: Callable[[bool], str], file: Path | None) -> None:
        self._name = account_name(user)
        self._fetch = fetch
        self._file = file
        self._password: str | None = None

    def load(self) -> None:
        if self._file and not self._password:
            self._password = read_secret(self._file)

    def login(self, rejected: bool) -> Login:
        self.load()
        if rejected or not self._password:
            self.keep(self._fetch(rejected))
        return Login(self._name, self._password or "")

    def keep(self, password: str) -> None:
        if self._file and password != (self._password or read_secret(self._file)):
            make_directory(self._file.parent)
            write_atomically(self._file, f"{password}\n".encode())
        self._password = password
