"""`ssh` and `scp`."""

import os
import signal
from typing import NoReturn

import click

from ...client import ssh as access
from ...model.errors import UsageError
from .. import options
from ..job_selection import ready_job
from ..parsing import ForProgram


def _become(program: str, words: list[str]) -> NoReturn:
    argv = [*access.command_line(program, *ready_job()), *words]
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    os.execv(argv[0], argv)


@click.command(cls=ForProgram, options_metavar="[OPTIONS] [SSH-OPTION...] [USER@]VM [COMMAND...]")
@options.selection
@click.option("--config", is_flag=True, help="Print the path of an ssh configuration for the job.")
def ssh(words: list[str], config: bool) -> None:
    """Run ssh to a VM, with the job's own keys. You have your own name there, and sudo.

    \b
      vclust ssh vm1
      vclust ssh -L 8888:localhost:8888 root@vm0 jupyter lab
      rsync -a -e 'vclust ssh' src vm0:
    """
    if config == bool(words):
        raise UsageError("give a VM, as in `vclust ssh vm0`, or else --config.")
    if not config:
        _become("ssh", words)
    click.echo(os.fsencode(access.configuration(*ready_job())))


@click.command(cls=ForProgram, options_metavar="[OPTIONS] [SCP-OPTION...] SOURCE... TARGET")
@options.selection
def scp(words: list[str]) -> None:
    """Run scp, with the job's own keys. A path in a VM is [USER@]VM:PATH."""
    if len(words) < 2:
        raise UsageError("give a source and a target, as in: vclust scp -r src vm0:")
    _become("scp", words)
