"""What an image says about how its commands run. Revisions and checkpoints store it."""

from msgspec import Struct

ROOT_SIZE = 256 << 30  # of every container's disk, so that one warm image serves them all


class ContainerConfig(Struct, frozen=True):
    env: tuple[str, ...] = ()  # each NAME=VALUE
    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()
    workdir: str = ""
    user: str = ""  # USER or USER:GROUP, each a name or a number
    architecture: str = "amd64"
    env_scripts: str = ""  # a directory of shell scripts that set more variables, as in a SIF
