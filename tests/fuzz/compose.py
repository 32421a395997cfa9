"""A Compose project of several files, through to the names, addresses and start of its VMs.

The input begins with compose.yaml. A line such as `=== .env` begins each further file.
"""

import os
import re
import tempfile
from contextlib import chdir, suppress
from functools import cache
from pathlib import Path
from textwrap import dedent
from unittest.mock import patch

import yaml
from msgspec import json as typed_json

from tests.unit.compose import samples
from vclust.compose import env_file
from vclust.compose.project import load
from vclust.model.definition import BUILT_IN
from vclust.model.errors import UsageError
from vclust.model.request import Request, is_reserved
from vclust.model.stack import volumes
from vclust.model.stack.hosts import HostsFiles
from vclust.model.stack.project import Project
from vclust.model.stack.startup import Phase, Startup
from vclust.model.stack.wiring import roster_for

from . import mutations

_FILE = re.compile(rb"(?m)^=== ((?:[a-z]{1,9}/)?\.?[a-z][a-z.-]{0,29})\n")
_SHARING = """
services:
  a: {image: $A, volumes: ["v:/v"], scale: 2, networks: [n], env_file: .env}
  b: {extends: a, volumes_from: ["a:ro"], depends_on: {a: {condition: service_healthy}}}
  c: {image: x, networks: {n: {ipv4_address: 172.20.0.3}, m: }, container_name: one, hostname: h}
  last: {image: x, links: [b], networks: {n: {ipv4_address: 172.20.0.2}}, profiles: [""]}
volumes: {v: {external: {name: old}}}
networks:
  n: {name: n, ipam: {config: [{subnet: 172.20.0.0/28}]}}
  m: {name: m, ipam: {config: [{subnet: 172.20.0.16/30}]}}
"""
_RARE_KEYS = """
services:
  a:
    x-vclust: {template: tiny}
    command: a $$(b c) `d e` "f\\"" 2>g
    healthcheck: {test: [CMD-SHELL, a, b]}
    environment: {A: -0, B: 1e21, C: .5_0, D: 0x1f}
    security_opt: ["seccomp:unconfined", no-new-privileges]
    cap_drop: [ALL]
    stop_signal: RTMIN+3
    scale: 1
    cpus: "2"
    deploy: {replicas: 1, resources: {limits: {cpus: 2}}}
"""
_VARIABLES = "export A='a' # b\nB=\"${A:-c}\\n\"\nGIVEN\nCOMPOSE_FILE=compose.yaml\n"
_NEEDED = ("services", "image", "build", "networks", "volumes", "secrets", "configs")
_ODD_VALUES = r"""[
    null, "", [], {}, [null], [[]], {a: }, {a: {b: c}}, 0, -1, 1e99, 65000, .5, 010, true, ., .., /,
    "\0", "\e[2J", "a\nb", "$", "${", "${U?}", "${U:+$A}", $U, host, vm1, a, web, default, "::1",
    !reset null, !reset [], !override {}, !override [], !override a, compose.yaml, 1-99,
]"""


def run(data):
    with tempfile.TemporaryDirectory(prefix="vclust-fuzz-") as top:
        (directory := Path(top, "shop")).mkdir()
        for name, content in {b"token": b"", **_files(data)}.items():
            with suppress(FileExistsError, IsADirectoryError):
                (path := directory / name.decode()).parent.mkdir(exist_ok=True)
                path.write_bytes(content)
        options = {"environment": {"GIVEN": "x", "HOME": top}, "notice": lambda _: None}
        options["exit_code_from"] = "last" if b"last: {image: x, links" in data else ""
        try:
            with chdir(directory), _reading_only(top):
                project = load(["."], **options)
        except UsageError:
            return False
    _check(project)
    return True


def _files(data):
    first, *rest = _FILE.split(data)
    return {b"compose.yaml": first, **dict(zip(rest[::2], rest[1::2], strict=True))}


def _joined(files):
    return b"".join(b"=== %s\n%s\n" % (name, it.rstrip(b"\n")) for name, it in files.items())


def _reading_only(top):
    """A project may name any file, and those of this machine are not the fuzzer's to read."""
    read_file = env_file.read_file

    def read_own(path, name, limit):
        if not Path(os.path.abspath(path)).is_relative_to(top):
            raise UsageError("it is not the project's.")
        return read_file(path, name, limit)

    return patch.object(env_file, "read_file", read_own)


def _check(project):
    assert typed_json.decode(typed_json.encode(project), type=Project) == project
    for service in project.services:
        for mount in service.mounts:
            assert mount.target == os.path.abspath(mount.target)
            assert mount.target == "/run" or not is_reserved(mount.target)
            assert ".." not in getattr(mount, "subpath", "").split("/")
        for name, value in service.environment:
            assert name and "=" not in name and "\0" not in name + value
    if sum(it.replicas for it in project.services) <= 100:
        volumes.owners(project)
        _check_addresses(project)
        _check_start(project)


