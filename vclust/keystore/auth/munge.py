"""munge credentials, through libmunge, and the messages that they carry to and from the broker.

etcd cannot check a munge credential, so a broker that runs as root trades one for a password.
"""

import ctypes
import os
from contextlib import suppress
from typing import TypeVar

from msgspec import Struct

from ...model.errors import Denied, Unreachable, UsageError
from ...model.text import printable
from ...system import codec

T = TypeVar("T")
MAX_LINE = 4096
PURPOSE = "vclust-login-1"
REFUSED = "refused: "  # begins the broker's line if no other broker would answer either
_SOCKET, _UID_RESTRICTION = 8, 9  # options of a context
_EMUNGE_SOCKET = 6


class LoginRequest(Struct):
    purpose: str
    nonce: str
    rejected: bool = False  # etcd has refused the last password


class LoginAnswer(Struct):
    nonce: str
    password: str


class Munge:
    def __init__(self, socket_path: str | None) -> None:
        try:
            self._library = ctypes.CDLL("libmunge.so.2")
        except OSError:
            raise UsageError("batch.yaml asks for munge, and libmunge is not installed.") from None
        self._library.munge_ctx_create.restype = ctypes.c_void_p
        self._library.munge_ctx_strerror.restype = ctypes.c_char_p
        self._socket_path = socket_path

    def seal(self, reader: int, content: object) -> bytes:
        """Make a credential that only that uid, or root, can open, and only once."""
        payload, credential = codec.encode(content), ctypes.c_void_p()
        context = self._context()
        self._library.munge_ctx_set(context, _UID_RESTRICTION, ctypes.c_uint(reader))
        code = self._library.munge_encode(ctypes.byref(credential), context, payload, len(payload))
        return self._finish(code, context, credential, -1)

    def open(self, credential: bytes, kind: type[T]) -> tuple[int, T | None]:
        """Return the sender's uid, and the content if that is a `kind`."""
        payload, size, uid = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_uint()
        context = self._context()
        results = map(ctypes.byref, (payload, size, uid))
        code = self._library.munge_decode(credential, context, *results, None)
        content = self._finish(code, context, payload, size.value)
        with suppress(ValueError):
            return uid.value, codec.decode(content, kind)
        return uid.value, None

    def _context(self) -> ctypes.c_void_p:
        context = ctypes.c_void_p(self._library.munge_ctx_create())
        if self._socket_path:
            self._library.munge_ctx_set(context, _SOCKET, os.fsencode(self._socket_path))
        return context

    def _finish(
        self, code: int, context: ctypes.c_void_p, result: ctypes.c_void_p, size: int
    ) -> bytes:
        """Take the result. munge gives one even for an expired or replayed credential."""
        fault = (self._library.munge_ctx_strerror(context) or b"").decode(errors="replace")
        data = ctypes.string_at(result, size) if result and not code else b""
        ctypes.CDLL(None).free(result)
        self._library.munge_ctx_destroy(context)
        if code:
            raise (Unreachable if code == _EMUNGE_SOCKET else Denied)(f"munge: {printable(fault)}.")
        return data
