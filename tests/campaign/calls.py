"""One user's commands in an arena, with a record of each."""

import json
import math
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from . import census


@dataclass
class Call:
    text: str
    begun: float
    is_delicate: bool = False  # it needs all of its job's processes, so any fault may fail it
    is_cut_short: bool = False  # it is meant to run until its VMs end
    ended: float = math.inf
    status: int | None = None  # None if it passed its deadline
    out: str = ""
    err: str = ""

    @property
    def causes(self):
        """The typed cause of each failure that it has reported."""
        lines = (it for it in self.err.splitlines() if it.startswith('{"cause"'))
        return {json.loads(line)["cause"] for line in lines}


class Running:
    """Output goes to files, which a process that is left behind cannot hold open for ever."""

    def __init__(self, arena, user, tag, call):
        self.call = call
        # Without a shell between, nsenter would stop itself when its child is stopped.
        script = f"export {census.TAG}={tag} VCLUST_JSON_ERRORS=1; {call.text}; exit"
        self._out, self._err = (tempfile.TemporaryFile() for _ in range(2))  # noqa: SIM115
        self._process = subprocess.Popen(
            arena.command(user, ["sh", "-c", script], arena.desk),
            stdin=subprocess.PIPE,
            stdout=self._out,
            stderr=self._err,
            start_new_session=True,
        )

    @property
    def out(self):
        return _text(self._out)

    @property
    def has_ended(self):
        return self._process.poll() is not None

    def finish(self, seconds, feed=None):
        call = self.call
        with self._process as process, self._out, self._err:
            try:
                process.communicate(feed and feed.encode(), seconds)
                call.status = process.returncode
            except subprocess.TimeoutExpired:
                process.kill()
            call.ended, call.out, call.err = time.monotonic(), self.out, _text(self._err)
        return call


def _text(file):
    return Path(f"/proc/self/fd/{file.fileno()}").read_text(errors="replace").strip()
