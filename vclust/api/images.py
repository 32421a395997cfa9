"""`Images`: what `vclust image` does, for a Python program."""

from typing import Literal

from ..client.images import ImageDetails, ImageRevision, ImageStore
from ..model.errors import UsageError
from .arguments import PathLike, text_of
from .notices import REPORTER

Format = Literal["qcow2", "raw"] | None


class Images:
    """Your images and the site's. An image is named `NAME`, or `NAME@REVISION`.

    With `site`, changes go to the site's repository, which takes its admin.
    """

    def __init__(self, *, site: bool = False) -> None:
        self._store = ImageStore(REPORTER, site)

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
