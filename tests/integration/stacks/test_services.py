"""The order, health, restarts and ends of a Compose file's services."""

import pytest

from tests.support.user import eventually

slow = pytest.mark.slow
CHAIN = """
services:
  migrate: {<<: *base, command: "sh -c 'sleep 1; echo migrated >/log/order'", volumes: [./log:/log]}
  db:
    <<: *base
    command: [sh, -c, "trap 'echo db stops >>/log/order; exit' USR1; sleep 1;
      echo db >>/log/order; touch /up; sleep 999 & wait"]
    healthcheck: {test: test -e /up, interval: 200ms, retries: 500}
    stop_signal: SIGUSR1
    volumes: [./log:/log]
    depends_on: {migrate: {condition: service_completed_successfully}}
  tests:
    <<: *base
    entrypoint: [sh, -c]
    command: ["echo tests >>/log/order; id -G; pwd; ulimit -n; cat /proc/sys/net/core/somaxconn;
      echo $$A $$B $$C $$(hostname); cat /proc/$$$$/environ | grep -ao a.b=c;
      echo init >/proc/1/fd/1; exit 7"]
    restart: always
    environment: {B: "${FROM_DOT_ENV}", a.b: c}
    env_file: more.env
    hostname: tester
    working_dir: /made/here
    group_add: [staff]
    ulimits: {nofile: 999}
    sysctls: {net.core.somaxconn: 77}
    volumes: [./log:/log]
    depends_on: {db: {condition: service_healthy}}
  unused: {image: missing, profiles: [other]}
"""


def test_services_start_and_stop_in_order_and_one_gives_the_jobs_status(owner):
    owner.compose(CHAIN)
    owner.write("shop/.env", "FROM_DOT_ENV=file\n")
    owner.write("shop/more.env", "C=third\n")
    owner.sh("vclust batch -W -J j -o out -f shop/compose.yaml --exit-code-from tests", 7)
    assert (owner.home / "shop/log/order").read_text() == "migrated\ndb\ntests\ndb stops\n"
    said = ["0 50", "/made/here", "999", "77", "image file third tester", "a.b=c", "init"]
    expected = [f"tests   | {line}" for line in said]
    for text in ((owner.home / "out").read_text(), owner.sh("vclust logs j").out):
        assert [line for line in text.splitlines() if line.startswith("tests ")] == expected


@pytest.mark.parametrize(
    ("service", "status", "words"),
    [
        ("command: sh -c 'echo no such table; exit 3'", 3, ["with status 3", "  no such table"]),
        pytest.param("command: nosuch", 127, ["nosuch: command not found"], marks=slow),
        pytest.param(
            "command: sh -c 'echo listening; sleep 99', "
            "healthcheck: {test: 'echo refused; exit 1', interval: 100ms}",
            1,
            ["is unhealthy", "refused", "  listening"],
            marks=slow,
        ),
        pytest.param(
            "command: sh -c 'echo again; exit 4', restart: always",
            4,
            ["fails again and again", "  again"],
            marks=slow,
        ),
        pytest.param("command: sleep 99, sysctls: {no.such: 1}", 126, ["no.such"], marks=slow),
    ],
)
def test_one_that_fails_ends_the_start_and_shows_its_log(owner, service, status, words):
    owner.compose(f"services:\n  db: {{<<: *base, {service}}}")
    error = owner.sh("vclust alloc -f shop -- touch ran", status).err
    assert all(word in error for word in ("service db", *words)), error
    assert not (owner.home / "ran").exists()


def test_a_running_stack_restarts_is_followed_and_takes_commands_by_name(owner):
    owner.compose("""
services:
  web:
    <<: *base
    command: sh -c 'echo up as $$(hostname); until rm /tmp/crash 2>&-; do sleep .1; done; exit 1'
    restart: on-failure:1
    user: app
    environment: [B=service]
    deploy: {replicas: 2}
    extra_hosts: {far: 192.0.2.7}
""")
    job = owner.env["VCLUST_JOB_ID"] = owner.detach("-f shop/compose.yaml")
    follower = owner.start("exec vclust logs -f")
    script = "echo $B $(id -u) $(grep far /etc/hosts); ping -qc1 web-1 >&-; touch /tmp/crash"
    assert owner.sh(f"vclust run -w shop-web-2 -- sh -c '{script}'").out == (
        "service 1234 192.0.2.7 far\n"
    )

    def states():
        return [(it["state"], it["restarts"]) for it in owner.json("vclust service list --json")]

    eventually(lambda: states() == [("running", 0), ("running", 1)])
    owner.sh("vclust run -w 'web*!web-1' -- touch /tmp/crash")
    eventually(lambda: states() == [("running", 0), ("ended", 1)])
    assert "Did you mean 'web'" in owner.sh("vclust run -w wev -- true", 2).err
    assert [vm["addresses"] for vm in owner.job(job)["vms"]] == [
        {"default": "10.200.0.1"},
        {"default": "10.200.0.2"},
    ]
    owner.sh("vclust cancel")
    lines = follower.communicate(timeout=60)[0].decode().splitlines()
    assert [lines.count(f"web-{n} | up as web-{n}") for n in (1, 2)] == [1, 2]


