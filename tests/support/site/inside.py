"""The halves of tests that run inside the lab, where its etcd is. They run as root."""

import os
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from vclust.config.settings import load_settings
from vclust.keystore import keys, values
from vclust.keystore.auth.accounts import Accounts
from vclust.keystore.auth.munge import PURPOSE, LoginAnswer, Munge
from vclust.keystore.client import Client
from vclust.keystore.connection import Connection, site_members
from vclust.keystore.operations import get, put, rpc, span
from vclust.keystore.registry import Registry
from vclust.keystore.scope import Scope
from vclust.model.errors import VclustError
from vclust.privileged.users import connect, password_for

SITE = load_settings().batch


def as_user(user, first=None, **changes):
    """A client with that user's password, which tries the endpoint `first` before the others."""
    password = password_for(SITE, connect(SITE), user)
    site = msgspec.structs.replace(SITE, **changes)
    connection = Connection(site_members(site), 20, lambda _: (keys.account_name(user), password))
    if first is not None:
        connection._index = first
    return Client(connection, keys.receipts(user))


@contextmanager
def scope(**options):
    client = as_user("alice", **options)
    yield Scope(client, keys.private("alice") + "test/"), client
    other().delete_tree()


def other():
    return Scope(as_user("alice"), keys.private("alice") + "test/")


def failure(call, *arguments):
    try:
        call(*arguments)
    except VclustError as error:
        return f"{error.cause.title()}: {error}"
    return None


def _pairs(tree):
    request = rpc.RangeRequest(**span(tree, True))
    return connect(SITE).connection.call(rpc.KVStub, "Range", request).kvs


def stray_keys():
    kept = (keys.ENDED, keys.COUNTER, keys.OFFSET, keys.COMPACTION)
    names = [(pair.key.decode(), pair.lease) for pair in _pairs("/")]
    return [k for k, lease in names if not k.startswith(kept) and not (lease and "/private/" in k)]


def revision():
    return connect(SITE).transact([get("/")]).revision


def dump(tree="/"):
    return {pair.key.decode(): pair.value.decode() for pair in _pairs(tree)}


def write(key, value):
    connect(SITE).transact([put(key, value.encode())])


def seconds_left(tree):
    connection = connect(SITE).connection
    requests = [rpc.LeaseTimeToLiveRequest(ID=pair.lease) for pair in _pairs(tree)]
    return [connection.call(rpc.LeaseStub, "LeaseTimeToLive", r).grantedTTL for r in requests]


def revoke(tree):
    for pair in _pairs(tree):
        Client(connect(SITE).connection, "").revoke(pair.lease)


def add_user(name):
    Accounts(connect(SITE).connection).provision(name, "x")


def set_password(name):
    Accounts(connect(SITE).connection).set_password(name, "changed")


def operations():
    with scope() as (s, _):
        assert s.get("k") is None
        assert s.create("k", b"")
        assert not s.create("k", b"other")
        empty = s.get("k")
        assert (empty.value, s.wait_for("k", 1)) == (b"", empty)
        assert s.update("k", lambda old: b"empty" if old == b"" else b"absent") == b"empty"
        assert not s.compare_and_swap("k", empty.revision, b"late")
        assert s.compare_and_swap("k", s.get("k").revision, b"\xff\0")
        for key in ("d/a", "d/b/c", "d2"):
            s.put(key, b"v")
        assert list(s.listing("d").entries) == ["d/a", "d/b/c"]
        s.delete_tree("d")
        s.delete("d2")
        assert {key: entry.value for key, entry in s.listing().entries.items()} == {"k": b"\xff\0"}
        seen = s.put("brief", b"v", ttl=2)
        assert next(s.watch("brief", seen, 20)).entry is None
        assert "1 MiB" in failure(s.put, "large", bytes(2 << 20))
        assert "test/never did not appear within 0.2 s" in failure(s.wait_for, "never", 0.2)


def concurrent_updates():
    def count(_):
        mine = other()
        for _ in range(10):
            mine.update("n", lambda old: b"%d" % (int(old or 0) + 1))

    with scope() as (s, _), ThreadPoolExecutor(8) as pool:
        list(pool.map(count, range(8)))
        return int(s.get("n").value)


