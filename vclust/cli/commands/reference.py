"""`help`, `completion` and `manpages`, which describe the parser."""

import inspect
import os
import re
from collections.abc import Iterator
from pathlib import Path

import click
from click.shell_completion import get_completion_class

from ... import __version__
from ...model.errors import UsageError
from ...system.debug_log import ignored
from ..group import COMPLETION_VARIABLE, vclust
from ..other_names import no_such_command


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


def _page_of(words: tuple[str, ...]) -> click.Context:
    """The command that the first words name."""
    page = click.Context(vclust, info_name="vclust", **vclust.context_settings)
    for word in words:
        if not isinstance(group := page.command, click.Group):
            break
        if not (command := group.get_command(page, word)):
            raise no_such_command(words[0], word, group.commands)
        page = click.Context(command, page, word)
    return page


def _complete_command(ctx: click.Context, param: click.Parameter, begun: str) -> list[str]:
    with ignored(UsageError):
        if isinstance(group := _page_of(ctx.params["words"] or ()).command, click.Group):
            return [name for name in group.list_commands(ctx) if name.startswith(begun)]
    return []


@click.command()
@click.argument("words", nargs=-1, metavar="[COMMAND]...", shell_complete=_complete_command)
def help(words: tuple[str, ...]) -> None:
    """Describe a command, as its --help does."""
    click.echo(_page_of(words).get_help())


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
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
def manpages(directory: str) -> None:
    """Write a man page for each command into DIRECTORY/man1.

    \b
      vclust manpages ~/.local/share/man
      man vclust-task-submit
    """
    from click_man.core import generate_man_page

    os.makedirs(section := os.path.join(directory, "man1"), exist_ok=True)
    every = list(pages())
    for page in every:
        _prepare_for_roff(page)
    for page in every:
        name = page.command_path.replace(" ", "-")
        text = generate_man_page(page, __version__).replace(f"{page.command_path}-", f"{name}-")
        Path(section, f"{name}.1").write_text(text, encoding="utf-8")


def _prepare_for_roff(page: click.Context) -> None:
    """Do what click-man does not: escape text, keep examples, and find lazy commands."""
    command = page.command
    command.short_help = _roff(command.get_short_help_str(200))
    text = _roff(inspect.cleandoc(command.help or ""))
    command.help = re.sub(r"\x08\n(.+(?:\n.+)*)", r".nf\n\1\n.fi", text)
    if page.parent and isinstance(group := page.parent.command, click.Group):
        group.add_command(command, page.info_name)


def _roff(text: str) -> str:
    text = text.replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq").replace("`", r"\(ga")
    return re.sub(r"^\.", r"\\&.", text.replace("~", r"\(ti"), flags=re.MULTILINE)
