"""`vclust:relay`, the guest's end of forwarded ports. It connects to what listens there."""

import _socket
import errno
import resource
import signal
from collections.abc import Sequence
from contextlib import closing, suppress

from ..link import widen
from ..loop import Loop
from .multiplexer import MAX_DATAGRAM, Channel, Multiplexer, Op, Stream


def serve(*addresses: str) -> None:
    """Serve the host on stdin and stdout. A port is tried at each of the addresses in turn."""
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    loop, own = Loop(), list(filter(_is_own, addresses))

    def on_open(op: Op, key: int, port: int) -> None:
        kind = _Connecting if op is Op.OPEN_TCP else _Flow
        kind(multiplexer, key, own, port).try_next()

    for fd in (0, 1):
        widen(fd)
    multiplexer = Multiplexer(loop, 0, 1, lambda _: loop.stop(), on_open)
    loop.run()


def family_of(address: str) -> int:
    return _socket.AF_INET6 if ":" in address else _socket.AF_INET


def _is_own(address: str) -> bool:
    """Whether this machine has the address. If not, it would lead to another machine."""
    with (
        suppress(OSError),
        closing(_socket.socket(family_of(address), _socket.SOCK_DGRAM)) as probe,
    ):
        probe.bind((address.encode(), 0))
        return True
    return False


class _Search(Channel):
    """A channel that looks for the address at which a port is open."""

    _KIND: int

    def __init__(
        self, multiplexer: Multiplexer, key: int, addresses: Sequence[str], port: int
    ) -> None:
        super().__init__(multiplexer, key)
        self._addresses = iter(addresses)
        self._port = port
        self._peer: _socket.socket | None = None

    def try_next(self) -> None:
        self._let_go()
        if not (address := next(self._addresses, "")):
            self.reset(errno.ECONNREFUSED)
            return
        try:
            self._peer = peer = _socket.socket(
                family_of(address), self._KIND | _socket.SOCK_NONBLOCK
            )
        except OSError as error:
            self.reset(error.errno or errno.EIO)
            return
        if peer.connect_ex((address.encode(), self._port)) in (0, errno.EINPROGRESS):
            self._watch(peer)
        else:
            self.try_next()

    def close(self) -> None:
        self._let_go()
        super().close()

    def _let_go(self) -> None:
        if self._peer:
            self._reactor.remove_reader(self._peer.fileno())
            self._reactor.remove_writer(self._peer.fileno())
            self._peer.close()
            self._peer = None

    def _has_failed(self) -> bool:
        return bool(self._peer and self._peer.getsockopt(_socket.SOL_SOCKET, _socket.SO_ERROR))

    def _watch(self, peer: _socket.socket) -> None:
        raise NotImplementedError


class _Connecting(_Search):
    _KIND = _socket.SOCK_STREAM

    def _watch(self, peer: _socket.socket) -> None:
        self._reactor.add_writer(peer.fileno(), lambda: self._on_answer(peer))

    def _on_answer(self, peer: _socket.socket) -> None:
        code = peer.getsockopt(_socket.SOL_SOCKET, _socket.SO_ERROR)
        if code and code not in (errno.ECONNRESET, errno.EPIPE):
            self.try_next()
        elif code:  # it was taken, and dropped at once
            self.reset(errno.ECONNRESET)
        else:
            self._reactor.remove_writer(peer.fileno())
            self._send(Op.OPENED)
            Stream(self._multiplexer, self._key, peer).start()


class _Flow(_Search):
    """The datagrams of one sender on the host, and their answers."""

    _KIND = _socket.SOCK_DGRAM
    _last = b""

    def receive(self, op: Op, payload: bytes) -> None:
        self._last = payload
        while self._peer and not self._is_taken(self._peer):
            self.try_next()

    def _is_taken(self, peer: _socket.socket) -> bool:
        """Send the last datagram. Within one machine, a refusal is known at once."""
        try:
            peer.send(self._last)
        except OSError as error:
            return error.errno != errno.ECONNREFUSED
        return not self._has_failed()

    def _watch(self, peer: _socket.socket) -> None:
        self._reactor.add_reader(peer.fileno(), lambda: self._read(peer))

    def _read(self, peer: _socket.socket) -> None:
        try:
            data = peer.recv(MAX_DATAGRAM)
        except BlockingIOError:
            return
        except OSError:  # a busy kernel has put off its refusal
            self.try_next()
            self.receive(Op.DATA, self._last)
            return
        if not self._multiplexer.is_full:
            self._send(Op.DATA, data)
