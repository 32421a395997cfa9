"""`key`."""

import os
import sys

import click

from ...client.keys import Keys
from ...model.text import printable
from ...model.units import parse_timeout
from ...protocol.key_calls import MAX_VALUE_SIZE, KeyInfo
from .. import options
from ..job_selection import ready_job
from ..output.failures import say_late
from ..output.tables import print_json, print_table

_timeout = options.timeout("Give up after this long, with status 124.")
_if_revision = click.option(
    "--if-revision", type=int, metavar="N", help="Only if the key is still at this revision."
)


def _open() -> Keys:
    return Keys(*ready_job())


def _described(found: KeyInfo) -> dict[str, str | int]:
    return {"key": found.key, "value": os.fsdecode(found.value), "revision": found.revision}


def _print(found: KeyInfo, as_json: bool) -> None:
    if as_json:
        print_json(_described(found))
    elif sys.stdout.isatty():
        click.echo(printable(found.value.decode(errors="replace").removesuffix("\n"), "\n\t"))
    else:
        click.echo(found.value, nl=False)


@click.group(no_args_is_help=False)
def key() -> None:
    """Keys that a job's scripts share, from any host. They end with the job."""


@key.command()
@click.argument("word", metavar="KEY")
@options.as_json
@options.selection
def get(word: str, as_json: bool) -> int:
    """Print a key's value, exactly as it was put. The status is 1 if there is no such key."""
    if found := _open().get(word):
        _print(found, as_json)
    return 0 if found else 1


@key.command()
@click.argument("word", metavar="KEY")
@click.argument("value", default="")
@click.option(
    "--ttl",
    metavar="SECONDS",
    callback=options.parsed(parse_timeout),
    help="Delete it after this long, unless it is put again.",
)
@click.option("--if-absent", is_flag=True, help="Only if there is no such key.")
@_if_revision
@options.as_json
@options.selection
def put(
    word: str,
    value: str,
    ttl: float | None,
    if_absent: bool,
    if_revision: int | None,
    as_json: bool,
) -> int:
    """Set KEY to VALUE; - reads it from stdin. The status is 1 if a condition does not hold.

    \b
      if vclust key put leader "$HOSTNAME" --if-absent; then echo "I lead"; fi
    """
    data = sys.stdin.buffer.read(MAX_VALUE_SIZE + 1) if value == "-" else value
    revision = _open().put(word, data, ttl=ttl, if_absent=if_absent, if_revision=if_revision)
    if as_json:
        print_json({"key": word, "revision": revision})
    return 0 if revision else 1


@key.command()
@click.argument("word", metavar="KEY")
@click.option("--prefix", is_flag=True, help="Delete every key that begins with KEY.")
@_if_revision
@options.selection
def delete(word: str, prefix: bool, if_revision: int | None) -> int:
    """Delete a key, if it exists. The status is 1 if the condition does not hold."""
    return 0 if _open().delete(word, prefix=prefix, if_revision=if_revision) else 1


@key.command("list")
@click.argument("prefix", default="")
@options.as_json
@options.selection
def listing(prefix: str, as_json: bool) -> None:
    """List all keys, or those that begin with PREFIX."""
    found = _open().list(prefix)
    if as_json:
        print_json(list(map(_described, found)))
    else:
        rows = ([it.key, it.revision, it.value.decode(errors="replace")] for it in found)
        print_table([["KEY", "REVISION", "VALUE"], *rows], ["VALUE"], ["REVISION"])


@key.command()
@click.argument("word", metavar="KEY")
@_timeout
@options.as_json
@options.selection
def wait(word: str, timeout: float | None, as_json: bool) -> int:
    """Wait until a key exists, and print its value."""
    try:
        _print(_open().wait(word, timeout), as_json)
    except TimeoutError as error:
        return say_late(str(error))
    return 0


@key.command()
@click.argument("word", metavar="NAME")
@click.argument("count", type=int, required=False)
@_timeout
@options.selection
def barrier(word: str, count: int | None, timeout: float | None) -> int:
    """Wait until COUNT callers wait at NAME, by default one for each VM. It can be used again.

    \b
      ./prepare && vclust key barrier ready 4 && ./solve
    """
    try:
        _open().barrier(word, count, timeout)
    except TimeoutError as error:
        return say_late(str(error))
    return 0
