"""Jobs that outlive the process that starts them."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ...batch.manager import Handover
from ...batch.outputs import literal
from ...checkpoints.work import BatchWork, Script
from ...guest.command import GUEST_SCRIPT, MARK, SCRIPT_KEY
from ...guest.programs import TOOLS
from ...jobs.directory import JobDirectory
from ...jobs.record import Job
from ...launcher.detached import write_request
from ...launcher.host_commands import HostCommand
from ...model.errors import UsageError
from ...model.report import Reporter
from ...model.request import Request
from ...system import spawn
from ...system.files import write_atomically
from ...system.processes import CLUSTER_MARK
from .batch_scripts import Batch, header_of, read_script
from .prepare import Prepared, prepare

if TYPE_CHECKING:
    from ...checkpoints.store import Checkpoint


def allocate_detached(request: Request, reporter: Reporter) -> Job:
    """Start a job with no command, and return when every VM is ready."""
    jobs, manager, request, plan, _ = prepare(request, reporter, may_nest=False)
    handover = Handover(lambda directory: write_request(directory, plan, (), BatchWork()))
    job = manager.submit(request, handover, reporter)
    try:
        return jobs.await_ready(job, reporter)
    except KeyboardInterrupt:
        jobs.cancel([job])
        raise


def submit(request: Request, batch: Batch, reporter: Reporter) -> Job:
    """Submit a batch job. Its scripts are copied, so later edits do not reach it."""
    if batch.command and batch.host_script:
        raise UsageError("give a COMMAND or -E FILE, not both.")
    if not os.stat(".").st_nlink:
        raise UsageError("the current directory has been removed.", "Change to another.")
    host_script = None if batch.host_script is None else read_script(batch.host_script)
    guest_script = None if batch.guest_script is None else read_script(batch.guest_script)
    # Of each, only the comments before its first command count.
    headers = b"\n".join(header_of(script) for script in (host_script, guest_script) if script)
    request = replace(request, ckpt=request.ckpt and os.path.abspath(request.ckpt))
    prepared = prepare(request, reporter, may_nest=True, script=headers)
    if prepared.manager.runs_here and "VCLUST_RANK" in os.environ and CLUSTER_MARK in os.environ:
        raise UsageError(
            "a job submitted from a host rank would end with it.", "Submit it from outside."
        )
    token, restored = os.urandom(6).hex(), prepared.restored
    guest_script = guest_script and replace(guest_script, key=SCRIPT_KEY + token)
    work = BatchWork(token, guest_script, host_script, (*batch.command,))
    if not (restored or request.ckpt):
        return _hand_over(prepared, batch, work, reporter)
    from .succession import Succession

    takes_over = not (guest_script or work.has_host_command)
    succession = Succession(prepared, takes_over, reporter)
    work, appends = replace(work, is_heir=succession.is_heir), False
    if restored:
        work = _with_earlier(work, restored)
        files = [literal(path) for path, _ in restored.work.outputs if path.startswith("/")]
        is_elsewhere = batch.output is not None or batch.error is not None
        if appends := bool(succession.is_heir and files and not is_elsewhere):
            batch = batch._replace(output=files[0], error=files[1] if files[1:] else None)
    plan = replace(prepared.plan, request=replace(succession.request, uses=()))
    prepared = prepared._replace(request=succession.request, plan=plan)
    return _hand_over(prepared, batch, work, reporter, succession.claim, appends)


def _with_earlier(work: BatchWork, restored: "Checkpoint") -> BatchWork:
    """Add the checkpoint's script. A job with `--ckpt` also leaves its host command."""
    earlier = restored.work.batch
    if restored.request.ckpt and not (work.has_host_command or work.guest_script):
        work = replace(work, command=earlier.command, host_script=earlier.host_script)
        work = replace(work, directory=earlier.directory)
    return replace(work, guest_script=work.guest_script or earlier.guest_script)


def _hand_over(
    prepared: Prepared,
    batch: Batch,
    work: BatchWork,
    reporter: Reporter,
    claim: Callable[[str, Path], None] = lambda token, job_dir: None,
    appends: bool = False,
) -> Job:
    _, manager, request, plan, _ = prepared

    def write(directory: JobDirectory) -> None:
        place = work.directory or None
        commands = [HostCommand(work.command, directory=place)] if work.command else []
        if script := work.host_script:
            copy = _keep(directory, "host-script", script)
            commands.append(HostCommand([*script.interpreter, copy], directory=place))
        if script := work.guest_script:
            commands.append(_in_first_rank(directory, script, request.templates()[0].is_vm))
        write_request(directory, plan, commands, work)
        claim(work.token, directory.path)

    scripts = [script for script in (batch.host_script, batch.guest_script) if script]
    handover = Handover(write, True, batch.output, batch.error, scripts, appends)
    return manager.submit(request, handover, reporter)


def _keep(directory: JobDirectory, name: str, script: Script) -> str:
    write_atomically(directory.path / name, script.text, mode=0o700)
    return str(directory.path / name)


def _in_first_rank(directory: JobDirectory, script: Script, is_vm: bool) -> HostCommand:
    copy = _keep(directory, "guest-script", script)
    run = [*spawn.module("vclust"), "run", "-w", "vm0", "--"]
    if not is_vm:
        return HostCommand([*run, *script.interpreter, copy], is_relay=True)
    run.insert(-1, f"--env={MARK}={script.key}")
    # A container may have no cat. A restored VM may still be reading an earlier script.
    store = f"(PATH=$PATH:{TOOLS}; rm -f {GUEST_SCRIPT}; cat >{GUEST_SCRIPT})"
    receive = ["/bin/sh", "-c", f'{store} && exec "$@" {GUEST_SCRIPT} </dev/null', "sh"]
    return HostCommand([*run, *receive, *script.interpreter], stdin=copy, is_relay=True)
