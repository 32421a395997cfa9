"""The options of a new job, as Python callers give them."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from ..client.allocation.mounts import mount_of
from ..model.errors import UsageError
from ..model.request import PANIC_ACTIONS, ComposeFiles, Request, parse_disk
from ..model.units import parse_numbers, parse_size, parse_time_limit, parse_timeout
from ..system import codec
from .arguments import PathLike, keywords, optional_text, several, text_of


class JobOptions(TypedDict, total=False):
    """Those that a restored cluster takes too. As a number, `time_limit` is in seconds."""

    name: str | None
    time_limit: str | float | None
    backend: str | None
    scheduler_args: Sequence[str]
    resource_set: str | None
    core_set: str | None
    exclusive: bool
    boot_timeout: float | None


class ClusterOptions(JobOptions, total=False):
    """As a number, `memory_per_cpu` is in MiB. Text is written as for `vclust alloc`."""

    cpus: int | None
    memory_per_cpu: str | int | None
    mounts: str | Iterable[str]
    disks: str | Iterable[str]
    image: PathLike | None
    user_data: PathLike | None
    kernel: PathLike | None
    append: str | Iterable[str]
    gdb: bool
    on_panic: Literal["fail", "reboot", "pause"] | None
    cold: bool
    compose: PathLike | Sequence[PathLike] | None
    profiles: str | Iterable[str]
    env_files: PathLike | Sequence[PathLike]
    project_name: str | None
    exit_code_from: str | None


def seconds_of(time: str | float | None) -> int | None:
    """Read a number of seconds, or text as for `-t`. No limit is 0."""
    if isinstance(time, int | float):
        time = f"0:{math.ceil(time)}"
    return None if time is None else parse_time_limit(str(time)) or 0


def _compose_files(given: Mapping[str, Any]) -> ComposeFiles | None:
    def paths(key: str) -> tuple[str, ...]:
        value = given.get(key) or ()
        return tuple(map(text_of, value if isinstance(value, list | tuple) else [value]))

    profiles = tuple(several(given.get("profiles", ())))
    names = (given.get(key) or "" for key in ("project_name", "exit_code_from"))
    files = ComposeFiles(paths("compose"), profiles, paths("env_files"), *names)
    if not files.paths and files != ComposeFiles(()):
        raise UsageError("profiles, env_files, project_name and exit_code_from need `compose`.")
    return files if files.paths else None


def request_of(
    definition: str | None,
    restore: PathLike | None,
    options: Mapping[str, Any],
    more: Mapping[str, object] | None = None,
) -> Request:
    """`more` has further fields of the request."""
    given = keywords(options, ClusterOptions)
    if isinstance(image := given.get("image"), os.PathLike):
        image = os.path.abspath(image)
    if image is not None and restore is None:
        definition = str("" if definition is None else definition)
    compose = _compose_files(given)
    if compose and (definition or restore is not None):
        raise UsageError("a Compose file takes the place of a definition or a checkpoint.")
    if not compose and (definition is None) == (restore is None):
        raise UsageError("give either a definition, such as tiny:4, or a checkpoint to restore.")
    if isinstance(words := given.get("scheduler_args", ()), str):
        raise UsageError("scheduler_args is a list of words.")
    if (on_panic := given.get("on_panic")) not in (None, *PANIC_ACTIONS):
        raise UsageError(f"on_panic is one of {', '.join(PANIC_ACTIONS)}, not {on_panic!r}.")
    cores, seconds, memory = map(given.get, ("core_set", "boot_timeout", "memory_per_cpu"))
    asked: dict[str, Any] = {
        "cpus": given.get("cpus"),
        "memory_per_cpu": None if memory is None else parse_size(str(memory)),
        "mounts": tuple(map(mount_of, several(given.get("mounts", ())))) or None,
        "disks": tuple(map(parse_disk, several(given.get("disks", ())))) or None,
        "image": image,
        "compose": compose,
        "user_data": optional_text(given.get("user_data")),
        "kernel": optional_text(given.get("kernel")),
        "append": tuple(several(given.get("append") or ())) or None,
        "gdb": bool(given.get("gdb")) or None,
        "on_panic": on_panic,
        "cold": bool(given.get("cold")) or None,
        "restore": optional_text(restore),
        "time_limit": seconds_of(given.get("time_limit")),
        "backend": given.get("backend"),
        "scheduler_args": tuple(words) or None,
        "resource_set": given.get("resource_set"),
        "core_set": None if cores is None else parse_numbers(str(cores), 1 << 16),
        "exclusive": bool(given.get("exclusive")) or None,
        "boot_timeout": None if seconds is None else parse_timeout(str(seconds)),
        **(more or {}),
    }
    stated = {key: value for key, value in asked.items() if value is not None}
    request = Request(definition or "", given.get("name"), stated=(*stated,), **stated)
    try:
        codec.decode(codec.encode(request), Request)
    except (TypeError, ValueError) as error:
        raise UsageError(f"an argument has the wrong type: {error}.") from None
    return request
