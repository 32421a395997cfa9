"""Makes a revision of what a user brings: a disk, a container image, or an exported file."""

import os
import re
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

from ...config.settings import Settings
from ...images import blobs, bundle, disks
from ...images.containers.references import SCHEME, Reference, parse_reference
from ...images.repository import Content, Images, Repository, Revision, check_name
from ...model.container import ROOT_SIZE, ContainerConfig
from ...model.definition import BUILT_IN, HOSTFS
from ...model.errors import UsageError, VclustError, os_errors_as
from ...model.measure import Measure
from ...model.report import Reporter
from ...system.files import digest, locked, remove_tree
from ...vm.storage import drive_locks

_WAIT_SECONDS = 6 * 3600  # for another command that imports the same
_TRANSPORT = r"^(oci|oci-archive|docker-archive):(?=.)"  # as pcocc and skopeo write them
_ENDINGS = r"(\.(tar|tgz|gz|xz|zst|bz2|oci|sif|sqsh|squashfs|qcow2|raw|img))+$"


class Source(NamedTuple):
    """A reference to an image in a registry, or else a path."""

    text: str  # as the user wrote it
    reference: Reference | None = None
    path: str = ""
    tag: str = ""  # of one among the images at that path

    @property
    def origin(self) -> str:
        return str(self.reference or self.path + (self.tag and f":{self.tag}"))

    def stamp(self) -> str:
        """A value that changes when the files at its path do. A reference has none."""
        if self.reference:
            return ""
        with os_errors_as(UsageError, f"cannot read {self.text}"):
            top = os.stat(self.path)
        if not os.path.isdir(self.path):
            return digest(top.st_ino, top.st_size, top.st_mtime_ns)
        from ...images.containers.directories import walk

        found = [(b"", top), *walk(self.path)]
        return digest([(path.hex(), it.st_size, it.st_ctime_ns) for path, it in found])


def source_of(text: str) -> Source:
    """Read `docker://REFERENCE`, or `PATH[:TAG]`, which may follow its kind as in `oci:PATH`."""
    if text.startswith(SCHEME):
        return Source(text, parse_reference(text))
    bare = re.sub(_TRANSPORT, "", text)
    readings = (it for whole in (text, bare) for it in [(whole, ""), *_splits(whole)])
    path, tag = next((it for it in readings if os.path.exists(it[0])), (bare, ""))
    if not path:
        raise UsageError("the path to import is empty.")
    return Source(text, None, os.path.abspath(path), tag)


def _splits(text: str) -> list[tuple[str, str]]:
    return [(text[:at], text[at + 1 :]) for at, sign in enumerate(text) if sign == ":"]


