"""Enough of a VNC viewer (RFC 6143) to read a screen and to type. It needs only Python."""

import socket
import struct

_PIXELS = struct.pack("!BBBBHHHBBB3x", 32, 24, 0, 1, 255, 255, 255, 16, 8, 0)
_RAW, _NEW_SIZE = 0, -223


class Viewer:
    def __init__(self, port):
        self.socket = socket.create_connection(("localhost", port), 60)
        assert self._read(12) == b"RFB 003.008\n"
        self.socket.sendall(b"RFB 003.008\n")
        assert self._read(2) == b"\1\1"  # its one kind of security is none
        self.socket.sendall(b"\1")
        assert self._read(4) == bytes(4)
        self.socket.sendall(b"\0")  # it asks to be the only viewer, as some do
        self.width, self.height, length = self._unpack("!HH16xI")
        self.name = self._read(length).decode()
        self.socket.sendall(bytes(4) + _PIXELS + struct.pack("!BxHii", 2, 2, _RAW, _NEW_SIZE))

    def colours(self):
        """Those of the next picture, each as 0xRRGGBB."""
        self.socket.sendall(struct.pack("!BBHHHH", 3, 0, 0, 0, self.width, self.height))
        kind, count = self._unpack("!BxH")
        assert kind == 0
        found = set()
        for _ in range(count):
            width, height, encoding = self._unpack("!4xHHi")
            if encoding == _NEW_SIZE:
                self.width, self.height = width, height
            else:
                found.update(memoryview(self._read(4 * width * height)).cast("I"))
        return {pixel & 0xFFFFFF for pixel in found}

    def type(self, text):
        for key in (0xFF0D if letter == "\n" else ord(letter) for letter in text):
            for is_down in (1, 0):
                self.socket.sendall(struct.pack("!BB2xI", 4, is_down, key))

    def await_end(self):
        with self.socket:
            while self.socket.recv(1 << 16):
                pass

    def _unpack(self, form):
        return struct.unpack(form, self._read(struct.calcsize(form)))

    def _read(self, size):
        data = bytearray()
        while len(data) < size:
            if not (more := self.socket.recv(size - len(data))):
                raise EOFError
            data += more
        return bytes(data)
