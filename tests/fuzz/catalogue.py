"""The fuzzers, by name. Each has three functions:

- `run(data)` gives bytes to a parser, and raises only if it has found a fault. Those with a module
  of their own return whether the parser has accepted them.
- `seeds()` returns the valid inputs to start from.
- `mutate(data, dice)` changes an input a little.
"""

from functools import partial
from importlib import import_module
from types import SimpleNamespace

from .mutations import json_lines

_SMALL = ("definition", "wire", "request", "hosts", "manifest", "task-log", "task-list")
_DISK = ("images.containers", "images.filesystem")
# The modules of vclust whose coverage guides each.
WATCHED = {
    **dict.fromkeys(
        _SMALL,
        (
            *("model", "guest.wire", "guest.command", "jobs.vm_sets", "client.tasks.lists"),
            *("privileged.requests", "tasks", "checkpoints.store"),
        ),
    ),
    "reference": ("images.containers.references", "client.images.names"),
    "oci": ("images.containers",),
    "layers": _DISK,
    "tar": (*_DISK, "client.build.archives"),
    "squashfs": _DISK,
    "compose": ("compose", "model.stack"),
    "env-file": ("compose.env_file", "compose.interpolation"),
    "dockerfile": ("client.build",),
    "rpc": ("protocol", "system.codec", "system.loop"),
}


def load(name):
    """It imports the parser, so that Atheris can instrument that."""
    if name not in _SMALL:
        return import_module(f"{__package__}.{name.replace('-', '_')}")
    small = import_module(f"{__package__}.targets")
    seeds = partial(small.seeds, name)
    return SimpleNamespace(run=small.TARGETS[name], seeds=seeds, mutate=json_lines)
