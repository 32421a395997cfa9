"""What `forward` reads, and what the kernel tells it of sockets."""

import os
import socket
from contextlib import closing
from types import SimpleNamespace

import pytest
from hypothesis import given, strategies as st

from vclust.client.forward.peers import Peers
from vclust.client.forward.ports import guest_addresses, parse_access, parse_port, published_ports
from vclust.guest.ports.multiplexer import set_abortive
from vclust.jobs.directory import JobDirectory
from vclust.model.errors import UsageError
from vclust.model.stack.project import Port
from vclust.model.stack.roster import Link, Member, Roster

PORTS = st.integers(1, 65535)
NAMES = st.from_regex(r"[a-z][a-z0-9_.*-]{0,9}", fullmatch=True)
WAYS = [("127.0.0.1", "127.0.0.1"), ("127.0.0.1", "::ffff:127.0.0.1"), ("::1", "::1")]


@given(st.none() | st.integers(0, 65535), NAMES, PORTS, st.sampled_from(["", "tcp", "udp"]))
def test_a_port_is_read_as_it_was_written(local, name, port, protocol):
    text = ("" if local is None else f"{local}:") + f"{name}:{port}/{protocol}".rstrip("/")
    assert parse_port(text) == (port if local is None else local, name, port, protocol or "tcp")


@given(st.text("0169:/vmudp²\n", max_size=16))
def test_any_other_text_is_a_port_in_range_or_is_refused_by_name(text):
    try:
        local, _, port, _ = parse_port(text)
    except UsageError as error:
        message = error.message
    else:
        assert 0 <= local <= 65535 >= port > 0
        return
    assert repr(text) in message


def job_with(tmp_path, *members):
    JobDirectory(tmp_path).roster.write(Roster(members))
    return SimpleNamespace(job_dir=str(tmp_path))


def test_a_file_can_keep_a_port_on_loopback_and_cannot_open_it(tmp_path):
    ports = [Port(80, 80, host_ip=it) for it in ("0.0.0.0", "127.0.0.1", "127.0.0.2")]
    job, said = job_with(tmp_path, Member("web", ports=(*ports,))), []
    reporter = SimpleNamespace(notice=said.append)

    def addresses(*access):
        return [it.port.address for it in published_ports(job, parse_access(*access), reporter)]

    assert addresses("0.0.0.0", (), True) == ["0.0.0.0", "localhost", "127.0.0.2"]
    assert said == []
    assert addresses(None, (), False) == ["localhost", "127.0.0.2"]
    assert "--public --address 0.0.0.0" in said[0]


def test_a_vm_is_tried_at_its_own_addresses_only(tmp_path):
    links = Link("front", 0, "172.20.0.5"), Link("back", 1, "10.201.0.1")
    job = job_with(tmp_path, Member("web", links=links), Member("tiny"), Member("host"))
    assert guest_addresses(job, 0) == ["127.0.0.1", "172.20.0.5", "10.201.0.1", "::1"]
    assert guest_addresses(job, 1, is_for_owner=False) == ["10.200.0.2", "127.0.0.1", "::1"]
    assert guest_addresses(job, 2) == ["127.0.0.1", "::1"]


@pytest.fixture
def peers():
    with closing(Peers()) as peers:
        yield peers


def opened(address, kind):
    return socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind)


@pytest.mark.parametrize(("here", "target"), WAYS)
@pytest.mark.parametrize("is_reset", [False, True])
def test_a_connection_has_an_owner_until_its_client_closes_it(peers, here, target, is_reset):
    with opened(here, socket.SOCK_STREAM) as server, opened(target, socket.SOCK_STREAM) as client:
        server.bind((here, 0))
        server.listen()
        peers.check(server)
        client.connect((target, server.getsockname()[1]))
        with server.accept()[0] as connection:
            assert peers.owner_of(connection) == os.geteuid()
            client.shutdown(socket.SHUT_WR)
            assert connection.recv(1) == b""
            assert peers.owner_of(connection) == os.geteuid()
            connection.send(b"!")  # which acknowledges the client's end
            assert client.recv(1) == b"!"
            set_abortive(client, is_reset)
            client.close()
            assert peers.owner_of(connection) is None  # and not root, as the kernel says


@pytest.mark.parametrize(("here", "target"), WAYS)
@pytest.mark.parametrize("is_connected", [False, True])
def test_a_datagram_has_a_sender_until_that_closes_its_socket(peers, here, target, is_connected):
    with opened(here, socket.SOCK_DGRAM) as server, opened(target, socket.SOCK_DGRAM) as client:
        server.bind((here, 0))
        peers.check(server)
        if is_connected:
            client.connect((target, server.getsockname()[1]))
        client.sendto(b"", (target, server.getsockname()[1]))
        source = server.recvfrom(1)[1]
        assert peers.senders_at(source) == {os.geteuid()}
        client.close()
        assert peers.senders_at(source) == set()
