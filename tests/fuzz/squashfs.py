"""A spoilt SquashFS, by itself or in a SIF."""

import struct
import tarfile

from tests.support import trees
from tests.support.containers import directory, entry, hard_link, squashed, symlink

from . import mutations
from .importing import imported, is_sampled, workplace

mutate = mutations.in_place


def run(data):
    with workplace() as work:
        (work / "source").write_bytes(data)
        if (files := imported(work)) and is_sampled(data):
            trees.check_disk(work / "disk", work)
        return bool(files)


def seeds():
    shared = {"user.shared": b"a value that is stored once"}
    files = [
        directory("etc", attributes=shared | {"trusted.b": b""}),
        entry("bin/x", b"\x7fELF" + bytes(14) + b"\x3e", mode=0o755, attributes=shared),
        entry("bin/holes", bytes(4096) + b"\1".ljust(4096, b"\0") + b"tail", uid=7),
        entry(".singularity.d/runscript", b"#!"),
        *(symlink("lib", "bin"), symlink(".singularity.d/env", "/etc", attributes=shared)),
        *(hard_link("y", "bin/x"), entry("null", kind=tarfile.CHRTYPE, devmajor=1, devminor=3)),
    ]
    plain = squashed(files, "-noI", "-noF", "-noX")
    packed = [squashed(files, "-comp", method) for method in ("gzip", "xz", "zstd")]
    return [plain, squashed(files[:2], "-noI", "-noX"), _sif(plain), *packed]


def _sif(root):
    """Its header, one descriptor for a primary partition of amd64, and that."""
    header = struct.pack("<32x10s46xqq24x", b"SIF_MAGIC", 1, 128)
    descriptor = struct.pack("<i?12xqq168xii2s374x", 0x4004, True, 1024, len(root), 1, 2, b"02")
    return (header + descriptor).ljust(1024, b"\0") + root
