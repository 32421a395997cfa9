"""What the host asks of a build's VM. Each order travels as JSON, and has a command of its own."""

from typing import NamedTuple

COMMAND = "vclust:build"
SCRATCH = "/scratch"  # a disk for the trees that steps mount


class Selection(NamedTuple):
    """Which files to take from a tree."""

    patterns: tuple[str, ...]
    is_deep: bool = False  # `**` matches any number of directories
    keeps_links: bool = True  # the hard ones


class Placement(NamedTuple):
    """Where files go, and what they become."""

    target: str  # with a slash at its end, a directory
    owner: str = ""  # USER[:GROUP]
    mode: str = ""  # as for chmod
    keeps_parents: bool = False


class StepMount(NamedTuple):
    kind: str  # bind, cache or tmpfs
    target: str
    source: str = ""  # its name in SCRATCH
    is_read_only: bool = False
    mode: int = 0o755  # this and the owner are those of a new cache
    uid: int = 0
    gid: int = 0
    size: int = 0  # of a tmpfs, in bytes


class Process(NamedTuple):
    argv: tuple[str, ...]
    env: tuple[str, ...] = ()  # each NAME=VALUE
    workdir: str = "/"
    user: str = ""
    script: str = ""  # the content of the program, which is then made for this step alone
    has_network: bool = True
