"""Asks a munge broker for this user's etcd password."""

import os
import random
import socket

from ...config.site import SiteSettings
from ...model.errors import Denied, Unreachable
from ...model.text import printable
from ...system.debug_log import ignored
from .munge import MAX_LINE, PURPOSE, REFUSED, LoginAnswer, LoginRequest, Munge

_BROKER_SECONDS = 15
_CONNECT_SECONDS = 2


def ask_broker(settings: SiteSettings, rejected: bool) -> str:
    munge, faults = Munge(settings.munge_socket), []
    for host, port in random.sample(settings.brokers, len(settings.brokers)):
        nonce = os.urandom(16).hex()
        request = munge.seal(0, LoginRequest(PURPOSE, nonce, rejected))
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
                sender, content = munge.open(answer, LoginAnswer)
                # Anyone can listen on a port, and encode a credential for anyone.
                if sender == 0 and content and content.nonce == nonce:
                    return content.password
            answer = b"the answer is not from a vclust broker run by root"
        text = printable(answer.decode(errors="replace")[:300]) or "it hung up"
        if answer.startswith(REFUSED.encode()):
            raise Denied(f"the vclust broker at {host}:{port} {text}")
        faults.append(f"\n  {host}:{port}: {text}")
    raise Unreachable("no vclust broker answered:" + "".join(faults))
