"""The halves of tests that run inside the lab, where its etcd is. They run as root."""

import os
import pwd
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

import msgspec

from vclust.config.settings import load_settings
from vclust.keystore import keys, values
from vclust.keystore.auth.accounts import Accounts
from vclust.keystore.auth.munge import PURPOSE, LoginAnswer, Munge
from vclust.keystore.client import Client, UserConnection
from vclust.keystore.connection import site_members
from vclust.keystore.operations import get, put, rpc, span
from vclust.keystore.registry import Registry
from vclust.keystore.scope import Scope
from vclust.keystore.steps import Arrival, Member, Step
from vclust.model.errors import VclustError
from vclust.privileged import slurm
from vclust.privileged.trust import Trust
from vclust.privileged.users import connect, derive, password_for

SITE = load_settings().batch


def as_user(user, first=None, **changes):
    """A client with that user's password, which tries the endpoint `first` before the others."""
    secret = password(user)
    site = msgspec.structs.replace(SITE, **changes)
    connection = UserConnection(site_members(site), 20, lambda _: (keys.account_name(user), secret))
    if first is not None:
        connection._index = first
    return Client(connection, user)


@contextmanager
def scope(**options):
    client = as_user("alice", **options)
    yield Scope(client, keys.private("alice") + "test/"), client
    other().delete("", is_prefix=True)


def other():
    return Scope(as_user("alice"), keys.private("alice") + "test/")


def failure(call, *arguments):
    try:
        call(*arguments)
    except VclustError as error:
        return f"{error.kind.title()}: {error}"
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
    Accounts(connect(SITE).connection).add_user(name, "x", [])


def set_password(name):
    Accounts(connect(SITE).connection).set_password(name, "changed")


def operations():
    with scope() as (s, _):
        assert s.get("k") is None
        assert s.put("k", b"", if_revision=0)
        assert not s.put("k", b"other", if_revision=0)
        empty = s.get("k")
        assert (empty.value, next(s.follow("k", 1))["k"]) == (b"", empty)
        assert update(s, "k", lambda old: b"empty" if old == b"" else b"absent") == b"empty"
        assert not s.put("k", b"late", if_revision=empty.revision)
        assert not s.delete("k", if_revision=empty.revision)
        assert s.put("k", b"\xff\0", if_revision=s.get("k").revision)
        for key in ("d/a", "d/b/c", "d2"):
            s.put(key, b"v")
        assert [entry.key for entry in s.starting_with("d/")] == ["d/a", "d/b/c"]
        s.delete("d/", is_prefix=True)
        s.delete("d2")
        assert {entry.key: entry.value for entry in s.starting_with("")} == {"k": b"\xff\0"}
        s.put("brief", b"v", ttl=2)
        assert {} in s.follow("brief", 20)
        assert "1 MiB" in failure(s.put, "large", bytes(2 << 20))
        assert list(s.follow("never", 0.2)) == [{}]


def update(s, key, function):
    """As a job's script would, by compare-and-swap."""
    while True:
        old = s.get(key)
        value = function(old and old.value)
        if s.put(key, value, if_revision=old.revision if old else 0):
            return value


def concurrent_updates():
    def count(_):
        mine = other()
        for _ in range(10):
            update(mine, "n", lambda old: b"%d" % (int(old or 0) + 1))

    with scope() as (s, _), ThreadPoolExecutor(8) as pool:
        list(pool.map(count, range(8)))
        return int(s.get("n").value)


def watch_from_a_revision():
    with scope() as (s, _):
        s.put("d/old", b"0")
        states = s.follow("d/", 60, tree=True)
        assert list(next(states)) == ["d/old"]
        s.put("d/k", b"1"), s.put("elsewhere", b""), s.put("d/k", b""), s.delete("d/k")
        s.put("d/last", b"")
        states = takewhile(lambda it: "d/last" not in it, states)
        return [("d/k", it["d/k"].value.decode() if "d/k" in it else None) for it in states]


def deletion_under_compaction(later_writes):
    with scope() as (s, client):
        s.put("k", b"v")
        rival, waiter = other(), s.follow("k", 20)
        rival.put("noise", b"")
        assert "k" in next(waiter)
        rival.delete("k")
        for _ in range(later_writes):
            rival.put("noise", b"")
        request = rpc.CompactionRequest(
            revision=client.transact([get(keys.GLOBAL)]).revision, physical=True
        )
        client.connection.call(rpc.KVStub, "Compact", request)
        return next(waiter)


def watch_with_an_old_token():
    """One token expires by age, and the next because a user is added."""
    with scope() as (s, _):
        s.put("k", b"0")
        states = s.follow("k", 60)
        next(states)
        time.sleep(4.5)
        threading.Timer(0.5, lambda: other().put("k", b"1")).start()
        first = next(states)
        states = s.follow("k", 20)
        next(states)
        add_user(f"new{os.getpid()}")
        s.put("k", b"2")
        return [entries["k"].value.decode() for entries in (first, next(states))]


