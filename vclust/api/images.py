"""`Images`: what `vclust image` does, for a Python program."""

import os
from collections.abc import Callable, Mapping
from typing import Literal

from ..client.images.store import ImageDetails, ImageRevision, ImageStore
from ..model.errors import UsageError
from ..model.stack.project import Build
from ..model.units import parse_size
from .arguments import PathLike, text_of
from .notices import REPORTER

Format = Literal["qcow2", "raw"] | None


class Images:
    """Your images and the site's. An image is named `NAME`, or `NAME@REVISION`.

    With `site`, changes go to the site's repository, which takes its admin.
    """

    def __init__(self, *, site: bool = False) -> None:
        self._store = ImageStore(REPORTER, site)
        self._is_site = site

    def list(self) -> list[ImageRevision]:
        """The latest revision of each image."""
        return self._store.listing()

    def show(self, image: str) -> ImageDetails:
        return self._store.show(image)

    def add(self, file: PathLike, name: str, *, format: Format = None) -> str:
        """Import a disk or a container image as `name`, or its next revision. Return `NAME@N`."""
        return self._store.add(text_of(file), name, _checked(format)).label

    def pull(self, reference: str, name: str | None = None) -> str:
        """Fetch a container image, such as "python:3.12", from its registry. Return `NAME@N`."""
        return self._store.pull(reference, name).label

    def build(
        self,
        name: str,
        directory: PathLike = ".",
        *,
        file: PathLike | None = None,
        args: Mapping[str, str] | None = None,
        target: str | None = None,
        no_cache: bool = False,
        pull: bool = False,
        cpus: int | None = None,
        memory: str | int | None = None,
        log: Callable[[str], None] | None = None,
    ) -> str:
        """Run a Dockerfile's steps in a VM on this host. Return `NAME@N`.

        As a number, `memory` is in MiB. `log`, such as `print`, gets the steps and their output.
        """
        from ..client.build import Options, build_image

        if self._is_site:
            raise UsageError("a build goes to your own repository.", "Export it, and add that.")
        given = tuple((str(key), str(value)) for key, value in (args or {}).items())
        path = "" if file is None else os.path.abspath(text_of(file))
        wanted = Build(text_of(directory), path, "", target or "", given, no_cache, pull)
        size = None if memory is None else parse_size(str(memory))
        return build_image(wanted, name, REPORTER, Options(cpus, size, log)).label

    def export(
        self, image: str, file: PathLike, *, format: Format = None, force: bool = False
    ) -> None:
        """Write an image, or tiny, as one file. `force` replaces one that exists."""
        self._store.export(image, text_of(file), _checked(format), force)

    def resize(self, image: str, size: str) -> str:
        """Add a revision with a larger disk, such as "20G" or "+5G". Return `NAME@N`."""
        return self._store.resize(image, str(size)).label

    def delete(self, image: str) -> None:
        """Delete one revision, or all."""
        self._store.delete(image)


def _checked(kind: Format) -> str:
    if kind not in (None, "qcow2", "raw"):
        raise UsageError(f"{kind!r} is not a disk's format.", 'Write "qcow2" or "raw".')
    return kind or ""
