"""Jobs that outlive the process that starts them."""

import os

from ...batch.manager import Handover
from ...guest.command import GUEST_SCRIPT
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
from .batch_scripts import Batch, Script, read_script
from .prepare import prepare


def allocate_detached(request: Request, reporter: Reporter) -> Job:
    """Start a job with no command, and return when every VM is ready."""
    jobs, manager, request, plan = prepare(request, reporter, may_nest=False)
    job = manager.submit(request, Handover(lambda to: write_request(to, plan, ())), reporter)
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
    headers = b"\n".join(script.header for script in (host_script, guest_script) if script)
    _, manager, request, plan = prepare(request, reporter, may_nest=True, script=headers)
    if manager.runs_here and "VCLUST_RANK" in os.environ and CLUSTER_MARK in os.environ:
        raise UsageError(
            "a job submitted from a host rank would end with it.", "Submit it from outside."
        )

    def write(directory: JobDirectory) -> None:
        commands = [HostCommand(batch.command)] if batch.command else []
        if host_script:
            copy = _keep(directory, "host-script", host_script)
            commands.append(HostCommand([*host_script.interpreter, copy]))
        if guest_script:
            commands.append(_in_first_rank(directory, guest_script, request.templates()[0].is_vm))
        write_request(directory, plan, commands)

    scripts = [script for script in (batch.host_script, batch.guest_script) if script]
    handover = Handover(write, True, batch.output, batch.error, scripts)
    return manager.submit(request, handover, reporter)


def _keep(directory: JobDirectory, name: str, script: Script) -> str:
    write_atomically(directory.path / name, script.text, mode=0o700)
    return str(directory.path / name)


def _in_first_rank(directory: JobDirectory, script: Script, is_vm: bool) -> HostCommand:
    copy = _keep(directory, "guest-script", script)
    run = [*spawn.module("vclust"), "run", "-w", "vm0", "--"]
    if not is_vm:
        return HostCommand([*run, *script.interpreter, copy], is_relay=True)
    store = f"PATH=$PATH:{TOOLS} cat >{GUEST_SCRIPT}"  # a container may have no cat
    receive = ["/bin/sh", "-c", f'{store} && exec "$@" {GUEST_SCRIPT} </dev/null', "sh"]
    return HostCommand([*run, *receive, *script.interpreter], stdin=copy, is_relay=True)
