"""One line in syslog for each run of the helper: who asked for what, or why they were refused."""

import json
import sys
import syslog
from typing import Any

from ..model.errors import Denied
from ..model.text import printable
from ..system.debug_log import ignored
from .caller import user_of

_LOGGED = (
    "job",
    "cluster",
    "name",
    "definition",
    "cpus",
    "memory",
    "core_set",
    "exclusive",
    "counts",
    "resource_set",
    "force",
    "unreleased",
)


def granted(uid: str | None, request: dict[str, Any]) -> None:
    """No secret is among the fields, and JSON keeps a user's text within its own."""
    given = ((key, request.get(key)) for key in _LOGGED)
    text = " ".join(f"{key}={json.dumps(value)[:200]}" for key, value in given if value)
    _log(syslog.LOG_INFO, uid, text)


def refused(uid: str | None, reason: str) -> None:
    _log(syslog.LOG_WARNING, uid, f"refused: {reason}")


def _log(priority: int, uid: str | None, text: str) -> None:
    user = "?"
    with ignored(ValueError, Denied):
        user = user_of(int(uid or 0))
    verb = " ".join(sys.argv[1:3])[:40]
    syslog.openlog("vclust-setup", syslog.LOG_PID, syslog.LOG_AUTHPRIV)
    syslog.syslog(priority, printable(f"{verb} user={user} uid={uid or 0} {text}"[:1000]))