def _check_addresses(project):
    catalogue = tuple(BUILT_IN["tiny"]._replace(name=it.name) for it in project.services)
    definition = ",".join(f"{it.name}:{it.replicas}" for it in project.services)
    roster = roster_for(Request(definition, catalogue=catalogue, stack=project))
    addresses = [link.address for member in roster.members for link in member.links]
    assert len(addresses) == len(set(addresses))
    for rank, service in volumes.ranks_of(project):
        for line in HostsFiles(roster).text(rank, service).splitlines():
            assert re.fullmatch(r"[0-9A-Fa-f.:]+( [\w.-]+)+", line), line


def _check_start(project):
    """If each service does what the others wait for, all get to start."""
    startup = Startup(project)
    waiting = [rank for rank, it in startup.services.items() if not it.depends_on]
    for rank in waiting:
        waiting += startup.change(rank, Phase.UP)
    needs = [need.condition for it in project.services for need in it.depends_on]
    assert startup.is_ready or "service_completed_successfully" in needs
    assert sorted(rank for group in startup.stop_order() for rank in group) == [*startup.services]


def seeds():
    projects = [samples.KEYS, samples.OVERRIDES, samples.EXTENDS, samples.SETTINGS]
    projects += [{"compose.yaml": _SHARING, ".env": _VARIABLES}]
    projects += [{"compose.yaml": _RARE_KEYS}]
    projects += [{"compose.yaml": "services: {a: {image: a}}", "compose.override.yaml": "{}"}]
    return [
        _joined(
            {
                name.replace("docker-compose.yml", "compose.yaml").encode(): dedent(text).encode()
                for name, text in it.items()
            }
        )
        for it in projects
    ]


def mutate(data, dice):
    """Mostly, give a key of one file another value, or add a key that some sample has."""
    files = _files(data)
    name = dice.choice([*files])
    try:
        documents = [*yaml.compose_all(files[name], yaml.CSafeLoader)]
        mappings = [it for it in _walk(documents) if isinstance(it, yaml.MappingNode)]
    except yaml.YAMLError:
        mappings = []
    if not mappings or dice.random() < 0.2:
        files[name] = mutations.text(files[name], dice, _donors()[0])
    else:
        _change(dice.choice(mappings), dice.choice(_walk(documents)), dice)
        files[name] = yaml.serialize_all(documents, Dumper=yaml.CSafeDumper, encoding="utf-8")
    return _joined(files)


def _change(mapping, other, dice):
    _, mappings, odd_values = _donors()
    pairs = mapping.value
    keys = {str(key.value) for key, _ in pairs}
    alike = [it for it in mappings if keys & {key.value for key, _ in it.value}]
    if not pairs or dice.random() < 0.3:
        key, value = dice.choice(dice.choice(alike or mappings).value)
        pairs[:] = [*(pair for pair in pairs if pair[0].value != key.value), (key, value)]
        return
    if dice.random() < 0.15:  # a short input is quick
        pairs[:] = [it for it in pairs if it[0].value in _NEEDED or dice.random() < 0.3]
        return
    key, value = pairs.pop(dice.randrange(len(pairs)))
    new = dice.choice((other, dice.choice(odd_values), dice.choice(odd_values)))
    if isinstance(value, yaml.SequenceNode) and value.value and dice.random() < 0.7:
        at = dice.randrange(len(value.value))
        value.value[at] = _misspelt(value.value[at], dice) or new
    elif dice.random() < 0.15:
        value.tag = dice.choice(("!reset", "!override"))
    elif dice.random() < 0.15:
        return
    else:
        value = _misspelt(value, dice) or new
    pairs.append((key, value))


def _misspelt(node, dice):
    if not isinstance(node, yaml.ScalarNode) or dice.random() < 0.5:
        return None
    text = mutations.text(node.value.encode(), dice, _donors()[0]).decode(errors="replace")
    return yaml.ScalarNode(
        yaml.resolver.Resolver().resolve(yaml.ScalarNode, text, (True, False)), text
    )


def _walk(nodes):
    """Each node once, however its anchors refer to it."""
    found, seen = [*nodes], set(nodes)
    for node in found:
        if isinstance(node, yaml.CollectionNode):
            children = (it[1] if isinstance(it, tuple) else it for it in node.value)
            found += (new := [it for it in children if it not in seen])
            seen.update(new)
    return found


@cache
def _donors():
    """The samples, their mappings, and values that few keys expect."""
    texts = [it for seed in seeds() for name, it in _files(seed).items() if name.endswith(b"yaml")]
    nodes = _walk([it for text in texts for it in yaml.compose_all(text, yaml.CSafeLoader)])
    mappings = [it for it in nodes if isinstance(it, yaml.MappingNode) and it.value]
    return seeds(), mappings, yaml.compose(_ODD_VALUES, yaml.CSafeLoader).value
