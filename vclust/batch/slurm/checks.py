"""Checks Slurm, its settings and the plugin for `doctor`, and runs a command on every node."""

import ctypes
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from ...config.settings import Settings
from ...model.errors import UsageError, VclustError
from ...model.findings import FAILURE, OK, WARNING, Finding, examine
from ...model.request import Request
from ...model.scheduler_options import Option
from ..manager import Visit
from ..scheduled.placement import memory_for
from .commands import Slurm, call, said
from .configuration import ask_configuration
from .host_lists import parse_hosts
from .plugin import PLUGIN, find_slurm
from .request.arguments import Arguments

_OLDEST = 22, 5  # whose `srun --overlap` shares memory and GPUs too
_FEWEST_PORTS = 16  # two jobs on a host take up to four each, and their sruns as many
_AT_ONCE = 16
_TURN_SECONDS = 15
_REBUILD = "As root, run `vclust admin init` on this host, and restart every slurmd."


def check(settings: Settings) -> Iterator[Finding]:
    yield from examine(
        "slurm", _controller, "Start slurmctld and munged, and let this host reach them."
    )
    if settings.batch.spank_plugin:
        yield from examine("plugin", _plugin, _REBUILD)


def check_site(settings: Settings, options: Sequence[str]) -> Iterator[Finding]:
    yield from examine("site", partial(_site, settings), "Start slurmctld and munged.")
    fix = "Pass what the site asks for, such as --account, or put it in `batch-args` of batch.yaml."
    yield from examine("request", partial(_request, settings, options), fix)


def _site(settings: Settings) -> list[Finding] | str:
    slurm, found = ask_configuration(), []
    if (release := _release()) != "unknown" and tuple(map(int, release.split("."))) < _OLDEST:
        detail = f"in Slurm {release}, a cluster keeps a job's other steps from starting"
        found.append(Finding("site", WARNING, detail, "Upgrade to Slurm 22.05 or later."))
    if slurm.limits_address_space:
        detail = (
            "VSizeFactor limits a job's address space, and QEMU and etcd map more than they use"
        )
        fix = "Set VSizeFactor=0 in slurm.conf, and ConstrainRAMSpace=yes in cgroup.conf."
        found.append(Finding("site", FAILURE, detail, fix))
    if slurm.kill_wait <= settings.grace_period:
        detail = f"KillWait is {slurm.kill_wait} s, so a job that Slurm ends cannot clear its nodes"
        fix = "Raise KillWait in slurm.conf, or lower `grace-period` in config.yaml."
        found.append(Finding("site", WARNING, detail, fix))
    first, last = settings.port_range or slurm.ports or (0, _FEWEST_PORTS)
    if last - first + 1 < _FEWEST_PORTS:
        detail = f"jobs have only the ports {first} to {last}, and each takes up to four on a host"
        fix = "Widen `port-range` in config.yaml, or else SrunPortRange in slurm.conf."
        found.append(Finding("site", WARNING, detail, fix))
    return found or "no setting of Slurm's is known to be in the way"


def _request(settings: Settings, options: Sequence[str]) -> Iterator[Finding]:
    request = Request("tiny", scheduler_args=tuple(options))
    arguments = Arguments("salloc", request, settings.batch.batch_args)
    size = f"{memory_for(request, 1)}M"
    if not arguments.try_out([Option("mem", size)]):
        raise UsageError(f"Slurm would refuse one VM, of {size}{said(arguments.last_refusal)}")
    yield Finding("request", OK, "Slurm would take a job of one VM")


def _release() -> str:
    found = re.search(r"\d+\.\d+", call(["srun", "--version"])[1])
    return found[0] if found else "unknown"


def _controller() -> str:
    Slurm().ask("scontrol ping")
    return f"Slurm {_release()}; its controller answers"


def _plugin() -> str:
    built, release = _built_for(), _release()
    if built != release:
        raise UsageError(f"{PLUGIN} was built for Slurm {built}, and this host has {release}")
    if "--vm=" not in call(["srun", "--help"])[1]:
        raise UsageError(f"srun has not loaded {PLUGIN}, which {find_slurm().plugstack} must name")
    return f"loaded, and built for Slurm {built}"


def _built_for() -> str:
    """The plugin's Slurm release. ctypes alone would insist on symbols that only Slurm has."""
    libc = ctypes.CDLL(None)
    libc.dlopen.restype, libc.dlerror.restype = ctypes.c_void_p, ctypes.c_char_p
    if not (handle := libc.dlopen(bytes(PLUGIN), os.RTLD_LAZY)):
        raise UsageError(os.fsdecode(libc.dlerror()))
    try:
        number = ctypes.c_uint.in_dll(ctypes.CDLL(str(PLUGIN), handle=handle), "plugin_version")
    except ValueError:
        raise UsageError(f"{PLUGIN} is not a plugin of Slurm's") from None
    return f"{number.value >> 16}.{number.value >> 8 & 0xFF:02}"


def visit(argv: Sequence[str], hosts: str | None, options: Sequence[str]) -> dict[str, Visit]:
    """Run a command on each node, as a job of its own, so that no node holds up another."""
    nodes = _private_nodes() if ask_configuration().hides_nodes else _nodes()
    try:
        wanted = list(nodes) if hosts is None else list(dict.fromkeys(parse_hosts(hosts)))
    except VclustError as error:
        raise UsageError(str(error)) from None
    if unknown := [node for node in wanted if node not in nodes]:
        raise UsageError(f"Slurm has no node {unknown[0]}.", "See: sinfo --Node")
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        run = partial(_run, argv, options)
        return dict(zip(wanted, pool.map(lambda it: run(it, *nodes[it]), wanted), strict=True))


def _nodes() -> dict[str, tuple[str, str]]:
    """Each node's partition, by preference the default one, and its state."""
    nodes: dict[str, tuple[str, str]] = {}
    for row in Slurm().ask("sinfo --noheader --Node --format=%N|%P|%T").splitlines():
        node, partition, state = row.split("|")
        if node not in nodes or partition.endswith("*"):
            nodes[node] = partition.rstrip("*"), state
    return nodes


def _private_nodes() -> dict[str, tuple[str, str]]:
    """The same where sinfo shows users nothing, and so without states."""
    nodes: dict[str, tuple[str, str]] = {}
    text = Slurm().ask("scontrol --oneliner show partition")
    for name, is_default, hosts in re.findall(
        r"^PartitionName=(\S+) .* Default=(\w+) .* Nodes=([^\s(]+)", text, re.M
    ):
        for node in parse_hosts(hosts):
            if node not in nodes or is_default == "YES":
                nodes[node] = name, ""
    return nodes


def _run(
    argv: Sequence[str], options: Sequence[str], node: str, partition: str, state: str
) -> Visit:
    if re.search(r"down|drain|fail|inval|unk|[*~]", state):
        return Visit("", f"Slurm has it as {state}", "See `sinfo -R`, and check it once it is up.")
    own = ["-N1", "-n1", "-t2", "-J", "vclust-doctor", "--chdir=/", f"--immediate={_TURN_SECONDS}"]
    # Without the variables of a job that this may run in, srun asks for one of its own.
    env = {k: v for k, v in os.environ.items() if not re.match("SLURM_(?!CONF)|SRUN_", k)}
    _, output, errors = call(["srun", *own, "-p", partition, *options, "-w", node, *argv], env)
    if "Unable to allocate resources" in errors:
        fix = "Try again when it is free, or pass Slurm's options, such as --account."
        return Visit("", f"it was not checked{said(errors)}", fix)
    return Visit(output, f"vclust does not run there{said(errors)}")