class Importer:
    def __init__(
        self, settings: Settings, images: Images, target: Repository, reporter: Reporter
    ) -> None:
        self._settings = settings
        self._images = images
        self._target = target
        self._reporter = reporter

    def obtain(self, source: Source, name: str = "") -> Revision:
        """The revision that was made of the source. On its first use, this makes one."""
        stamp = source.stamp()
        if found := self._find(source, stamp):
            return found
        self._reporter.progress(f"waiting for another vclust to import {source.text}")
        lock = self._settings.local("locks") / f"import-{digest(source.origin)}"
        with locked(lock, _WAIT_SECONDS, f"another vclust to import {source.text}"):
            if found := self._find(source, stamp):
                return found
            name = name or self._name_for(source)
            self._reporter.notice(f"importing {source.text} as the image {name}; this happens once")
            return self.add(source, name)

    def _name_for(self, source: Source) -> str:
        """A name for the source's image, under which it hides no other, and no saved work."""
        stem = re.sub(_ENDINGS, "", os.path.basename(source.path)) + (
            source.tag and f"-{source.tag}"
        )
        stem = source.reference.short_name if source.reference else stem
        name = re.sub(r"[^\w.+-]+", "-", stem, flags=re.ASCII).strip("-.+")[:56] or "image"
        latest = {it.name: it.origin for it in reversed([*self._images.revisions()])}
        taken = {*BUILT_IN, HOSTFS, *self._images.names()}
        hashed = (f"{name}-{digest(source.origin, number)[:6]}" for number in count())
        names = chain([name], hashed)
        return next(it for it in names if it not in taken or latest.get(it) == source.origin)

    def add(self, source: Source, chosen: str | None, stated: str = "") -> Revision:
        """Add a revision to the image of the `chosen` name. `stated` is the format of a disk."""
        name = self._name_for(source) if chosen is None else chosen
        check_name(name)
        is_bundle = not stated and bundle.is_bundle(source.path)
        if name == "tiny" and not is_bundle:
            raise _not_tiny()
        stamp = source.stamp()
        with self._target.staging() as staged, self._reporter.working(f"importing {name}"):
            if source.reference:
                stamp = self._pull(source.reference, staged / "pulled")
                if latest := self._unchanged(source, chosen, stamp):
                    return latest
                content = self._container(str(staged / "pulled"), source, name, staged)
                remove_tree(staged / "pulled")
            elif is_bundle:
                content = self._bundle(source, name, staged)
            elif not stated and _is_container(source.path):
                content = self._container(source.path, source, name, staged)
            else:
                content = self._disk(source, name, stated, staged)
            content = content._replace(origin=source.origin, origin_stamp=stamp)
            note = f"imported from {source.reference or os.path.basename(source.origin)}"
            return self._target.publish(staged, name, note, content)

    def _find(self, source: Source, stamp: str) -> Revision | None:
        found = (it for it in self._images.revisions() if it.origin == source.origin)
        fitting = [it for it in found if source.reference or it.origin_stamp == stamp]
        return max(fitting, key=lambda it: it.created, default=None)

    def _unchanged(self, source: Source, name: str | None, stamp: str) -> Revision | None:
        """The revision from the last pull, if that was of the same."""
        own = (it for it in self._images.revisions() if it.repository == self._target.root)
        pulls = (it for it in own if it.origin == source.origin and name in (None, it.name))
        last = max(pulls, key=lambda it: it.created, default=None)
        return last if last and last.origin_stamp == stamp else None

    def _pull(self, reference: Reference, directory: Path) -> str:
        """Return a stamp, which changes with its manifest and with what vclust keeps of that."""
        from ...images.containers.pull import pull

        pull(self._settings, reference, directory, self._reporter)
        manifest = blobs.checksum(directory / "manifest.json")
        return digest(manifest, ContainerConfig.__struct_fields__)

    def _container(self, path: str, source: Source, name: str, staged: Path) -> Content:
        from ...images.containers.sources import Conversion

        def report(measure: Measure) -> None:
            self._reporter.measure(measure._replace(what=f"{measure.what} {name}"))

        config = Conversion(staged / "new", report).run(path, source.tag, source.text)
        layer = blobs.seal_disk(staged / "new", name, self._reporter)
        return Content(ROOT_SIZE, (layer,), container=config)

    def _bundle(self, source: Source, name: str, staged: Path) -> Content:
        meter = self._reporter.meter(f"importing {name}", os.path.getsize(source.path))
        content = bundle.unpack(source.path, staged, meter)
        if content.container and name == "tiny":
            raise _not_tiny()
        for disk in filter(None, (*content.layers, content.modules)):
            try:
                disks.format_of(staged / disk, "qcow2")
            except UsageError:
                raise UsageError(f"{source.text} has a disk that vclust did not write.") from None
        return content

    def _disk(self, source: Source, name: str, stated: str, staged: Path) -> Content:
        path = source.path
        if source.tag:
            raise UsageError(f"cannot read {source.text}: {path} is no container image with tags.")
        kind, qemu_img = disks.format_of(path, stated), disks.find_qemu_img(self._settings)
        if drive_locks.is_being_written(path):
            raise UsageError(
                f"another program is writing {source.text}.", "Shut its VM down first."
            )
        disk = disks.chain([path], kind, drive_locks.has_locks(path))
        try:
            size = disks.virtual_size(qemu_img, disk)
        except VclustError as error:
            raise UsageError(f"{source.text} is damaged: {error}") from None
        disks.check_size(size)
        if kind == "qcow2":
            disks.check_whole(qemu_img, path)
        disks.convert(qemu_img, disk, staged / "new", "qcow2", f"importing {name}", self._reporter)
        return Content(size, (blobs.seal_disk(staged / "new", name, self._reporter),))


def _is_container(path: str) -> bool:
    from ...images.containers.sources import is_container

    return is_container(path)


def _not_tiny() -> UsageError:
    return UsageError("only a file from `vclust image export tiny` can be named tiny.")
