"""The `vclust` command as click sees it: a group whose commands load when they are used."""

import importlib
import os
from typing import TYPE_CHECKING

import click

from .. import __version__
from ..model.errors import UsageError
from . import options
from .other_names import no_such_command
from .parsing import ForProgram

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

COMPLETION_VARIABLE = "_VCLUST_COMPLETE"  # the scripts of `completion` set it
# The module and the summary of each command, so that --help imports none of them.
_SECTIONS = {
    "Common commands": {
        "alloc": ("allocate", "Start a cluster, and run a command or a shell beside it."),
        "run": ("run", "Run a command in the VMs."),
        "batch": ("allocate", "Start a cluster in the background, with output to a file."),
        "ps": ("jobs", "List your jobs."),
        "show": ("jobs", "Describe a job and its VMs."),
        "logs": ("logs", "Print or follow a job's events, consoles, services and output."),
        "cp": ("access", "Copy files and trees to or from VMs, with no sshd."),
        "ssh": ("ssh", "Log in to a VM, or run a command there, through ssh."),
        "wait": ("jobs", "Wait for a job to end, and exit with its status."),
        "cancel": ("jobs", "End jobs, and release all that they hold."),
    },
    "Images and storage": {
        "image": ("images", "Import, list, export, resize and delete images."),
        "template": ("templates", "List and describe templates."),
        "volume": ("volumes", "List and delete the named volumes of Compose files."),
        "save": ("checkpoints", "Save a VM's disk as an image."),
        "ckpt": ("checkpoints", "Save a whole cluster, memory included, as a checkpoint."),
    },
    "Work in a cluster": {
        "task": ("task.manage", "Queue commands in a cluster, and follow them."),
        "service": ("services", "Start, list and stop long-running commands."),
        "attach": ("services", "Join a service or a running task."),
        "key": ("keys", "Share keys among a job's scripts, and meet at barriers."),
    },
    "Other ways into a VM": {
        "forward": ("forward", "Bring ports of VMs to this host, with no sshd."),
        "console": ("access", "Join a VM's serial console, or print its log."),
        "nc": ("access", "Connect stdin and stdout to a port of a VM."),
        "scp": ("ssh", "Copy files through ssh."),
    },
    "Watching and breaking a cluster": {
        "top": ("vm.top", "Show what each VM uses."),
        "net": ("net", "Partition, delay, drop, throttle and capture the VMs' traffic."),
        "vm": ("vm.power", "Kill, start and pause VMs, skew their clocks, and look inside."),
        "reset": ("checkpoints", "Reset VMs, as their reset button would."),
        "snapshot": ("vm.snapshots", "Record a whole cluster, to rewind to."),
        "rewind": ("vm.snapshots", "Take the whole cluster back to a snapshot."),
    },
    "Set-up and upkeep": {
        "doctor": ("doctor", "Check this host or the compute nodes, and say what to fix."),
        "gc": ("gc", "Clear what crashes have left, and trim the caches."),
        "admin": ("admin", "Set up a site, as root."),
        "completion": ("reference", "Print a script for a shell's completion."),
        "manpages": ("reference", "Write the man pages."),
        "help": ("reference", "Describe a command."),
    },
}
COMMANDS = {name: entry for section in _SECTIONS.values() for name, entry in section.items()}


def _finish(command: click.Command, is_completing: bool) -> None:
    """Give a command and its subcommands -v. File arguments are paths only for completion."""
    for inner in getattr(command, "commands", {}).values():
        _finish(inner, is_completing)
    has_verbose = any(param.name == "verbose" for param in command.params)
    if not has_verbose and not isinstance(command, click.Group | ForProgram):
        options.verbose(command)
    for param in command.params if is_completing else ():
        if param.metavar in ("FILE", "DIR", "SOURCE... TARGET"):
            param.type = click.Path()


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            if ctx.resilient_parsing:
                return None
            raise no_such_command("", cmd_name, COMMANDS)
        module = importlib.import_module(f"{__package__}.commands.{COMMANDS[cmd_name][0]}")
        command: click.Command = getattr(module, cmd_name)
        _finish(command, ctx.resilient_parsing)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """A family that is typed bare, or with `help`, gives its help."""
        name, command, rest = super().resolve_command(ctx, args)
        if not isinstance(command, click.Group) or ctx.resilient_parsing:
            return name, command, rest
        if not rest or rest[0] == "help":
            return "help", self.get_command(ctx, "help"), [args[0], *rest[1:]]
        if rest[0] not in command.commands and not rest[0].startswith("-"):
            raise no_such_command(args[0], rest[0], command.commands)
        return name, command, rest

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list["CompletionItem"]:
        from click.shell_completion import CompletionItem

        names = (name for name in COMMANDS if name.startswith(incomplete))
        commands = [CompletionItem(name, help=COMMANDS[name][1]) for name in names]
        return commands + click.Command.shell_complete(self, ctx, incomplete)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for title, section in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(it.ljust(width), text) for it, (_, text) in section.items()])


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, "--version", message="vclust %(version)s")
@options.verbose
def vclust() -> None:
    """A private cluster of real VMs for the life of one job.

    \b
      vclust alloc tiny:4 -- vclust run -- uname -a
      vclust run --new tiny:2 --mount "$PWD:/src" -- ls /src
    """


def dispatch(arguments: list[str]) -> int:
    if instruction := os.environ.get(COMPLETION_VARIABLE):
        from click.shell_completion import shell_complete

        return shell_complete(vclust, {}, "vclust", COMPLETION_VARIABLE, instruction)
    try:
        with vclust.make_context("vclust", arguments or ["--help"]) as context:
            return int(vclust.invoke(context) or 0)
    except click.exceptions.Exit as early:
        return early.exit_code
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "vclust"
        raise UsageError(error.format_message(), f"See `{path} --help`.") from error