def failover(name):
    """Whichever member it is, and the leader is among them."""
    for index in range(3):
        pid = int(Path(f"/run/etcd{index + 1}.pid").read_text())
        with scope(first=index) as (s, client):
            rival = other()
            watcher = Scope(as_user("alice", index), keys.private("alice") + "test/")
            changes = watcher.follow("k", 60)
            next(changes)
            s.put("k", b"0")
            assert next(changes)["k"].value == b"0"
            os.kill(pid, signal.Signals[name])
            try:
                assert update(s, "k", lambda old: old + b"+") == b"0+"
                assert client.connection.endpoint != SITE.endpoints[index]
                assert rival.get("k").version == 2
                if index == 0:  # it takes a while to see that a quiet member is frozen
                    assert next(changes)["k"].value == b"0+"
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
            update(s, "k", lose_the_answer)
        else:
            assert s.put("k", lose_the_answer(), if_revision=0 if operation == "create" else None)
        assert client.connection.unanswered >= 1
        return s.get("k").value.decode(), s.get("k").version


def late_request():
    """The same transaction, sent again after later writes, changes nothing."""
    with scope() as (s, client):
        sent, transact = [], client.transact
        client.transact = lambda *arguments: sent.append(arguments) or transact(*arguments)
        s.put("k", b"old", if_revision=0)
        s.delete("k")
        return transact(*sent[0]).succeeded, s.get("k")


def permissions():
    """What bob may do to each scope: r to read and watch, w to write."""
    bob, found = as_user("bob"), {}
    bob.connection.member_timeout = 20  # or a slow answer would count as none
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
            failure(s.starting_with, ""),
            failure(list, s.follow("k", 0.05)),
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
    return password_for(SITE, connect(SITE), pwd.getpwnam(user).pw_uid)


def false_broker():
    """As a user who has taken the broker's port."""
    with socket.create_server(SITE.brokers[0]) as listener:
        os.write(1, b"listening\n")
        connection = listener.accept()[0]
        connection.recv(4096)
        connection.sendall(Munge(None).seal(61001, LoginAnswer("?", "mine")) + b"\n")


def enrol_as(user, uid):
    """Give a name that uid, as useradd would. Return the password that it gets, or the refusal."""
    path = Path("/etc/passwd")
    others = [line for line in path.read_text().splitlines() if not line.startswith(f"{user}:")]
    path.write_text("\n".join([*others, f"{user}:x:{uid}:{uid}::/run/home/{user}:/bin/sh\n"]))
    try:
        return password(user)
    except VclustError as error:
        return str(error)


def keys_with(user, secret, key):
    """Write a key with that password. Return all of the user's, or the refusal."""
    login = (keys.account_name(user), secret)
    client = Client(UserConnection(site_members(SITE), 20, lambda _: login), user)
    s = Scope(client, keys.private(user) + "test/")
    return failure(s.put, key, b"") or [entry.key for entry in s.starting_with("")]


def fill(user):
    s = Scope(as_user(user), keys.private(user))
    return next(filter(None, (failure(s.put, str(n), bytes(1 << 19)) for n in range(1000))))


def free(user):
    """What the manual has an admin do with etcdctl."""
    call = connect(SITE).connection.call
    gone = call(rpc.KVStub, "DeleteRange", rpc.DeleteRangeRequest(**span(keys.private(user), True)))
    call(rpc.KVStub, "Compact", rpc.CompactionRequest(revision=gone.header.revision, physical=True))
    call(rpc.MaintenanceStub, "Defragment", rpc.DefragmentRequest())
    disarm = rpc.AlarmRequest(action="DEACTIVATE", memberID=gone.header.member_id, alarm="NOSPACE")
    call(rpc.MaintenanceStub, "Alarm", disarm)


def crowd(count):
    """That many hosts of a step meet, and then leave, with the helper's logins and deadlines."""
    together = threading.Barrier(count)

    def step_of(index, *seconds):
        helper = slurm.StepHelper(Trust(), *seconds)
        helper._site, helper._crowd, helper._trust.check_code = SITE, count, lambda: None
        together.wait()
        return Step(helper._store, "1.0", f"host{index}", derive)

    def meet(index):
        step = step_of(index)
        step.arrive(Arrival(None))
        step.join([range(1, 1000)], Member(index, [("10.0.0.1", 1450)]))
        return len(step.meet(count, slurm._MEETING_SECONDS))

    with ThreadPoolExecutor(count) as pool:
        begun = time.monotonic()
        met = list(pool.map(meet, range(count)))
        halfway = time.monotonic()
        list(pool.map(lambda it: step_of(it, slurm._RELEASE_SECONDS).leave(None), range(count)))
    return {"met": met, "seconds": [halfway - begun, time.monotonic() - halfway]}