def an_update_gives_up():
    from vclust.keystore import scope as module

    module._UPDATE_ATTEMPTS = 4
    with scope() as (s, _):
        rival = other()
        return failure(s.update, "n", lambda _: b"%d" % rival.put("n", b"x"))


def barrier():
    def arrive(index):
        mine = other()
        for part in ("a", "b"):
            mine.put(f"gate/{index}/{part}", b"")
        return mine.barrier("gate", 3, 30)

    with scope() as (s, _), ThreadPoolExecutor(3) as pool:
        early = [pool.submit(arrive, index) for index in range(2)]
        s.wait_for("gate/0/b", 30), s.wait_for("gate/1/b", 30)
        assert "2 of 3 arrived" in failure(s.barrier, "gate", 3, 0.3)
        assert not any(future.done() for future in early)
        return [arrive(2), *(future.result() for future in early)]


def watch_from_a_revision():
    with scope() as (s, _):
        seen = s.put("d/old", b"0")
        s.put("d/k", b"1"), s.put("elsewhere", b""), s.put("d/k", b""), s.delete("d/k")
        changes = s.watch("d", seen, 1, tree=True)
        return [(change.key, change.entry and change.entry.value.decode()) for change in changes]


def deletion_under_compaction(later_writes):
    with scope() as (s, client):
        s.put("k", b"v")
        rival, waiter = other(), s.follow("k", 20)
        rival.put("noise", b"")
        assert "k" in next(waiter)
        rival.delete("k")
        for _ in range(later_writes):
            rival.put("noise", b"")
        request = rpc.CompactionRequest(revision=rival.listing().revision, physical=True)
        client.connection.call(rpc.KVStub, "Compact", request)
        return next(waiter)


def watch_with_an_old_token():
    """One token expires by age, and the next because a user is added."""
    with scope() as (s, _):
        seen = s.put("k", b"0")
        time.sleep(4.5)
        threading.Timer(0.5, lambda: other().put("k", b"1")).start()
        first = next(s.watch("k", seen, 20))
        add_user(f"new{os.getpid()}")
        s.put("k", b"2")
        return [c.entry.value.decode() for c in (first, next(s.watch("k", first.revision, 20)))]


def failover(name):
    """Whichever member it is, and the leader is among them."""
    for index in range(3):
        pid = int(Path(f"/run/etcd{index + 1}.pid").read_text())
        with scope(first=index) as (s, client):
            seen, rival = s.put("k", b"0"), other()
            watcher = Scope(as_user("alice", index), keys.private("alice") + "test/")
            changes = watcher.watch("k", seen - 1, 60)
            assert next(changes).entry.value == b"0"
            os.kill(pid, signal.Signals[name])
            try:
                assert s.update("k", lambda old: old + b"+") == b"0+"
                assert client.connection.endpoint != SITE.endpoints[index]
                assert rival.get("k").version == 2
                if index == 0:  # it takes a while to see that a quiet member is frozen
                    assert next(changes).entry.value == b"0+"
            finally:
                if name == "SIGKILL":
                    os.unlink(f"/run/etcd{index + 1}.log")
                    subprocess.run(["sh", "/run/etcd.sh", str(index + 1)], check=True)
                else:
                    os.kill(pid, signal.SIGCONT)


class Proxy:
    """Stands before the first member, and can hold back what goes one way."""

    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.endpoints = (f"127.0.0.1:{self._listener.getsockname()[1]}", SITE.endpoints[1])
        self.requests, self.answers = threading.Event(), threading.Event()
        self.requests.set(), self.answers.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            near = self._listener.accept()[0]
            self._far = far = socket.create_connection(("127.0.0.1", 2001))
            for way in ((near, far, self.requests), (far, near, self.answers)):
                threading.Thread(target=self._copy, args=way, daemon=True).start()

    @staticmethod
    def _copy(source, target, gate):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                gate.wait()
                target.sendall(data)


