"""Options that several commands share."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from ..model import units
from ..model.errors import UnknownOption, UsageError, nearest

if TYPE_CHECKING:
    from ..model.request import Request

F = TypeVar("F", bound=Callable[..., Any])


class Command(click.Command):
    """Passes what follows `--` as `command`, and unknown options as `scheduler_args`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:  # a shell wants to complete a word
            return super().parse_args(ctx, args)
        split = args.index("--") if "--" in args else len(args)
        own, foreign = self._sort(ctx, args[:split], has_command=split < len(args))
        rest = super().parse_args(ctx, own)
        ctx.params["scheduler_args"] = tuple(foreign)
        if foreign and ctx.params.get("new", "") is None:
            raise self._unknown(ctx, foreign[0])
        # A command that began without `--` keeps any that it has.
        has_begun = not ctx.allow_interspersed_args and ctx.params.get("words")
        ctx.params["command"] = args[split if has_begun else split + 1 :]
        return rest

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UnknownOption as error:
            raise self._unknown(ctx, error.word) from None

    def _own(self, ctx: click.Context) -> dict[str, bool]:
        """Each option's spellings, and whether it takes a value."""
        known = (param for param in self.get_params(ctx) if isinstance(param, click.Option))
        return {spelling: not option.is_flag for option in known for spelling in option.opts}

    def _unknown(self, ctx: click.Context, word: str) -> click.UsageError:
        name = word.partition("=")[0] if word.startswith("--") else word[:2]
        advice = f" {nearest(name, self._own(ctx))}" if name.startswith("--") else ""
        advice = advice if advice.startswith(" Did") else ""
        return click.UsageError(f"No such option: {name}, without a scheduler.{advice}", ctx)

    def _sort(
        self, ctx: click.Context, args: list[str], has_command: bool
    ) -> tuple[list[str], list[str]]:
        known, left = self._own(ctx), args[::-1]
        own: list[str] = []
        foreign: list[str] = []
        needs_word = ctx.allow_interspersed_args or not has_command  # a definition, or a command
        needs_word &= "-r" not in known or not any(w.startswith(("-r", "--restore")) for w in args)
        needs_word &= "--nodes" not in known  # doctor's list is optional
        while left:
            word = left.pop()
            name, equals, _ = word.partition("=") if word.startswith("--") else (word[:2], "", "")
            if word == ":":
                foreign.append(word)
            elif not word.startswith("-") or word == "-":
                own.append(word)
                needs_word = False
                if not ctx.allow_interspersed_args:
                    break
            elif name in known and (known[name] or not equals):
                letters = word[1:].lstrip(
                    "".join(k[1] for k, v in known.items() if len(k) == 2 and not v)
                )
                is_open = known.get(word if word.startswith("--") else f"-{letters}")
                own += [word, left.pop()] if is_open and left else [word]
            else:
                from ..model.scheduler_options import takes_next

                is_spare = len(left) > needs_word
                foreign += [word, left.pop()] if is_spare and takes_next(word, left[-1]) else [word]
        return own + left[::-1], foreign

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [self.options_metavar or ""]


def parsed(parse: Callable[[str], Any]) -> Callable[[click.Context, click.Parameter, Any], Any]:
    def callback(ctx: click.Context, param: click.Parameter, value: Any) -> Any:
        if ctx.resilient_parsing:
            return None
        try:
            if isinstance(value, tuple):
                return tuple(map(parse, value))
            return None if value is None else parse(value)
        except UsageError as error:
            raise UsageError(f"{param.opts[-1]}: {error}") from None

    return callback


def group(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def _mount(text: str) -> object:
    from ..model.request import parse_mount

    return parse_mount(text)


def _refuse_count(text: str) -> None:
    raise UsageError(f"the definition gives the count, as in tiny:{text}.")


def complete_job(ctx: click.Context, param: click.Parameter, begun: str) -> list[str]:
    """From the job directories alone, since a key press must not wait for a scheduler."""
    from ..api.completing import job_words

    return [word for word in job_words(param.name) if word.startswith(begun)]


def complete_backend(ctx: click.Context, param: click.Parameter, begun: str) -> list[str]:
    return [name for name in ("local", "slurm", "drmaa") if name.startswith(begun)]


def complete_template(ctx: click.Context, param: click.Parameter, begun: str) -> list[str]:
    from ..api.completing import template_names

    earlier, comma, last = begun.rpartition(",")
    return [earlier + comma + name for name in template_names() if name.startswith(last)]


verbose = click.option(
    "-v", "--verbose", is_flag=True, expose_value=False, help="Show a traceback with any error."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
job_id = click.option(
    "-j",
    "--job",
    "--jobid",
    "job_id",
    metavar="ID",
    help="The job with this id.",
    shell_complete=complete_job,
)
selection = group(
    job_id,
    click.option(
        "-J",
        "--job-name",
        "name",
        metavar="NAME",
        help="The job with this name.",
        shell_complete=complete_job,
    ),
)
new_name = click.option("-J", "--job-name", "name", metavar="NAME", help="Name the job.")
restore = click.option(
    "-r", "--restore", metavar="DIR", help="Restore this checkpoint, in place of a DEFINITION."
)
allocation = group(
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
        help="End the job after MINUTES, M:S, H:M:S or D-H[:M[:S]].",
    ),
    click.option(
        "--mount",
        "mounts",
        metavar="HOST:GUEST[:ro]",
        multiple=True,
        callback=parsed(_mount),
        help="Share a directory with every VM. May be repeated.",
    ),
    click.option("--kernel", metavar="FILE", help="Boot this kernel."),
    click.option("--cold", is_flag=True, help="Boot each VM, in place of cloning a snapshot."),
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
    click.option("--resource-set", metavar="NAME", help="The site's networks to use, under Slurm."),
    click.option("-n", "--ntasks", hidden=True, expose_value=False, callback=parsed(_refuse_count)),
)


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in options.items() if v is not None and v is not False and v != ()}


def make_request(definition: str, name: str | None, options: dict[str, Any]) -> "Request":
    from ..model.request import Request

    return Request(definition, name, stated=tuple(given(options)), **given(options))
