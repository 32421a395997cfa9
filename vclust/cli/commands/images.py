"""The `vclust image` commands."""

import os
import shlex
import time

import click

from ...client.images.store import ImageRevision, ImageStore
from ...model.units import format_bytes, parse_size
from .. import options
from ..output.messages import QuietReporter, TerminalReporter, show_line
from ..output.tables import print_facts, print_json, print_table

_site = click.option("--site", is_flag=True, help="In the site's repository, as its admin.")
_FORMATS = click.Choice(["qcow2", "raw"])


def _sizes(image: ImageRevision) -> list[str | None]:
    created = time.strftime("%Y-%m-%d %H:%M", time.localtime(image.created_at))
    return [*(format_bytes(size) if size else None for size in (image.size, image.bytes)), created]


@click.group(no_args_is_help=False)
def image() -> None:
    """Disks and container images to start VMs from. An IMAGE is NAME, or NAME@REVISION."""


@image.command("import")
@click.argument("source", type=click.Path(readable=False))
@click.argument("name")
@click.option(
    "-t", "--format", "kind", type=_FORMATS, help="SOURCE is such a disk [by its content]."
)
@_site
def add(source: str, name: str, kind: str | None, site: bool) -> None:
    """Copy SOURCE in as the image NAME, or as its next revision, and print that.

    SOURCE is a disk, an OCI layout or archive, an archive of `docker save`, a SIF or SquashFS
    file, or a root tree or its tar. PATH:TAG chooses among several images. NAME may be written
    as user:NAME, or as site:NAME in place of --site.
    """
    click.echo(ImageStore(TerminalReporter(), site).add(source, name, kind or "").label)


@image.command()
@click.argument("reference")
@click.argument("name", required=False)
@_site
def pull(reference: str, name: str | None, site: bool) -> None:
    """Fetch a container image from a registry, and print its revision.

    REFERENCE is written as for Docker, such as python:3.12. NAME is then python-3.12 by default.
    """
    click.echo(ImageStore(TerminalReporter(), site).pull(reference, name).label)


@image.command()
@click.argument("directory", metavar="[DIRECTORY]", default=".", type=click.Path(readable=False))
@click.option("-t", "--tag", "name", metavar="NAME", required=True, help="The image's name.")
@click.option(
    "-f", "--file", metavar="FILE", help="The Dockerfile, or - for stdin [DIRECTORY/Dockerfile]."
)
@click.option(
    "--build-arg",
    "arguments",
    metavar="NAME[=VALUE]",
    multiple=True,
    help="Set an ARG, by default from your environment. May be repeated.",
)
@click.option("--target", metavar="STAGE", default="", help="Build this stage [the last].")
@click.option("--no-cache", is_flag=True, help="Run every step again.")
@click.option("--pull", is_flag=True, help="Pull the images from registries again.")
@click.option("-c", "--cpus", type=int, metavar="CPUS", help="The VM's [4].")
@click.option(
    "-m",
    "--memory",
    metavar="SIZE",
    callback=options.parsed(parse_size),
    help="The VM's, such as 8G [2G].",
)
@click.option("-q", "--quiet", is_flag=True, help="Show a step only if it fails.")
def build(
    directory: str,
    name: str,
    file: str | None,
    arguments: tuple[str, ...],
    target: str,
    no_cache: bool,
    pull: bool,
    cpus: int | None,
    memory: int | None,
    quiet: bool,
) -> None:
    """Run a Dockerfile's steps as root in a VM on this host, and print the new revision.

    FROM names an image of yours, which may be a cloud image, or one in a registry. COPY takes
    its files from DIRECTORY, by default the current one. Unchanged steps are not run again.
    """
    from ...client.build import Options, build_image
    from ...model.stack.project import Build

    pairs = (word.partition("=") for word in arguments)
    known = ((key, value if sign else os.environ.get(key)) for key, sign, value in pairs)
    args = tuple((key, value) for key, value in known if value is not None)
    wanted = Build(directory, file or "", "", target, args, no_cache, pull)
    reporter = QuietReporter() if quiet else TerminalReporter()
    how = Options(cpus, memory, (lambda line: None) if quiet else show_line)
    click.echo(build_image(wanted, name, reporter, how).label)


@image.command("list")
@options.as_json
def listing(as_json: bool) -> None:
    """List your images and the site's."""
    images = ImageStore(TerminalReporter()).listing()
    if as_json:
        print_json(images)
        return
    rows = [[it.name, it.revision, it.repository, *_sizes(it)] for it in images]
    titles = ["NAME", "REVISION", "REPOSITORY", "SIZE", "STORED", "CREATED"]
    print_table([titles, *rows], spare=["SIZE", "CREATED", "REPOSITORY", "STORED"])


@image.command()
@click.argument("reference", metavar="IMAGE")
@options.as_json
def show(reference: str, as_json: bool) -> None:
    """Describe an image and its revisions."""
    facts = ImageStore(TerminalReporter()).show(reference)
    if as_json:
        print_json(facts)
        return
    shown = {key: vars(facts)[key] for key in ("name", "repository", "kind", "directory")}
    if config := facts.container:
        shown |= {
            "origin": facts.origin,
            "architecture": config.architecture,
            "command": shlex.join((*config.entrypoint, *config.cmd)) or None,
            "user": config.user or None,
            "workdir": config.workdir or None,
        }
    print_facts(shown)
    click.echo()
    rows = [[it.revision, it.layers, *_sizes(it), it.note] for it in facts.revisions]
    titles = ["REVISION", "LAYERS", "SIZE", "STORED", "CREATED", "NOTE"]
    print_table([titles, *rows], ["NOTE"], ["LAYERS", "SIZE", "STORED", "CREATED"])


@image.command()
@click.argument("reference", metavar="IMAGE")
@click.argument("file")
@click.option(
    "-t",
    "--format",
    "kind",
    type=_FORMATS,
    help="Write a bare disk [raw for .raw and .img, else qcow2].",
)
@click.option("--force", is_flag=True, help="Replace FILE if it exists.")
def export(reference: str, file: str, kind: str | None, force: bool) -> None:
    """Write an image, or tiny, as one file. Without --format, a container keeps its settings."""
    ImageStore(TerminalReporter()).export(reference, file, kind or "", force)


@image.command()
@click.argument("reference", metavar="IMAGE")
@click.argument("size")
@_site
def resize(reference: str, size: str, site: bool) -> None:
    """Add a revision with a larger disk, and print it. SIZE is such as 20G, or +5G."""
    click.echo(ImageStore(TerminalReporter(), site).resize(reference, size).label)


@image.command()
@click.argument("references", metavar="IMAGE...", nargs=-1, required=True)
@_site
def delete(references: tuple[str, ...], site: bool) -> None:
    """Delete one revision, or all. Other revisions, checkpoints and running VMs stay whole."""
    store = ImageStore(TerminalReporter(), site)
    for reference in references:
        store.delete(reference)
