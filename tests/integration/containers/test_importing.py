"""What `image import` and `--image` take, and what they refuse."""

import gzip
import tarfile
import zlib

import pytest

from tests.support import apptainer
from tests.support.containers import (
    Layout,
    entry,
    hard_link,
    layer,
    sha256,
    small_system,
    symlink,
    write_image,
)
from tests.support.guests import templates

from .conftest import SETTINGS


def test_each_packaging_of_an_image_gives_the_same_configuration(owner):
    owner.sh("""set -e; copy="skopeo --tmpdir $PWD copy -q oci:app"
        $copy oci-archive:oci.bin; $copy docker-archive:saved.bin:app:1; gzip -k saved.bin
        $copy --dest-compress-format zstd --dest-compress oci:zstd; $copy dir:pulled
        tar -cJf wrapped.bin app; mkdir unpacked; tar -xf saved.bin -C unpacked""")
    sources = "app app:latest oci.bin saved.bin saved.bin.gz saved.bin:app:1 zstd pulled"
    owner.sh(
        f"for it in {sources} wrapped.bin unpacked; do vclust image import $it x || exit; done"
    )
    revisions = owner.json("vclust image show --json x")["revisions"]
    expected = {
        "env": SETTINGS["Env"],
        "entrypoint": SETTINGS["Entrypoint"],
        "cmd": SETTINGS["Cmd"],
        "workdir": "/made/here",
        "user": "app",
        "architecture": "amd64",
        "env_scripts": "",
    }
    first = revisions[0]["container"]
    assert first == first | expected
    assert [(it["kind"], it["container"]) for it in revisions] == [("container", first)] * 10
    assert len({it["bytes"] for it in revisions}) == 1


def test_an_index_gives_this_platforms_image_and_several_tags_need_a_choice(user):
    layout, files = Layout(user.home / "many"), [layer([entry("f")])]
    kinds = {name: layout.manifest(files, name, Cmd=[name]) for name in ("arm64", "386", "amd64")}
    layout.tag(layout.index(unknown=layout.manifest([], "unknown"), **kinds), "all")
    user.sh("vclust image import many x")
    assert user.json("vclust image show --json x")["container"]["cmd"] == ["amd64"]
    layout.tag(layout.index(arm64=kinds["arm64"], unknown=kinds["386"]), "arm")
    assert "Write PATH:TAG, with one of: all, arm." in user.sh("vclust image import many x", 2).err
    assert "architecture is linux/arm64, and" in user.sh("vclust image import many:arm x", 2).err
    assert "has no image 'none'" in user.sh("vclust image import many:none x", 2).err


def zeros(size):
    """A layer with a file of that many zeros, compressed without ever being whole in memory."""
    header = tarfile.TarInfo("zeros")
    header.size = size
    return gzip.compress(header.tobuf()) + gzip.compress(bytes(1 << 24)) * (size >> 24)


def flipped(data):
    return data[:-30] + bytes([data[-30] ^ 1]) + data[-29:]


def spoil(layout, descriptor, change):
    path = layout.blob_path(descriptor(layout))
    path.write_bytes(change(path.read_bytes()))


def with_layer(path, data, **options):
    layout = Layout(path)
    layout.tag(layout.manifest([data], **options))


def sparse(count, size):
    """A member with that many pieces of that size, in GNU's format 1.0."""
    places = "".join(f"{8192 * number}\n{size}\n" for number in range(count))
    header = f"{count}\n{places}".encode()
    member, content = entry("sparse", header + bytes(-len(header) % 512) + b"x" * count * size)
    member.pax_headers = {"GNU.sparse.major": "1", "GNU.sparse.minor": "0"}
    member.pax_headers |= {"GNU.sparse.name": "sparse", "GNU.sparse.realsize": str(8192 * count)}
    return member, content


def chain_of_links():
    links = [symlink(f"l{number}", "./" * 2000 + f"l{number + 1}") for number in range(250)]
    return [*links, *(entry(f"l0/{number}") for number in range(999))]


GOOD = [entry("f", b"data" * 999, mode=0o755), entry("g")]
ARM = b"\x7fELF".ljust(18, b"\1") + b"\xb7\0"
BAD = {
    "architecture is linux/arm64": lambda at: write_image(at, GOOD, architecture="arm64"),
    "architecture is arm64": lambda at: at.write_bytes(layer([entry("bin/sh", ARM, mode=0o755)])),
    "no program at all": lambda at: at.write_bytes(layer([entry("notes.txt")])),
    "layer 1 does not match": lambda at: spoil(
        write_image(at, GOOD), lambda it: it.layers[0], flipped
    ),
    "layer 1 has 50 bytes": lambda at: spoil(
        write_image(at, GOOD), lambda it: it.layers[0], lambda data: data[:50]
    ),
    "configuration does not match": lambda at: spoil(
        write_image(at, GOOD), lambda it: it.config, flipped
    ),
    "content of layer 1 does not": lambda at: write_image(at, GOOD, diff_ids=[sha256(b"")]),
    "is not a digest": lambda at: write_image(at, GOOD, diff_ids=["sha256:../../x"]),
    "end-of-stream marker": lambda at: write_image(
        at, GOOD, pack=lambda it: gzip.compress(it)[:99]
    ),
    "ends within a file": lambda at: with_layer(at, layer(GOOD)[:2000]),
    "a header is not valid": lambda at: with_layer(at, layer(GOOD).replace(b"g\0", b"h\0")),
    "it has no end": lambda at: at.write_bytes(layer(GOOD)[:4608]),
    "'a/../../x', and that path escapes": lambda at: write_image(at, [entry("a/../../x")]),
    "'../etc/passwd', and that path escapes": lambda at: write_image(
        at, [hard_link("x", "../etc/passwd")]
    ),
    "a file that is not there": lambda at: write_image(at, [hard_link("x", "/etc/passwd")]),
    "form a loop": lambda at: write_image(at, [symlink("a", "a"), entry("a/b")]),
    "too long": lambda at: write_image(at, [entry("x" * 256)]),
    "past the limit of 4096 bytes": lambda at: write_image(
        at, [entry("x", attributes={"user.a": b"1" * 5000})]
    ),
    "past the limit of 1 MiB": lambda at: write_image(
        at, [entry("x", attributes={"user.a": b"1" * (2 << 20)})]
    ),
    "decompression bomb": lambda at: with_layer(at, zeros(4 << 30), pack=bytes),
    "looks like a decompression bomb": lambda at: at.write_bytes(zeros(4 << 30)),
    "a decompression bomb: its": lambda at: write_image(
        at, *[[sparse(90_000, 1)]] * 4, [entry("f")]
    ),
    "headers are past the limit": lambda at: write_image(at, [sparse(500_000, 0)]),
    "links take too long": lambda at: write_image(at, chain_of_links()),
    "take too long for its size": lambda at: write_image(
        at, GOOD, [*(entry(f"d/{n}") for n in range(4000)), *[entry(".wh..wh..opq")] * 4000]
    ),
    "no program can be given": lambda at: write_image(at, GOOD, Cmd=["a\0b"]),
}


