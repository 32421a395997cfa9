"""munge credentials, through libmunge, and a user's side of the broker's protocol.

etcd cannot check a munge credential, so a broker that runs as root trades one for a password.
"""

import ctypes
import json
import os
import random
import socket
from typing import Any, NamedTuple

from ...config.batch import BatchSettings
from ...model.errors import Denied, Unreachable, UsageError
from ...model.text import printable
from ...system.debug_log import ignored

MAX_LINE = 4096
PURPOSE = "vclust-login-1"
_SOCKET, _UID_RESTRICTION = 8, 9  # options of a context
_EMUNGE_SOCKET = 6
_BROKER_SECONDS = 15
_CONNECT_SECONDS = 2


class Letter(NamedTuple):
    sender: int
    content: dict[str, Any]


class Munge:
    def __init__(self, socket_path: str | None) -> None:
        try:
            self._library = ctypes.CDLL("libmunge.so.2")
        except OSError:
            raise UsageError("batch.yaml asks for munge, and libmunge is not installed.") from None
        self._library.munge_ctx_create.restype = ctypes.c_void_p
        self._library.munge_ctx_strerror.restype = ctypes.c_char_p
        self._socket_path = socket_path

    def seal(self, reader: int, **content: Any) -> bytes:
        """A credential that only that uid, or root, can open, and only once."""
        payload, credential = json.dumps(content).encode(), ctypes.c_void_p()
        context = self._context()
        self._library.munge_ctx_set(context, _UID_RESTRICTION, ctypes.c_uint(reader))
        code = self._library.munge_encode(ctypes.byref(credential), context, payload, len(payload))
        return self._finish(code, context, credential, -1)

    def open(self, credential: bytes) -> Letter:
        payload, size, uid = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_uint()
        context = self._context()
        results = map(ctypes.byref, (payload, size, uid))
        code = self._library.munge_decode(credential, context, *results, None)
        try:
            content = json.loads(self._finish(code, context, payload, size.value))
        except (ValueError, RecursionError):
            content = None
        return Letter(uid.value, content if isinstance(content, dict) else {})

    def _context(self) -> ctypes.c_void_p:
        context = ctypes.c_void_p(self._library.munge_ctx_create())
        if self._socket_path:
            self._library.munge_ctx_set(context, _SOCKET, os.fsencode(self._socket_path))
        return context

    def _finish(
        self, code: int, context: ctypes.c_void_p, result: ctypes.c_void_p, size: int
    ) -> bytes:
        """munge fills in a result even for an expired or replayed credential, so `code` rules."""
        fault = (self._library.munge_ctx_strerror(context) or b"").decode(errors="replace")
        data = ctypes.string_at(result, size) if result and not code else b""
        ctypes.CDLL(None).free(result)
        self._library.munge_ctx_destroy(context)
        if code:
            raise (Unreachable if code == _EMUNGE_SOCKET else Denied)(f"munge: {printable(fault)}.")
        return data


def ask_broker(settings: BatchSettings, rejected: bool) -> str:
    """This user's etcd password."""
    munge, faults = Munge(settings.munge_socket), []
    for host, port in random.sample(settings.brokers, len(settings.brokers)):
        nonce = os.urandom(16).hex()
        request = munge.seal(0, purpose=PURPOSE, nonce=nonce, rejected=rejected)
        try:
            with socket.create_connection((host.strip("[]"), port), _CONNECT_SECONDS) as connection:
                connection.settimeout(_BROKER_SECONDS)
                connection.sendall(request + b"\n")
                with connection.makefile("rb") as stream:
                    answer = stream.readline(MAX_LINE).strip()
        except OSError as error:
            answer = f"{error.strerror or error}".encode()
        if answer.startswith(b"MUNGE:"):
            with ignored(Denied):
                sender, content = munge.open(answer)
                # Anyone can listen on a port, and encode a credential for anyone.
                if sender == 0 and content.get("nonce") == nonce and "password" in content:
                    return str(content["password"])
            answer = b"the answer is not from a vclust broker run by root"
        text = printable(answer.decode(errors="replace")[:300]) or "it hung up"
        if answer.startswith(b"refused: "):
            raise Denied(f"the vclust broker at {host}:{port} {text}")
        faults.append(f"\n  {host}:{port}: {text}")
    raise Unreachable("no vclust broker answered:" + "".join(faults))
