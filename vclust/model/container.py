"""What an image says about how its commands run. Revisions and checkpoints store it."""

from msgspec import Struct

ROOT_SIZE = 256 << 30  # of every container's disk, so that one warm image serves them all


class Healthcheck(Struct, frozen=True):
    """A test of whether a service works. Times are seconds, and 0 or empty means "not said"."""

    test: tuple[str, ...] = ()  # ("CMD", PROGRAM, ...), ("CMD-SHELL", LINE) or ("NONE",)
    interval: float = 0
    timeout: float = 0
    retries: int = 0
    start_period: float = 0
    start_interval: float = 0


class ContainerConfig(Struct, frozen=True):
    env: tuple[str, ...] = ()  # each NAME=VALUE
    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()
    workdir: str = ""
    user: str = ""  # USER or USER:GROUP, each a name or a number
    architecture: str = "amd64"
    env_scripts: str = ""  # a directory of shell scripts that set more variables, as in a SIF
    stop_signal: str = ""  # a name or a number
    healthcheck: Healthcheck = Healthcheck()
    volumes: tuple[str, ...] = ()  # paths that keep the image's content under a mount above them
    shell: tuple[str, ...] = ()  # for a command that is one line; empty: /bin/sh -c
    exposed: tuple[str, ...] = ()  # ports, such as 80/tcp
    labels: tuple[tuple[str, str], ...] = ()
    on_build: tuple[str, ...] = ()  # instructions for a build that starts from it
