"""Questions to the scheduler, through a helper. A failure never reads as "there is no such job"."""

import json
import os
import re
import select
import time
from collections.abc import Sequence
from contextlib import suppress
from glob import glob
from typing import Any, NamedTuple

from ...config.grid import GridSettings
from ...model.errors import Denied, Unreachable, UsageError
from ...model.text import printable
from ...system import sockets, spawn
from ...system.debug_log import ignored

_CALL_SECONDS = 60
_CLOSE_SECONDS = 3
_DEBIAN_ROOT = "/var/lib/gridengine"  # its commands assume this, and its library does not
_DEBIAN_LIBRARY = "/usr/lib/gridengine-drmaa/lib/libdrmaa.so.1.0"
_STATIC_TLS = "glibc.rtld.optional_static_tls=8192"
_NEEDED = re.compile(
    r"(SGE|PBS|DRMAA|LD|LC)_.*|PYTHON(HOME|PATH|USERBASE|PYCACHEPREFIX)|KRB5(CCNAME|_CONFIG)"
    r"|PATH|HOME|USER|LOGNAME|SHELL|LANG|TZ|GLIBC_TUNABLES"
)


def _grid_engine_root() -> str:
    """Empty if there is no sign of Grid Engine."""
    return os.environ.get("SGE_ROOT") or _DEBIAN_ROOT * os.path.isdir(_DEBIAN_ROOT)


def cell() -> str:
    """Which scheduler a session of this process would speak to, as far as its variables say."""
    if root := _grid_engine_root():
        return os.path.join(os.path.realpath(root), os.environ.get("SGE_CELL") or "default")
    return "PBS"  # whose ids name their server


class Status(NamedTuple):
    state: str  # as the binding names it, or `gone`
    exit: sockets.Message | None  # status, signal, aborted, usage


class Session:
    """It opens when first asked, and again whenever it has expired or its helper has died.

    Calls raise Unreachable, Denied, or UsageError if this host has no DRMAA.
    """

    def __init__(self, settings: GridSettings, contact: str = "") -> None:
        self._settings = settings
        self._helper: spawn.Child | None = None
        self.contact = contact
        self.system = ""

    def open(self) -> None:
        if self._helper:
            return
        self._helper = spawn.start(
            spawn.module(f"{__package__}.helper"),
            stdin=spawn.PIPE,
            stdout=spawn.PIPE,
            stderr=spawn.MERGED,
            env=self._environment(),
            cwd="/",
            session=True,
        )
        self.contact, self.system = self._call(verb="open", contact=self.contact)

    def close(self) -> None:
        helper, self._helper = self._helper, None
        if helper:
            with suppress(spawn.TimeoutExpired):
                helper.communicate(timeout=_CLOSE_SECONDS)
            helper.kill()
            helper.wait()

    def submit(self, argv: Sequence[str], name: str, native: str, log: str, hold: bool) -> str:
        """It is sent once, since a request that gets no answer may have been taken."""
        self.open()
        return str(
            self._call(verb="submit", argv=argv, name=name, native=native, log=log, hold=hold)
        )

    def status(self, ids: Sequence[str]) -> list[Status]:
        return [Status(*fields) for fields in self._repeatable(verb="status", ids=ids)]

    def terminate(self, job_id: str) -> None:
        self._repeatable(verb="terminate", job_id=job_id)

    def _repeatable(self, **request: Any) -> Any:
        if self._helper:
            with ignored(Unreachable, Denied):
                return self._call(**request)
        self.open()
        return self._call(**request)

    def _call(self, **request: Any) -> Any:
        """No session is trusted after an error."""
        try:
            reply = self._exchange(sockets.line(**request))
            if "error" in reply:
                raise _error(reply["error"], printable(reply["text"][:1000]).rstrip("."))
        except BaseException:
            self.close()
            raise
        return reply["result"]

    def _exchange(self, request: bytes) -> sockets.Message:
        helper, deadline, heard = self._helper, time.monotonic() + _CALL_SECONDS, b""
        assert helper and helper.stdin and helper.stdout
        with suppress(BrokenPipeError):
            os.write(helper.stdin.fileno(), request)
        poll = select.poll()
        poll.register(helper.stdout)
        while poll.poll(1000 * max(deadline - time.monotonic(), 0)):
            if not (piece := os.read(helper.stdout.fileno(), 1 << 16)):
                how = spawn.describe_exit(helper.wait()) + spawn.excerpt(heard)
                raise Unreachable(f"the process that speaks DRMAA {how}")
            heard += piece
            for line in heard.split(b"\n")[:-1]:
                if line.startswith((b'{"result"', b'{"error"')):
                    return dict(json.loads(line))
        helper.kill()
        raise Unreachable(f"the scheduler did not answer within {_CALL_SECONDS} s.")

    def _environment(self) -> dict[str, str]:
        """A `-V` among a site's defaults would show all of it to every user of qstat."""
        env = {name: value for name, value in os.environ.items() if _NEEDED.fullmatch(name)}
        env["GLIBC_TUNABLES"] = ":".join(filter(None, [_STATIC_TLS, env.get("GLIBC_TUNABLES")]))
        named = [self._settings.drmaa_library, env.pop("DRMAA_LIBRARY_PATH", "")]
        if root := _grid_engine_root():
            env["SGE_ROOT"] = root
            built = sorted(glob(f"{root}/lib/{env.get('SGE_ARCH', 'lx*')}/libdrmaa.so*"))
            named += built if len(set(map(os.path.dirname, built))) == 1 else []
            named += filter(os.path.exists, [_DEBIAN_LIBRARY])
        library = next(filter(None, named), None)
        return env | {"DRMAA_LIBRARY_PATH": library} if library else env


def _error(kind: str, text: str) -> Exception:
    if kind == "no binding":
        return UsageError(
            "the drmaa backend needs Python's drmaa package.", "Install it with: pip install drmaa"
        )
    if kind == "no library":
        return UsageError(
            f"cannot load the scheduler's DRMAA library: {text}.",
            "Give the path of libdrmaa.so as `drmaa-library` in batch.yaml, or in "
            "DRMAA_LIBRARY_PATH.",
        )
    if kind == "silent":
        return Unreachable(f"cannot reach the scheduler: {text}.")
    return Denied(f"the scheduler refused: {text}.")
