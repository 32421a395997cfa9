"""Puts the task queue into a checkpoint: a copy of each log, and the little that logs lack."""

from pathlib import Path

from msgspec.structs import replace

from ..checkpoints import packing
from ..checkpoints.work import KeptLog, KeptQueue
from ..images.blobs import Progress
from ..model.tasks.ids import spans_of
from .journal import Journal
from .queue import Queue


async def note(queue: Queue, default_log: str, with_environments: bool) -> KeptQueue:
    """The queue as it is while its VMs are paused. Only hostfs needs the submitters' variables."""
    await queue.sync()
    ids: dict[str, list[int]] = {path: [] for path in queue.journals}
    environments: dict[int, tuple[dict[str, str], list[int]]] = {}
    setbacks = []
    for task in queue.tasks.values():
        ids[task.log].append(task.id)
        if not task.has_ended and (task.failures or task.losses):
            setbacks.append((task.id, task.failures, task.losses))
        if with_environments and (env := task.options.command.caller_env):
            environments.setdefault(id(env), (env, []))[1].append(task.id)
    logs = tuple(
        KeptLog(path, path == default_log, journal.size, spans_of(ids[path]))
        for path, journal in queue.journals.items()
        if not journal.is_corrupt
    )
    spread = [(env, spans_of(users)) for env, users in environments.values()]
    return KeptQueue(logs, queue.scheduler.limit, setbacks, spread)


def write(queue: Queue, kept: KeptQueue, files: Path) -> KeptQueue:
    """Copy the logs as they were then. This blocks, and the queue may go on meanwhile."""

    def copied(log: KeptLog) -> KeptLog:
        path, copy = Path(log.path), _pack(queue.journals[log.path], log.size, files)
        return replace(log, copy=copy, path=path.name if path.parent == files.parent else log.path)

    return replace(kept, logs=tuple(map(copied, kept.logs)))


def _pack(journal: Journal, size: int, files: Path) -> str:
    done = 0

    def read(count: int) -> bytes:
        nonlocal done
        data = journal.read(done, min(count, size - done))
        done += len(data)
        return data

    return packing.pack(read, files, Progress())
