"""A spoilt tar archive: as a root, as a layer, and as what a Dockerfile's ADD unpacks.

The first byte chooses the use and the compression, and the second a packed byte to spoil.
"""

import json
import subprocess
import tarfile

from tests.support import trees
from tests.support.containers import (
    Layout,
    directory,
    entry,
    hard_link,
    layer,
    symlink,
    with_checksums,
)
from vclust.client.build.archives import is_archive, write_archive
from vclust.guest.building.trees import Entry
from vclust.images.containers.sources import is_container
from vclust.model.errors import UsageError

from . import mutations
from .importing import PACKERS, imported, is_sampled, workplace

_ROOT, _LAYER, _ADDED = _USES = range(3)
_ELF = b"\x7fELF" + bytes(14) + b"\x3e\0"


def run(data):
    packer, use = divmod(sum(data[:1]), len(_USES))
    archive, pack = with_checksums(data[2:]), PACKERS[packer % len(PACKERS)]
    packed = bytearray(pack(archive))
    if packed and (place := sum(data[1:2])):
        packed[len(packed) * place >> 8] ^= 1
    with workplace() as work:
        if use == _LAYER:
            layout = Layout(work / "source")
            packed_as = {archive: bytes(packed)}
            lower = layer([entry("etc/a"), symlink("lib", "/etc")])
            layout.tag(layout.manifest([lower, archive], pack=lambda it: packed_as.get(it, it)))
        else:
            (work / "source").write_bytes(packed)
            if use == _ADDED:
                return is_archive(str(work / "source")) and _is_added(work)
            if not is_container(str(work / "source")):
                return False
        if (files := imported(work)) and is_sampled(data):
            trees.check_disk(work / "disk", work)
        return bool(files)


def _is_added(work):
    with (work / "stream").open("w+b") as stream:
        try:
            write_archive(str(work / "source"), "it", stream)
        except UsageError as error:
            assert str(error).isprintable()
            return False
        size = stream.tell()
        stream.seek(0)
        while line := stream.readline():
            found = Entry(*json.loads(line))
            assert not found.path.startswith("/") and ".." not in found.path.split("/")
            stream.seek(found.size, 1)
        assert stream.tell() == size
    return True


def seeds():
    program = entry("bin/x", _ELF, mode=0o755, attributes={"user.a": b"1"})
    with_acl = directory("etc")
    with_acl[0].pax_headers["SCHILY.acl.access"] = "user::rwx,user:a:r--:7,mask::r--,other::---"
    device = entry("dev/null", kind=tarfile.CHRTYPE, devmajor=1, devminor=3)
    archives = [
        layer([directory("."), program, symlink("lib", "bin"), hard_link("y", "lib/x"), device]),
        layer([with_acl, program, entry("é" * 60, mtime=1.5, uid=1 << 30), entry("etc/.wh.a")]),
        layer([entry("top/bin/x", b"#!", mode=0o755), entry("top/etc/.wh..wh..opq")]),
        *_gnu_archives(),
    ]
    archives = [it[: -(-len(it.rstrip(b"\0")) // 512) * 512] + bytes(1024) for it in archives]
    plain = [bytes([use, 0]) + it for it in archives for use in _USES]
    return plain + [bytes([n, 0]) + archives[0] for n in range(3, 3 * len(PACKERS))]


def _gnu_archives():
    """With a long name, and holes in each of the ways that GNU tar has to write them."""
    with workplace() as work:
        (path := work / ("n" * 120)).touch(0o755)
        with path.open("wb") as file:
            for place in range(0, 6 << 20, 1 << 20):  # more than an inode has room for
                file.seek(place)
                file.write(b"data")
        same = ["--mtime=@1", "--owner=a:0", "--group=a:0", "--sparse", "--hole-detection=raw"]
        pax = ["-Hpax", "--pax-option=delete=?time,exthdr.name=x,comment=global"]
        for form in (
            ["-Hgnu"],
            *([*pax, f"--sparse-version={it}"] for it in ("0.0", "0.1", "1.0")),
        ):
            yield subprocess.check_output(["tar", "-c", *same, *form, "-C", work, path.name])


def mutate(data, dice):
    if dice.random() < 0.1:
        return bytes([dice.randrange(256), dice.choice((0, dice.randrange(256)))]) + data[2:]
    if dice.random() < 0.1:  # repeat a block, or drop one
        start, other = (2 + 512 * dice.randrange(len(data) // 512 + 1) for _ in range(2))
        return data[:start] + data[other : other + 512] + data[start + dice.choice((0, 1024)) :]
    return data[:2] + mutations.in_place(data[2:], dice)
