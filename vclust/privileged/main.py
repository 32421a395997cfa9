"""`vclust-setup init | create | delete`: one JSON request on stdin, one JSON answer on stdout."""

import json
import os
import signal
import sys
from typing import Any, NoReturn

from ..model.errors import Unreachable, UsageError, VclustError
from ..model.text import printable
from ..system.debug_log import ignored
from . import audit
from .caller import Caller
from .requests import VERBS, parse_request, read_request
from .trust import Trust, become_independent, load_site

_LIFE_SECONDS = 180
# sudo passes on a user's signals. They must not stop root half way, nor while it holds a lock.
_IGNORED = ("HUP", "INT", "QUIT", "TERM", "TSTP", "TTIN", "TTOU", "USR1", "USR2", "PIPE")


def _serve(arguments: list[str]) -> dict[str, Any]:
    sudo_uid = os.environ.get("SUDO_UID")
    become_independent()
    if arguments[:1] in (["step-create"], ["step-delete"]) and sudo_uid is None:
        return _serve_plugin(arguments[0], arguments[1:])
    if len(arguments) != 1 or arguments[0] not in VERBS:
        raise UsageError(f"usage: vclust-setup {' | '.join(VERBS)}, with a JSON request on stdin.")
    trust = Trust()
    trust.check_code()
    site, caller = load_site(trust), Caller.identify(sudo_uid)
    request = parse_request(arguments[0], read_request())
    from .helper import Helper

    trust.check_code()
    answer: dict[str, Any] = getattr(Helper(site, caller), arguments[0])(request)
    audit.granted(sudo_uid, request | {"job": answer.get("id") or request.get("job")})
    return answer


def _serve_plugin(verb: str, arguments: list[str]) -> dict[str, Any]:
    from . import slurm

    trust = Trust()
    trust.check_code()
    answer = slurm.serve(trust, verb, arguments, read_request())
    audit.granted(_step_owner(), answer)
    return answer


def _step_owner() -> str | None:
    return sys.argv[3] if sys.argv[1:2] == ["step-create"] and sys.argv[3:] else None


def main() -> NoReturn:
    for name in _IGNORED:
        signal.signal(signal.Signals[f"SIG{name}"], signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_LIFE_SECONDS)
    sudo = os.getppid() if "SUDO_UID" in os.environ else 0
    status, asker = 0, os.environ.get("SUDO_UID") or _step_owner()
    try:
        answer = _serve(sys.argv[1:])
    except Exception as error:
        known = isinstance(error, VclustError | OSError)
        text = printable(str(error) if known else f"internal error: {error!r}", "\n")
        answer = {"error": text, "unreachable": isinstance(error, Unreachable)}
        status = error.status if isinstance(error, VclustError) else 125
        audit.refused(asker, text)
    with ignored(OSError), open(1, "wb") as stdout:
        if not sys.argv[1:2] or not sys.argv[1].startswith("step-"):
            stdout.write(json.dumps(answer).encode() + b"\n")
        elif status:  # the plugin passes on one line
            stdout.write(" ".join(answer["error"].split()).encode(errors="replace"))
    if sudo and sudo == os.getppid():  # it stops with this process, but does not continue with it
        with ignored(OSError):
            os.kill(sudo, signal.SIGCONT)
    os._exit(status)
