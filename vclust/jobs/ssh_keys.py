"""A cluster's ssh keys. All come from one secret, so no host has to tell another of its own."""

import hmac
from functools import cached_property

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)

from ..model.definition import vm_name

CLIENT = "client"


class SshKeys:
    """Derives each key from the secret and its name, which is CLIENT or that of a VM."""

    def __init__(self, secret: str, vm_count: int) -> None:
        self._secret = bytes.fromhex(secret)
        self._vm_count = vm_count

    def private(self, name: str) -> str:
        key = self._key(name)
        return key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()).decode()

    def public(self, name: str) -> str:
        key = self._key(name).public_key()
        return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode() + "\n"

    @cached_property
    def known_hosts(self) -> str:
        return "".join(f"{vm} {self.public(vm)}" for vm in map(vm_name, range(self._vm_count)))

    def for_guest(self, rank: int) -> dict[str, str]:
        return {
            "host": self.private(vm_name(rank)),
            "host_public": self.public(vm_name(rank)),
            "client": self.private(CLIENT),
            "client_public": self.public(CLIENT),
            "known_hosts": self.known_hosts,
        }

    def _key(self, name: str) -> Ed25519PrivateKey:
        seed = hmac.digest(self._secret, name.encode(), "sha256")
        return Ed25519PrivateKey.from_private_bytes(seed)