def test_what_cannot_run_is_refused_before_any_job(owner):
    owner.write("large", bytes(2 << 20))
    for text, cause in (
        ("a: {<<: *base}", "compose.yaml:3: a: it has no `command`"),
        ("a: {x-vclust: {template: tinny}}", "Did you mean 'tiny'"),
        (
            "a: {<<: *base, command: x, depends_on: {b: {condition: service_healthy}}}\n"
            "  b: {<<: *base, command: x}",
            "that has no healthcheck",
        ),
        (
            "a: {<<: *base, command: x, volumes: ['v:/v']}\nvolumes: {v: {external: true}}",
            "vclust volume create v",
        ),
        (
            "a: {<<: *base, command: x, secrets: [s]}\nsecrets: {s: {file: ../large}}",
            "past the limit of 1 MiB",
        ),
    ):
        owner.compose(f"services:\n  {text}")
        assert cause in owner.sh("vclust alloc -f shop/compose.yaml -- true", 2).err
    assert "needs -f" in owner.sh("vclust batch --exit-code-from a tiny", 2).err
    assert "own definition" in owner.sh("vclust batch -f shop/compose.yaml tiny", 2).err
    assert owner.json("vclust ps --ended --json") == []


@slow
def test_a_batch_job_ends_with_its_services_and_does_without_an_optional_one(owner):
    owner.compose("""
services:
  optional: {<<: *base, command: sh -c 'exit 5'}
  main:
    <<: *base
    command: echo done
    depends_on: {optional: {condition: service_completed_successfully, required: false}}
""")
    owner.sh("vclust batch -W -o out -f shop/compose.yaml", 5)
    assert "main     | done\n" in (owner.home / "out").read_text()


@slow
def test_one_that_ignores_its_signal_is_killed_after_its_grace_period(owner):
    owner.compose("""
services:
  deaf:
    <<: *base
    command: [sh, -c, "trap 'sleep 3; echo still here' TERM; while :; do sleep .1; done"]
    stop_grace_period: 6s
""")
    owner.sh("vclust alloc -J j -f shop/compose.yaml -- true")
    assert owner.sh("vclust service logs -J j deaf").out == "still here\n"


@slow
def test_python_runs_a_stack_with_a_template_and_manages_its_volumes(owner):
    owner.compose("""
services:
  head: {x-vclust: {template: tiny}, volumes: ["home:/home"]}
  web: {<<: *base, command: httpd -fvh /seed, depends_on: [head], ports: ["80"]}
volumes: {home: }
""")
    code = """
import vclust
with vclust.allocate(compose="shop/compose.yaml", project_name="p", name="j") as cluster:
    print(cluster.run("wget -qO- web/first", "head").stdout)
    print([(it.name, it.used_by[:3]) for it in vclust.Volumes().list()])
print(any(it.startswith("web  | ") for it in vclust.Jobs().logs("j", follow=True)))
vclust.Volumes().delete("p_home")
print(vclust.Volumes().list())
"""
    assert owner.python(code).splitlines() == [
        "b'of the image\\n'",
        "[('p_home', 'vm0')]",
        "True",
        "[]",
    ]


@slow
def test_services_behave_as_images_expect_of_docker(owner):
    owner.compose("""
services:
  db:
    <<: *base
    command: sh -c 'sleep 8; echo as app >/proc/1/fd/1; exec httpd -f -p 80 -h /seed'
    user: app
  app:
    <<: *base
    command: [sh, -c, "wget -qO- db/first || exit; trap 'sleep 1; echo tidied; exit' TERM;
      touch /connected; while :; do sleep .1; done"]
    depends_on: [db]
    restart: always
    tty: true
""")
    wait = "vclust run -w app -- sh -c 'until test -e /connected; do sleep .2; done'"
    owner.sh(f"vclust alloc -J j -f shop -- {wait}")
    assert owner.sh("vclust service logs -J j app").out.splitlines()[-2:] == [
        "of the image",
        "tidied",
    ]
    assert owner.sh("vclust service logs -J j db").out == "as app\n"


@slow
def test_a_jobs_output_has_every_line_of_a_fast_service(owner):
    owner.compose("services: {a: {<<: *base, command: busybox seq 1000000}}")
    owner.sh("vclust batch -W -o out -f shop")
    lines = (owner.home / "out").read_text().splitlines()
    assert lines == [f"a | {number}" for number in range(1, 1_000_001)]
