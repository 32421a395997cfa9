"""One line in syslog for each run of the helper: who asked for what, or why they were refused."""

import json
import sys
import syslog
from contextlib import suppress

from msgspec import Struct, to_builtins

from ..model.errors import Denied
from ..model.text import printable
from .caller import user_of

_LEFT_OUT = ("rejected", "time_limit", "vm_count", "may_wait", "enter", "password", "result")


def granted(uid: str | None, request: Struct | None, **outcome: object) -> None:
    """Log a request. None holds a secret, and JSON keeps a user's text within its own field."""
    fields = {"job": None} | to_builtins(request or {}) | outcome
    given = ((key, value) for key, value in fields.items() if value and key not in _LEFT_OUT)
    _log(syslog.LOG_INFO, uid, " ".join(f"{key}={json.dumps(value)[:200]}" for key, value in given))


def refused(uid: str | None, reason: str) -> None:
    _log(syslog.LOG_WARNING, uid, f"refused: {reason}")


def _log(priority: int, uid: str | None, text: str) -> None:
    user = "?"
    with suppress(ValueError, Denied):
        user = user_of(int(uid or 0))
    verb = " ".join(sys.argv[1:3])[:40]
    syslog.openlog("vclust-setup", syslog.LOG_PID, syslog.LOG_AUTHPRIV)
    syslog.syslog(priority, printable(f"{verb} user={user} uid={uid or 0} {text}"[:1000]))
