import tempfile
from pathlib import Path
from unittest.mock import patch

from hypothesis import given, strategies as st

from vclust.jobs import spool
from vclust.jobs.log_follower import LogFollower
from vclust.vm import console


@given(st.lists(st.lists(st.binary(min_size=1, max_size=8), max_size=4), max_size=20))
def test_a_follower_gets_each_byte_once_across_rotations(rounds):
    with tempfile.TemporaryDirectory() as place, patch.object(console, "LOG_SIZE", 40):
        log, follower = console.Console(Path(place, "log")), LogFollower(Path(place, "log"))
        for pieces in rounds:
            for piece in pieces:
                log.write(piece)
            assert follower.read() == b"".join(pieces)


def test_it_says_when_it_has_fallen_behind_and_holds_an_unfinished_line_back(tmp_path):
    with patch.object(console, "LOG_SIZE", 10):
        log, follower = console.Console(tmp_path / "log"), LogFollower(tmp_path / "log")
        log.write(b"one\ntw")
        assert follower.lines(False) == ["one"]
        for line in (b"o\n", b"lost....\n", b"lost....\n", b"kept....\n", b"\x1b[1mend\a"):
            log.write(line)
        _, gap, *rest = follower.lines(True)
    assert "may be missing" in gap
    assert rest == ["kept....", "end\\x07"]


@given(st.lists(st.one_of(st.binary(min_size=1, max_size=30), st.none()), max_size=40))
def test_a_spool_loses_nothing_and_keeps_only_what_is_unread(steps):
    with tempfile.TemporaryDirectory() as place, patch.object(spool, "_PIECE_SIZE", 20):
        writer, reader, read = spool.Spool(Path(place), 0), spool.Spool(Path(place), 0), b""
        for data in steps:
            if data:
                writer.write(data)
            else:
                read += reader.read()
        assert read + b"".join(iter(reader.read, b"")) == b"".join(filter(None, steps))
        assert len([*Path(place).iterdir()]) <= 1
