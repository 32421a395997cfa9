"""`vclust-broker`: trades a user's munge credential for their etcd password.

A request and its answer are one line each. The answer can be opened only by the uid that munge
says made the request, so it is of no use to anybody who replays or overhears either.
"""

import asyncio
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NoReturn

from ..config.site import SiteSettings
from ..keystore.auth.munge import MAX_LINE, PURPOSE, REFUSED, LoginAnswer, LoginRequest, Munge
from ..model.errors import Denied, UsageError, VclustError
from ..model.text import printable
from .trust import Trust, become_independent, load_site
from .users import connect, password_for

_REQUEST_SECONDS = 3
_ANSWER_SECONDS = 15


def _log(text: str) -> None:
    sys.stderr.write(printable(text) + "\n")


class Broker:
    def __init__(self, site: SiteSettings) -> None:
        self._site = site
        self._munge = Munge(site.munge_socket)
        self._store = connect(site)
        self._etcd = ThreadPoolExecutor(1)  # a client is for one thread

    async def serve(self, listeners: list[socket.socket]) -> None:
        for listener in listeners:
            await asyncio.start_server(self._handle, sock=listener, limit=MAX_LINE, backlog=1024)
        _log(f"ready on {', '.join(listener.getsockname()[0] for listener in listeners)}")
        await asyncio.Event().wait()

    async def _handle(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            try:
                credential = await asyncio.wait_for(reader.readline(), _REQUEST_SECONDS)
            except (ValueError, OSError):
                raise Denied("the request is not one short line.") from None
            answer = await asyncio.wait_for(self._answer(credential.strip()), _ANSWER_SECONDS)
        except (VclustError, TimeoutError) as error:
            verdict = REFUSED if isinstance(error, Denied) else "failed: "
            text = verdict + (str(error) or "timed out")
            _log(text)
            answer = printable(text)[:1000].encode()
        with suppress(OSError):
            writer.write(answer + b"\n")
            writer.close()

    async def _answer(self, credential: bytes) -> bytes:
        uid, request = await asyncio.to_thread(self._munge.open, credential, LoginRequest)
        if not request or request.purpose != PURPOSE or len(request.nonce) > 64:
            raise Denied("that credential was not made for vclust.")
        if uid == 0:
            raise Denied("root has its password in a file.")
        password = await asyncio.get_running_loop().run_in_executor(
            self._etcd, password_for, self._site, self._store, uid, request.rejected
        )
        return await asyncio.to_thread(self._munge.seal, uid, LoginAnswer(request.nonce, password))


def _listen(site: SiteSettings) -> list[socket.socket]:
    """Listen on those of the brokers' addresses that are this host's."""
    listeners, faults = [], []
    for host, port in site.brokers:
        try:
            found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        except OSError as error:
            found = []
            faults.append(f"{host}: {error.strerror}")
        for family, _, _, _, address in found:
            try:
                listeners.append(socket.create_server(address, family=family))
            except OSError as error:
                faults.append(f"{host}: {error.strerror}")
    if not listeners:
        raise UsageError(f"cannot listen on any of munge-brokers: {'; '.join(faults)}")
    return listeners


def main() -> NoReturn:
    try:
        become_independent()
        trust = Trust()
        site = load_site(trust)
        trust.check_code()
        if site.auth_type != "munge" or sys.argv[1:]:
            raise UsageError("vclust-broker takes no arguments, and needs `etcd-auth-type: munge`.")
        asyncio.run(Broker(site).serve(_listen(site)))
    except VclustError as error:
        _log(f"vclust-broker: {error}")
        sys.exit(error.status)
    except KeyboardInterrupt:
        pass
    sys.exit(130)
