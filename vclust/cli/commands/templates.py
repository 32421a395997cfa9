"""The `vclust template` commands."""

import json

import click

from ...client.templates import list_templates, show_template
from .. import options
from ..output.messages import say
from ..output.tables import print_json, print_table

_FAULTY = "(has a fault; see `template show`)"


def _text(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value)


@click.group(no_args_is_help=False)
def template() -> None:
    """How VMs are made. Yours are in ~/.config/vclust/templates.yaml and templates.d/."""


@template.command("list")
@options.as_json
def listing(as_json: bool) -> None:
    """List templates, and where each is defined."""
    found = list_templates()
    if as_json:
        print_json(found)
        return
    rows = [
        [it.name, it.image, it.source, _FAULTY if it.problems else it.description] for it in found
    ]
    titles = ["NAME", "IMAGE", "SOURCE", "DESCRIPTION"]
    print_table([titles, *rows], ["DESCRIPTION"], ["SOURCE", "IMAGE"])


@template.command()
@click.argument("name")
@options.as_json
def show(name: str, as_json: bool) -> None:
    """Print a template's values, and where each comes from. --json has them in full."""
    found = show_template(name)
    if as_json:
        print_json(found)
        return
    values = found.values.items()
    rows = [[key, _text(it.value), it.template, it.source] for key, it in values]
    print_table([["KEY", "VALUE", "FROM", "SOURCE"], *rows], ["VALUE"], ["SOURCE", "FROM"])
    for problem in found.problems:
        say(problem)
