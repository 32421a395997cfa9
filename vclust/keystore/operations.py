"""The parts of an etcd transaction. Importing this is what loads gRPC and python-etcd3."""

import importlib
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple


@contextmanager
def _loading() -> Iterator[None]:
    """Load gRPC with the settings that it needs here, and leave the program's own as they were.

    Its core reads them only from the environment. python-etcd3's generated code needs protobuf's
    Python implementation, which is chosen at the first import, so an earlier one is set aside.
    """
    wanted = {"GRPC_VERBOSITY": "NONE", "GRPC_ENABLE_FORK_SUPPORT": "0"}  # that crashes children
    for name, value in wanted.items():
        os.putenv(name, value)
    theirs = {n: sys.modules.pop(n) for n in list(sys.modules) if n.startswith("google.protobuf")}
    try:
        with warnings.catch_warnings(action="ignore"):  # the generated code is deprecated too
            choice = importlib.import_module("google.protobuf.internal.api_implementation")
            vars(choice).update(_implementation_type="python", _c_module=None)
            yield
    finally:
        for name in wanted:
            if name in os.environ:
                os.putenv(name, os.environ[name])
            else:
                os.unsetenv(name)
        if theirs:
            for name in [n for n in sys.modules if n.startswith("google.protobuf")]:
                del sys.modules[name]
            sys.modules.update(theirs)
            vars(sys.modules["google"])["protobuf"] = theirs["google.protobuf"]


with _loading():
    import grpc
    from etcd3 import etcdrpc as rpc
    from etcd3.etcdrpc import auth_pb2

    # gRPC reads its environment when the first channel is made. This one never connects.
    _first_channel = grpc.insecure_channel("unix:/dev/null")

__all__ = ["auth_pb2", "grpc", "rpc"]

Operation = Any
Condition = Any


class Entry(NamedTuple):
    key: str
    value: bytes
    version: int
    revision: int  # of its last write

    @classmethod
    def of(cls, pair: Any) -> "Entry":
        key = pair.key.decode(errors="surrogateescape")
        return cls(key, pair.value, pair.version, pair.mod_revision)


class Reply(NamedTuple):
    succeeded: bool
    entries: list[Entry]  # all that the branch taken has read
    revision: int  # of the store


def _raw(key: str) -> bytes:
    return key.encode(errors="surrogateescape")


def span(key: str, tree: bool) -> dict[str, bytes]:
    """The range of one key, or with `tree` of all that begin with it."""
    start = _raw(key)
    if not tree:
        return {"key": start}
    return {"key": start, "range_end": start[:-1] + bytes([start[-1] + 1])}


def get(key: str, tree: bool = False, limit: int = 0, keys_only: bool = False) -> Operation:
    bounds = {"limit": limit, "keys_only": keys_only} if limit else {}
    return {"request_range": span(key, tree) | bounds}


def put(key: str, value: bytes, lease: int = 0) -> Operation:
    return {"request_put": {"key": _raw(key), "value": value, "lease": lease}}


def attach(key: str, lease: int) -> Operation:
    """Give a key a lease, and keep its value."""
    return {"request_put": {"key": _raw(key), "lease": lease, "ignore_value": True}}


def delete(key: str, tree: bool = False) -> Operation:
    return {"request_delete_range": span(key, tree)}


def unchanged(key: str, revision: int) -> Condition:
    """The condition that a key was last written at `revision`; 0 means that it does not exist."""
    return {"key": _raw(key), "target": rpc.Compare.MOD, "mod_revision": revision}


def nothing_new(tree: str, revision: int) -> Condition:
    """The condition that no key of a tree was written after `revision`. Deletions do not count."""
    less = {"result": rpc.Compare.LESS, "target": rpc.Compare.MOD, "mod_revision": revision + 1}
    return span(tree, tree=True) | less
