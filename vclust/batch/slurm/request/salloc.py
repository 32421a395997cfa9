"""Holds a Slurm allocation through salloc, for no longer than this process lives."""

import os
import queue
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence

from ....model.errors import Cause, SchedulerAway, Unreachable, VclustError
from ....model.report import Reporter
from ....system import spawn
from ....system.debug_log import ignored
from ...scheduled.submission import Cancelled
from .. import commands, environment, states
from . import limits
from .death_signal import Lifeline

# salloc's command hands over its environment, and stays until it is told the job's status.
_HOLDER = r'env -0 && printf "\0" && read -r status; exit "${status:-125}"'
_ROUTINE = re.compile(
    r"job allocation \d|job \d+ (queued|has been alloc)|Waiting for resource|ready for job", re.I
)
_RELEASE_SECONDS = 30
_RETRY_SECONDS = 60


class Salloc:
    """A running salloc.

    `slurm` is the cluster that will have the job, or None if salloc is to choose one.
    """

    def __init__(self, argv: Sequence[str], slurm: commands.Slurm | None) -> None:
        self.slurm = slurm
        self._env = environment.for_submission()
        with commands.starting(argv[0]), Lifeline() as self._lifeline:
            command, fds = [*argv, "/bin/sh", "-c", _HOLDER], [self._lifeline.fd]
            self._child = spawn.start_piped(command, self._env, fds, stderr=spawn.PIPE, cwd=None)
            # After KILL, its job would stay. A second HUP can deadlock its handler.
            self._lifeline.tie(self._child.pid, signal.SIGHUP)
        # Lines of its stderr, then the job's variables or None.
        self._news: queue.SimpleQueue[str | dict[str, str] | None] = queue.SimpleQueue()
        self.on_line: Callable[[str], None] = lambda _: None
        self.job_id = ""
        self._has_given_up = False  # on telling Slurm of the job's end
        self._errors = threading.Thread(target=self._read_errors, daemon=True)
        self._errors.start()
        threading.Thread(target=self._read_variables, daemon=True).start()

    def await_grant(self, on_id: Callable[[str], object], reporter: Reporter) -> dict[str, str]:
        """Return the variables that the job adds. Meanwhile say why it waits."""
        begun, said, reason = time.monotonic(), list[str](), ""
        while True:
            try:
                news = self._news.get(timeout=min(max(1, (time.monotonic() - begun) / 3), 30))
            except queue.Empty:
                reason = self._explain_wait(reason, reporter)
                continue
            if isinstance(news, dict):
                for line in said:
                    reporter.notice(line)
                return news
            if news is None and self.job_id and not said:
                raise Cancelled(f"job {self.job_id} ended before it began: it was cancelled.")
            if news is None and self.job_id:
                why = commands.said("\n".join(said))
                raise VclustError(
                    f"job {self.job_id} ended before it began{why}", cause=Cause.SCHEDULER
                )
            if news is None:
                raise commands.refusal("salloc", "\n".join(said))
            if not self.job_id and (found := re.search(r"(?:Pending|Granted) job \w+ (\d+)", news)):
                self.job_id = found[1]
                if self.slurm:
                    on_id(self.job_id)
            if not _ROUTINE.search(news) and len(said) < 100:
                said.append(news)

    def release(self, status: int | None) -> None:
        """End the job with that status. Without one, it is cancelled, granted or not."""
        assert self._child.stdin
        if status is None:
            self._lifeline.cut()
        with ignored(BrokenPipeError), self._child.stdin as holder:
            holder.write(b"" if status is None else f"{status}\n".encode())
        self._errors.join(_RELEASE_SECONDS)
        with ignored(subprocess.TimeoutExpired):  # then it goes on trying to tell Slurm
            self._child.wait(0 if self._errors.is_alive() else 5)
        if self._child.returncode is not None:
            self._lifeline.cut()
        if self._has_given_up and self.job_id and self.slurm:
            self._cancel(self.slurm)

    def _cancel(self, slurm: commands.Slurm) -> None:
        deadline = time.monotonic() + _RETRY_SECONDS
        while time.monotonic() < deadline:
            with ignored(Unreachable):
                return slurm.cancel(self.job_id)
            time.sleep(2)
        raise SchedulerAway(
            f"Slurm does not answer, so job {self.job_id} keeps its nodes.",
            f"Once it does, run: scancel {self.job_id}",
        )

    def _explain_wait(self, last: str, reporter: Reporter) -> str:
        if not self.job_id or not (slurm := self.slurm):
            return last
        with ignored(Unreachable):
            for row in slurm.queue(self.job_id):
                reason = states.explain_wait(row)
                if reason not in ("", last) and row.state in ("PENDING", "CONFIGURING"):
                    if error := limits.is_suspect(reason) and limits.refusal(slurm, self.job_id):
                        raise error
                    reporter.notice(f"job {self.job_id} is pending: {reason}")
                    reporter.progress(f"waiting for job {self.job_id}")
                    return reason
        return last

    def _read_errors(self) -> None:
        assert self._child.stderr
        with self._child.stderr as errors:
            for line in errors:
                text = line.decode(errors="replace").rstrip()
                self._has_given_up |= "Unable to clean up" in text
                self._news.put(text)
                self.on_line(text)

    def _read_variables(self) -> None:
        assert self._child.stdout
        text = b""
        with self._child.stdout as output:
            while not text.endswith(b"\0\0") and (piece := os.read(output.fileno(), 1 << 16)):
                text += piece
        if not text.endswith(b"\0\0"):
            self._errors.join(5)
            self._news.put(None)
            return
        pairs, shells = environment.parse_variables(text).items(), ("_", "PWD", "OLDPWD", "SHLVL")
        self._news.put({k: v for k, v in pairs if self._env.get(k) != v and k not in shells})
