"""What `--image` means for a request."""

import os
import re
from typing import NamedTuple

from msgspec.structs import replace

from ...config.settings import load_settings
from ...images.containers.references import SCHEME
from ...images.repository import Images, Revision
from ...model.definition import HOSTFS, NAME, parse_parts
from ...model.errors import UsageError
from ...model.report import Reporter
from ...model.request import Request
from ...model.text import quoted

_COUNT = r"\s*[0-9]*\s*"


class WithImage(NamedTuple):
    request: Request
    command: tuple[str, ...]  # the image's own, if it is a container's


def with_image(request: Request, reporter: Reporter) -> WithImage:
    """The request with one revision as its image, and templates in its definition.

    A path or a reference is imported first, on this host, unless that has been done before.
    """
    if request.image is None or request.restore is not None:
        return WithImage(request, ())
    is_count, count = re.fullmatch(_COUNT, request.definition), request.definition.strip() or "1"
    parse_parts(f"image:{count}" if is_count else request.definition)  # before a long import
    revision = _revision(request.image, reporter)
    name, image = request.image, request.image
    if revision:
        # With its number, the name is no template's, whose mounts it must not get unasked.
        name, image = revision.label, Images(load_settings()).reference_to(revision)
    definition = f"{name}:{count}" if is_count else request.definition
    config = revision and revision.container
    command = (*config.entrypoint, *config.cmd) if config else ()
    return WithImage(replace(request, image=image, definition=definition), command)


def _revision(text: str, reporter: Reporter) -> Revision | None:
    """An image's name comes before a file of that name, unless it was made of that file."""
    settings = load_settings()
    images = Images(settings)
    named = re.fullmatch(rf"(?:(?:user|site|global):)?({NAME})(?:@[0-9]+)?", text)
    if named and named[1] in ("tiny", HOSTFS, *images.names()):
        found = images.for_template(text)
        if not (found and found.origin == os.path.abspath(text) and os.path.exists(text)):
            return found
    from ..images.importing import Importer, source_of

    source = source_of(text)
    if source.reference or os.path.lexists(source.path) or text.startswith(("/", ".", "~")):
        with reporter.working():
            return Importer(settings, images, images.own, reporter).obtain(source)
    raise UsageError(
        f"there is no image or file {quoted(text)}.",
        f"`vclust image list` shows the images. For one in a registry, write {SCHEME}NAME.",
    )
