"""What cannot be honoured is refused by name, with its file and line."""

import os
import re
import socket
from pathlib import Path

import pytest

from vclust.compose.syntax import service
from vclust.model.errors import UsageError

NINE = [f"n{number}" for number in range(9)]


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ("enviroment: {}", "enviroment: there is no such key. Did you mean 'environment'?"),
        ("healthcheck: {intervall: 1s}", "healthcheck.intervall: there is no such key"),
        ("volumes: [{type: bind, source: ., target: /a, readonly: true}]", "mean 'read_only'?"),
        ("x-vclust: {templat: a}", "Did you mean 'template'?"),
        ("x-vclust: {x-size: 1}", "x-size: there is no such key"),
        ("x-vclust: {template: a}", "takes the place of `image`"),
        ("deploy: {x-vclust: {template: a}}", "belongs directly in a service"),
        ("network_mode: host", "network_mode: 'host' cannot be honoured"),
        ("network_mode: service:db", "cannot be honoured"),
        ("platform: linux/arm64", "VMs run linux/amd64"),
        ("runtime: nvidia", "runtime: 'nvidia' cannot be honoured"),
        ("ipc: host", "shm_size"),
        ("logging: {driver: syslog}", "logging.driver"),
        ("privileged: maybe", "neither true nor false"),
        ("cap_add: NET_ADMIN", "it takes a list"),
        ("expose: ['80:80']", "is not a port"),
        ("build: https://example.test/a.git", "a URL cannot be honoured"),
        ("build: {secrets: [a]}", "build.secrets"),
        ("build: {dockerfile: a, dockerfile_inline: b}", "cannot stand beside"),
        ("pull_policy: daily", "cannot be honoured"),
        ("pull_policy: build", "has no `build`"),
        ("deploy: {resources: {reservations: {devices: [{count: 1}]}}}", "no device"),
        ("deploy: {mode: global}", "deploy.mode"),
        ("command: echo 'a", "not closed"),
        ("command: [a, [b]]", "it takes one value"),
        ("command: [a, '${B:?say b}']", "B needs a value: say b."),
        ("environment: [A: b]", "with no dash"),
        ('environment: {A: "\\0"}', "holds a NUL"),
        ("env_file: none.env", "cannot read none.env"),
        ("healthcheck: {test: [curl, x]}", "write [CMD"),
        ("healthcheck: {interval: 10}", "is not a duration"),
        ("restart: sometimes", "on-failure:COUNT"),
        ("stop_signal: SIGNONE", "is not a signal"),
        ("working_dir: app", "not an absolute path"),
        ("mem_limit: lots", "is not a size"),
        ("cpus: 256", "limit of 255 CPUs"),
        ("scale: -1", "not a whole number"),
        ("ulimits: {nofiles: 1}", "Did you mean 'nofile'?"),
        ("ulimits: {nofile: {soft: 2, hard: 1}}", "above the hard one"),
        ("sysctls: [../../etc/a=1]", "write a name and a value"),
        ("ports: ['70000:80']", "is not a port"),
        ("ports: ['1-3:1-2']", "differ in length"),
        ("ports: [80/sctp]", "only TCP and UDP"),
        ("ports: ['localhost:1:1']", "not an IP address"),
        ("ports: [{published: 80}]", "it lacks `target`"),
        ("extra_hosts: ['gate:host-gateway']", "host-gateway cannot be honoured"),
        ("extra_hosts: {gate: host-gateway}", "host-gateway cannot be honoured"),
        ('hostname: "a\\nb"', "is not a host name"),
        ("networks: {default: {aliases: [vm1]}}", "stands for a rank"),
        ("networks: [back]", "`networks` has no 'back'"),
        ("networks: {default: {ipv4_address: 10.1.0.2}}", "needs a subnet"),
        ("networks: {default: {ipv6_address: '::2'}}", "IPv4 only"),
        ("depends_on: [wbe]", "Did you mean 'web'?"),
        ("depends_on: {web: {condition: healthy}}", "Did you mean 'service_healthy'?"),
        ("links: [web]", "wait for each other: web -> web"),
        ("extends: web", "extends itself"),
        ("extends: {file: none.yaml, service: a}", "cannot read none.yaml"),
        ("volumes: ['/var/run/docker.sock:/a']", "no container engine"),
        ("volumes: ['/dev/null:/a']", "devices of its own"),
        ("volumes: ['/proc:/host/proc']", "a kernel and devices of its own"),
        ("volumes: ['./a:/etc/']", "over the VM's /etc"),
        ("volumes: ['./a:/run']", "over the VM's /run"),
        ("volumes: ['./a:/b/../.vclust/c']", "over the VM's /.vclust/c"),
        ("volumes: ['./a:/a', './b:/a/']", "mounted on one target"),
        ("volumes: ['./a:b']", "not an absolute path"),
        ("volumes: ['./a:/b:or']", "the mode 'or' is unknown"),
        ("volumes: ['./a:/b:rshared']", "do not pass between"),
        ("volumes: ['src/a:/b']", "A relative path begins with ./"),
        ("volumes: [{type: bind, source: none, target: /a}]", "does not exist"),
        ("volumes: [{type: volume, target: /a, volume: {subpath: a/../..}}]", "not a path within"),
        ("volumes: [{type: volume, target: /a, tmpfs: {size: 1}}]", "does not apply"),
        ("volumes_from: ['container:a']", "no containers outside"),
        ("tmpfs: '/a:sise=1'", "not an option"),
        ("secrets: [token]", "`secrets` has no 'token'"),
        ("scale: 2\ndeploy: {replicas: 3}", "differs from deploy.replicas"),
        ("cpus: 2\ndeploy: {resources: {limits: {cpus: 3}}}", "differs from the value"),
        ("container_name: a\nscale: 2", "2 replicas cannot have one name"),
        ("network_mode: none\nnetworks: [default]", "cannot stand beside"),
        ("tmpfs: /a\nvolumes: [/a]", "is mounted at compose.yaml:5 too"),
    ],
)
def test_a_key_of_a_service(shop, keys, reason):
    with pytest.raises(UsageError, match=r"^compose\.yaml:4: services\.web\.") as error:
        shop.service(keys)
    assert reason in str(error.value)


