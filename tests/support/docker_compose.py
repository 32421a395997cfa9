"""The real `docker-compose config`, which needs no engine, as a check on vclust's reading."""

import json
import math
import os
import re
import signal
import subprocess

from msgspec import to_builtins

from vclust.compose.project import load
from vclust.model.container import Healthcheck
from vclust.model.stack import project as model

from . import conda

_SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 1e-3, "\xb5s": 1e-6, "ns": 1e-9}
_AS_THEY_ARE = {"image", "working_dir", "user", "hostname", "domainname", "container_name"}
_AS_THEY_ARE |= {"read_only", "command", "entrypoint", "dns", "dns_search"}
_RENAMED = {"tty": "has_terminal", "stdin_open": "has_input", "dns_opt": "dns_options"}
_RENAMED |= {"group_add": "groups"} | {key: key for key in _AS_THEY_ARE}
_UNORDERED = ("environment", "args", "mounts", "depends_on", "networks", "extra_hosts", "ports")
_UNORDERED += ("sysctls", "ulimits")


class Refused(Exception):
    """docker-compose does not take the files."""


def obtain():
    return conda.install("docker-compose", "=5.5")


def config(directory, files=(), environment=None, options=()):
    """What docker-compose prints, with the dollars that it doubles made single again."""
    argv = [obtain(), *(word for file in files for word in ("-f", file)), *options]
    argv += ["config", "--format", "json"]
    run = subprocess.run(argv, cwd=directory, env=environment or {}, capture_output=True)
    if run.returncode:
        raise Refused(run.stderr.decode(errors="replace").strip())
    return json.loads(run.stdout.replace(b"$$", b"$"))


def differences(directory, files=(), environment=None, profiles=(), env_files=()):
    """Read files in both ways, and give a line for each value in which the readings differ."""
    environment = {"HOME": "/nonexistent"} | (environment or {})
    ours = load(
        [os.path.join(directory, file) for file in files or ["."]],
        profiles=profiles,
        env_files=[os.path.join(directory, file) for file in env_files],
        environment=environment,
        notice=lambda _: None,
    )
    options = [f"--profile={name}" for name in profiles] + [f"--env-file={f}" for f in env_files]
    theirs = _project(config(directory, files, environment, options), environment)
    one, other = (dict(_facts(it)) for it in (ours, theirs))
    return [
        f"{key}: vclust has {one.get(key)!r}, and docker-compose {other.get(key)!r}"
        for key in sorted(one.keys() | other.keys())
        if one.get(key) != other.get(key)
    ]


def _facts(project):
    yield "name", project.name
    for kind in ("services", "networks"):
        for item in to_builtins(getattr(project, kind)):
            for key, value in _bare(item).items():
                yield f"{kind}.{item['name']}.{key}", value


def _bare(value, key=""):
    """A value without what docker-compose does not print: lines, and the order of mappings."""
    if isinstance(value, dict):
        return {k: _bare(v, k) for k, v in value.items() if not k.endswith("place")}
    if isinstance(value, list | tuple):
        items = [_bare(item) for item in value]
        return sorted(items, key=repr) if key in _UNORDERED else items
    return round(value, 9) if isinstance(value, float) else value


def _project(whole, environment):
    running = {name: it for name, it in whole["services"].items() if _replicas(it)}
    services = [_service(name, it, whole, running, environment) for name, it in running.items()]
    networks = []
    for name in {card.network for service in services for card in service.networks}:
        network = whole.get("networks", {}).get(name, {})
        pool = network.get("ipam", {}).get("config", [{}])[0]
        networks.append(model.Network(name, network.get("internal", False), pool.get("subnet", "")))
    return model.Project(whole["name"], services, networks)


def _replicas(service):
    return service.get("scale", service.get("deploy", {}).get("replicas", 1))


def _seconds(text):
    return sum(float(n) * _SECONDS[unit] for n, unit in re.findall(r"([0-9.]+)([^0-9.]+)", text))


def _set(mapping):
    return [(key, value) for key, value in mapping.items() if value is not None]


