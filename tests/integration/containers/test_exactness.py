"""The tree on an image's disk, against what umoci unpacks and what other tools were given."""

import os
import random
import struct
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import assume, example, given, settings, strategies as st

from tests.support import trees
from tests.support.containers import (
    CAPABILITY,
    directory,
    entry,
    hard_link,
    symlink,
    write_image,
)

# Few names, so that entries meet.
paths = st.lists(st.sampled_from(["a", "b", "é c"]), min_size=1, max_size=3).map("/".join)
ids = st.sampled_from([0, 1, 1000, 70_000, 2**31 + 5])
owners = {"uid": ids, "gid": ids}
own = st.dictionaries(st.sampled_from(["user.a", "user.bb", "trusted.c"]), st.binary(min_size=1))
times = st.sampled_from([1, 1_700_000_000.5, 2**31 + 7])
sizes = st.sampled_from([0, 1, 4096, 4097, 70_000])
targets = paths | paths.map("/{}".format) | paths.map("../{}".format) | st.just("a/" * 40 + "b")
whiteouts = st.builds(
    lambda above, name: entry(f"{above}/.wh.{name}".lstrip("/")),
    paths | st.just(""),
    st.sampled_from(["a", "b", "é c", ".wh..opq"]),
)
entries = st.one_of(
    st.builds(
        entry,
        paths,
        st.builds(lambda size, seed: random.Random(seed).randbytes(size), sizes, st.integers(0, 9)),
        mode=st.integers(0, 0o7777),
        mtime=times,
        attributes=own | st.just({"security.capability": CAPABILITY}),
        **owners,
    ),
    # Below a set-gid directory, what umoci makes implicitly would inherit its group.
    st.builds(directory, paths, mode=st.integers(0, 0o1777), attributes=own, **owners),
    st.builds(symlink, paths, targets, **owners),
    st.builds(
        entry,
        paths,
        kind=st.sampled_from([tarfile.CHRTYPE, tarfile.BLKTYPE]),
        devmajor=st.sampled_from([1, 259, 4095]),
        devminor=st.sampled_from([0, 255, 70_000]),
        **owners,
    ),
    st.builds(entry, paths, kind=st.just(tarfile.FIFOTYPE), **owners),
    whiteouts,
    whiteouts,
)


@st.composite
def images(draw):
    """Layers that are mostly valid: a hard link names an earlier file, and none is a parent."""
    layers, files = [], []
    for _ in range(draw(st.integers(1, 4))):
        layers.append(found := [])
        for member, content in draw(st.lists(entries, max_size=7)):
            if any(member.name.startswith(f"{it}/") for it in files):
                continue
            if files and draw(st.integers(0, 4)) == 0 and ".wh." not in member.name:
                member, content = hard_link(member.name, draw(st.sampled_from(files)))
            files = [it for it in files if it != member.name]
            if not (member.isdir() or member.issym() or ".wh." in member.name):
                files.append(member.name)
            found.append((member, content))
    return layers


@example([[entry("d/old"), entry("d/e/old")], [entry("d/e/new"), entry("d/.wh..wh..opq")]])
@example([[entry("f", b"1")], [hard_link("g", "f")], [entry(".wh.f")]])
@example([[entry("f", b"1"), hard_link("g", "f")], [entry("f", b"2"), entry(".wh.f")]])
@example([[entry("lib/x")], [directory("usr"), symlink("lib", "/usr")], [entry("lib/y")]])
@example([[symlink("up", "../../.."), entry("up/etc/x")], [entry("up/etc/.wh.x")]])
@given(images())
@settings(max_examples=int(os.environ.get("EXAMPLES", "50")))
def test_layers_give_what_umoci_unpacks(layers):
    assert os.getuid() == 0, "only root can unpack owners and devices"
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        write_image(work / "image", *layers)
        unpack = ["umoci", "raw", "unpack", "--image", work / "image", work / "root"]
        assume(subprocess.run(unpack, capture_output=True, umask=0o022).returncode == 0)
        assert trees.of_source(work / "image", work) == trees.of_directory(work / "root")


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    """A root with every kind of file, and sizes that need each of the formats' structures."""
    top = tmp_path_factory.mktemp("tree")
    script = r"""
        mkdir -p bin etc many/deep; cp "$(command -v busybox)" bin/sh; ln bin/sh bin/twin
        chmod 755 .; chown 7:70000 etc; chmod 2750 etc; setfacl -m u:12001:rx,d:g:13001:r etc
        mknod -m 640 char c 259 70000; mknod block b 8 1; mkfifo pipe
        ln -s /bin/sh short; ln -s "$(printf 'long%.0s' $(seq 50))" long
        for n in $(seq 300); do echo $n >"many/a rather long name, the ${n}th of many"; done
        touch empty "$(printf 'not utf-8 \377')"; head -c 300000 /dev/urandom >noise
    """
    subprocess.run(["sh", "-ec", script], cwd=top, check=True)
    with (top / "holes").open("wb") as file:  # more extents than an inode has room for
        for number in range(7):
            file.seek(number << 21)
            file.write(b"data")
        file.truncate(20 << 20)
    os.setxattr(top / "bin/sh", "security.capability", CAPABILITY)
    os.setxattr(top / "noise", "user.large", bytes(range(256)) * 8)
    for path in top.rglob("*"):
        os.utime(path, (5, 5), follow_symlinks=False)
    return top


TAR = "tar --xattrs --xattrs-include='*' --numeric-owner"


@pytest.mark.parametrize(
    "packing",
    [
        "ln -s $TREE it",
        f"{TAR} -czf it -C $TREE .",
        f"{TAR} --sparse -cf it -C $TREE/.. $(basename $TREE)",
        f"{TAR} --xattrs-exclude='system.*' --acls -cf it -C $TREE .",
        *(f"mksquashfs $TREE it -quiet -comp {method}" for method in ("gzip", "xz", "zstd")),
        "mksquashfs $TREE it -quiet -b 4096 -noI -noD -noF -always-use-fragments",
    ],
)
def test_a_tree_arrives_whole(tree, tmp_path, packing):
    env = os.environ | {"TREE": str(tree)}
    subprocess.run(packing, shell=True, cwd=tmp_path, env=env, check=True, capture_output=True)
    expected = trees.of_directory(tree)
    if "squashfs" in packing:  # which has no access control lists
        expected["/etc"]["attributes"] = {}
    found = trees.of_source(tmp_path / "it", tmp_path)
    for facts in (found, expected):  # debugfs gives entries without an id the id 0
        for name, value in facts["/etc"]["attributes"].items():
            rows = struct.iter_unpack("<HHi", value[4:])
            facts["/etc"]["attributes"][name] = [(*row[:2], max(row[2], 0)) for row in rows]
    assert found == expected


def test_what_a_later_layer_deletes_is_not_on_the_disk(tmp_path):
    secret = b"a secret of the build" * 1000
    write_image(tmp_path / "image", [entry("key", secret), entry("kept", b"1")], [entry(".wh.key")])
    assert trees.of_source(tmp_path / "image", tmp_path).keys() == {"/", "/kept"}
    assert secret[:21] not in (tmp_path / "disk").read_bytes()