@pytest.mark.parametrize("key", service.REFUSED)
def test_a_key_that_is_never_honoured(shop, key):
    with pytest.raises(UsageError, match=f"^compose.yaml:4: services.web.{key}: it cannot be"):
        shop.service(f"{key}: 1")


def pool(*subnets):
    return {"ipam": {"config": [{"subnet": subnet} for subnet in subnets]}}


def fixed(address, **more):
    return {"networks": {"n": {"ipv4_address": address}}, **more}


@pytest.mark.parametrize(
    ("services", "rest", "line", "reason"),
    [
        *[({name: {}}, {}, 2, "stands for a rank") for name in ("host", "vm3", "12")],
        ({"a" * 65: {}}, {}, 2, "up to 64 characters"),
        ({"a b": {}}, {}, 2, "not a valid name"),
        ({"a": {"image": ""}}, {}, 2, "it needs `image`"),
        ({"a": {}}, {"service": {}}, 3, "Did you mean 'services'?"),
        ({"a": {"depends_on": ["b"]}, "b": {"profiles": ["p"]}}, {}, 2, "Add --profile p"),
        ({"a": {"depends_on": ["b"]}, "b": {"links": ["a"]}}, {}, 2, "a -> b -> a"),
        ({"a": {"container_name": "c"}, "b": {"container_name": "c"}}, {}, 3, "a has this name"),
        ({"a": {"scale": 65000}, "b": {}}, {}, 1, "past the limit of 65000"),
        ({"a": {}, "b": {"profiles": ["p"], "user": "${"}}, {}, 3, "malformed"),
        ({"a": {}}, {"x-needs": "${A:?}"}, 3, "A needs a value"),
        ({"a": {"volumes": ["/a"]}, "b": {"volumes_from": ["a"]}}, {}, 3, "needs a name"),
        ({"a": {}}, {"include": ["compose.yaml"]}, 3, "includes itself"),
        ({"a": {}}, {"include": ["none.yaml"]}, 3, "cannot read none.yaml"),
        ({"a": {}}, {"volumes": {"v": {"driver": "nfs"}}}, 3, "volumes.v.driver"),
        ({"a": {}}, {"volumes": {"v": {"name": "../x"}}}, 3, "not a volume's name"),
        ({"a": {}}, {"networks": {"default": {"external": True}}}, 3, "default.external"),
        ({"a": {}}, {"networks": {"default": {"driver": "macvlan"}}}, 3, "default.driver"),
        ({"a": {}}, {"networks": {"default": pool("10.0.0.0/16")}}, 3, "overlaps 10.0.2.0/24"),
        ({"a": {}}, {"networks": {"default": pool("10.200.1.0/24")}}, 3, "vclust's own"),
        ({"a": {}}, {"networks": {"default": pool("10.231.1.0/24")}}, 3, "vclust's own"),
        ({"a": {}}, {"networks": {"default": pool("10.1.0.0/24", "10.2.0.0/24")}}, 3, "one subnet"),
        ({"a": {"scale": 6}}, {"networks": {"default": pool("10.1.0.0/29")}}, 3, "too small"),
        (
            {"a": {"networks": ["m", "n"]}},
            {"networks": {"m": pool("10.1.0.0/16"), "n": pool("10.1.2.0/24")}},
            3,
            "overlaps 10.1.0.0/16, the network m",
        ),
        *[
            (services, {"networks": {"n": pool("10.1.0.0/24")}}, len(services) + 1, reason)
            for services, reason in (
                ({"a": fixed("10.1.1.2")}, "not a host's address"),
                ({"a": fixed("10.1.0.255")}, "not a host's address"),
                ({"a": fixed("10.1.0.2", scale=2)}, "cannot have one address"),
                ({"a": fixed("10.1.0.2"), "b": fixed("10.1.0.2")}, "a has this address"),
            )
        ],
        ({"a": {"networks": NINE}}, {"networks": {n: {} for n in NINE}}, 2, "limit of 8"),
        (
            {f"s{n}": {"networks": [f"n{n}"]} for n in range(33)},
            {"networks": {f"n{n}": {} for n in range(33)}},
            35,
            "limit of 32",
        ),
        (
            {"a": {"volumes": [f"{n}:/{n}" for n in NINE]}},
            {"volumes": {n: {} for n in NINE}},
            2,
            "limit of 8",
        ),
        *[
            ({"a": {"secrets": ["s"]}}, {"secrets": {"s": secret}}, 3, reason)
            for secret, reason in (
                ({"external": True}, "secrets.s.external"),
                ({"file": "none"}, "no regular file"),
                ({"environment": "UNSET"}, "'UNSET' is not set"),
                ({}, "exactly one of"),
            )
        ],
    ],
)
def test_a_project(shop, services, rest, line, reason):
    lines = ["services:", *(f"  {key}: { ({'image': 'a'} | it) }" for key, it in services.items())]
    lines += [f"{key}: {value!r}" for key, value in rest.items()]
    (refusal,) = shop.refusals("\n".join(lines))
    assert refusal.startswith(f"compose.yaml:{line}: ") and reason in refusal


