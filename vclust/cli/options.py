"""Options that several commands share."""

import os
import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import click

from ..model import units
from ..model.errors import UsageError
from ..model.report import blamed_on
from ..model.text import quoted

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

    from ..model.request import Request

F = TypeVar("F", bound=Callable[..., Any])


def parsed(parse: Callable[[str], Any]) -> Callable[[click.Context, click.Parameter, Any], Any]:
    def callback(ctx: click.Context, param: click.Parameter, value: Any) -> Any:
        if ctx.resilient_parsing:
            return None
        with blamed_on(param.opts[-1]):
            if isinstance(value, tuple):
                return tuple(map(parse, value))
            return None if value is None else parse(value)

    return callback


def group(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def _mount(text: str) -> object:
    from ..client.allocation.mounts import mount_of

    return mount_of(text)


def _disk(text: str) -> object:
    from ..model.request import parse_disk

    return parse_disk(text)


def _refuse_count(text: str) -> None:
    raise UsageError(f"the definition gives the count, as in tiny:{text}.")


def complete_job(ctx: click.Context, param: click.Parameter, begun: str) -> list[str]:
    """Offer jobs from their directories, since a key press must not wait for a scheduler."""
    from ..client.completion import job_words

    return [word for word in job_words(param.name) if word.startswith(begun)]


def complete_backend(ctx: click.Context, param: click.Parameter, begun: str) -> list[str]:
    return [name for name in ("local", "slurm", "drmaa") if name.startswith(begun)]


def complete_template(ctx: click.Context, param: click.Parameter, begun: str) -> list[str]:
    from ..client.completion import template_names

    earlier, comma, last = begun.rpartition(",")
    return [earlier + comma + name for name in template_names() if name.startswith(last)]


def complete_image(
    ctx: click.Context, param: click.Parameter, begun: str
) -> "list[str] | list[CompletionItem]":
    from click.shell_completion import CompletionItem

    from ..client.completion import image_names

    names = [name for name in image_names() if name.startswith(begun)]
    return names or [CompletionItem(begun, type="file")]


def timeout(summary: str) -> Callable[[F], F]:
    return click.option(
        "--timeout", metavar="SECONDS", callback=parsed(units.parse_timeout), help=summary
    )


def _set_verbosity(ctx: click.Context, param: click.Parameter, count: int) -> None:
    """Show the debug log at the second -v, before or after a command's name."""
    before = ctx.meta.get("verbosity", 0)
    ctx.meta["verbosity"] = before + count
    if before < 2 <= before + count and not ctx.resilient_parsing:
        from .output.debug import show_debug_log

        show_debug_log()


verbose = click.option(
    "-v",
    "--verbose",
    count=True,
    expose_value=False,
    is_eager=True,
    callback=_set_verbosity,
    help="Show a traceback with any error; -vv also shows the debug log.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _note_choice(ctx: click.Context, param: click.Parameter, value: str | None) -> None:
    ctx.meta[str(param.name)] = value


def job_choice() -> tuple[str | None, str | None]:
    """The id and the name that the running command was given by `selection`."""
    noted = click.get_current_context().meta
    return noted.get("job_id"), noted.get("job_name")


_choosing = partial(
    click.option, expose_value=False, callback=_note_choice, shell_complete=complete_job
)
selection = group(
    _choosing(
        "-j", "--job", "--jobid", "job_id", metavar="JOB", help="The job with this id or name."
    ),
    _choosing("-J", "--job-name", "job_name", metavar="NAME", help="The job with this name."),
)
new_name = click.option("-J", "--job-name", "name", metavar="NAME", help="Name the job.")
restore = click.option(
    "-r", "--restore", metavar="DIR", help="Restore this checkpoint, in place of a DEFINITION."
)
compose = group(
    click.option(
        "-f",
        "--file",
        "paths",
        metavar="FILE",
        multiple=True,
        help="Run this Compose file, in place of a DEFINITION. May be repeated.",
    ),
    click.option(
        "--exit-code-from", metavar="SERVICE", help="End with this service, and with its status."
    ),
    click.option(
        "--profile",
        "profiles",
        metavar="NAME",
        multiple=True,
        help="With -f: also run the services of this profile. May be repeated.",
    ),
    click.option(
        "--env-file",
        "env_files",
        metavar="FILE",
        multiple=True,
        help="With -f: take variables from this file, not from .env. May be repeated.",
    ),
    click.option(
        "--project-name",
        metavar="NAME",
        help="With -f: what its volumes' names begin with [its directory's name].",
    ),
)
allocation = group(
    click.option(
        "--image",
        metavar="IMAGE",
        help="Boot this image: a name, docker://REFERENCE, or a path.",
        shell_complete=complete_image,
    ),
    click.option(
        "-c",
        "--cpus-per-task",
        "cpus",
        type=int,
        metavar="CPUS",
        help="CPUs a VM [its template's].",
    ),
    click.option(
        "--mem-per-cpu",
        "memory_per_cpu",
        metavar="SIZE",
        callback=parsed(units.parse_size),
        help="Memory a CPU, such as 512M or 2G [its template's].",
    ),
    click.option(
        "-t",
        "--time",
        "time_limit",
        metavar="TIME",
        callback=parsed(lambda text: units.parse_time_limit(text) or 0),
        help="End the job after MINUTES, M:S, H:M:S, D-H[:M[:S]] or 2h.",
    ),
    click.option(
        "--mount",
        "mounts",
        metavar="HOST[:GUEST][:ro]",
        multiple=True,
        callback=parsed(_mount),
        help="Share a directory with every VM, by default at the same path. May be repeated.",
    ),
    click.option(
        "--disk",
        "disks",
        metavar="SIZE:PATH",
        multiple=True,
        callback=parsed(_disk),
        help="Give every VM a blank disk, for the life of the job. May be repeated.",
    ),
    click.option(
        "--user-data", metavar="FILE", help="Give cloud-init this, in place of the templates'."
    ),
    click.option(
        "--kernel",
        metavar="PATH",
        type=click.Path(readable=False),
        help="Boot this kernel: a file, or a build tree with its modules.",
    ),
    click.option(
        "--append",
        metavar="ARGUMENTS",
        multiple=True,
        help="Add to the kernel's command line. May be repeated.",
    ),
    click.option("--gdb", is_flag=True, help="Give each VM a gdb server, and say how to attach."),
    click.option(
        "--on-panic",
        type=click.Choice(("fail", "reboot", "pause")),
        metavar="ACTION",
        help="When a kernel panics: fail the job, reboot the VM, or pause it.",
    ),
    click.option("--cold", is_flag=True, help="Boot each VM, in place of cloning a warm image."),
    click.option(
        "--core-set",
        metavar="CORES",
        callback=parsed(lambda text: units.parse_numbers(text, 1 << 16)),
        help="Give each VM cores of its own from a list such as 0-3,8.",
    ),
    click.option(
        "--exclusive", is_flag=True, help="Reserve cores, which no other job then shares."
    ),
    click.option(
        "--boot-timeout",
        metavar="SECONDS",
        callback=parsed(units.parse_timeout),
        help="Give up on a VM that is not ready after this long [60; 600 with a disk].",
    ),
    click.option(
        "--backend",
        metavar="NAME",
        help="Where to run: local, slurm or drmaa.",
        shell_complete=complete_backend,
    ),
    click.option("--resource-set", metavar="NAME", help="The site's networks and PCI devices."),
    click.option("-n", "--ntasks", hidden=True, expose_value=False, callback=parsed(_refuse_count)),
)


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in options.items() if v is not None and v is not False and v != ()}


def make_request(definition: str, name: str | None, options: dict[str, Any]) -> "Request":
    from ..model.request import ComposeFiles, Request

    files = given({key: options.get(key) for key in ComposeFiles.__struct_fields__})
    options = {key: it for key, it in options.items() if key not in ComposeFiles.__struct_fields__}
    if "paths" in files:
        options["compose"] = ComposeFiles(**files)
    else:  # Slurm has a --profile too
        options["scheduler_args"] += tuple(f"--profile={it}" for it in files.pop("profiles", ()))
        for key in files:
            raise UsageError(f"--{key.removesuffix('s').replace('_', '-')} needs -f FILE.")
    return Request(definition, name, stated=tuple(given(options)), **given(options))


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not re.fullmatch(r"[^\s=]+", name):
        raise UsageError(f"{quoted(text)} is neither NAME=VALUE nor NAME.")
    if not equals and name not in os.environ:
        raise UsageError(f"{name} is not set here.", f"Write {name}=VALUE.")
    return name, value if equals else os.environ[name]


surroundings = group(
    click.option(
        "--env",
        metavar="NAME[=VALUE]",
        multiple=True,
        callback=parsed(_variable),
        help="Set a variable, or pass on yours. May be repeated.",
    ),
    click.option("--cwd", metavar="DIR", help="Run in this directory of the VM."),
    click.option(
        "--user", metavar="USER", help="Run as this user of the VM [root, or its image's]."
    ),
)
targets_option = click.option(
    "-w", "targets", metavar="VMS", multiple=True, help="Only in these, as in 'vm[0-3]'."
)
