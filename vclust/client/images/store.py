"""Adding, describing, exporting, resizing and deleting images."""

import os
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ...config.settings import load_settings
from ...images import blobs, bundle, disks
from ...images.containers.references import SCHEME
from ...images.filesystem.qcow2 import write_empty
from ...images.repository import (
    Content,
    Deleted,
    Images,
    Repository,
    Revision,
    destination,
    reading,
)
from ...model.container import ContainerConfig
from ...model.errors import UsageError, VclustError
from ...model.report import Reporter
from ...model.units import format_bytes, parse_size
from ...system.files import sync
from .importing import Importer, Source, source_of

_KINDS = {".raw": "raw", ".img": "raw"}


@dataclass(frozen=True)
class ImageRevision:
    """One revision of an image, as `vclust image list --json` describes it."""

    name: str
    revision: int
    repository: str  # user or site
    kind: str  # disk, container, or kernel for an image like tiny
    size: int  # of the disk, in bytes
    bytes: int  # that its files take
    layers: int
    created_at: float
    note: str
    directory: str
    origin: str | None  # of a container: the reference or the path that it came from
    container: ContainerConfig | None


@dataclass(frozen=True)
class ImageDetails(ImageRevision):
    """An image's latest revision, and all its revisions, as `vclust image show --json` has them."""

    revisions: tuple[ImageRevision, ...]


