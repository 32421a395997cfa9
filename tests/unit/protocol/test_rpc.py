"""The RPC between both kinds of caller and a peer, over a real socket."""

import asyncio
import socket
from contextlib import closing

import pytest
from hypothesis import given, strategies as st

from vclust.model.errors import Cause, ErrorKind, Unreachable, VclustError
from vclust.protocol import peer as peer_module
from vclust.protocol.blocking import Connection
from vclust.protocol.envelope import Call, Message, error_for
from vclust.protocol.listening import accept_all
from vclust.protocol.peer import Peer
from vclust.system.loop import lines_of, uninterrupted

# As a file's name or a variable can be: with undecodable bytes.
texts = st.binary().map(lambda data: data.decode(errors="surrogateescape")) | st.text()


class Echo(Call[dict[str, str], str], frozen=True):
    values: dict[str, str]


class Fail(Call[None, None], frozen=True):
    kind: ErrorKind


class Hang(Call[None, str], frozen=True):
    pass


class Unknown(Call[None, None], frozen=True):
    pass


class Remark(Message, frozen=True):
    text: str


class Server(Peer):
    calls, notes = Echo | Fail | Hang, Remark

    def __init__(self, stream):
        super().__init__(stream, "a client")
        self.seen = []

    async def answer(self, call, send_update):
        match call:
            case Echo(values):
                for name in values:
                    send_update(name)
                return values
            case Fail(kind):
                raise error_for(kind, "it failed.", "Do this.", Cause.ETCD)
            case Hang():
                try:
                    send_update("begun")
                    await asyncio.Event().wait()
                finally:
                    await asyncio.sleep(0.01)
                    self.seen.append("undone")

    def hear(self, note):
        self.seen.append(note.text)


def converse(talk):
    """`talk` gets a blocking connection, in a thread, and the server. Return what that has seen."""

    async def run():
        ours, theirs = socket.socketpair()
        server = Server(await asyncio.open_unix_connection(sock=theirs))
        serving = asyncio.create_task(server.serve())
        with closing(Connection(ours, "the server")) as connection:
            await asyncio.to_thread(talk, connection, server)
        await serving
        return server.seen

    return asyncio.run(run())


@given(st.dictionaries(texts, texts, max_size=3), texts)
def test_any_text_arrives_as_it_was_sent(values, remark):
    def talk(connection, _):
        updates = []
        connection.note(Remark(remark))
        assert connection.call(Echo(values), updates.append) == values
        assert updates == list(values)

    assert converse(talk) == [remark]


@given(st.lists(st.binary().filter(lambda line: b"\n" not in line)), st.integers(1, 9))
def test_lines_are_found_however_the_stream_is_cut(lines, size):
    class Reader:
        data = b"".join(line + b"\n" for line in lines) + b"unfinished"

        async def read(self, _):
            piece, self.data = self.data[:size], self.data[size:]
            return piece

    async def read():
        return [line async for line in lines_of(Reader())]

    assert asyncio.run(read()) == lines


@pytest.mark.parametrize("kind", ErrorKind)
def test_an_error_keeps_its_kind_cause_and_hint_and_the_connection(kind):
    def talk(connection, _):
        with pytest.raises(VclustError) as caught:
            connection.call(Fail(kind))
        assert (caught.value.kind, caught.value.hint) == (kind, "Do this.")
        assert caught.value.cause is Cause.ETCD
        assert connection.call(Echo({})) == {}

    converse(talk)


def test_a_call_of_another_release_is_refused():
    def talk(connection, _):
        with pytest.raises(VclustError, match="another release"):
            connection.call(Unknown())

    converse(talk)


def test_a_second_call_with_an_open_number_ends_the_connection_and_undoes_the_first():
    def talk(connection, _):
        assert next(connection.updates(Hang())) == "begun"
        connection._numbers = iter([1])
        with pytest.raises(VclustError, match="two calls the number 1"):
            connection.call(Echo({}))

    assert converse(talk) == ["undone"]


def test_a_call_is_undone_before_its_cancel_returns_and_when_its_caller_leaves():
    def talk(connection, server):
        assert next(connection.updates(Hang())) == "begun"
        connection.cancel()
        assert server.seen == ["undone"]
        assert next(connection.updates(Hang())) == "begun"

    assert converse(talk) == ["undone", "undone"]


@pytest.mark.parametrize("is_alive", [True, False])
def test_a_slow_peer_is_waited_for_and_a_silent_one_is_not(monkeypatch, is_alive):
    monkeypatch.setattr(peer_module, "SIGN_OF_LIFE_SECONDS", 0.005)
    monkeypatch.setattr(peer_module, "SILENCE_SECONDS", 0.05)

    async def run():
        streams = [await asyncio.open_unix_connection(sock=it) for it in socket.socketpair()]
        peers = [Peer(streams[0], "the server"), Server(streams[1])]
        serving = [asyncio.create_task(it.serve()) for it in (peers if is_alive else peers[:1])]
        with pytest.raises(TimeoutError if is_alive else Unreachable):
            await asyncio.wait_for(peers[0].call(Hang()), 0.3 if is_alive else 30)
        assert peers[0].closed.is_set() != is_alive
        for peer in peers:
            peer.close()
        await asyncio.gather(*serving)

    asyncio.run(run())


def test_a_subclass_of_text_is_sent_as_text():
    class Word(str):
        pass

    def talk(connection, _):
        assert connection.call(Echo({Word("a"): Word("b")})) == {"a": "b"}

    converse(talk)


def test_uninterrupted_work_outlasts_any_number_of_cancellations():
    async def run():
        may_end = asyncio.Event()
        task = asyncio.create_task(uninterrupted(may_end.wait()))
        for _ in range(3):
            await asyncio.sleep(0.001)
            task.cancel()
        await asyncio.sleep(0.001)
        assert not task.done()
        may_end.set()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(run())


def test_a_connection_that_fails_ends_no_other():
    async def serve(connection):
        with connection:
            word = await asyncio.get_running_loop().sock_recv(connection, 10)
            if word == b"fail":
                raise OSError("too many open files")
            connection.send(word)

    async def run():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            accepting = asyncio.create_task(accept_all(listener, serve))
            streams = [await asyncio.open_connection(*listener.getsockname()) for _ in range(2)]
            for (reader, writer), word in zip(streams, (b"fail", b"echo"), strict=True):
                writer.write(word)
                assert await reader.read() == (word if word == b"echo" else b"")
                writer.close()
            accepting.cancel()

    asyncio.run(run())
