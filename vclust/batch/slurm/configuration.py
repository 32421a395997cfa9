"""What vclust needs to know of a Slurm cluster's settings."""

import os
import re
import time
from collections.abc import Mapping

from msgspec import Struct

from ...config.settings import Settings
from ...model.errors import Unreachable, VclustError
from ...model.units import PortRange
from ...system.debug_log import ignored
from ...system.files import digest
from ...system.records import read_record, write_record
from .commands import Slurm

_CACHE_SECONDS = 3600
_SRUN_START_SECONDS = 600  # for which srun waits until its tasks have started


class Configuration(Struct, frozen=True):
    cluster: str
    controller: str  # tells apart two clusters that have one name
    counts_memory: bool
    memory_per_cpu: int  # the most MiB, or 0
    hides_jobs: bool  # of other users
    hides_nodes: bool
    ports: PortRange | None  # srun's, which a firewall leaves open
    kill_wait: int  # seconds from TERM to KILL
    prolog_seconds: int  # for which a host's prologs may hold a step back
    limits_address_space: bool
    preempts_by_signal: bool  # with that of the job's --signal, if it has one, in place of TERM
    appends_output: bool = False  # by default
    remembers_grace: bool = False  # it takes a job's next exit for a preemption, requeues aside

    @classmethod
    def from_values(cls, values: Mapping[str, str]) -> "Configuration":
        def numbers(name: str) -> list[int]:
            return [int(number) for number in re.findall("[0-9]+", values.get(name, ""))] or [0]

        has_prolog = any(values.get(it, "(null)") != "(null)" for it in ("Prolog", "TaskProlog"))
        longest = max(_SRUN_START_SECONDS, numbers("BatchStartTimeout")[0])
        ports, private = numbers("SrunPortRange"), values.get("PrivateData", "")
        return cls(
            cluster=values.get("ClusterName", "slurm"),
            controller=f"{values.get('SlurmctldHost')}:{values.get('SlurmctldPort')}",
            counts_memory="MEMORY" in values.get("SelectTypeParameters", "").upper(),
            memory_per_cpu=numbers("MaxMemPerCPU")[0],
            hides_jobs="jobs" in private,
            hides_nodes="nodes" in private,
            ports=(ports[0], ports[-1]) if ports[0] else None,
            kill_wait=numbers("KillWait")[0],
            prolog_seconds=longest if has_prolog else 0,
            preempts_by_signal="send_user_signal" in " ".join(values.values()),
            appends_output=values.get("JobFileAppend", "").lower() in ("1", "yes"),
            limits_address_space=bool(numbers("VSizeFactor")[0]),
            remembers_grace=numbers("SLURM_VERSION")[:2] >= [24, 5],
        )


class _Cached(Struct):
    time: float
    values: Configuration


def ask_configuration(cluster: str | None = None) -> Configuration:
    try:
        text = Slurm(cluster).ask("scontrol show config")
    except Unreachable as error:
        hint = "To run on this host instead, give --backend local, or put `type: local` in "
        raise Unreachable(error.message, hint + "~/.config/vclust/batch.yaml") from None
    # Of a list, as in `Prolog[0]`, the first counts.
    return Configuration.from_values(dict(re.findall(r"^(\w+)(?:\[0\])? *= (.*)$", text, re.M)))


def configuration(settings: Settings, cluster: str | None = None) -> Configuration:
    """Slurm's settings, asked for once an hour on each host. Old ones serve while it is away."""
    source = [cluster, *map(os.environ.get, ("SLURM_CONF", "SLURM_CONF_SERVER"))]
    cache = settings.local("probes") / f"slurm-{digest(source)}.json"
    known = read_record(cache, _Cached)
    if not known or abs(time.time() - known.time) > _CACHE_SECONDS:
        try:
            known = _Cached(time.time(), ask_configuration(cluster))
            with ignored(VclustError):
                write_record(cache, known, durable=False)
        except Unreachable:
            if not known:
                raise
    return known.values
