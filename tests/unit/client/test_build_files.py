"""The files that a build takes from its directory, and the cache that it keeps."""

import io
import json
import os
import stat
import struct
import subprocess
import tempfile
import time
import uuid
from types import SimpleNamespace

import pytest
from hypothesis import given, settings, strategies as st

from tests.support.containers import entry, layer
from vclust.client.build.context import Context
from vclust.client.build.inputs import Inputs
from vclust.client.build.steps import Files
from vclust.guest.building import disk
from vclust.guest.building.orders import Placement, Selection
from vclust.guest.building.placing import Placer, changed_mode
from vclust.guest.building.trees import Entry
from vclust.images import blobs, build_cache
from vclust.images.build_cache import BuildCache
from vclust.model.errors import UsageError


@pytest.fixture
def cache(tmp_path):
    return BuildCache(SimpleNamespace(image_dir=tmp_path / "images"))


@pytest.fixture
def top(tmp_path):
    for name in ("a.log", "a.py", "d/b.log", "d/keep/c", "d/other/e"):
        (path := tmp_path / "top" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    return tmp_path / "top"


@pytest.fixture
def inputs(top, cache):
    return lambda: Inputs(Context(str(top), str(top.parent / "F"), cache))


def files(pattern, **options):
    return Files(Selection((pattern,)), **options)


def sent(inputs, source):
    with tempfile.TemporaryFile() as stream:
        inputs().write(source, stream)
        stream.seek(0)
        entries = (Entry(*json.loads(line)) for line in stream)
        return {it.path or it.source: stream.read(it.size) for it in entries}


@pytest.mark.parametrize(
    ("rules", "left"),
    [
        ("*.log\nd/other", "a.py d d/b.log d/keep d/keep/c"),  # unlike git, only at the top
        ("**/*.log\n/d/*/\r\n", "a.py d"),
        ("*\n!d/keep/c", "d d/keep d/keep/c"),  # unlike git, from within what is left out
        ("# d\nd\n!**/e\na.*\n!*.py", "a.py d d/other d/other/e"),
    ],
)
def test_an_ignore_file_has_dockers_rules(top, inputs, rules, left):
    (top / ".dockerignore").write_text("*")
    (top.parent / "F.dockerignore").write_text(f".dockerignore\n{rules}")
    assert [*sent(inputs, files("."))] == ["", *left.split()]


def test_no_link_and_no_path_leads_out_or_past_the_ignore_file(top, inputs):
    (top.parent / "secret").write_text("secret")
    (top / ".dockerignore").write_text("a.log")
    for name, target in {
        "up": "../secret",
        "far": top.parent,
        "log": "a.log",
        "in": "/a.py",
    }.items():
        (top / name).symlink_to(target)
    for pattern in ("../secret", "up", "far/secret", "log"):
        with pytest.raises(UsageError, match="there is no"):
            inputs().checksum(files(pattern))
    with pytest.raises(UsageError, match=r"\.dockerignore leaves 'a\.log' out"):
        inputs().checksum(files("a.log"))
    assert sent(inputs, files("in")) == {"in": b"a.py"}
    assert sent(inputs, files("[^a.dfl]?")) == {"in": b"a.py", "up": b""}
    assert sent(inputs, files("*.none")) == {}


def test_a_bad_pattern_has_its_line(top, inputs):
    (top / ".dockerignore").write_text("a\n[b\n")
    with pytest.raises(UsageError, match=r"\.dockerignore:2: '\[b'"):
        inputs()


def test_a_checksum_follows_content_modes_and_names_but_not_times(top, inputs):
    seen = [inputs().checksum(files("."))]
    os.utime(top / "a.py", (1, 1))
    assert inputs().checksum(files(".")) == seen[0]
    for change in ("echo b.p >a.py", "chmod +x a.py", "mv a.py b.py", "mkdir e", "ln -s d l"):
        subprocess.run(change, shell=True, cwd=top, check=True)
        seen.append(inputs().checksum(files(".")))
    assert len(set(seen)) == len(seen)


def test_a_file_that_changes_after_it_was_hashed_is_not_sent(top, inputs):
    (once := inputs()).checksum(files("a.py"))
    (top / "a.py").write_text("b.py")
    with pytest.raises(UsageError, match="has changed during the build"):
        once.write(files("a.py"), io.BytesIO())


def test_add_unpacks_by_content_and_refuses_what_is_damaged(top, inputs):
    with (top / "holes").open("wb") as file:
        file.seek(1 << 20)
        file.write(b"data")
        file.truncate(2 << 20)
    subprocess.run("tar -cSJf packed holes; gzip <a.py >a.tgz", shell=True, cwd=top, check=True)
    assert sent(inputs, files("packed", unpacks=True))["holes"] == (top / "holes").read_bytes()
    assert [*sent(inputs, files("a.tgz", unpacks=True))] == ["a.tgz"]
    assert [*sent(inputs, files("packed"))] == ["packed"]
    for data in (layer([entry("../out")]), layer([entry("long", bytes(9000))])[:2000]):
        (top / "bad").write_bytes(data)
        with pytest.raises(UsageError, match="cannot unpack 'bad'"):
            sent(inputs, files("bad", unpacks=True))


def test_a_file_goes_into_a_directory_and_a_directory_gives_its_content(top, inputs, tmp_path):
    owner, out = f"{os.getuid()}:{os.getgid()}", tmp_path / "out"
    for pattern, target in (("a.py", "new"), ("a.py", "made/"), ("a.log", "made"), ("d/keep", "k")):
        inputs().write(files(pattern), stream := io.BytesIO())
        stream.seek(0)
        Placer(Placement(f"{out}/{target}", owner), stream).place()
    found = {str(it.relative_to(out)) for it in out.rglob("*") if it.is_file()}
    assert found == {"new", "made/a.py", "made/a.log", "k/c"}


def test_a_partitions_id_is_read_from_a_gpt(tmp_path, monkeypatch):
    ids = [uuid.UUID(bytes=bytes(range(first, first + 16))) for first in (0, 16)]
    header = struct.pack("<512x72sQII424x", b"EFI PART", 2, len(ids), 128)
    rows = (struct.pack("16x16s96x", it.bytes_le) for it in ids)
    (tmp_path / "vda").write_bytes(header + b"".join(rows))
    monkeypatch.setattr(disk, "_DISK", f"{tmp_path}/vda")
    assert disk._partition_id(f"{tmp_path}/vda2") == str(ids[1])


clauses = st.from_regex(r"[ugoa]{1,2}([-+=][rwxX]{0,3}){1,2}", fullmatch=True)


@given(st.integers(0, 0o777), st.lists(clauses, min_size=1, max_size=3).map(",".join))
@settings(max_examples=60)
def test_a_symbolic_mode_is_what_chmod_makes_of_it(mode, change):
    with tempfile.NamedTemporaryFile() as file:
        os.chmod(file.name, mode)
        subprocess.run(["chmod", change, file.name], check=True)
        assert changed_mode(stat.S_IFREG | mode, change) == stat.S_IMODE(os.stat(file.name).st_mode)


def test_the_cache_drops_what_is_old_or_past_its_limit(cache, tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    for age, key in ((40, "old"), (2, "early"), (1, "late"), (3, "used")):
        (work / "new").write_bytes(key.encode() * (65536 // len(key)))
        cache.put(key, [work / blobs.seal(work / "new", "tree")])
        os.utime(cache.root / "keys" / key, (time.time() - age * 86400,) * 2)
    (held,) = cache.get("used", tmp_path)

    def kept():
        return {it.name for it in (cache.root / "keys").iterdir()}

    assert cache.trim(dry_run=True) == cache.trim() >= 65536
    assert kept() == {"early", "late", "used"}
    monkeypatch.setattr(build_cache, "MAX_BYTES", 150_000)
    cache.trim()
    assert kept() == {"late", "used"}
    assert len([*cache.files.iterdir()]) == 2
    (cache.files / held.name).unlink()
    assert held.read_bytes().startswith(b"used")
    assert cache.get("used", tmp_path / "images") is None
