"""Recognises a container image by its content, and makes a disk of it."""

import os
import posixpath
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from ...model.container import ROOT_SIZE, ContainerConfig
from ...model.errors import UsageError
from ...model.measure import Measure, Meter
from ...model.text import printable
from ..filesystem.ext4 import Ext4Writer, Full
from . import sif, squashfs
from .directories import read_directory
from .layers import TarReader
from .manifests import Files, Image, check_digest, holds_image, read_image
from .root import Root
from .streams import CHUNK, MAX_UNPACKED, Budget, Damaged, Part, Refused, Unpacked, is_tar, members

_SIGNS_OF_A_ROOT = {"bin", "etc", "lib", "usr", "var", ".singularity.d"}
_MAX_MEMBERS = 10_000  # of an archive that holds an image
_APPTAINER = "/.singularity.d"


def is_container(path: str) -> bool:
    if not os.path.isfile(path):
        return os.path.isdir(path)
    with suppress(Refused), closing(Unpacked(Part.whole(path), Budget(0))) as stream:
        head = stream.read(512)
        is_squashed = sif.is_sif(head) or head.startswith(squashfs.MAGIC)
        return is_tar(head) or (is_squashed and not stream.is_compressed)
    return False


class Conversion:
    """Writes one image as the qcow2 file `disk`. Its directory also takes a temporary file."""

    def __init__(self, disk: Path, on_measure: Callable[[Measure], None]) -> None:
        self._disk = disk
        self._meter = Meter(on_measure)

    def run(self, path: str, tag: str, shown: str) -> ContainerConfig:
        """`tag` chooses among several images. Errors call the source `shown`."""
        unpacked = self._disk.with_suffix(".tar")
        try:
            with self._disk.open("xb", buffering=CHUNK) as file:
                self._writer = Ext4Writer(file, ROOT_SIZE)
                root, config = self._read(path, tag, unpacked)
                self._writer.finish(root.top)
                return config
        except Full:
            cause = Refused(f"it does not fit in {ROOT_SIZE >> 30} GiB")
        except Refused as refused:
            cause = refused
        finally:
            unpacked.unlink(missing_ok=True)
        raise UsageError(f"cannot import {shown}: {printable(str(cause))}.", cause.hint)

    def _read(self, path: str, tag: str, unpacked: Path) -> tuple[Root, ContainerConfig]:
        if os.path.isdir(path):
            if _is_image(files := _files_in(path)):
                return self._apply(read_image(files, tag))
            read_directory(root := self._root(MAX_UNPACKED), path)
            return _plain(root, tag)
        part = Part.whole(path)
        root = self._root(part.size)
        with part.open() as file:
            head = file.read(512)
        if sif.is_sif(head) or head.startswith(squashfs.MAGIC):
            part, architecture = sif.root_of(part) if sif.is_sif(head) else (part, "amd64")
            self._meter.begin("unpacking", part.size)
            squashfs.SquashReader(root, part).apply()
            return _plain(root, tag, architecture)
        if found := _image_archive(part, unpacked, self._meter):
            return self._apply(read_image(found, tag), most=part.size)
        self._meter.begin("unpacking", part.size)
        with closing(Unpacked(part, root.budget)) as stream:
            TarReader(root, stream, is_layer=False).apply()
        return _plain(root, tag)

    def _root(self, packed: int) -> Root:
        return Root(self._writer, Budget(packed, self._meter))

    def _apply(self, image: Image, most: int = MAX_UNPACKED) -> tuple[Root, ContainerConfig]:
        root = self._root(min(sum(part.size for part in {it.part for it in image.layers}), most))
        self._meter.begin("unpacking", sum(it.part.size for it in image.layers))
        for number, layer in enumerate(image.layers, 1):
            if layer.digest not in ("", layer.diff_id):
                check_digest(layer.part, layer.digest, f"layer {number}")
            algorithm, _, expected = layer.diff_id.partition(":")
            with closing(Unpacked(layer.part, root.budget, algorithm)) as stream:
                TarReader(root, stream, is_layer=True).apply()
            if not stream.hash or stream.hash.hexdigest() != expected:
                raise Damaged(f"the content of layer {number} does not match its digest")
        return root, image.config


def _plain(root: Root, tag: str, architecture: str = "amd64") -> tuple[Root, ContainerConfig]:
    """Check a tree that came without a manifest, and find its configuration."""
    if tag:
        raise Refused("it is one root file system, which has no tags")
    if len(root.top.entries) == 1 and b"usr" not in root.top.entries:
        (only,) = root.top.entries.values()
        if {b"bin", b"etc"} <= {*(only.children or ())}:  # as from `tar -c rootfs`
            root.top = only
    root.check_runnable()
    scripts, runscript = f"{_APPTAINER}/env", f"{_APPTAINER}/runscript"
    return root, ContainerConfig(
        entrypoint=(runscript,) if root.has(runscript) else (),
        architecture=architecture,
        env_scripts=scripts if root.has(scripts) else "",
    )


def _is_image(files: Files) -> bool:
    return holds_image(files) and not any(map(files, ("bin/sh", "etc/passwd")))


def _files_in(directory: str) -> Files:
    def find(name: str) -> Part | None:
        path = os.path.join(directory, name)
        return Part.whole(path) if os.path.isfile(path) else None

    return find


def _image_archive(archive: Part, unpacked: Path, meter: Meter) -> Files | None:
    """The files of an archive, if it holds an image. A compressed one is first `unpacked`."""
    parts, links = {}, {}
    meter.begin("reading", archive.size)
    with closing(Unpacked(archive, Budget(archive.size, meter))) as stream:
        path = str(unpacked) if stream.is_compressed else archive.path
        for count, member in enumerate(members(stream, needs_end=True)):
            name = posixpath.normpath(member.name)
            if name.partition("/")[0] in _SIGNS_OF_A_ROOT or count > _MAX_MEMBERS:
                return None
            if member.issym():  # `docker save` stores a repeated layer once
                links[name] = posixpath.join(posixpath.dirname(name), member.linkname)
            elif member.islnk():
                links[name] = member.linkname
            elif member.isreg() and not member.issparse():
                parts[name] = Part(path, member.offset_data, member.size)
    # A layout may have been packed with its directory.
    top = next((posixpath.dirname(it) for it in parts if it.endswith("/oci-layout")), "")

    def find(name: str) -> Part | None:
        name = posixpath.join(top, name)
        return parts.get(posixpath.normpath(links.get(name, name)))

    if not holds_image(find):
        return None
    if stream.is_compressed:
        meter.begin("uncompressing", archive.size)
        with (
            closing(Unpacked(archive, Budget(archive.size, meter))) as stream,
            unpacked.open("xb") as file,
        ):
            while data := stream.read(CHUNK):
                file.write(data)
    return find
