"""The parts of an etcd transaction. Importing this is what loads gRPC and python-etcd3."""

import importlib
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple


@contextmanager
def _for_grpc() -> Iterator[None]:
    """Its C core takes these only from the environment. `os.environ`, which commands get, stays."""
    wanted = {
        "GRPC_ENABLE_FORK_SUPPORT": "0",  # its fork handlers crash children
        "GRPC_VERBOSITY": "NONE",
    }
    for name, value in wanted.items():
        os.putenv(name, value)
    try:
        yield
    finally:
        for name in wanted:
            if name in os.environ:
                os.putenv(name, os.environ[name])
            else:
                os.unsetenv(name)


@contextmanager
def _python_protobuf() -> Iterator[None]:
    """python-etcd3's generated code needs protobuf's Python implementation.

    That is chosen at protobuf's first import, so a copy that the program already has is set aside.
    """
    theirs = {n: sys.modules.pop(n) for n in list(sys.modules) if n.startswith("google.protobuf")}
    try:
        with warnings.catch_warnings(action="ignore"):  # that code is deprecated too
            choice = importlib.import_module("google.protobuf.internal.api_implementation")
            vars(choice).update(_implementation_type="python", _c_module=None)
            yield
    finally:
        if theirs:
            for name in [n for n in sys.modules if n.startswith("google.protobuf")]:
                del sys.modules[name]
            sys.modules.update(theirs)
            vars(sys.modules["google"])["protobuf"] = theirs["google.protobuf"]


with _for_grpc(), _python_protobuf():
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
        return cls(
            pair.key.decode(errors="surrogateescape"), pair.value, pair.version, pair.mod_revision
        )


class Reply(NamedTuple):
    succeeded: bool
    entries: list[Entry]  # all that the branch taken has read
    revision: int  # of the store


def _raw(key: str) -> bytes:
    return key.encode(errors="surrogateescape")


def span(key: str, tree: bool) -> dict[str, bytes]:
    """One key, or with `tree` all that begin with it."""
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
    """The key was last written at `revision`; 0 means that it does not exist."""
    return {"key": _raw(key), "target": rpc.Compare.MOD, "mod_revision": revision}


def exists(key: str) -> Condition:
    return unchanged(key, 0) | {"result": rpc.Compare.GREATER}


def nothing_new(tree: str, revision: int) -> Condition:
    """No key of the tree was written after `revision`. Deletions do not count."""
    less = {"result": rpc.Compare.LESS, "target": rpc.Compare.MOD, "mod_revision": revision + 1}
    return span(tree, tree=True) | less
