"""Jobs that outlive the process that starts them."""

import os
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
from .backend import backend_of
from .batch_scripts import Batch, header_of, read_script
from .prepare import prepare, succession_of

if TYPE_CHECKING:
    from ...checkpoints.store import Checkpoint


def allocate_detached(request: Request, reporter: Reporter) -> Job:
    """Start a job with no command, and return when every VM is ready."""
    prepared = prepare(backend_of(request), request, reporter, may_nest=False)
    jobs, manager, request, plan, _ = prepared
    with succession_of(prepared, False, reporter) as claims:

        def write(directory: JobDirectory) -> None:
            write_request(directory, plan, (), BatchWork(is_heir=bool(claims and claims.is_heir)))
            if claims:
                claims.name_job(directory.path)

        job = manager.submit(request, Handover(write), reporter)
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
    prepared = prepare(backend_of(request), request, reporter, may_nest=True, script=headers)
    if prepared.manager.runs_here and "VCLUST_RANK" in os.environ and CLUSTER_MARK in os.environ:
        raise UsageError(
            "a job submitted from a host rank would end with it.", "Submit it from outside."
        )
    with succession_of(prepared, True, reporter) as claims:
        token = claims.token if claims else os.urandom(6).hex()
        guest_script = guest_script and replace(guest_script, key=SCRIPT_KEY + token)
        work = BatchWork(token, guest_script, host_script, (*batch.command,))
        handover = Handover(lambda _: None, True, batch.output, batch.error)
        if claims and prepared.restored:
            work = _with_earlier(replace(work, is_heir=claims.is_heir), prepared.restored)
            handover = _with_earlier_outputs(handover, work, prepared.restored)
        request = claims.request if claims else prepared.request
        plan = replace(prepared.plan, request=replace(request, uses=()))

        def write(directory: JobDirectory) -> None:
            write_request(directory, plan, _commands(directory, work, request), work)
            if claims:
                claims.name_job(directory.path)

        scripts = [script for script in (batch.host_script, batch.guest_script) if script]
        handover = handover._replace(write=write, scripts=scripts)
        return prepared.manager.submit(request, handover, reporter)


def _with_earlier(work: BatchWork, restored: "Checkpoint") -> BatchWork:
    """Add the checkpoint's script, unless it has another. `--ckpt` also leaves a host command."""
    earlier, script = restored.work.batch, work.guest_script
    if not script or (earlier.guest_script and earlier.guest_script.text == script.text):
        work = replace(work, guest_script=earlier.guest_script)
        if restored.request.ckpt and not work.has_host_command:
            work = replace(work, command=earlier.command, host_script=earlier.host_script)
            work = replace(work, directory=earlier.directory)
    return work


def _with_earlier_outputs(handover: Handover, work: BatchWork, restored: "Checkpoint") -> Handover:
    """Go on in the saved job's output files. None is emptied, even if it is named again."""
    files = [literal(path) for path, _ in restored.work.outputs if path.startswith("/")]
    script, output, error = restored.work.batch.guest_script, handover.output, handover.error
    if not files or not (restored.request.ckpt or script):
        return handover
    if work.is_heir and work.guest_script == script and output is None:
        output, error = files[0], error or (files[1] if files[1:] else None)
    given = {os.path.realpath(name) for name in (output, error) if name}
    appends = not given.isdisjoint(map(os.path.realpath, files))
    return handover._replace(output=output, error=error, appends=appends)


def _commands(directory: JobDirectory, work: BatchWork, request: Request) -> list[HostCommand]:
    place = work.directory or None
    commands = [HostCommand(work.command, directory=place)] if work.command else []
    if script := work.host_script:
        copy = _keep(directory, "host-script", script)
        commands.append(HostCommand([*script.interpreter, copy], directory=place))
    if script := work.guest_script:
        commands.append(_in_first_rank(directory, script, request.templates()[0].is_vm))
    return commands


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
