"""The `vclust` command, and the one place where errors become messages and exit statuses."""

import os
import re
import signal
import sys
from typing import NoReturn

from ..model.errors import Cause, Finished, VclustError, cause_of
from ..model.report import describe
from ..system import signals
from ..system.debug_log import ignored
from ..system.garbage import put_off_collection
from ..system.machine import limits
from ..system.signals import Interrupted
from . import plain_run
from .output.failures import NotVerbose, say_failure
from .output.messages import say


def _dispatch(arguments: list[str]) -> int:
    if plain := plain_run.recognise(arguments):
        return plain_run.carry_out(plain)
    from .group import dispatch

    return dispatch(arguments)


def _explain(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        return 128 + (error.number if isinstance(error, Interrupted) else signal.SIGINT)
    if isinstance(error, BrokenPipeError):
        return 128 + signal.SIGPIPE
    own = sys.argv[: sys.argv.index("--")] if "--" in sys.argv else sys.argv
    verbose = any(word == "--verbose" or re.fullmatch("-v+", word) for word in own)
    if verbose and not isinstance(error, NotVerbose):
        import traceback

        say("".join(traceback.format_exception(error)).rstrip())
    if isinstance(error, Finished):
        say(str(error))
    elif isinstance(error, VclustError | OSError):
        say_failure(limits.named(describe(error)), cause_of(error))
    elif (explained := limits.named(f"{error!r}.")) != f"{error!r}.":
        say_failure(explained, Cause.OTHER)
    else:
        advice = "" if verbose else " Run it again with -v for details."
        say_failure(f"internal error: {error!r}.{advice}", Cause.BUG)
    return error.status if isinstance(error, VclustError) else 125


def _fill_closed_streams() -> None:
    """Open /dev/null as any closed standard stream, so that no other file becomes one."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def main() -> NoReturn:
    put_off_collection()
    _fill_closed_streams()
    try:
        signals.set_up()
        status = _dispatch(sys.argv[1:])
        if sys.stdout:
            sys.stdout.flush()
    except (Exception, KeyboardInterrupt) as error:
        signals.ignore_from_now()
        status = _explain(error)
        with ignored(OSError, AttributeError):
            sys.stdout.flush()
    if status == 128 + signal.SIGINT:
        signals.pass_on_ctrl_c()
    # All is released. Tearing down the interpreter and gRPC would only add to every command's time.
    os._exit(status)