def test_a_shared_volume_needs_one_vm_that_reaches_all_of_its_users(shop):
    text = """
        volumes: {data: }
        networks: {one: , two: }
        services:
          a: {image: a, volumes: ["data:/a"], networks: [one]}
          b: {image: a, volumes: ["data:/a"], networks: [two]}
    """
    assert "compose.yaml:5: " in shop.refusals(text)[0]
    assert shop.load(text + '      c: {image: a, volumes: ["data:/a"], networks: [one, two]}')
    alone = text.replace("[two]", "[two], scale: 0").replace(
        "networks: [one]", "network_mode: none"
    )
    assert shop.load(alone)
    assert "must share a network" in shop.refusals(alone.replace("none", "none, scale: 2"))[0]


def test_a_config_has_a_limit(shop):
    text = "services: {a: {image: a, configs: [c]}}\nconfigs: {c: {content: $A}}"
    assert shop.load(text, environment={"A": "a" * 2**20})
    assert shop.refusals(environment={"A": "a" * (2**20 + 1)}) == [
        "compose.yaml:2: configs.c: it is past the limit of 1 MiB."
    ]


def test_a_socket_and_a_pipe_cannot_be_bound(shop):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("socket")
    os.mkfifo("pipe")
    for name in ("socket", "pipe"):
        with pytest.raises(UsageError, match="does not reach into a VM"):
            shop.service(f"volumes: ['./{name}:/a']")


