"""`vclust-setup init | create | delete`: one JSON request on stdin, one JSON answer on stdout."""

import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

from ..keystore.faults import EtcdFull
from ..model.errors import UsageError, VclustError
from ..model.text import printable
from ..system.codec import convert, encode
from . import audit
from .caller import Caller
from .messages import Create, Delete, Init, Malformed, Refusal, Resume
from .requests import VERBS, parse_request, read_request
from .trust import Trust, become_independent, load_site

_LIFE_SECONDS = 180
# sudo passes on a user's signals. They must not stop root half way, nor while it holds a lock.
_IGNORED = ("HUP", "INT", "QUIT", "TERM", "TSTP", "TTIN", "TTOU", "USR1", "USR2", "PIPE")


def _serve(verb: str, arguments: list[str]) -> object:
    """Carry out a request, and return its answer."""
    sudo_uid = os.environ.get("SUDO_UID")
    from_slurm = {
        it: os.environ[it] for it in ("SLURM_CONF", "SLURMD_NODENAME") if it in os.environ
    }
    become_independent()
    trust = Trust()
    trust.check_code()
    if verb in ("step-create", "step-delete") and sudo_uid is None:
        from . import slurm

        slurm.serve(trust, verb, arguments, read_request(), from_slurm)
        return {}
    if arguments or verb not in VERBS:
        raise UsageError(f"usage: vclust-setup {' | '.join(VERBS)}, with a JSON request on stdin.")
    site, caller = load_site(trust), Caller.identify(sudo_uid)
    fields = parse_request(verb, read_request())
    from .helper import Helper

    trust.check_code()
    helper = Helper(site, caller)
    if verb == "create":
        request = convert(fields, Resume) if "job" in fields else convert(fields, Create)
        admitted = helper.create(request)
        audit.granted(sudo_uid, request, job=admitted.id, lent=admitted.devices)
        return admitted
    if verb == "delete":
        helper.delete(deletion := convert(fields, Delete))
        audit.granted(sudo_uid, deletion)
        return {}
    initialised = helper.init(convert(fields, Init))
    audit.granted(sudo_uid, None)
    return initialised


def _refusal(error: VclustError) -> Refusal:
    message, hint = printable(error.message, "\n"), printable(error.hint, "\n")
    flags = isinstance(error, Malformed), isinstance(error, EtcdFull)
    return Refusal(message, error.kind, error.cause, hint, *flags)


def main() -> NoReturn:
    for name in _IGNORED:
        signal.signal(signal.Signals[f"SIG{name}"], signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_LIFE_SECONDS)
    sudo = os.getppid() if "SUDO_UID" in os.environ else 0
    verb = sys.argv[1] if sys.argv[1:] else ""
    step_owner = sys.argv[3] if verb == "step-create" and sys.argv[3:] else None
    status, asker = 0, os.environ.get("SUDO_UID") or step_owner
    try:
        answer = _serve(verb, sys.argv[2:])
    except Exception as error:
        text = str(error) if isinstance(error, OSError) else f"internal error: {error!r}"
        failure = error if isinstance(error, VclustError) else VclustError(text)
        status, answer = failure.status, _refusal(failure)
        reason = printable(str(failure), "\n")
        audit.refused(asker, reason)
    with suppress(OSError), open(1, "wb") as stdout:
        if not verb.startswith("step-"):
            stdout.write(encode(answer) + b"\n")
        elif isinstance(answer, Refusal):  # the plugin passes on one line
            stdout.write(" ".join(reason.split()).encode(errors="replace"))
    if sudo and sudo == os.getppid():  # it stops with this process, but does not continue with it
        with suppress(OSError):
            os.kill(sudo, signal.SIGCONT)
    os._exit(status)