def test_a_bad_image_is_refused_with_its_cause_and_leaves_nothing(user):
    user.write(
        "try.py",
        """
import sys, vclust
for path in sys.argv[1:]:
    try:
        print("imported", vclust.Images().add(path, "x"))
    except vclust.UsageError as error:
        print(error)
""",
    )
    for number, make in enumerate(BAD.values()):
        make(user.home / f"bad{number:02}")
    before = {*user.root.rglob("*")}
    said = user.sh("python try.py bad*").out.splitlines()
    for number, (cause, line) in enumerate(zip(BAD, said, strict=True)):
        assert line.startswith(f"cannot import bad{number:02}: ")
        assert cause in line
    assert "escapes" in user.sh("vclust run --image ./bad12 -- true", 2).err
    assert user.json("vclust ps --json --ended") == []
    new = {*user.root.rglob("*")} - before
    assert [it for it in new if it.is_file() and "images" in it.parts] == []


def test_a_link_out_of_the_root_never_reaches_the_host(user):
    target = user.mkdir(user.home / "target")
    write_image(user.home / "it", [symlink("out", str(target))], [entry("out/file", b"x")])
    user.sh("vclust image import it x")
    assert list(target.iterdir()) == []


@pytest.mark.slow
def test_a_path_is_imported_once_and_again_when_it_has_changed(owner):
    write_image(owner.mkdir(owner.home / "other") / "app", small_system(), [entry("version", b"9")])
    run = "vclust run --image {} -- cat /version"
    first, second = (owner.sh(run.format("./app")) for _ in range(2))
    assert (first.out, "importing ./app as the image app;" in first.err) == ("1\n", True)
    assert (second.out, second.err) == ("1\n", "")
    assert owner.sh(run.format("other/app")).out == "9"
    (owner.home / "app").rename(owner.home / "old")
    write_image(owner.home / "app", small_system(), [entry("version", b"2")])
    assert owner.sh(run.format("app")).out == "2"
    names = [(it["name"][:4], it["revision"]) for it in owner.json("vclust image list --json")]
    assert names == [("app", 2), ("app-", 1)]
    owner.sh("vclust alloc --image ./app -- vclust save vm0")
    (owner.home / "app/index.json").touch()
    assert "as the image app-" in owner.sh(run.format("./app")).err  # and so hides no saved work
    assert "docker://NAME" in owner.sh(run.format("python:3.12"), 2).err


def test_a_sif_from_apptainer_has_its_environment_and_its_runscript(owner):
    (owner.home / "root.tar").write_bytes(layer(small_system()))
    recipe = """Bootstrap: localimage
From: root
%environment
    export FROM_RECIPE="$(echo computed) $USER ${OWN:-}" PATH=/opt/tool:$PATH
%runscript
    echo "ran: $FROM_RECIPE, ${PATH%%:*}"
"""
    owner.write("app.def", recipe)
    owner.sh("mkdir root; tar -xf root.tar -C root")
    apptainer.build(owner.home / "app.sif", owner.home / "app.def")
    templates(owner, "app: {inherits: tiny, user-data: 'would be refused'}")
    found = owner.sh("vclust run --image ./app.sif --user app --env OWN=given").out
    assert found == "ran: computed app given, /opt/tool\n"
    whole = (owner.home / "app.sif").read_bytes()
    start = whole.index(b"hsqs")
    assert zlib.decompressobj().decompress(whole[start + 96 :][:999])  # a block of a file's
    for data in (whole[: len(whole) // 2], flipped(whole[: start + 500]) + whole[start + 500 :]):
        owner.write("bad.sif", data)
        assert "damaged or cut short" in owner.sh("vclust image import bad.sif x", 2).err


@pytest.mark.slow
def test_an_image_from_buildah_runs(owner):
    script = """set -e; b="buildah --root $PWD/store --runroot $PWD/run --storage-driver vfs"
        c=$($b from -q oci:app); $b copy -q $c .config/vclust/batch.yaml /added >/dev/null
        $b config --entrypoint '["cat"]' --cmd /added $c
        $b commit -q --format docker $c docker-archive:built.tar >/dev/null; chmod 644 built.tar"""
    apptainer.as_root(script, owner.home)
    assert owner.sh("vclust run --image built.tar").out == "type: local\n"
