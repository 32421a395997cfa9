"""What Compose files say, once they are merged and checked. Jobs and checkpoints store it.

Paths of the host are absolute. A `place` is the FILE:LINE that a later refusal names.
"""

from typing import Literal

from msgspec import Struct

from ..container import Healthcheck

MAX_NETWORKS = 32  # of a cluster
MAX_CARDS = 8  # the networks of one VM
MAX_VOLUMES = 8  # the named ones of one service
MAX_COPIED = 1 << 20  # the bytes of a secret, a config, or another file that is copied into a VM
Condition = Literal["service_started", "service_healthy", "service_completed_successfully"]
PullPolicy = Literal["", "missing", "always", "never", "build"]


class Build(Struct, frozen=True):
    """How to make an image of a Dockerfile."""

    context: str
    dockerfile: str = ""  # its path; empty: the context's own
    inline: str = ""  # its text, in place of a file
    target: str = ""
    args: tuple[tuple[str, str], ...] = ()
    no_cache: bool = False
    pull: bool = False
    place: str = ""


class Port(Struct, frozen=True):
    """A port of a VM's that `forward` brings to the user's host."""

    target: int
    published: int = 0  # 0: any
    protocol: Literal["tcp", "udp"] = "tcp"
    host_ip: str = ""


class Bind(Struct, frozen=True, tag="bind"):
    """A directory or a single file of the host's."""

    source: str
    target: str
    read_only: bool = False
    may_create: bool = False  # a directory, if nothing is there
    place: str = ""
    way: Literal["", "share", "copy", "link"] = ""  # once its source has been looked at


class VolumeMount(Struct, frozen=True, tag="volume"):
    volume: str  # its full name, as in shop_data; empty for one that goes with the job
    target: str
    read_only: bool = False
    copies: bool = True  # what the image has there, into an empty volume
    subpath: str = ""
    is_external: bool = False  # it must exist already
    place: str = ""


class Tmpfs(Struct, frozen=True, tag="tmpfs"):
    target: str
    options: tuple[str, ...] = ()  # as for mount, such as size=64m


class GivenFile(Struct, frozen=True, tag="file"):
    """A secret or a config: a small read-only file."""

    source: str  # empty if it has `content`
    target: str
    content: str = ""
    uid: int = 0
    gid: int = 0
    mode: int = 0o444
    place: str = ""


AnyMount = Bind | VolumeMount | Tmpfs | GivenFile


class Network(Struct, frozen=True):
    name: str
    is_internal: bool = False  # it gives no way out of the cluster
    subnet: str = ""  # IPv4, as in 172.20.0.0/24; empty: vclust's choice
    place: str = ""


class Attachment(Struct, frozen=True):
    network: str
    aliases: tuple[str, ...] = ()
    address: str = ""  # a fixed one, within the network's `subnet`


class Dependency(Struct, frozen=True):
    service: str
    condition: Condition = "service_started"
    is_required: bool = True
    place: str = ""


class Restart(Struct, frozen=True):
    when: Literal["no", "always", "on-failure"] = "no"
    most: int = 0  # 0: without end
    delay: float = 0  # seconds; 0: one that grows


class StackService(Struct, frozen=True):
    """One service. None and empty values leave the matter to its image."""

    name: str
    place: str = ""
    image: str = ""  # as the file has it
    image_place: str = ""
    pull_policy: PullPolicy = ""
    build: Build | None = None
    template: str = ""  # from x-vclust, in place of an image
    replicas: int = 1
    cpus: int = 0  # its limit, rounded up
    memory: int = 0  # its limit, in MiB
    entrypoint: tuple[str, ...] | None = None
    command: tuple[str, ...] | None = None
    environment: tuple[tuple[str, str], ...] = ()
    working_dir: str = ""
    user: str = ""
    groups: tuple[str, ...] = ()  # from group_add
    has_terminal: bool = False
    has_input: bool = False
    hostname: str = ""
    domainname: str = ""
    container_name: str = ""
    depends_on: tuple[Dependency, ...] = ()
    healthcheck: Healthcheck = Healthcheck()
    restart: Restart = Restart()
    stop_signal: int = 0
    stop_grace: float = 10
    mounts: tuple[AnyMount, ...] = ()  # from volumes, tmpfs, shm_size, secrets and configs
    read_only: bool = False  # its root
    networks: tuple[Attachment, ...] = ()  # empty: it is on none
    links: tuple[tuple[str, str], ...] = ()  # a service, and the name that it has for this one
    extra_hosts: tuple[tuple[str, str], ...] = ()  # a name and an address
    dns: tuple[str, ...] = ()
    dns_search: tuple[str, ...] = ()
    dns_options: tuple[str, ...] = ()
    ports: tuple[Port, ...] = ()
    sysctls: tuple[tuple[str, str], ...] = ()
    ulimits: tuple[tuple[str, int, int], ...] = ()  # as in nofile, soft, hard; -1: no limit

    @property
    def needs_furnishing(self) -> bool:
        """Whether its VM may need more than its names and addresses."""
        resolver = self.dns or self.dns_search or self.dns_options
        return bool(self.mounts or self.sysctls or self.working_dir or self.read_only or resolver)


class Project(Struct, frozen=True):
    name: str
    services: tuple[StackService, ...]  # those that are to run, in the order of the files
    networks: tuple[Network, ...]  # those that they are on
    exit_code_from: str = ""  # the service whose end is the job's
