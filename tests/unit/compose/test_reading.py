"""What is made of a project, where docker-compose's output cannot show it."""

import codecs
import subprocess
import sys

import pytest
import yaml

from vclust.compose import yaml_file
from vclust.model.container import Healthcheck
from vclust.model.stack.project import Attachment, Bind, GivenFile, Port, Restart, Tmpfs
from vclust.model.stack.volumes import owners

from . import samples

PROFILES = """
    services:
      app: {image: a, depends_on: {tool: {condition: service_started, required: false}, idle: }}
      idle: {image: a, scale: 0, pid: host}
      tests: {image: a, profiles: [test], depends_on: [app, seed]}
      seed: {image: a, profiles: [test]}
      lint: {image: a, profiles: [test]}
      tool: {image: "${TOOL:?}", profiles: [tools], gpus: all, imag: x, networks: [outer]}
    networks: {outer: {external: true}}
"""


def names(project):
    return [service.name for service in project.services]


def test_a_project_with_every_key(shop):
    shop.write(samples.KEYS)
    project = shop.load(environment={"GIVEN": "given", "HOME": "/home/me"})
    web, db, cache = project.services
    assert (project.name, web.place, web.image_place) == (
        "myshop",
        "compose.yaml:8",
        "compose.yaml:10",
    )
    assert (web.cpus, web.memory, db.cpus, db.memory, cache.memory) == (2, 1536, 1, 98, 1024)
    assert (web.restart, db.restart) == (Restart("on-failure", 3), Restart("on-failure", 2, 5))
    assert [dict(web.environment).get(key) for key in "BCDEF"] == ["22:22", "no", "8", "1.1", None]
    assert web.ports[:2] == (Port(22, 22), Port(3000))
    assert [(it.service, it.condition) for it in web.depends_on] == [
        ("db", "service_healthy"),
        ("cache", "service_started"),
    ]
    assert Tmpfs("/dev/shm", ("size=67108864",)) in web.mounts
    assert [it.source for it in web.mounts if it.target == "/x"] == ["/home/me/x"]
    assert [it.content for it in web.mounts if isinstance(it, GivenFile)][:2] == ["", "given"]
    assert (cache.networks, cache.replicas, cache.healthcheck) == ((), 3, Healthcheck(("NONE",)))
    assert sorted(path.name for path in shop.path.iterdir()) == ["compose.yaml", "token"]


def test_what_is_left_out_is_not_refused(shop):
    project = shop.load(PROFILES)
    assert (names(project), project.services[0].depends_on) == (["app"], ())
    assert len(shop.refusals(profiles=["tools"])) == 4


def test_the_service_that_ends_the_job_is_enabled_with_what_it_needs(shop):
    project = shop.load(PROFILES, exit_code_from="tests")
    assert (names(project), project.exit_code_from) == (["app", "tests", "seed"], "tests")
    assert names(shop.load(environment={"COMPOSE_PROFILES": "test"}))[1:] == [
        "tests",
        "seed",
        "lint",
    ]
    assert "Did you mean 'tests'?" in shop.refusals(exit_code_from="test")[0]
    assert "compose.yaml:3: " in shop.refusals(exit_code_from="idle")[0]


def test_the_name_comes_from_the_option_the_variable_the_file_or_the_directory(shop):
    assert shop.load("services: {a: {image: a}}").name == "shop"
    assert shop.load("name: _A.b\nservices: {a: {image: a}}").name == "ab"
    assert shop.load(environment={"COMPOSE_PROJECT_NAME": "c"}).name == "c"
    assert shop.load(environment={"COMPOSE_PROJECT_NAME": "c"}, name="d").name == "d"
    assert "is not a project's name" in shop.refusals(name="../d")[0]


def test_a_template_takes_the_place_of_an_image(shop):
    (head,) = shop.load("services: {head: {x-vclust: {template: debian}, x-note: 1}}").services
    assert (head.template, head.image, head.networks) == ("debian", "", (Attachment("default"),))


def test_a_variable_of_a_list_can_be_reset(shop):
    shop.write({"compose.override.yml": "services: {web: {environment: {A: !reset null}}}"})
    assert shop.service("environment: [A=1, B=2]").environment == (("B", "2"),)


