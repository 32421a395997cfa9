"""`cp` from a guest. A real guest's tar is honest, so here the test writes the archive."""

import io
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

from hypothesis import example, given, strategies as st

from vclust.client.copy.unpacking import Unpacker
from vclust.model.errors import VclustError

FILE, LINK, HARD = tarfile.REGTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE
paths = st.lists(st.sampled_from(["top", "a", "..", ".", "secret"]), min_size=1, max_size=4)
entries = st.tuples(
    st.sampled_from([FILE, LINK, HARD, tarfile.DIRTYPE, tarfile.FIFOTYPE]),
    paths.map(lambda steps: "/".join(["top", *steps[1:]])) | paths.map("/".join),
    paths.map("/".join),
)


@given(st.lists(entries, max_size=6))
@example([(LINK, "top", ".."), (FILE, "top/secret", "")])
@example([(LINK, "top", "../secret"), (FILE, "top", "")])
@example([(LINK, "top", "../secret"), (HARD, "top", "top")])
@example([(HARD, "top", "../secret")])
@example([(FILE, "top", "")])
def test_no_archive_touches_anything_outside_its_target(members):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for kind, name, link in members:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname, entry.mode = kind, link, 0o6777
            archive.addfile(entry)
    stream.seek(0)
    with tempfile.TemporaryDirectory() as outer:
        secret, inner = Path(outer, "secret"), Path(outer, "inner")
        secret.write_text("mine")
        inner.mkdir()
        before = secret.stat()
        with suppress(VclustError), Unpacker(str(inner), {"top": ["copy"]}) as unpacker:
            unpacker.unpack(stream, lambda _: None)
        assert secret.stat() == before
        assert {*Path(outer).iterdir(), *inner.iterdir()} <= {secret, inner, inner / "copy"}
        assert not any(path.lstat().st_mode & 0o6000 for path in inner.iterdir())
