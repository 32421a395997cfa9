"""Takes up the services of a restored VM, and any script that its job does not wait for."""

from pathlib import Path

from ...checkpoints import packing
from ...checkpoints.work import RankWork
from ...guest.command import SCRIPT_KEY, Command
from ...guest.wire import Kind, Payload
from ...protocol.envelope import Notice
from ...vm.console import Console
from ..rank import Node, Rank
from .background import BackgroundCommand, marked
from .services import RunningService


def take_up_services(
    node: Node, number: int, rank: Rank, work: RankWork, files: Path | None = None
) -> None:
    """Take up a VM's saved services.

    A checkpoint has their logs among its `files`. After a rewind, the logs just go on.
    """
    for kept in work.services:
        own = rank.own_service if kept.phase else None
        service = own or RunningService(node, number, rank, kept.request, kept.key)
        rank.services[service.name] = service
        log = b"".join(packing.content(files / kept.log)) if files else b""
        service.take_up(kept, log, bool(files) and node.plan.ends_commands)


def take_up(node: Node, number: int, rank: Rank) -> None:
    work, files = node.plan.work_of(number), Path(*node.plan.saved[number].spec.source or ())
    take_up_services(node, number, rank, work, files)
    for key, channel in work.channels.items():
        if key.startswith(SCRIPT_KEY) and key != node.plan.script_key and not channel.result:
            _log_script(node, rank, key)


def _log_script(node: Node, rank: Rank, key: str) -> None:
    log = Console(path := node.job_dir / "logs/script.log")

    def record(kind: Kind, data: Payload) -> Payload:
        log.write(bytes(data))
        return data

    node.tell(Notice(f"the checkpoint's -b script runs on, and writes to {path}"))
    BackgroundCommand(rank, key, marked(Command(["sh"], {}), key), record, lambda _: None).start()
