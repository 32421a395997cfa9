from hypothesis import given, strategies as st

from vclust.cli.output.streams import MAX_LINE, Labelled
from vclust.guest.wire import Kind


class Captured(Labelled):
    written = b""

    def _write(self, kind, data):
        self.written += data


@given(st.lists(st.tuples(st.integers(0, 2), st.text("ab\r\n\0", min_size=1).map(str.encode))))
def test_labelled_lines_put_together_again_give_each_ranks_output(pieces):
    output = Captured()
    for rank, data in pieces:
        output.feed(rank, Kind.STDOUT, memoryview(data))
    output.finish()
    for rank in range(3):
        sent = b"".join(data for origin, data in pieces if origin == rank)
        lines = [row[5:] for row in output.written.split(b"\n") if row.startswith(b"vm%d: " % rank)]
        assert lines == (sent.removesuffix(b"\n").split(b"\n") if sent else [])


def test_an_endless_line_is_broken_and_not_held():
    output = Captured()
    for _ in range(40):
        output.feed(0, Kind.STDOUT, bytes(MAX_LINE // 4))
    assert output.written.count(0) >= 9 * MAX_LINE
