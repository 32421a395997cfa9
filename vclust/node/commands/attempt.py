"""One attempt at a task, from the queue's order to the report."""

import asyncio
import time
from collections.abc import Callable

from ...checkpoints.work import KeptAttempt
from ...guest.command import CANCELLED, LOST, NOT_STARTED, Command, Result
from ...guest.wire import CHUNK, Kind, Payload
from ...model.tasks.task import Options, name_of, task_argv
from ..messages import Loss, StartTask, TaskEnded
from ..rank import Node, Rank
from .background import BackgroundCommand, marked, new_key
from .task_files import TaskFiles


class Attempt:
    def __init__(
        self,
        node: Node,
        rank: Rank,
        order: StartTask,
        options: Options,
        on_end: Callable[[TaskEnded], None],
    ) -> None:
        self._node = node
        self._rank = rank
        self._order = order
        self._options = options
        self._on_end = on_end
        self._name = name_of(order.words, options)
        self._key = order.kept.key if order.kept else new_key()
        self.rank_number = order.shares[0][0]
        self.files = TaskFiles(options, order, self._name)
        self._main: BackgroundCommand | None = None
        self._verdict: Result | None = None  # why it was stopped
        self._has_peer_panicked = False  # another of its VMs, if it has several
        self._started_at: float | None = None
        self._loss: Loss | None = None
        self._panicked_rank: int | None = None
        self._has_ended = False
        self.closing: asyncio.Future[None] | None = None  # of its files, once it has ended

    def begin(self) -> None:
        kept, verdict = self._order.kept, None
        try:
            self.files.open(self._rank.fed(self._key), kept.outputs if kept else ())
        except OSError as error:
            verdict = Result(NOT_STARTED, 125, str(error))
            if not kept:
                self._conclude(verdict)
                return
        self._started_at = kept.started_at if kept else time.time()
        self._launch(self._command())
        if self.files.has_lost_output:  # so it is run again
            verdict = Result.lost("ran it in a checkpoint, and its output has since been cut")
            self._loss = Loss(self.rank_number, True, False)
        if verdict := (kept and kept.verdict) or verdict:
            self._stop(verdict)

    def keep(self) -> KeptAttempt:
        """The attempt, for a checkpoint."""
        outputs = self.files.keep()
        return KeptAttempt(self._order.id, self._key, self._started_at, self._verdict, outputs)

    def cancel(self) -> None:
        self._stop(Result(CANCELLED, 143, "was cancelled"))

    def _command(self) -> Command:
        command, order = self._options.command, self._order
        identity = {
            "VCLUST_TASK_ID": str(order.id),
            "VCLUST_TASK_NAME": self._name,
            "VCLUST_TASK_SLOTS": str(command.cores),
            "VCLUST_TASK_ATTEMPT": str(order.attempt),
            "JOB_ID": str(order.id),
            "JOB_NAME": self._name,
            "NSLOTS": str(command.cores),
        }
        if order.index is not None:  # the schedulers' variables are those of the job's own array
            identity["VCLUST_TASK_INDEX"] = str(order.index)
        return command._replace(
            argv=task_argv(order.words),
            env=identity | command.env,
            cores=order.shares[0][1],
            has_input=bool(self._options.stdin or command.terminal),
            cwd_variable="SGE_O_WORKDIR",
        )

    def _launch(self, command: Command) -> None:
        name = f"task {self._order.id}"
        main = self._main = BackgroundCommand(
            self._rank, name, marked(command, self._key), self._record, self._on_exit
        )
        main.start()
        if self._options.stdin and not self._has_ended:
            main.on_room = self._feed
            self._feed()

    def _feed(self) -> None:
        assert self._main
        try:
            while self._main.room:
                if not (data := self.files.read(min(self._main.room, CHUNK))):
                    self._main.on_room = lambda: None
                    self._main.tell(Kind.STDIN_END)
                    return
                self._main.tell(Kind.STDIN, data)
        except OSError as error:
            self._stop(Result.lost(str(error)))

    def _record(self, kind: Kind, data: Payload) -> Payload:
        try:
            self.files.write(kind, data)
        except OSError as error:
            self._stop(Result.lost(str(error)))
        return data

    def _stop(self, verdict: Result) -> None:
        if not self._verdict and not self._has_ended:
            self._verdict = verdict
            if self._main:
                self._main.stop(self._node.plan.grace)

    def _on_exit(self, result: Result) -> None:
        assert self._main
        self._note_loss(result, self.rank_number, self._main.has_begun)
        self._conclude(result)

    def _note_loss(self, result: Result, rank: int, has_begun: bool) -> None:
        """Note that a rank was lost, so that the queue runs the task again without a retry.

        After a panic it does not: the task may be the cause, and would crash one VM after another.
        """
        if result.outcome != LOST or self._verdict:
            return
        if has_begun and (self._rank.has_panicked or self._has_peer_panicked):
            self._panicked_rank = rank
        else:
            is_out = rank == self.rank_number and self._rank.is_lost
            self._loss = Loss(rank, has_begun, is_out)

    def _conclude(self, result: Result) -> None:
        if verdict := self._verdict:
            status = (verdict.outcome == CANCELLED and result.status) or verdict.status
            result = result._replace(outcome=verdict.outcome, status=status, reason=verdict.reason)
        self._has_ended, ended_at = True, time.time()

        def report(fault: BaseException | None) -> None:
            final = result
            if fault and not result.status:
                final = result._replace(outcome=LOST, status=125, reason=str(fault))
            times = self._started_at, ended_at
            self._on_end(TaskEnded(self._order.run, final, *times, self._loss, self._panicked_rank))

        if self.files.outputs:
            self.closing = asyncio.get_running_loop().run_in_executor(None, self.files.close)
            self.closing.add_done_callback(lambda done: report(done.exception()))
        else:
            self.files.close()
            report(None)