def _service(name, it, whole, running, environment):
    resources = it.get("deploy", {}).get("resources", {})
    limits, reserved = resources.get("limits", {}), resources.get("reservations", {})
    memory = it.get("mem_limit") or limits.get("memory")
    memory = memory or it.get("mem_reservation") or reserved.get("memory", 0)
    cards = {"bridge": None} if it.get("network_mode") == "bridge" else it.get("networks", {})
    stop = it.get("stop_signal", "0")
    return model.StackService(
        name,
        **{_RENAMED[key]: value for key, value in it.items() if key in _RENAMED},
        pull_policy=it.get("pull_policy", "").replace("if_not_present", "missing"),
        build=_build(it["build"]) if "build" in it else None,
        replicas=_replicas(it),
        cpus=math.ceil(it.get("cpus") or limits.get("cpus") or reserved.get("cpus", 0)),
        memory=math.ceil(int(memory) / 2**20),
        environment=_set(it.get("environment", {})),
        depends_on=[
            model.Dependency(other, how["condition"], how["required"])
            for other, how in it.get("depends_on", {}).items()
            if other in running
        ],
        healthcheck=_healthcheck(it.get("healthcheck", {})),
        restart=_restart(it),
        stop_signal=int(
            stop if stop.isdigit() else signal.Signals["SIG" + stop.replace("SIG", "")]
        ),
        stop_grace=_seconds(it.get("stop_grace_period", "10s")),
        mounts=list(_mounts(it, whole, environment)),
        networks=[
            model.Attachment(key, (v or {}).get("aliases", ()), (v or {}).get("ipv4_address", ""))
            for key, v in cards.items()
        ],
        links=[(link.split(":")[0], link.split(":")[-1]) for link in it.get("links", ())],
        extra_hosts=[entry.split("=") for entry in it.get("extra_hosts", ())],
        ports=[
            model.Port(
                port["target"],
                int(port.get("published", "0").split("-")[0]),
                port["protocol"],
                port.get("host_ip", ""),
            )
            for port in it.get("ports", ())
        ],
        sysctls=_set(it.get("sysctls", {})),
        ulimits=[
            (key, v, v) if isinstance(v, int) else (key, v.get("soft", 0), v.get("hard", 0))
            for key, v in it.get("ulimits", {}).items()
        ],
    )


def _build(it):
    file = it.get("dockerfile", "Dockerfile")
    return model.Build(
        it["context"],
        "" if file == "Dockerfile" else os.path.normpath(os.path.join(it["context"], file)),
        it.get("dockerfile_inline", ""),
        it.get("target", ""),
        _set(it.get("args", {})),
        it.get("no_cache", False),
        it.get("pull", False),
    )


def _healthcheck(it):
    if it.get("disable"):
        return Healthcheck(("NONE",))
    return Healthcheck(**{k: _seconds(v) if isinstance(v, str) else v for k, v in it.items()})


def _restart(service):
    if (policy := service.get("deploy", {}).get("restart_policy")) is not None:
        when = policy.get("condition", "any").replace("any", "always").replace("none", "no")
        return model.Restart(when, policy.get("max_attempts", 0), _seconds(policy.get("delay", "")))
    when, _, most = service.get("restart", "no").partition(":")
    return model.Restart(when.replace("unless-stopped", "always"), int(most or 0))


def _mounts(service, whole, environment):
    for it in service.get("volumes", ()):
        yield _mount(it, whole)
    for it in service.get("tmpfs", ()):
        path, _, options = it.partition(":")
        yield model.Tmpfs(path, options.split(",") if options else ())
    if "shm_size" in service:
        yield model.Tmpfs("/dev/shm", [f"size={service['shm_size']}"])
    for section, directory in (("secrets", "/run/secrets"), ("configs", "/")):
        for it in service.get(section, ()):
            given = whole[section][it["source"]]
            yield model.GivenFile(
                given.get("file", ""),
                os.path.join(directory, it.get("target", it["source"])),
                given.get("content") or environment.get(given.get("environment"), ""),
                int(it.get("uid", 0)),
                int(it.get("gid", 0)),
                int(it.get("mode", "444"), 8),
            )


def _mount(it, whole):
    target, read_only, options = it["target"], it.get("read_only", False), it.get(it["type"])
    if it["type"] == "bind":
        may_create = options is not None and options.get("create_host_path", True)
        return model.Bind(os.path.normpath(it["source"]), target, read_only, may_create)
    options = options or {}
    if it["type"] == "tmpfs":
        words = [f"size={options['size']}"] if "size" in options else []
        words += [f"mode={options['mode']:o}"] if "mode" in options else []
        return model.Tmpfs(target, [*words, "ro"] if read_only else words)
    volume = whole["volumes"][it["source"]] if "source" in it else {}
    return model.VolumeMount(
        volume.get("name", ""),
        target,
        read_only,
        not options.get("nocopy"),
        options.get("subpath", ""),
        volume.get("external", False),
    )
