"""The syntax of `volumes`, `tmpfs`, `secrets` and `configs`, in a service and at the top."""

import posixpath
import re

from ...model.errors import UsageError
from ...model.text import quoted
from ..nodes import Node
from .forms import Form, choice, listed, matching, only, pairs, read, record, refused, scalar, text
from .scalars import flag, host_path, integer, permissions, size

_CLASH = "two things are mounted on one target"
_CONSISTENCY = ("cached", "delegated", "consistent")
_PRIVATE = ("private", "rprivate")
_PROPAGATION = (*_PRIVATE, "shared", "rshared", "slave", "rslave")
_MODES = ("ro", "rw", "nocopy", "z", "Z", *_CONSISTENCY, *_PROPAGATION)
_TMPFS_OPTION = (
    r"r[ow]|(no)?(exec|suid|dev|atime|diratime|relatime|strictatime)|a?sync|dirsync|defaults"
    r"|(size|nr_blocks|nr_inodes)=[0-9]{1,19}[kKmMgGtT%]?|mode=[0-7]{1,5}|[ug]id=[0-9]{1,10}"
)
labels = pairs(text)
volume_name = matching(
    r"[A-Za-z0-9][\w.-]{0,199}",
    "a volume's name",
    "Use a letter or a digit, and then up to 199 of those, '_', '.' and '-'.",
)


def _normal(path: str) -> str:
    return posixpath.normpath("/" + path.lstrip("/"))


def _target(path: str) -> str:
    if not path.startswith("/"):
        raise UsageError(f"the target {quoted(path)} is not an absolute path.")
    return _normal(path)


@scalar
def _subpath(path: str) -> str:
    path = posixpath.normpath(path)
    if path.startswith("/") or path.split("/")[0] == "..":
        raise UsageError(f"{quoted(path)} is not a path within the volume.")
    return "" if path == "." else path


_long_mount = record(
    {
        "type": only(("bind", "volume", "tmpfs"), "there are bind, volume and tmpfs"),
        "source": text,
        "target": scalar(_target),
        "read_only": flag,
        "consistency": choice("", "default", *_CONSISTENCY),
        "bind": record(
            {
                "propagation": only(("", *_PRIVATE), "mounts do not pass between host and VM"),
                "create_host_path": flag,
                "recursive": only(("enabled", "readonly"), "mounts below it are shared alike"),
                "selinux": choice("z", "Z"),
            }
        ),
        "volume": record({"nocopy": flag, "subpath": _subpath, "labels": labels}),
        "tmpfs": record({"size": size, "mode": permissions}),
        "image": refused("an image cannot be mounted"),
    },
    required=("type", "target"),
)


def _lengthen(node: Node) -> Node:
    """Write [SOURCE:]TARGET[:MODES] in the long syntax."""
    parts = text(node).value.split(":")
    if len(parts) > 3 or not all(parts):
        raise UsageError(f"{quoted(node.value)} is not a mount.", "Write [SOURCE:]TARGET[:ro].")
    source, target = parts[:2] if len(parts) > 1 else ("", parts[0])
    kind = "bind" if source.startswith((".", "/", "~")) else "volume"
    fields = {"type": kind, "source": source, "target": target}
    options = {"create_host_path": "true"} if kind == "bind" else {}
    for mode in parts[2].split(",") if parts[2:] else ():
        if mode not in _MODES:
            raise UsageError(f"the mode {quoted(mode)} is unknown.", node.hint(mode, _MODES))
        if mode in ("ro", "rw"):
            fields["read_only"] = str(mode == "ro")
        elif mode == "nocopy" and kind == "volume":
            options["nocopy"] = "true"
        elif mode in _PROPAGATION and kind == "bind":
            options["propagation"] = mode
    inner = node.part({key: node.part(value) for key, value in options.items()})
    return node.having({key: node.part(value) for key, value in fields.items()} | {kind: inner})


def _mount(node: Node) -> Node:
    node = _long_mount(node if isinstance(node.value, dict) else _lengthen(node))
    kind, changes = node.get("type"), {}
    if kind == "bind" and not node.has("source"):
        raise UsageError("a bind needs a `source`.")
    if kind == "bind":
        changes["source"] = read(host_path, node.at("source"))
    if kind == "tmpfs" and node.get("source"):
        raise UsageError("a tmpfs has no `source`.")
    for other in ("bind", "volume", "tmpfs"):
        if kind and other != kind and node.get(other):
            changes[other] = node.at(other).failing(f"it does not apply to a {kind}.")
    return node.having(node.value | changes)


@scalar
def _tmpfs(word: str) -> tuple[str, tuple[str, ...]]:
    path, _, rest = word.partition(":")
    options = tuple(filter(None, rest.split(",")))
    for option in options:
        if not re.fullmatch(_TMPFS_OPTION, option):
            raise UsageError(
                f"{quoted(option)} is not an option of a tmpfs.", "Write size=64m,mode=1777."
            )
    return _target(path), options


def given_files(directory: str) -> Form:
    """A service's secrets or configs, which are in `directory` unless they say otherwise."""
    owner = integer(0, (1 << 32) - 2)
    fields = {"source": text, "target": text, "uid": owner, "gid": owner, "mode": permissions}
    entry = record(fields, short="source", required=("source",))

    def form(node: Node) -> Node:
        if (node := entry(node)).at("target").fault:
            return node
        path = posixpath.join(directory, node.get("target") or node.get("source", ""))
        return node.having(node.value | {"target": node.part(_normal(path))})

    return listed(form, lambda node: node.get("target"), clash=_CLASH)


def _variable(node: Node) -> Node:
    if text(node).value not in node.context.variables:
        raise UsageError(f"the variable {quoted(node.value)} is not set.")
    return text(node.having(node.context.variables[node.value]))


def external(node: Node) -> Node:
    """True or false, or a name in the old syntax."""
    if isinstance(node.value, dict):
        return record({"name": volume_name})(node)
    return flag(node)


mounts = listed(_mount, lambda node: node.get("target"), clash=_CLASH)
tmpfs = listed(_tmpfs, lambda node: node.value[0], may_be_single=True, clash=_CLASH)
volume = record(
    {
        "name": volume_name,
        "external": external,
        "driver": only(("", "local"), "volumes are vclust's own"),
        "driver_opts": refused("volumes are vclust's own. For a directory, use a bind"),
        "labels": labels,
    }
)
_NO_STORE = "there is no store of secrets and configs. Use `file`"
_GIVEN = {
    "name": text,
    "file": host_path,
    "environment": _variable,
    "external": only((False,), _NO_STORE, flag),
    "template_driver": refused("files are given as they are"),
    "labels": labels,
}
secret = record(_GIVEN, driver=refused(_NO_STORE), driver_opts=refused(_NO_STORE))
config = record(_GIVEN, content=text)
