"""Calls the scheduler through a helper. A failure never reads as "there is no such job"."""

import os
import re
import socket
import tempfile
import time
from contextlib import ExitStack
from glob import glob

from ...config.grid import GridSettings
from ...model.errors import Cause, Denied, SchedulerAway, Unreachable
from ...protocol.blocking import Connection, Disconnected
from ...protocol.envelope import Call, Result
from ...system import spawn
from ...system.debug_log import ignored
from .environment import grid_engine_root
from .helper import AskStatus, Open, Status, Submit, Terminate

_CALL_SECONDS = 60
_CLOSE_SECONDS = 3
_DEBIAN_LIBRARY = "/usr/lib/gridengine-drmaa/lib/libdrmaa.so.1.0"
_STATIC_TLS = "glibc.rtld.optional_static_tls=8192"
_NEEDED = re.compile(
    r"(SGE|PBS|DRMAA|LD|LC)_.*|PYTHON(HOME|PATH|USERBASE|PYCACHEPREFIX)|KRB5(CCNAME|_CONFIG)"
    r"|PATH|HOME|USER|LOGNAME|SHELL|LANG|TZ|GLIBC_TUNABLES"
)


class Session:
    """A DRMAA session. It opens when first asked, and again after it has expired or failed.

    Calls raise Unreachable, Denied, or UsageError if this host has no DRMAA.
    """

    def __init__(self, settings: GridSettings, contact: str = "") -> None:
        self._settings = settings
        self._held: ExitStack | None = None
        self.contact = contact
        self.system = ""

    def open(self) -> None:
        if self._held:
            return
        with ExitStack() as held:
            self._output = output = held.enter_context(tempfile.TemporaryFile())
            ours, theirs = map(held.enter_context, socket.socketpair())
            argv, env = spawn.module(f"{__package__}.helper"), self._environment()
            with theirs:
                self._helper = spawn.start(
                    argv,
                    stdin=theirs.fileno(),
                    stdout=output,
                    stderr=output,
                    env=env,
                    cwd="/",
                    session=True,
                )
            self._connection = Connection(
                ours, "the scheduler", _CALL_SECONDS, Cause.SCHEDULER_AWAY
            )
            held.callback(spawn.end, self._helper, _CLOSE_SECONDS)
            held.callback(self._connection.close)
            self._held = held.pop_all()
        self.contact, self.system = self._call(Open(self.contact))

    def close(self) -> None:
        held, self._held = self._held, None
        if held:
            held.close()

    def submit(self, argv: list[str], name: str, native: str, log: str, hold: bool) -> str:
        """Submit a job. It is sent once, as a request that gets no answer may have been taken."""
        self.open()
        return self._call(Submit(argv, name, native, log, hold))

    def status(self, ids: list[str]) -> list[Status]:
        return self._repeatable(AskStatus(ids))

    def terminate(self, job_id: str) -> None:
        self._repeatable(Terminate(job_id))

    def _repeatable(self, call: Call[Result, None]) -> Result:
        if self._held:
            with ignored(Unreachable, Denied):
                return self._call(call)
        self.open()
        return self._call(call)

    def _call(self, call: Call[Result, None]) -> Result:
        begun = time.monotonic()
        with ExitStack() as undo:
            undo.callback(self.close)  # no session is trusted after an error
            try:
                result = self._connection.call(call)
            except Disconnected:
                how = spawn.describe_exit(self._helper.wait())
                self._output.seek(0)
                how += spawn.excerpt(self._output.read())
                raise SchedulerAway(f"the process that speaks DRMAA {how}") from None
            except Unreachable:
                if self._connection.heard_at >= begun:
                    raise
                self._helper.kill()
                silent = f"the scheduler did not answer within {_CALL_SECONDS} s."
                raise SchedulerAway(silent) from None
            undo.pop_all()
        return result

    def _environment(self) -> dict[str, str]:
        """The few variables that the helper gets. A site's `-V` shows them to every user."""
        env = {name: value for name, value in os.environ.items() if _NEEDED.fullmatch(name)}
        env["GLIBC_TUNABLES"] = ":".join(filter(None, [_STATIC_TLS, env.get("GLIBC_TUNABLES")]))
        named = [self._settings.drmaa_library, env.pop("DRMAA_LIBRARY_PATH", "")]
        if root := grid_engine_root():
            env["SGE_ROOT"] = root
            built = sorted(glob(f"{root}/lib/{env.get('SGE_ARCH', 'lx*')}/libdrmaa.so*"))
            named += built if len(set(map(os.path.dirname, built))) == 1 else []
            named += filter(os.path.exists, [_DEBIAN_LIBRARY])
        library = next(filter(None, named), None)
        return env | {"DRMAA_LIBRARY_PATH": library} if library else env
