"""`forward`. A `host` rank runs the same relay as a VM, so its servers can be plain Python."""

import json
import signal

import pytest

from tests.support.guests import offline

PRELUDE = """
import logging, os, queue, socket, struct, sys, threading, time, psutil, vclust
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
socket.setdefaulttimeout(60)
logging.getLogger("vclust").addHandler(notices := logging.StreamHandler(sys.stdout))
cluster = vclust.connect()

def serve(handle, address="127.0.0.1"):
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    server = socket.create_server((address, 0), family=family, backlog=1000)
    def accept():
        while True:
            threading.Thread(target=handle, args=server.accept()[:1], daemon=True).start()
    threading.Thread(target=accept, daemon=True).start()
    return f"0:vm0:{server.getsockname()[1]}"

def echo(peer):
    with peer, suppress(OSError):
        while data := peer.recv(1 << 16):
            peer.sendall(data)

def dial(port, address="localhost"):
    return socket.create_connection((address, port.port))

def exchange(peer, data):
    with peer, ThreadPoolExecutor(1) as sender:
        sender.submit(lambda: (peer.sendall(data), peer.shutdown(socket.SHUT_WR)))
        return peer.makefile("rb").read()

def is_reset(port=None, peer=None):
    try:
        (peer or dial(port)).makefile("rb").read()
    except ConnectionResetError:
        return True

def udp(port, address="127.0.0.1"):
    peer = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM)
    peer.connect((address, port.port))
    return peer
"""
# For the agent's own Python, in a guest: it answers with the address that it listens on.
GUEST_SERVER = """
import _socket, _thread, sys, time
def serve(address, port, kind):
    server = _socket.socket(_socket.AF_INET6 if b":" in address else _socket.AF_INET, kind)
    server.bind((address, port))
    if kind == _socket.SOCK_STREAM:
        server.listen()
    def answer():
        while kind == _socket.SOCK_DGRAM:
            server.sendto(address, server.recvfrom(9)[1])
        while True:
            peer = _socket.socket(fileno=server._accept()[0])
            peer.send(address)
            peer.close()
    _thread.start_new_thread(answer, ())
for port, address in enumerate(sys.argv[1:], 7001):
    for kind in (_socket.SOCK_STREAM, _socket.SOCK_DGRAM):
        serve(address.encode(), port, kind)
open("/up", "w").close()
time.sleep(600)
"""
GUEST_PYTHON = (
    "env PYTHONHOME=/.vclust PYTHONPATH=/.vclust/python /.vclust/lib/loader "
    "--library-path /.vclust/lib /.vclust/bin/python -BPS -X utf8"
)


@pytest.fixture
def host(user):
    job = offline(user).detach("host")
    yield user
    user.sh(f"vclust cancel {job}")


def test_connections_are_many_half_closed_slow_refused_and_reset(host):
    said = host.python(
        PRELUDE
        + """
def greet_then_listen(peer):
    peer.sendall(b"all")
    peer.shutdown(socket.SHUT_WR)
    heard.put(peer.makefile("rb").read())

def abort(peer):
    peer.recv(1)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    peer.close()

heard, held, closed = queue.Queue(), [], socket.socket()
closed.bind(("127.0.0.1", 0))
wanted = serve(echo, "::1"), serve(greet_then_listen), serve(held.append), serve(abort)
with cluster.forward(*wanted, f"0:vm0:{closed.getsockname()[1]}") as ports:
    echoing, greeting, deaf, aborting, refusing = ports
    stalled, sent = dial(deaf), 0
    stalled.settimeout(0.5)
    with suppress(TimeoutError):
        while sent < 200 << 20:
            sent += stalled.send(bytes(1 << 20))
    assert sent < 100 << 20

    for address in ("127.0.0.1", "::1", "::ffff:127.0.0.1"):
        assert exchange(dial(echoing, address), data := os.urandom(8 << 20)) == data
    many = [(dial(echoing), os.urandom(50_000)) for _ in range(200)]
    assert not psutil.Process().children()
    assert all(ThreadPoolExecutor(50).map(lambda it: exchange(*it) == it[1], many))

    stalled.close()
    assert len(held[0].makefile("rb").read()) == sent
    assert is_reset(refusing) and is_reset(refusing)
    (peer := dial(aborting)).send(b"!")
    assert is_reset(peer=peer)
    (left := dial(echoing)).send(b"!")
    assert left.recv(1) == b"!"
    with dial(greeting) as peer:
        assert peer.makefile("rb").read() == b"all"
        peer.sendall(b"last words")
assert heard.get(timeout=60) == b"last words" and is_reset(peer=left)
assert socket.socket().connect_ex(("127.0.0.1", echoing.port))
"""
    )
    assert [line.rpartition(":")[0] for line in said.splitlines()] == ["nothing listens on vm0"]