class ImageStore:
    """The user's and the site's images. With `site`, changes go to the site's first repository."""

    def __init__(self, reporter: Reporter, site: bool = False) -> None:
        self._settings = load_settings()
        self._reporter = reporter
        self._images = Images(self._settings)
        self._target = self._repository(site)

    def listing(self) -> list[ImageRevision]:
        """Describe the latest revision of each image."""
        found = []
        for repository in self._images.all:
            for name in repository.names():
                found += self._describe(repository, name, repository.numbers(name)[-1:])
        return sorted(found, key=lambda image: image.name)

    def show(self, reference: str) -> ImageDetails:
        repository, name, numbers = self._images.locate(reference)
        latest = _facts(repository, repository.read(name, numbers[-1]))
        return ImageDetails(**vars(latest), revisions=(*self._describe(repository, name, numbers),))

    def add(self, source: str, name: str, stated: str) -> Revision:
        return self._import(source_of(source), name, stated)

    def pull(self, reference: str, name: str | None) -> Revision:
        """Fetch an image. If it has not changed since the last time, no revision is added."""
        source = source_of(SCHEME + reference.removeprefix(SCHEME))
        return self._import(source, name)

    def export(self, reference: str, target: str, kind: str, replaces: bool) -> None:
        path = Path(target)
        if os.path.lexists(path) and not (replaces and path.is_file()):
            hint = "Add --force to replace it." if path.is_file() else ""
            raise UsageError(f"{target} exists.", hint)
        if not path.parent.is_dir():
            raise UsageError(f"there is no directory {path.parent}.")
        is_tiny = reference == "tiny"  # the one built-in guest that has files to export
        revision = self._images.for_template(reference) if is_tiny else self._images.find(reference)
        if kind and not (revision and revision.layers):
            raise UsageError(f"{reference} has no disk, so --format does not apply.")
        temporary = path.with_name(f".vclust-{os.urandom(6).hex()}")
        try:
            with self._reporter.working(), reading(revision):
                self._write(revision, temporary, kind, path.suffix)
            sync(temporary)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)

    def resize(self, reference: str, text: str) -> Revision:
        """Add a revision with a larger disk. `text` is the new size, or with `+` what to add."""
        old = self._images.find(reference)
        if not old.layers:
            raise UsageError(f"{old.name} has no disk.")
        if old.container:
            raise UsageError(
                f"a container's disk always has {format_bytes(old.size)}.",
                "For more room, give its VMs a --disk.",
            )
        size = (parse_size(text.removeprefix("+")) << 20) + (
            old.size if text.startswith("+") else 0
        )
        if size <= old.size:
            raise UsageError(
                f"{old.name} has {format_bytes(old.size)} already, and shrinking it would cut off "
                "data.",
                "Give a larger size, such as +5G.",
            )
        disks.check_size(size)
        with self._target.staging() as staged, self._reporter.working(f"resizing {old.name}"):
            layers, near = [], self._target.revisions_of(old.name)
            for layer in old.layers:
                with reading(old), closing(blobs.Held(layer)) as held:
                    layers.append(held.keep(staged, blobs.Progress(), near))
            write_empty(staged / "new", size)
            layers.append(blobs.seal(staged / "new", "qcow2"))
            note = f"resized from {old.label}"
            return self._target.publish(staged, old.name, note, Content(size, (*layers,)))

    def delete(self, reference: str) -> None:
        """Delete one revision of an image, or all of them."""
        among = [self._target] if self._target.is_site else None
        repository, name, numbers = self._images.locate(reference, among)
        if repository is not self._target:
            raise UsageError(f"{name} is the site's.", "An admin deletes it with --site.")
        if repository.delete(name, numbers):
            self._reporter.notice(
                "its files stay for 30 days, for jobs that use it"
                if repository.is_site
                else "a job keeps its files; `vclust gc` frees them once that has ended"
            )

    def _repository(self, is_site: bool) -> Repository:
        if is_site and not self._images.sites:
            raise UsageError("`site-images` in config.yaml names no repository.")
        return self._images.sites[0] if is_site else self._images.own

    def _import(self, source: Source, text: str | None, stated: str = "") -> Revision:
        is_site, name = (None, None) if text is None else destination(text)
        if is_site is False and self._target.is_site:
            raise UsageError(f"{text} is yours, and --site is for the site's.", "Leave one out.")
        target = self._target if is_site is None else self._repository(is_site)
        return Importer(self._settings, self._images, target, self._reporter).add(
            source, name, stated
        )

    def _write(self, revision: Revision | None, path: Path, kind: str, suffix: str) -> None:
        pack = partial(bundle.pack, path, revision.label if revision else "tiny", self._reporter)
        if not revision:
            from ...images.tiny.build import obtain_tiny

            pack(None, **obtain_tiny(self._settings, "", self._reporter)._asdict())
        elif not revision.layers:
            kernel, initramfs, modules = revision.kernel, revision.initramfs, revision.modules
            pack(None, kernel=kernel, initramfs=initramfs, modules=modules)
        elif kind or not revision.container:
            self._convert(revision, path, kind or _KINDS.get(suffix, "qcow2"))
        else:
            disk = path.with_suffix(".qcow2")
            try:
                self._convert(revision, disk, "qcow2")
                pack(revision.container, disk=str(disk))
            finally:
                disk.unlink(missing_ok=True)

    def _convert(self, revision: Revision, target: Path, kind: str) -> None:
        qemu_img, disk = disks.find_qemu_img(self._settings), disks.chain(revision.layers)
        disks.convert(qemu_img, disk, target, kind, f"exporting {revision.label}", self._reporter)

    def _describe(
        self, repository: Repository, name: str, numbers: list[int]
    ) -> list[ImageRevision]:
        found = []
        for number in numbers:
            try:
                found.append(_facts(repository, repository.read(name, number)))
            except Deleted:
                continue
            except VclustError as error:
                self._reporter.notice(str(error))
        return found


def _facts(repository: Repository, revision: Revision) -> ImageRevision:
    return ImageRevision(
        name=revision.name,
        revision=revision.number,
        repository="site" if repository.is_site else "user",
        kind="container" if revision.container else "disk" if revision.layers else "kernel",
        size=revision.size,
        bytes=sum(revision.files.values()),
        layers=len(revision.layers),
        created_at=revision.created,
        note=revision.note,
        directory=str(revision.directory),
        origin=revision.origin if revision.container and revision.origin else None,
        container=revision.container,
    )
