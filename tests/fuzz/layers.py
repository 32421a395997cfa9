"""Layers that meet on a few names, against a plain model of what they mean.

The input's bytes make the choices, so every input is a well-formed image.
"""

import hashlib
import os
import posixpath
import random
import stat
import tarfile
from itertools import cycle

from tests.support import trees
from tests.support.containers import CAPABILITY, Layout, entry, layer

from . import mutations
from .importing import PACKERS, imported, is_sampled, workplace

_NAMES = (*"abc" * 8, ".", "..", "é" * 127, "\udcff", ".wh.a", ".wh.b", ".wh..wh..opq")
_TARGETS = ("a", "b", "/c", "../a", "/", "..", "../../../b", "a/b", "c/../b", "./" * 40 + "a")
_KINDS = {
    tarfile.REGTYPE: stat.S_IFREG,
    tarfile.DIRTYPE: stat.S_IFDIR,
    tarfile.SYMTYPE: stat.S_IFLNK,
    tarfile.CHRTYPE: stat.S_IFCHR,
    tarfile.FIFOTYPE: stat.S_IFIFO,
}
_CONTENTS = (b"", b"x", b"y" * 4096, b"z" * 4097, bytes(5000), bytes(8192) + b"end", b"w" * 70_000)
_ATTRIBUTES = (
    *[{}] * 3,
    {"user.a": b"\0\xff", "trusted.b": b""},
    {"security.capability": CAPABILITY, "user.long": b"v" * 3000},
)
_ATTRIBUTE = "SCHILY.xattr."
_IDS = (0, 1000, 65536, 2**32 - 2)
mutate = mutations.any_bytes


class Invalid(Exception):
    """vclust must refuse the image."""


def run(data):
    choices = iter(data[:600])

    def pick(options):
        return options[next(choices, 0) % len(options)]

    layers, paths = [], []
    for _ in range(pick((1, 2, 3, 4))):
        layers.append([_entry(pick, paths) for _ in range(pick(range(10)))])
    packers = cycle([pick(PACKERS) for _ in layers])
    with workplace() as work:
        layout = Layout(work / "source")
        layout.tag(layout.manifest([*map(layer, layers)], pack=lambda it: next(packers)(it)))
        files = imported(work)
        try:
            expected = _expected(layers)
        except Invalid:
            assert files is None
            return False
        assert files is not None
        assert {path: (it.mode, it.uid, it.gid) for path, it in files.items()} == {
            path: (it["mode"], *it["owner"]) for path, it in expected.items()
        }
        if is_sampled(data):
            assert trees.of_disk(work / "disk", work) == expected
    return True


def seeds():
    return [random.Random(number).randbytes(300) for number in (1, 3, 5, 7, 8, 9, 10, 15, 19)]


def _entry(pick, paths):
    """Add the path to `paths` if a hard link can name it."""
    parents = [pick(_NAMES[:28]) for _ in range(pick((0, 0, 1, 1, 2, 3)))]
    path = pick(("", "", "./", "/")) + "/".join([*parents, pick(_NAMES + _NAMES[28:] * 2)])
    kind = pick((*_KINDS, tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE))
    if kind == tarfile.LNKTYPE and paths:
        return entry(path, kind=kind, linkname=pick(paths))
    kind = tarfile.REGTYPE if kind == tarfile.LNKTYPE else kind
    paths += [path] if kind != tarfile.DIRTYPE and ".wh." not in path else []
    return entry(
        path,
        pick(_CONTENTS) if kind == tarfile.REGTYPE else b"",
        kind,
        pick(_ATTRIBUTES),
        mode=pick((0o644, 0o755, 0o7777, 0)),
        uid=pick(_IDS),
        gid=pick(_IDS),
        mtime=pick((0, -1, 2**31, 2**33, 1.5)),
        linkname=pick(_TARGETS) if kind == tarfile.SYMTYPE else "",
        devmajor=pick((1, 4095)),
        devminor=pick((3, 2**20 - 1)),
    )


def _expected(layers):
    """The tree that the layers make, as `trees.of_disk` describes one."""
    tree = {"/": _directory()}
    for entries in layers:
        written = set()
        for member, content in entries:
            _apply(tree, written, member, content)
    return {
        path: facts | {"links": sorted(other for other in tree if tree[other] is facts)}
        for path, facts in tree.items()
    }


def _apply(tree, written, member, content):
    parent, name = posixpath.split(path := _place(tree, member.name))
    if name.startswith(".wh."):
        is_opaque = name == ".wh..wh..opq"
        hidden = parent if is_opaque else posixpath.join(parent, name[4:])
        for other in {*_below(tree, hidden), *([] if is_opaque else [hidden])} - written:
            tree.pop(other, None)
        return
    if path == "/" and not member.isdir():
        raise Invalid
    for above in _ancestors(path):
        if not _is(stat.S_ISDIR, tree, above):
            tree[above] = _directory()
    if not member.islnk():
        facts = _facts(member, content)
    elif (source := _place(tree, member.linkname)) in tree and not _is(stat.S_ISDIR, tree, source):
        facts = tree[source]
    else:
        raise Invalid
    if not member.isdir():
        for other in _below(tree, path):
            del tree[other]
            written.discard(other)
    tree[path] = facts
    written.update(_ancestors(path), [path])


def _place(tree, name):
    """Where a member goes. Links among its parents are followed, and never lead above the root."""
    if (name := posixpath.normpath(name.lstrip("/"))).split("/")[0] == "..":
        raise Invalid
    *waiting, last = name.split("/")
    here, followed = "/", 0
    while waiting:
        step = posixpath.normpath(posixpath.join(here, waiting.pop(0)))
        if not _is(stat.S_ISLNK, tree, step):
            here = step
        elif (followed := followed + 1) > 255:
            raise Invalid
        else:
            waiting[:0] = (target := tree[step]["content"]).split("/")
            here = "/" if target.startswith("/") else here
    return posixpath.normpath(posixpath.join(here, last))


def _is(test, tree, path):
    return path in tree and test(tree[path]["mode"])


def _ancestors(path):
    return [path[:at] or "/" for at, char in enumerate(path) if char == "/"]


def _below(tree, path):
    return [it for it in tree if it != path and path in _ancestors(it)]


def _directory():
    return {"mode": stat.S_IFDIR | 0o755, "owner": (0, 0), "attributes": {}}


def _facts(member, content):
    facts = {
        "mode": _KINDS[member.type] | (0o777 if member.issym() else 0) | member.mode,
        "owner": (member.uid, member.gid),
        "attributes": {
            key.removeprefix(_ATTRIBUTE): os.fsencode(value)
            for key, value in member.pax_headers.items()
        },
    }
    if member.isreg():
        facts |= {"content": hashlib.sha256(content).hexdigest(), "time": int(member.mtime * 10**9)}
    elif member.issym():
        facts["content"] = member.linkname
    elif member.ischr():
        facts["content"] = member.devmajor, member.devminor
    return facts
