"""What the fuzzers of container images share: an import, and what must hold after any."""

import bz2
import gzip
import lzma
import os
import stat
import tempfile
import zlib
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

from vclust.images.containers import sources
from vclust.images.containers.streams import Part
from vclust.images.filesystem.ext4 import Ext4Writer
from vclust.model.container import ContainerConfig
from vclust.model.errors import UsageError
from vclust.system import codec
from vclust.system.zstd import zstd

PACKERS = (
    *(bytes, partial(gzip.compress, mtime=0), zstd.compress, partial(lzma.compress, preset=0)),
    *(bz2.compress, partial(bz2.compress, compresslevel=1)),
)


@contextmanager
def workplace():
    """A directory in which to make `source`."""
    with tempfile.TemporaryDirectory(prefix="vclust-fuzz-") as name:
        yield Path(name)


def imported(work, tag=""):
    """Make `disk` of `source`. Return its files by their paths, or None if it is refused."""
    source, disk, tops = work / "source", work / "disk", []
    before, open_part, finish = {*work.rglob("*")}, Part.open, Ext4Writer.finish

    def checked_open(part, *more):
        path = Path(os.path.normpath(part.path))
        assert path.is_relative_to(source) or path == disk.with_suffix(".tar"), path
        return open_part(part, *more)

    def watched_finish(writer, top):
        tops.append(top)
        finish(writer, top)

    try:
        with (
            patch.object(sources, "ROOT_SIZE", 64 << 20),
            patch.object(Part, "open", checked_open),
            patch.object(Ext4Writer, "finish", watched_finish),
        ):
            config = sources.Conversion(disk, lambda _: None).run(str(source), tag, "it")
    except UsageError as error:
        assert str(error).startswith("cannot import it: ")
        assert str(error).isprintable()
        return None
    finally:
        assert {*work.rglob("*")} == before | {disk}  # nothing is unpacked on the host
    assert codec.decode(codec.encode(config), ContainerConfig) == config
    for word in (*config.env, *config.entrypoint, *config.cmd, config.workdir, config.user):
        assert b"\0" not in word.encode()
    return _files(*tops)


def _files(top):
    found, waiting, directories = {}, [("/", top)], set()
    while waiting:
        path, node = waiting.pop()
        found[path] = node
        if stat.S_ISDIR(node.mode):
            assert node not in directories
            directories.add(node)
            for name, child in node.entries.items():
                assert name not in (b"", b".", b"..") and not {*name} & {*b"/\0"}, name
                waiting.append((os.path.join(path, os.fsdecode(name)), child))
    return found


def is_sampled(data):
    """Whether e2fsprogs is to read this input's disk, which takes as long as many imports."""
    return zlib.crc32(data) % 16 == 0