def lost_answer(operation):
    proxy = Proxy()
    with scope(first=0, endpoints=proxy.endpoints) as (s, client):

        def lose_the_answer(old=None):
            proxy.answers.clear()
            return (old or b"") + b"+"

        s.put("first", b"")  # with a new token, so that what is lost is the write's own answer
        if operation == "update":
            s.update("k", lose_the_answer)
        else:
            assert getattr(s, operation)("k", lose_the_answer())
        assert client.connection.unanswered == 1
        return s.get("k").value.decode(), s.get("k").version


def late_request():
    """The same transaction, sent again after later writes, changes nothing."""
    with scope() as (s, client):
        sent, transact = [], client.transact
        client.transact = lambda *arguments: sent.append(arguments) or transact(*arguments)
        s.create("k", b"old")
        s.delete("k")
        return transact(*sent[0]).succeeded, s.get("k")


def permissions():
    """What bob may do to each scope: r to read and watch, w to write."""
    bob, found = as_user("bob"), {}
    prefixes = {
        "global": keys.GLOBAL,
        "outside": "/elsewhere/",
        **{
            f"{kind.__name__} {user}": kind(user) if kind is keys.public else kind(user, "c")
            for kind in (keys.public, keys.private)
            for user in ("alice", "bob", "bob2")
        },
    }
    for name, prefix in prefixes.items():
        s = Scope(bob, prefix)
        reads = [
            failure(s.get, "k"),
            failure(s.listing),
            failure(list, s.watch("k", 1 << 40, 0.05)),
        ]
        writes = [failure(s.put, "k", b""), failure(s.delete, "k")]
        assert all(not text or text.startswith("Denied") for text in reads + writes)
        assert len(set(map(bool, reads))) == len(set(map(bool, writes))) == 1
        found[name] = "r" * (not reads[0]) + "w" * (not writes[0])
    assert bob.connection.unanswered == 0  # so no denial was tried again
    return found


def bad_tls(changes):
    return failure(as_user("alice", **changes).transact, [get(keys.GLOBAL)])


def compaction():
    client = connect(SITE)

    def is_readable(at):
        request = rpc.RangeRequest(key=b"/", revision=at)
        return not failure(client.connection.call, rpc.KVStub, "Range", request)

    before = client.transact(
        [put(keys.COMPACTION, values.encode(values.Compaction(time.time())))]
    ).revision
    client.transact([put(keys.COMPACTION, values.encode(values.Compaction(time.time() - 3500)))])
    Registry(client).tidy()
    kept = is_readable(before)
    client.transact([put(keys.COMPACTION, values.encode(values.Compaction(time.time() - 3700)))])
    subprocess.run(
        ["vclust-setup", "init"], stdin=subprocess.DEVNULL, capture_output=True, check=True
    )
    return kept, is_readable(before)


def to_broker(line):
    with socket.create_connection(SITE.brokers[0], 20) as connection, suppress(ConnectionError):
        connection.sendall(line)
        return connection.makefile("rb").readline().decode().strip()
    return "refused: reset"


def forged_logins():
    """As a user."""
    munge = Munge(SITE.munge_socket)
    good = munge.seal(0, {"purpose": PURPOSE, "nonce": "n", "user": "alice", "uid": 61001})
    answer = to_broker(good + b"\n")
    forged = [
        good,
        munge.seal(0, {"purpose": PURPOSE, "nonce": "n"})[:-9] + b"AAAAAAAA:",
        munge.seal(0, {"purpose": "slurm", "nonce": "n"}),
        munge.seal(0, {"purpose": PURPOSE, "nonce": ["n"]}),
        subprocess.check_output(["munge", "-s", "not JSON"]).strip(),
        b"",
        b"\xff\0",
        b"x" * 100_000,
    ]
    return answer, [to_broker(line + b"\n") for line in forged] + [to_broker(b"unfinished")]


def open_answer(answer):
    munge = Munge(SITE.munge_socket)
    try:
        return munge.open(answer.encode(), LoginAnswer)[1].password
    except VclustError as error:
        return str(error)


def password(user):
    return password_for(SITE, connect(SITE), user)


def false_broker():
    """As a user who has taken the broker's port."""
    with socket.create_server(SITE.brokers[0]) as listener:
        os.write(1, b"listening\n")
        connection = listener.accept()[0]
        connection.recv(4096)
        connection.sendall(Munge(None).seal(61001, LoginAnswer("?", "mine")) + b"\n")
