"""`completion` and `manpages`, which describe the parser to other programs."""

import inspect
import os
import re
from collections.abc import Iterator

import click
from click.shell_completion import get_completion_class

from ... import __version__
from .. import options
from ..main import COMPLETION_VARIABLE, vclust


def pages(context: click.Context | None = None) -> Iterator[click.Context]:
    """Every command, each group before its own."""
    context = context or click.Context(
        vclust, info_name="vclust", terminal_width=98, **vclust.context_settings
    )
    yield context
    if isinstance(group := context.command, click.Group):
        for name in group.list_commands(context):
            if command := group.get_command(context, name):
                yield from pages(click.Context(command, context, name))


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@options.verbose
def completion(shell: str) -> None:
    """Print a script with which SHELL completes commands, options and jobs.

    \b
      bash, in ~/.bashrc:  eval "$(vclust completion bash)"
      zsh, in ~/.zshrc:    eval "$(vclust completion zsh)"
      fish, once:          vclust completion fish >~/.config/fish/completions/vclust.fish
    """
    kind = get_completion_class(shell)
    assert kind
    click.echo(kind(vclust, {}, "vclust", COMPLETION_VARIABLE).source())


@click.command()
@click.argument("directory", type=click.Path(file_okay=False))
@options.verbose
def manpages(directory: str) -> None:
    """Write a man page for each command into DIRECTORY/man1.

    \b
      vclust manpages ~/.local/share/man
      man vclust-task-submit
    """
    os.makedirs(section := os.path.join(directory, "man1"), exist_ok=True)
    every = list(pages())
    for page in every:
        with open(os.path.join(section, f"{_name(page)}.1"), "w", encoding="utf-8") as file:
            related = [it for it in every if it.parent is page or it is page.parent]
            file.writelines(f"{line}\n" for line in _man_page(page, related))


def _name(page: click.Context) -> str:
    return page.command_path.replace(" ", "-")


def _roff(text: str) -> str:
    text = text.replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq").replace("`", r"\(ga")
    return re.sub(r"^\.", r"\\&.", text.replace("~", r"\(ti"), flags=re.MULTILINE)


def _summary(page: click.Context) -> str:
    first = inspect.cleandoc(page.command.help or "").partition("\n\n")[0]
    return _roff(re.split(r"\.(?:\s|$)", " ".join(first.split()))[0])


def _man_page(page: click.Context, related: list[click.Context]) -> Iterator[str]:
    command = page.command
    yield f'.TH {_roff(_name(page).upper())} 1 "" "vclust {__version__}" "vclust"'
    yield from (".nh", ".ad l", ".SH NAME", rf"{_roff(_name(page))} \- {_summary(page)}")
    yield from (".SH SYNOPSIS", f".B {page.command_path}")
    yield from (_roff(" ".join(command.collect_usage_pieces(page))), ".SH DESCRIPTION")
    for number, paragraph in enumerate(inspect.cleandoc(command.help or "").split("\n\n")):
        yield from [".PP"] * bool(number)
        is_example = paragraph.startswith("\b")
        yield from (".nf", _roff(paragraph[2:]), ".fi") if is_example else [_roff(paragraph)]
    yield ".SH OPTIONS"
    for param in command.get_params(page):
        if isinstance(param, click.Option) and (record := param.get_help_record(page)):
            yield from (".TP", rf"\fB{_roff(record[0])}\fR", _roff(record[1]))
    yield ".SH SEE ALSO"
    for other in related:
        yield from (".TP", f".BR {_roff(_name(other))} (1)", _summary(other))
