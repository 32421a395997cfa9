"""Lines of the RPC, for each reader of them: a peer, a blocking caller, and the launcher's events.

The input's first line names the call that the reader has made, and is waiting on. The seeds are
made from the messages' types, so a new message needs no change here.
"""

import asyncio
import socket
from collections import Counter
from contextlib import closing, suppress
from functools import cache, reduce
from importlib import import_module
from operator import or_

from msgspec import inspect

from vclust.launcher import server
from vclust.model.errors import VclustError
from vclust.node import control
from vclust.protocol import envelope, events
from vclust.protocol.blocking import Connection
from vclust.protocol.envelope import Call, Message
from vclust.protocol.peer import Peer
from vclust.system import codec

from . import mutations

# They declare the messages that neither a launcher's server nor a node agent's does.
for _name in ("batch.drmaa.helper", "batch.drmaa.launch_protocol", "protocol.streams"):
    import_module(f"vclust.{_name}")
import_module("vclust.client.allocation.launcher_process")


def _leaves(kind):
    below = [it for it in kind.__subclasses__() if it.__module__.startswith("vclust.")]
    return [leaf for it in below for leaf in _leaves(it)] or [kind]


_CALLS = {it.__name__: it for it in _leaves(Call)}
_OTHERS = [it for it in _leaves(Message) if not issubclass(it, Call | envelope.Envelope)]
assert {*(server.Calls | control.Calls).__args__} <= {*_CALLS.values()}


class _Reader(Peer):
    """It answers each call with that call, but for those that wait to be cancelled."""

    calls, notes = reduce(or_, _CALLS.values()), reduce(or_, _OTHERS)

    def __init__(self, stream):
        super().__init__(stream, "the fuzzer")
        self.taken = 0

    def answer(self, call, send_update):
        self.hear(call)
        return self._answer(call, send_update)

    async def _answer(self, call, send_update):
        send_update("begun")
        if type(call).__name__.startswith(("Await", "Watch")):
            await asyncio.Event().wait()
        return call

    def hear(self, note):
        self.taken += 1
        _check_round_trip(note)


def run(data):
    name, _, lines = data.partition(b"\n")
    call = _sample_call(_CALLS.get(name.decode(errors="replace"), _CALLS["GetKey"]))
    is_answered = _call_blocking(call, lines)
    is_taken = _loop().run_until_complete(_serve(call, lines))
    return _read_events(lines) or is_answered or is_taken


@cache
def _loop():
    return asyncio.new_event_loop()


async def _serve(call, lines):
    """Return whether it has taken a message, and refused none."""
    faults, (ours, theirs) = [], socket.socketpair()
    _loop().set_exception_handler(lambda _, context: faults.append(context))
    peer = _Reader(await asyncio.open_unix_connection(sock=theirs))
    reader, writer = await asyncio.open_unix_connection(sock=ours)
    serving, calling = asyncio.create_task(peer.serve()), asyncio.create_task(peer.call(call))
    await reader.readline()
    with suppress(ConnectionError):
        for start in range(0, len(lines), size := len(lines) // 3 + 1):
            writer.write(lines[start : start + size])
            for _ in range(4):  # turns of the loop, for the peer to read and to answer
                await asyncio.sleep(0)
    with suppress(OSError):
        writer.write_eof()
    await serving
    with suppress(VclustError):
        await calling
    said = []
    with suppress(ConnectionError):
        said = [envelope.parse(it) for it in (await reader.read()).splitlines()]
    writer.close()
    await asyncio.sleep(0)
    assert not faults, faults
    assert asyncio.all_tasks() == {asyncio.current_task()}, "a call has outlived its connection"
    answers = Counter(it.id for it in said if isinstance(it, envelope.Reply | envelope.Failure))
    assert answers.total() - answers[0] <= peer.taken
    return bool(peer.taken) and not answers[0]


def _call_blocking(call, lines):
    ours, theirs = socket.socketpair()
    with ours, closing(Connection(theirs, "the fuzzer")) as connection, suppress(VclustError):
        ours.sendall(lines)
        ours.shutdown(socket.SHUT_WR)
        codec.encode(connection.call(call, codec.encode))
        return True
    return False


def _read_events(lines):
    reader, count = events.EventReader(), 0
    for line in lines.split(b"\n"):
        try:
            event = reader.feed(line)
        except ValueError:
            continue
        if event:
            pieces, again, count = [*events.encode(event)], events.EventReader(), count + 1
            assert all(len(it) <= 1024 for it in pieces)  # srun's limit
            *earlier, last = map(again.feed, pieces)
            assert not any(earlier) and envelope.line(last) == envelope.line(event)
    return bool(count)


def _check_round_trip(message):
    """Lines are compared, as NaN is not equal to itself."""
    line = envelope.line(message)
    assert line.isascii() and line.count(b"\n") == 1
    assert envelope.line(envelope.read(line, type(message))) == line


def _sample(kind):
    """A JSON value of one of msgspec's types, with all its fields."""
    match kind:
        case inspect.StructType() | inspect.DataclassType() | inspect.TypedDictType():
            tag = {kind.tag_field: kind.tag} if getattr(kind, "tag", None) else {}
            return tag | {it.encode_name: _sample(it.type) for it in kind.fields}
        case inspect.NamedTupleType():
            return [_sample(it.type) for it in kind.fields]
        case inspect.TupleType():
            return [*map(_sample, kind.item_types)]
        case inspect.CollectionType():
            return [_sample(kind.item_type)]
        case inspect.DictType():
            return {_sample(kind.key_type): _sample(kind.value_type)}
        case inspect.UnionType():
            return _sample(kind.types[0])
        case inspect.LiteralType():
            return kind.values[-1]
        case inspect.EnumType():
            return next(iter(kind.cls)).value
    scalars = {inspect.StrType: "a", inspect.BytesType: "YQ==", inspect.IntType: 1}
    scalars |= {inspect.FloatType: 0.5, inspect.BoolType: True}
    return (scalars | {inspect.NoneType: None, inspect.AnyType: None})[type(kind)]


def _sample_of(annotation):
    return _sample(inspect.type_info(annotation))


@cache
def _sample_call(kind):
    return envelope.unpack(_sample_of(kind), kind)


def seeds():
    def lines(name, *messages):
        return name.encode() + b"\n" + b"".join(map(envelope.line, messages))

    found = []
    for name, kind in _CALLS.items():
        result, update = map(_sample_of, envelope._answers(kind))
        asking = envelope.Request(2, _sample_of(kind)), envelope.Cancel(2)
        found.append(lines(name, *asking, envelope.Progress(1, update), envelope.Reply(1, result)))
    found += [lines("", envelope.Note(_sample_of(it))) for it in _OTHERS]
    found += [lines("", _sample_of(it)) for it in events.Event.__args__]
    failures = (envelope.Failure.of(number, VclustError("no.", "Do this.")) for number in (1, 0))
    found.append(lines("", envelope.Note(events.TimeIsUp()), envelope.Progress(0), *failures))
    return [*found, b"\n" + b"".join(events.encode(events.Failed('"\\é' * 150)))]


def mutate(data, dice):
    if dice.random() < 0.25:  # repeat a line, or put it in another's place
        lines = data.split(b"\n")
        at = dice.randrange(len(lines))
        lines[at : at + dice.randrange(2)] = [dice.choice(lines)]
        return b"\n".join(lines)
    return mutations.json_lines(data, dice)
