"""Clusters whose launcher is a thread of this process, which must be vclust's own."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TYPE_CHECKING

from ...model import lifecycle
from ...model.errors import Cause, UsageError
from ...model.report import Reporter
from ...model.request import Request
from ...system.debug_log import ignored
from ...system.signals import Interrupted
from .backend import backend_of

if TYPE_CHECKING:
    from ...launcher.launcher import Launcher


@contextmanager
def allocate(
    request: Request,
    reporter: Reporter,
    command: Sequence[str] | None = None,
    forwards: bool = False,
) -> "Iterator[Launcher]":
    """Start a cluster that ends with the block, or with `command`; an empty one is a shell.

    If it `forwards`, the ports of a Compose file are on this host before the command starts.
    """
    backend = backend_of(request)
    # Loading takes most of a start, so each import comes after what can run beside it.
    with closing(backend.manager.expect(request)) as head_start:
        from .prepare import prepare, succession_of

        prepared = prepare(backend, request, reporter, may_nest=command is None)
        _, manager, request, plan, _ = prepared
        head_start.note_checked()
        from ...checkpoints.work import BatchWork
        from ...launcher.host_commands import HostCommand
        from ...launcher.launcher import Launcher

        with succession_of(prepared, False, reporter) as claims:
            allocation = manager.allocate(request, reporter)
            if claims:
                with ignored(UsageError):  # the claim then lapses by itself
                    claims.name_job(allocation.directory.path)
    commands = [] if command is None else [HostCommand(command)]
    work = BatchWork(is_heir=bool(claims and claims.is_heir))
    launcher = Launcher(allocation, plan, commands, True, reporter, work)
    ports = ExitStack()
    if forwards and request.stack:
        from ..forward import forwarding_published

        launcher.on_ready = lambda job: ports.enter_context(forwarding_published(job, reporter))
    ending = lifecycle.failed("its client failed", Cause.CLIENT)
    thread = threading.Thread(target=launcher.run, daemon=True)
    try:
        thread.start()
        yield launcher
        ending = lifecycle.finished(0)
    except KeyboardInterrupt as interrupt:
        number = interrupt.number if isinstance(interrupt, Interrupted) else signal.SIGINT
        ending = lifecycle.signalled(number)
        raise
    finally:
        while thread.ident and not launcher.released.is_set():
            with suppress(KeyboardInterrupt):  # the release is bounded, and must finish
                launcher.on_end(ending)
                launcher.released.wait()
        ports.close()
