"""`forward` on a login node that two users share, to VMs on other hosts."""

import json

import pytest

from tests.integration.ports.test_forward import GUEST_PYTHON, GUEST_SERVER
from tests.support.user import eventually

ASK = """
import socket
for address in {addresses}:
    for kind, port in ((socket.SOCK_STREAM, {tcp}), (socket.SOCK_DGRAM, {udp})):
        peer = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind)
        peer.settimeout(30 if kind == socket.SOCK_STREAM else {seconds})
        try:
            peer.connect((address, port))
            if kind == socket.SOCK_DGRAM:
                peer.send(b"?")
            print(peer.recv(99).decode())
        except OSError as error:
            print(type(error).__name__)
"""
TAKE = """
import errno, socket
for kind, port in ((socket.SOCK_STREAM, {tcp}), (socket.SOCK_DGRAM, {udp})):
    for family, address in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
        peer = socket.socket(family, kind)
        for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
            peer.setsockopt(socket.SOL_SOCKET, option, 1)
        try:
            peer.bind((address, port))
        except OSError as error:
            print(errno.errorcode[error.errno])
"""
GET = """
import contextlib, urllib.request
with contextlib.suppress(OSError):
    print(urllib.request.urlopen("http://localhost:7002").read())
"""
WEB_SERVER = "/opt/vclust/bin/python -m http.server --bind 127.0.0.1 7001"
LOOPBACK = ["127.0.0.1", "::1", "::ffff:127.0.0.1"]
SERVED, TURNED_AWAY = ["0.0.0.0"] * 2, ["ConnectionResetError", "TimeoutError"]


def start(lab, options=""):
    process = lab.start(f"vclust forward --json {options} 80:vm0:7001 5353:vm0:7001/udp")
    tcp, udp = json.loads("".join(iter(process.stdout.readline, "]\n")) + "]")
    return process, {"tcp": tcp["port"], "udp": udp["port"]}


def ask(lab, ports, addresses=LOOPBACK[:1], seconds=30, **where):
    return lab.python(ASK.format(addresses=addresses, seconds=seconds, **ports), **where).split()


@pytest.fixture
def serving(plain):
    plain.write("server.py", GUEST_SERVER)
    plain.sh("vclust alloc -d tiny && vclust cp server.py vm0:/ && rm server.py")
    command = f"{GUEST_PYTHON} /server.py 0.0.0.0 >/dev/null 2>&1 &"
    plain.sh(f"vclust run -- sh -c '{command} until [ -e /up ]; do sleep 0.1; done'")
    return plain


def test_a_port_serves_only_the_jobs_owner(serving):
    process, ports = start(serving)
    assert ask(serving, ports, LOOPBACK) == SERVED * 3
    assert ask(serving, ports, LOOPBACK, 0.5, user="bob") == TURNED_AWAY * 3
    assert ask(serving, ports, seconds=0.5, user="root") == TURNED_AWAY
    assert serving.python(TAKE.format(**ports), user="bob").split() == ["EADDRINUSE"] * 4
    from_afar = ask(serving, ports, ["10.77.0.1"], host=serving.nodes[0])
    assert from_afar == ["ConnectionRefusedError"] * 2
    serving.sh("vclust cancel")
    said = serving.finish(process).stderr
    assert f"port 80 is privileged, so vm0:7001 is at localhost:{ports['tcp']}" in said
    assert said.count("has turned away the user bob") == 2


@pytest.mark.slow
def test_a_port_follows_its_job_through_a_requeue(plain):
    plain.write("index.html", "hello")
    job = plain.out(f"vclust batch --requeue host -- vclust run -- {WEB_SERVER}")
    process = plain.start("vclust forward 7002:vm0:7001")
    assert process.stdout.readline().startswith("LOCAL")
    eventually(lambda: plain.python(GET) == "b'hello'")
    first = plain.job(job)["directory"]
    plain.sh(f"scontrol requeue {job}")
    eventually(lambda: plain.job(job)["directory"] != first, 90)
    eventually(lambda: plain.python(GET) == "b'hello'")
    plain.sh("vclust cancel; rm index.html")
    plain.finish(process)


@pytest.mark.slow
@pytest.mark.grid
def test_the_owner_is_served_through_ssh(grid):
    host = grid.nodes[0]
    grid.write("index.html", "hello")
    grid.sh(f"vclust alloc -d host && vclust service start web -- {WEB_SERVER}")
    process = grid.start("vclust forward 7002:vm0:7001", host=host)
    assert process.stdout.readline().startswith("LOCAL")
    get = f"printf 'GET / HTTP/1.0\\r\\n\\r\\n' | ssh -W localhost:7002 host-{host}"
    eventually(lambda: grid.out(get, status=None).endswith("hello"))
    grid.sh("vclust cancel; rm index.html")
    assert "turned away" not in grid.finish(process).stderr


@pytest.mark.slow
def test_the_owner_can_let_others_in(serving):
    (first, shared), (second, public) = (
        start(serving, it) for it in ("--allow bob", "--public --address 0.0.0.0")
    )
    assert ask(serving, shared, user="bob") == SERVED
    assert ask(serving, shared, seconds=0.5, user="root") == TURNED_AWAY
    assert ask(serving, public, ["127.0.0.2", "::1"], user="root") == SERVED * 2
    assert ask(serving, public, ["10.77.0.1"], user="bob", host=serving.nodes[1]) == SERVED
    serving.sh("vclust cancel")
    for process in (first, second):
        assert "has ended" in serving.finish(process).stderr