def test_datagrams_stay_whole_and_each_sender_gets_its_own_answers(host):
    host.python(
        PRELUDE
        + """
(server := socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", 0))
with cluster.forward(f"vm0:{server.getsockname()[1]}/udp") as (port,):
    peers = [udp(port, it) for it in ("127.0.0.1", "::1", "::ffff:127.0.0.1")]
    for size in (0, 1, 65507):
        sent = []
        for peer in peers:
            peer.send(data := os.urandom(size))
            got, source = server.recvfrom(1 << 16)
            assert got == data
            sent.append((peer, data, source))
        for peer, data, source in reversed(sent):
            server.sendto(data[::-1], source)
            assert peer.recv(1 << 16) == data[::-1]
"""
    )


def test_a_port_that_is_taken_in_either_family_is_replaced(host):
    said = host.python(
        PRELUDE
        + """
target = serve(echo).removeprefix("0:")
for family, address in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
    with socket.create_server((address, 0), family=family) as other:
        taken = other.getsockname()[1]
        with cluster.forward(f"{taken}:{target}") as (port,):
            assert port.port != taken and exchange(dial(port, address), b"hi") == b"hi"
with cluster.forward(f"{taken}:{target}") as (port,):
    assert port.port == taken
"""
    )
    assert said.count("is taken, so vm0:") == 2


def test_a_files_ports_are_forwarded_for_each_replica_until_the_job_ends(user):
    job = offline(user).detach("host:2")
    assert "no Compose file" in user.sh("vclust forward", 2).err
    free = user.python(
        PRELUDE
        + """
from types import SimpleNamespace
from vclust.client.forward import forwarding_published
from vclust.jobs.directory import JobDirectory
from vclust.model.stack.project import Port
from vclust.model.stack.roster import Member, Roster
target, said = int(serve(echo).split(":")[2]), []
with socket.create_server(("127.0.0.1", 0)) as probe:
    print(free := probe.getsockname()[1])
with forwarding_published(cluster._job, reporter := SimpleNamespace(notice=said.append)):
    assert said == [] and threading.active_count() == 2
members = [Member("host", (f"web-{it}",), ports=(Port(target, free),)) for it in (1, 2)]
JobDirectory.of(cluster._job).roster.write(Roster((*members,)))
with forwarding_published(cluster._job, reporter):
    assert f"forwarding localhost:{free} to web-1:{target}" in said, said
    assert exchange(socket.create_connection(("localhost", free)), b"hi") == b"hi"
"""
    )
    words = {"COMP_WORDS": "vclust forward 80:web", "COMP_CWORD": "2"}
    offered = user.sh("_VCLUST_COMPLETE=bash_complete vclust", env=words).out
    assert "80:web-2:" in offered

    def start():
        process = user.start("exec vclust forward --json")
        return process, json.loads(b"".join(iter(process.stdout.readline, b"]\n")) + b"]")

    (first, ports), (second, more) = start(), start()
    assert [(it["vm"], it["name"]) for it in ports] == [("vm0", "web-1"), ("vm1", "web-2")]
    assert ports[0]["port"] == int(free)
    assert len({it["port"] for it in ports + more}) == 4
    first.terminate()
    assert first.wait(30) == 128 + signal.SIGTERM
    user.sh(f"vclust cancel {job}")
    assert b"was cancelled" in second.communicate(timeout=30)[1]
    assert second.returncode == 0


def test_bad_requests_are_refused_with_their_cause(host):
    for arguments, cause in (
        ("8888", "is not [LOCAL:]VM:PORT"),
        ("vm0:70000", "1 to 65535"),
        ("vm3:80", "there is no VM 'vm3'"),
        ("--allow nobody-at-all vm0:80", "has no user"),
        ("--address 0.0.0.0 vm0:80", "--public"),
        ("--address there vm0:80", "not an IP address"),
    ):
        assert cause in host.sh(f"vclust forward {arguments}", 2).err


def test_a_vms_server_is_found_at_any_of_its_addresses_and_after_a_reset(vms):
    job = offline(vms).detach("tiny")
    vms.python(
        PRELUDE
        + f"server, python = {GUEST_SERVER!r}, {GUEST_PYTHON!r}.split()"
        + """
addresses = ["127.0.0.1", "0.0.0.0", "10.200.0.1", "::1"]
def start():
    cluster.start_service("s", [*python, "-c", server, *addresses], settle=0)
    assert not cluster.run("until [ -e /up ]; do sleep 0.1; done", timeout=60).status

start()
wanted = [f"0:vm0:{port}/{kind}" for kind in ("tcp", "udp") for port in range(7001, 7005)]
with cluster.forward(*wanted, "0:vm0:7000", "0:vm0:7009") as (*ports, echoing, refusing):
    for address, stream, datagrams in zip(addresses, ports, ports[4:]):
        assert exchange(dial(stream), b"") == address.encode()
        (peer := udp(datagrams)).send(b"?")
        assert peer.recv(99) == address.encode()
    assert is_reset(refusing)
    cluster.run("nc -ll -p 7000 -e cat >&- 2>&- & until netstat -ltn | grep :7000; do :; done")
    assert exchange(dial(echoing), data := os.urandom(3 << 20)) == data
    (peer := dial(echoing)).send(b"!")
    assert peer.recv(1) == b"!"
    cluster.reset()
    assert is_reset(peer=peer)
    start()
    assert exchange(dial(ports[0]), b"") == b"127.0.0.1"
"""
    )
    vms.sh(f"vclust cancel {job}")