def test_all_refusals_come_together_with_the_lines_that_gave_them(shop):
    shop.write(
        {
            "compose.yaml": """
                x-shared: &shared
                  image: a
                  pid: host
                services:
                  a:
                    <<: *shared
                    ports:
                      - 80
                      - http
                  b: {<<: *shared, depends_on: [none]}
                  c: {extends: {file: lib/base.yaml, service: base}, ipc: host}
            """,
            "lib/base.yaml": "services:\n  base:\n    image: a\n    gpus: all\n    uts: host",
            "compose.override.yaml": """
                services:
                  c:
                    uts: !reset
                    ipc: private
                    ttty: 1
            """,
        }
    )
    assert [line.split(": ")[:2] for line in shop.refusals()] == [
        ["compose.override.yaml:5", "services.c.ttty"],
        ["compose.yaml:3", "services.a.pid"],
        ["compose.yaml:9", "services.a.ports"],
        ["compose.yaml:10", "services.b.depends_on"],
        ["lib/base.yaml:4", "services.base.gpus"],
    ]


def laughs(count):
    return "".join(f"x-{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(count))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "compose.yaml: there is no service to run."),
        ("- a", "compose.yaml:1: this is no Compose file."),
        ("!reset {services: {a: {image: a}}}", "compose.yaml:1: this is no Compose file."),
        ("a:\n\tb: 1", "Indent with spaces"),
        ("```yaml\na: 1\n```", "Remove the lines with ```"),
        ("a:\n  <<: \xa0b", "no-break spaces"),
        ("a: 1\na: 2", "compose.yaml:2: 'a' is set on line 1 too."),
        ("a: &a [*a]", "compose.yaml:1: no anchor 'a'"),
        ("a: !!python/name:os.system", "is unknown"),
        ("a: {{ b }}", "a key must be text"),
        (b"a: 1\nb: \xe9", "compose.yaml:2: this is not text."),
        pytest.param("x-0: &a0 a\n" + laughs(30), "compose.yaml:7: the project grows", id="laughs"),
        pytest.param(f"x-0: &a0 {'a' * 10**6}\n" + laughs(2), "MiB of text", id="long laughs"),
        pytest.param("a: " + "[" * 99, "limit of 64 levels", id="deep"),
        pytest.param(
            "a0: &a0 a\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)),
            "limit of 64 levels",
            id="deep anchors",
        ),
        pytest.param("a: " + "${A:-" * 999 + "}" * 999, "limit of 32 levels", id="deep variables"),
        pytest.param("a: " + "[" * 10**6, "compose.yaml:1: ", id="deeper than the stack"),
        pytest.param("#" * (5 << 20), "past the limit of 4 MiB", id="large"),
    ],
)
def test_bad_files_and_bombs(shop, text, reason):
    assert reason in "\n".join(shop.refusals(text))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("A=1\n\nMY KEY=hunter2", ".env:3: write NAME=VALUE"),
        ("A='1\n2'\nB=\"hunter2", '.env:3: the quote " is not closed.'),
        ("A=hunter2${", ".env:1: a `${` is malformed."),
        ("A=hunter2\n" + "A=$A$A\n" * 60, ".env: the project grows past the limit"),
        (b"A=hunter2\xe9", "compose.yaml:1: services.a.env_file: 'A' holds a NUL, or bytes"),
    ],
    ids=range(5),
)
def test_a_bad_env_file_is_refused_without_its_values(shop, text, reason):
    shop.write({".env": text})
    (refusal,) = shop.refusals("services: {a: {image: a, env_file: .env}}")
    assert refusal.startswith(reason) and "hunter2" not in refusal


def test_a_list_of_files_with_a_nul_is_refused(shop):
    shop.write({".env": b"COMPOSE_FILE=compose.yaml\0"})
    assert shop.refusals("services: {a: {image: a}}")[0].startswith("COMPOSE_FILE holds a NUL.")


def test_the_manual_names_every_key_of_a_service():
    page = (Path(__file__).parents[3] / "doc/reference/compose.md").read_text()
    parts = dict(re.findall(r"^## (\w+)\n(.*?)(?=^## |\Z)", page, re.DOTALL | re.MULTILINE))
    for title in ("Honoured", "Accepted", "Refused"):
        named = set(re.findall(r"`([\w-]+)", parts[title]))
        assert getattr(service, title.upper()).keys() - named == set()
