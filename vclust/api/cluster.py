"""`Cluster`: a running job, as a Python program sees it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Self, Unpack

from ..client.checkpoints import Checkpoints, Machines
from ..client.console_logs import console_text, log_bytes
from ..client.copy.fetches import Source
from ..client.copy.transfer import Copier
from ..client.forward.ports import ForwardedPort
from ..client.jobs import Jobs
from ..client.keys import Keys
from ..client.services import SETTLE_SECONDS, Services
from ..client.tasks.queue import Tasks, summary
from ..jobs.record import Job
from ..model.definition import vm_name
from ..model.errors import UsageError
from ..model.service import parse_signal
from ..model.tasks.array import Array
from ..model.tasks.ids import Choice
from ..model.tasks.task import MAX_TASKS, argv_of, command_of, options_of
from ..model.text import quoted
from ..protocol.calls import Service, ServiceInfo
from ..protocol.task_calls import TaskInfo
from .arguments import (
    CommandLike,
    PathLike,
    TaskIds,
    VmLike,
    Vms,
    checked_array,
    checked_timeout,
    choice_of,
    keywords,
    one_rank,
    several,
    text_of,
    words_of,
)
from .forwarding import displayed, forwarded
from .futures import TaskFuture, Watcher
from .notices import REPORTER
from .results import RunResult
from .running import RunOptions, Surroundings, run_in
from .testing.controls import Controls
from .testing.network import Network
from .testing.vm import Vm


class TaskOptions(Surroundings, total=False):
    name: str | None
    cores: int
    mpi: bool
    vms: Vms | None
    priority: int
    timeout: float | None
    retries: int
    stdin: PathLike | None
    stdout: PathLike | None
    stderr: PathLike | None
    merge: bool
    pty: bool
    log: PathLike | None
    resume: bool


class Cluster(Controls):
    """A running job. It comes from `allocate` or `connect`, and any thread or child may use it."""

    def __init__(self, jobs: Jobs, job: Job) -> None:
        super().__init__(jobs, job)
        self._tasks = Tasks(jobs, job, REPORTER)
        self._watcher = Watcher(self._tasks, Tasks(jobs, job, REPORTER))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[[Job], "Cluster"], tuple[Job]]:
        return _reopened, (self._job,)

    def __repr__(self) -> str:
        return f"<vclust.Cluster {self._job.label}: {self._job.definition}>"

    def __getitem__(self, vm: VmLike) -> Vm:
        """A handle on one VM, by its rank, by vmN, or by any other name that only it has."""
        return Vm(self, one_rank(vm, self._job), self._jobs, self._job)

    def __iter__(self) -> Iterator[Vm]:
        return (self[rank] for rank in range(self._job.vm_count))

    @property
    def job_id(self) -> str:
        return self._job.id

    @property
    def vms(self) -> list[str]:
        return list(map(vm_name, range(self._job.vm_count)))

    @property
    def keys(self) -> Keys:
        """The keys that the job's scripts share."""
        return Keys(self._jobs, self._job)

    @property
    def net(self) -> Network:
        """Its network's faults and captures."""
        return Network(self._jobs, self._job)

    def close(self) -> None:
        """Let go of the job, which runs on. Futures that are not done get an exception."""
        self._watcher.close()
        self._tasks.close()

    def run(self, command: CommandLike, vm: VmLike = 0, **options: Unpack[RunOptions]) -> RunResult:
        """Run a command in one VM, and return when it has ended, however it has."""
        if len(ranks := self._ranks(vm)) > 1:
            raise UsageError(f"{vm!r} names {len(ranks)} VMs.", "Use run_all.")
        return self.run_all(command, ranks, **options)[vm_name(ranks[0])]

    def run_all(
        self, command: CommandLike, vms: Vms | None = None, **options: Unpack[RunOptions]
    ) -> dict[str, RunResult]:
        """Run a command in several VMs at once, by default all but those that you have stopped."""
        return run_in(self._job, self._ranks(vms), command, options, is_for_all=vms is None)

    def copy_to(
        self, source: PathLike, target: PathLike, vms: Vms | None = None, *, user: str | None = None
    ) -> None:
        """Copy a file, a tree or a pattern's matches from this host; by default to every VM."""
        ranks = self._ranks(vms)
        Copier(self._job, user, REPORTER).to_vms([text_of(source)], ranks, text_of(target))

    def copy_from(
        self, source: PathLike, target: PathLike, vm: Vms = 0, *, user: str | None = None
    ) -> None:
        """Copy a file, a tree or a pattern's matches to this host.

        From a list of VMs, or a set of several, each gets its own directory in `target`.
        """
        ranks = self._ranks(vm)
        is_apart = len(ranks) > 1 or not isinstance(vm, VmLike)
        sources = [Source(rank, text_of(source), is_apart) for rank in ranks]
        Copier(self._job, user, REPORTER).from_vms(sources, text_of(target))

    def forward(
        self,
        *ports: str,
        allow: str | Iterable[str] = (),
        public: bool = False,
        address: str | None = None,
    ) -> AbstractContextManager[list[ForwardedPort]]:
        """Forward each `[LOCAL:]VM:PORT`, by default the Compose file's, during a `with` block."""
        return forwarded(self._job, ports, allow, public, address)

    def display(
        self,
        vm: VmLike = 0,
        *,
        port: int | None = None,
        allow: str | Iterable[str] = (),
        public: bool = False,
        address: str | None = None,
    ) -> AbstractContextManager[ForwardedPort]:
        """Give a VM's screen to VNC viewers on a port of this host, during a `with` block."""
        return displayed(self._job, one_rank(vm, self._job), port, allow, public, address)

    def reset(self, vms: Vms | None = None) -> None:
        """Reset VMs, by default all, and return at once. `run` waits until they are up again."""
        Machines(*self._client).reset(self._ranks(vms))

    def save(self, vm: VmLike = 0, image: str | None = None) -> str:
        """Save a VM's disk as a new revision of `image`, by default its own. Return `NAME@N`."""
        return Machines(*self._client).save(one_rank(vm, self._job), image).label

    def checkpoint(self, directory: PathLike, *, keep_running: bool = False) -> None:
        """Save every VM's memory and disk for `vclust.restore`. By default the job then ends."""
        Checkpoints(*self._client).make(text_of(directory), bool(keep_running), lambda _: None)

    def console_log(self, vm: VmLike = 0) -> str:
        """What a VM's serial console has shown so far, also after the job's end."""
        return console_text(self._jobs.console_logs(self._job, one_rank(vm, self._job)))

    def start_service(
        self,
        name: str,
        command: CommandLike,
        vms: Vms | None = None,
        *,
        tags: str | Iterable[str] = (),
        init: str = "",
        core_dumps: bool = False,
        pty: bool = False,
        settle: float = SETTLE_SECONDS,
        **options: Unpack[Surroundings],
    ) -> list[ServiceInfo]:
        """Start a service. If it ends within `settle` seconds, raise VclustError."""
        given = keywords(options, Surroundings) | {"pty": pty}
        spec = command_of(argv_of(words_of(command)), given)
        service = Service(name, spec, tuple(several(tags)), init, bool(core_dumps), settle)
        return Services(*self._client).start(service, self._ranks(vms), vms is None)

    def services(
        self,
        names: str | Iterable[str] = (),
        vms: Vms | None = None,
        *,
        tags: str | Iterable[str] = (),
    ) -> list[ServiceInfo]:
        """List the services with any of the names and all of the tags; by default all."""
        return Services(*self._client).describe(self._ranks(vms), several(names), several(tags))

    def stop_services(
        self,
        names: str | Iterable[str] = (),
        vms: Vms | None = None,
        *,
        tags: str | Iterable[str] = (),
        signal: str | int | None = None,
        timeout: float | None = None,
    ) -> list[ServiceInfo]:
        """Stop the services that `services` would list. KILL follows after `timeout`.

        `signal` is TERM by default, or a service's `stop_signal`.
        """
        ranks, number = self._ranks(vms), 0 if signal is None else parse_signal(signal)
        return Services(*self._client).stop(ranks, several(names), several(tags), number, timeout)

    def service_log(self, name: str, vm: VmLike = 0) -> bytes:
        """What a service has written so far, also after the job's end."""
        rank = one_rank(vm, self._job)
        if not (files := list(Services(*self._client).log_files(name, rank))):
            raise UsageError(f"there is no service {quoted(name)} in {vm_name(rank)}.")
        return log_bytes(files)

    def submit(self, command: CommandLike, **options: Unpack[TaskOptions]) -> TaskFuture:
        """Queue a task. When this returns, its log has it."""
        return self._submit([command], False, options)[0]

    def submit_many(
        self, commands: Iterable[CommandLike], **options: Unpack[TaskOptions]
    ) -> list[TaskFuture]:
        """Queue a task for each command, or none at all, with one write to the log."""
        if isinstance(commands, str):
            raise UsageError("submit_many takes a list of commands.", "Use submit for one.")
        return self._submit(commands, True, options)

    def submit_array(
        self,
        command: CommandLike,
        indexes: str | Iterable[int],
        *,
        at_once: int | None = None,
        **options: Unpack[TaskOptions],
    ) -> list[TaskFuture]:
        """Queue the command for each index, which it gets in $VCLUST_TASK_INDEX.

        `indexes` are numbers, or text such as "1-100". The futures are in their rising order.
        """
        return self._submit([command], True, options, checked_array(indexes, at_once))

    def _submit(
        self,
        commands: Iterable[CommandLike],
        appends: bool,
        options: TaskOptions,
        array: Array | None = None,
    ) -> list[TaskFuture]:
        given, vms = keywords(options, TaskOptions), options.get("vms")
        asked = options_of(() if vms is None else self._ranks(vms), appends, given)
        log, resumes = given.get("log"), bool(given.get("resume"))
        if resumes and log is None:
            raise UsageError("resume needs the log of the earlier run.")
        if not (every := list(map(words_of, commands))) or (array and not array.indexes):
            return []
        is_mpi = bool(options.get("mpi"))
        accepted = self._tasks.submit(every, asked, is_mpi, log, resumes, array=array)
        return self._watcher.watch(accepted.ids)

    def tasks(self) -> list[TaskInfo]:
        """List all of the job's tasks, whoever has submitted them, also after its end."""
        return list(self._tasks.describe(Choice()))

    def wait_tasks(
        self, ids: TaskIds = None, *, name: str | None = None, timeout: float | None = None
    ) -> dict[str, int]:
        """Wait for tasks, by default all, and count them by state. Raise TimeoutError."""
        tally = self._tasks.wait(choice_of(ids, name), checked_timeout(timeout))
        if tally.is_late:
            raise TimeoutError(f"after {timeout:g} s: {summary(tally.counts)}.")
        return {str(state): count for state, count in tally.counts.items()}

    def cancel_tasks(
        self, ids: TaskIds = None, *, name: str | None = None, states: str | Iterable[str] = ()
    ) -> list[int]:
        """Cancel tasks, by default all. Return the ids of those that had not ended, once gone."""
        self._tasks.await_cancelled(cancelled := self._tasks.cancel(choice_of(ids, name, states)))
        return cancelled

    def retry_tasks(
        self, ids: TaskIds = None, *, name: str | None = None, states: str | Iterable[str] = ()
    ) -> list[int]:
        """Queue failed or cancelled tasks again, by default all, and return their ids."""
        return self._tasks.retry(choice_of(ids, name, states))

    def limit_tasks(self, count: int | None) -> None:
        """Run at most `count` tasks at once. 0 pauses the queue, and None lifts the limit."""
        if count is not None and (type(count) is not int or not 0 <= count <= MAX_TASKS):
            raise UsageError(f"{count!r} is not a limit.", f"Write 0 to {MAX_TASKS}, or None.")
        self._tasks.limit(True, count)

    def task_limit(self) -> int | None:
        return self._tasks.limit(False).limit


def _reopened(job: Job) -> Cluster:
    return Cluster(Jobs(), job)