def test_volumes_from_gives_the_mounts_of_another_service(shop):
    shop.write({"compose.yaml": """
        services:
          b: {image: a, volumes_from: ["a:ro"], volumes: ["/other:/two"]}
          a: {image: a, volumes: ["data:/one", "/two:/two", "/three:/three"], tmpfs: /tmp}
        volumes: {data: }
    """})  # fmt: skip
    service = shop.load().services[0]
    assert [it.service for it in service.depends_on] == ["a"]
    assert (service.mounts[0].volume, service.mounts[0].read_only) == ("shop_data", True)
    assert service.mounts[1:] == (
        Bind("/three", "/three", True, True, "compose.yaml:2"),
        Bind("/other", "/two", False, True, "compose.yaml:2"),
    )


def test_the_first_of_a_long_chain_of_services_gets_their_volume(shop):
    lines = [f"s{n}: {{image: a, volumes: ['v:/v'], depends_on: [s{n + 1}]}}" for n in range(1100)]
    lines += ["s1100: {image: a, volumes: ['v:/v']}"]
    project = shop.load(f"volumes: {{v: }}\nservices: {{{', '.join(lines)}}}")
    assert owners(project) == {"shop_v": 1100}


def test_the_default_bridge_is_not_a_network_of_the_file(shop):
    text = "services: {a: {image: a, network_mode: bridge}, b: {image: a, networks: [bridge]}}"
    one, other = shop.load(text + "\nnetworks: {bridge: }").services
    assert one.networks != other.networks


def test_a_signal_of_systemd_is_known(shop):
    assert shop.service("stop_signal: SIGRTMIN+3").stop_signal == 37


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ("user: $WHO$WHO", "WHO is not set"),
        ("cap_drop: [ALL]", "cap_drop: it has no effect"),
        ("security_opt: ['no-new-privileges:true']", "security_opt: it has no effect"),
        ("pids_limit: 10", "pids_limit: it has no effect"),
        ("command: make && make test", "it ends at its `&`"),
        ("environment: {VERSION: 1.10}", "VERSION: YAML changes this value"),
        ("healthcheck: {test: [CMD-SHELL, a, b]}", "runs only the item that follows"),
        ("volumes: [{type: tmpfs, target: /a, tmpfs: {mode: 777}}]", "gives the mode 01411"),
    ],
)
def test_a_loss_is_told_once(shop, keys, warning):
    shop.service(keys)
    (notice,) = shop.notices
    assert notice.startswith("compose.yaml:4: ") and warning in notice


def test_what_a_vm_makes_needless_changes_nothing(shop):
    plain = shop.service("tty: false")
    keys = """
        privileged: true
        cap_add: [SYS_ADMIN]
        security_opt: ["seccomp:unconfined", label=disable]
        init: true
        expose: [80]
        labels: {a: 1, b: }
        platform: linux/amd64
        ipc: private
        logging: {driver: json-file}
        devices: []
        develop: {watch: [{path: ., action: sync, target: /a}]}
    """
    assert (shop.service(keys), shop.notices) == (plain, [])


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    ],
)
def test_files_from_other_editors_are_read_alike(shop, save):
    files = {
        "compose.yaml": "services:\n a:\n  image: $A\n  env_file: b\n  user: >-\n   \xe9\n",
        ".env": "A=a\nC=c\n",
        "b": 'B="\xe9\n$C"\nD=d',
    }
    shop.write({name: save(text) for name, text in files.items()})
    (service,) = shop.load().services
    assert (service.image, service.user) == ("a", "\xe9")
    assert service.environment == (("B", "\xe9\nc"), ("D", "d"))


def test_it_reads_the_same_without_libyaml(shop, monkeypatch):
    shop.write(samples.KEYS)
    fast = shop.load(environment={"GIVEN": ""})
    monkeypatch.setattr(yaml_file, "_LOADER", yaml.SafeLoader)
    assert shop.load(environment={"GIVEN": ""}) == fast


def test_standard_input_is_read_and_nothing_heavy_is_imported():
    script = """if True:
        import sys
        from vclust.compose.project import load
        print(load(["-"], name="a", environment={}, notice=print).services[0].place)
        print(sorted({"jsonschema", "difflib", "asyncio"} & sys.modules.keys()))
    """
    argv = [sys.executable, "-c", script]
    output = subprocess.check_output(argv, input="services: {a: {image: a}}", text=True)
    assert output == "-:1\n[]\n"
