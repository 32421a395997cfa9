"""The SPANK plugin and the helper behind it. The fixture fails a test that drains a node."""

import json
import re
import shlex
import uuid
from contextlib import contextmanager

import psutil
import pytest

from tests.support.lab.fixtures import checked, started
from tests.support.site.syslog_listener import listening
from tests.support.user import eventually

HELPER = "/opt/vclust/bin/vclust-setup"
PLUGIN = "/opt/vclust/lib/vclust/spank-vclust.so"
VXLAN = "--resource-set vxlan"
# It holds slurmstepd up at the end of its work on a new task.
SLOW_PLUGIN = """
#include <slurm/spank.h>
#include <stdlib.h>
SPANK_PLUGIN(slow, 1)
int slurm_spank_task_post_fork(spank_t spank, int count, char *arguments[])
{
    return system("sleep 1; echo placed >>/run/order");
}
"""


def request(**changes):
    fields = {"cluster": str(uuid.uuid4()), "name": None, "definition": "tiny", "time_limit": None}
    fields |= {"counts": "1", "resource_set": "vxlan", "password": False}
    return shlex.quote(json.dumps(fields | changes))


@contextmanager
def replaced(lab, host, path, text):
    """On one host only."""
    other = f"run/other-{path.rpartition('/')[2]}"
    (lab.root_of(host) / other).write_text(text)
    lab.as_root(f"chmod 755 /{other}; mount --bind /{other} {path}", host)
    try:
        yield
    finally:
        lab.as_root(f"umount -l {path}; rm /{other}", host)


def test_admin_init_can_be_repeated_and_writes_no_sudo_rule(site):
    assert site.as_root("vclust admin init; ls /etc/sudoers.d") == "nothing to change"


def test_the_helper_runs_once_to_create_and_once_to_delete_and_only_with_the_option(site):
    real = (site.root_of() / HELPER[1:]).read_text().partition("\n")
    noting = f"{real[0]}\nimport sys; open('/run/calls', 'a').write(sys.argv[1] + ' ')\n{real[2]}"
    calls = site.root_of("a") / "run/calls"
    with replaced(site, "a", HELPER, noting):
        site.sh("srun -w a true")
        site.await_nodes()
        assert not calls.exists()
        cgroups = site.out("vclust alloc -w a host:3 -- vclust run -w vm0 -- cat /proc/self/cgroup")
        site.await_nodes()
    assert calls.read_text() == "step-create step-delete "
    assert "/job_" in cgroups
    assert "vclust-" not in cgroups.replace("vclust-lab", "")


def test_the_helper_starts_only_once_slurm_has_put_the_task_in_its_cgroup(site):
    site.as_root(f"echo {shlex.quote(SLOW_PLUGIN)} | cc -xc -shared -fPIC -o /run/slow.so -", "a")
    plugins = "required /run/slow.so\ninclude /etc/slurm/plugstack.conf.d/*.conf\n"
    with (
        replaced(site, "a", "/etc/slurm/plugstack.conf", plugins),
        replaced(site, "a", HELPER, "#!/bin/sh\necho $1 >>/run/order\n"),
    ):
        site.sh(f"srun -w a --vm={request()} true")
        site.await_nodes()
    order = site.as_root("cat /run/order; rm /run/order /run/slow.so /run/vclust-steps/*", "a")
    assert order.split()[:2] == ["placed", "step-create"]


def test_a_password_comes_in_a_private_file_and_users_see_each_others_jobs(site):
    job = site.out("rm -rf .local/state/vclust/passwords; vclust alloc -d -N2 -J mine host:2")
    password = site.out("cat .local/state/vclust/passwords/*")
    handover = f"/run/vclust-steps/{job}.0.handover"
    assert password in site.out(f"cat {handover}", host="a")
    assert "Permission denied" in site.sh(f"cat {handover}", 1, user="bob", host="a").stderr
    for process in site.init_of("a").children(recursive=True):
        assert password not in " ".join([*process.cmdline(), *process.environ().values()])
    assert password not in json.dumps(site.keys()) + site.as_root("cat /opt/lab/log/*")
    eventually(
        lambda: any(
            key.endswith("/placement") and '"b"' in v for key, (v, _) in site.keys().items()
        )
    )
    site.sh("vclust alloc host -- true", user="bob")
    (listed,) = site.json("vclust ps --all --json", user="bob")
    assert (listed["id"], listed["name"], listed["state"]) == (job, "mine", "running")
    assert "belongs to alice" in site.sh(f"vclust cancel {job}", 2, user="bob").stderr
    site.sh(f"vclust cancel {job}", user="root")
    assert site.json(f"vclust show --json {job}", user="root")["state"] == "cancelled"


def test_munge_needs_no_password_and_no_sudo():
    options = "--etcd-auth-type munge --munge-brokers login"
    with started(["a"], admin_options=options) as lab, checked(lab):
        lab.start("/opt/vclust/bin/vclust-broker", user="root").stderr.readline()
        job = lab.out("vclust batch -W host -- sh -c 'exit 5'", status=5)
        (listed,) = lab.json("vclust ps --json --ended -u alice", user="bob")
        assert (listed["id"], listed["exit_status"]) == (job, 5)
        assert not list(lab.home.rglob("passwords"))


@pytest.mark.slow
def test_a_failed_set_up_names_host_and_stage(site):
    for path, text, stage in (
        (
            "/etc/vclust/networks.yaml",
            "private: {type: ethernet, settings: {interface: x}}",
            "network",
        ),
        ("/etc/vclust/etcd-password", "", "etcd"),
        (HELPER, "not a program", "start"),
    ):
        with replaced(site, "b", path, text):
            error = site.sh(f"vclust alloc -N3 {VXLAN} tiny:3 -- true", 125).stderr
            assert f"set-up failed on b, at the stage {stage}" in error
            site.await_nodes()
    site.as_root("rm /run/vclust-steps/*", "b")  # no helper ran there that could
    site.sh("srun -w b --vm=" + request() + " true")


def test_the_stage_is_named_also_if_srun_reports_the_exit_first(site):
    """On busy hosts the two lines come in either order. This srun keeps the plugin's for last."""
    path = site.late_srun("set-up failed")
    with replaced(site, "b", "/etc/vclust/batch.yaml", "type: local"):
        error = site.sh(f"{path} vclust alloc -w b host -- true", 125).stderr
    assert "set-up failed on b, at the stage configuration" in error


def test_a_plugin_that_cannot_load_leaves_other_jobs_alone(site):
    for host, cause in (("login", "srun here has not loaded it"), ("b", "on b, batch.yaml says")):
        with replaced(site, host, PLUGIN, "built for another Slurm"):
            site.sh("srun -N3 true")
            assert cause in site.sh("vclust alloc -N2 host:2 -- true", 125).stderr
            site.await_nodes()


@contextmanager
def sanitized(lab, host, edit=""):
    """The host's slurmstepd loads a build with ASan and UBSan. Yields a reader of their reports."""
    options = "log_path=/run/reports/log:detect_leaks=0:handle_segv=0"
    lab.as_root(
        f"""mkdir -p -m 1777 /run/reports; cd /run; cp /usr/sbin/slurmstepd .
        cp -r /opt/vclust/lib/*/site-packages/vclust/data/spank .; sed -i '{edit}' spank/*.c
        cc -g -O1 -fsanitize=address,undefined -shared -fPIC -o plugin.so spank/*.c
        mount --bind plugin.so {PLUGIN}""",
        host,
    )
    wrapper = f"""#!/bin/sh
        export ASAN_OPTIONS={options} UBSAN_OPTIONS={options}
        LD_PRELOAD={lab.as_root("cc -print-file-name=libasan.so")} exec /run/slurmstepd "$@"\n"""
    try:
        with replaced(lab, host, "/usr/sbin/slurmstepd", wrapper):
            yield lambda: "".join(it.read_text() for it in lab.root_of(host).glob("run/reports/*"))
            lab.await_nodes()
    finally:
        lab.as_root(f"umount -l {PLUGIN}; cd /run; rm -r reports spank plugin.so slurmstepd", host)


@pytest.mark.slow
def test_the_sanitizers_catch_a_plugin_that_is_broken_on_purpose(site):
    with sanitized(site, "a", "s/snprintf(request, sizeof request,/sprintf(request,/") as reports:
        site.sh("timeout 3 srun -w a --vm=$(head -c 70000 /dev/zero | tr '\\0' x) true", None)
        assert "global-buffer-overflow" in reports()
    site.as_root("scancel -u alice")


def test_doctor_finds_what_is_wrong_on_each_node(site):
    assert "a,b,c" in site.out("vclust doctor && vclust doctor --nodes | grep plugin")
    site.as_root(
        "echo 'unsigned plugin_version = 0x150800;' | cc -xc -shared -o /run/old.so -", "b"
    )
    site.as_root(f"mount --bind /run/old.so {PLUGIN}", "b")
    site.as_root("ip link set eth0 mtu 1400", "c")
    try:
        found = site.json("vclust doctor --json --nodes a,b,c", status=1)
    finally:
        site.as_root(f"umount -l {PLUGIN}; rm /run/old.so", "b")
        site.as_root("ip link set eth0 mtu 1500", "c")
    faults = {
        (it["host"], it["check"]): it
        for it in found
        if it["fix"] and it["check"] in ("plugin", "mtu")
    }
    assert faults.keys() == {("b", "plugin"), ("c", "mtu")}
    assert "built for Slurm 21.08" in faults["b", "plugin"]["detail"]
    assert "vclust admin init" in faults["b", "plugin"]["fix"]
    assert site.python("import vclust; print(*vclust.doctor_nodes('b'))") == "b"
    assert "was not checked" in site.sh("vclust doctor --nodes -p nope", 1).stdout
    unshared = site.sh("VCLUST_JOB_DIR=/tmp/jobs vclust doctor --nodes a", 1).stdout
    assert "FAILURE  job-dir      a: /tmp/jobs is not shared" in unshared


def test_nothing_that_a_user_sends_drains_a_node_or_trips_a_sanitizer(site):
    with sanitized(site, "a") as reports:
        send_bad_requests(site)
        site.sh("vclust alloc -w a host -- true")
        site.await_nodes()
        with replaced(site, "a", HELPER, f"#!/bin/sh\necho {'x' * 5000}; exit 1\n"):
            assert "x" * 500 in site.sh("vclust alloc -w a host -- true", 125).stderr
            site.await_nodes()
        site.as_root("rm /run/vclust-steps/*", "a")
        assert reports() == ""
    forged = "_SLURM_SPANK_OPTION_vclust_vm=x SPANK__SLURM_SPANK_OPTION_vclust_vm=x"
    site.sh(f"{forged} sbatch --wait --wrap true")
    assert "only root" in site.sh(f"{HELPER} step-create 1.0 0 0 1", 125).stdout


def send_bad_requests(site):
    bad = ["''", "'{'", "%n%s%n", "$(head -c 100000 /dev/zero | tr '\\0' x)", "$'\\xff\\n'"]
    bad += [request(cluster="../x"), request(counts="0,0"), request(counts="9999"), request(uid=0)]
    bad += [request(resource_set="nothing")]
    steps = "".join(
        f"srun --vm={value} echo ran 2>&1 | grep -c 'set-up failed\\|^ran'\n" for value in bad
    )
    steps += f"(ulimit -n 20 -f 1 -t 1; srun --vm={request()} echo served)"
    output = site.out("salloc -Q -w a sh -c 'cat >steps; bash steps </dev/null'", feed=steps)
    assert output.split() == ["1"] * len(bad) + ["served"]


@pytest.mark.slow
def test_a_killed_slurmstepd_is_reported_by_its_host_and_the_epilog_clears_up(site):
    client = site.start(
        f"vclust alloc -N2 {VXLAN} host,tiny -- sh -c 'sleep 1; echo up; exec sleep 100'"
    )
    client.stdout.readline()
    assert len(site.devices("b")) == 4
    site.processes("b", "slurmstepd", users=["root", "alice"])[0].kill()
    assert "the node agent on b has gone" in site.finish(client, 125).stderr


def test_a_job_that_is_cancelled_at_any_stage_of_set_up_leaves_nothing(site):
    """Host c is held up, so that the others stay in the middle of theirs."""
    stages = (
        lambda: site.markers("a"),
        lambda: any("network_ids" in marker.read_text() for marker in site.markers("a")),
        lambda: site.devices("a"),
    )
    first, _, rest = (site.root_of() / HELPER[1:]).read_text().partition("\n")
    stop = "import signal, sys\nif 'step-create' in sys.argv: signal.raise_signal(signal.SIGSTOP)"

    def stopped():
        helpers = site.processes("c", "step-create", users=["root"])
        return [helper for helper in helpers if helper.status() == "stopped"]

    for index, reached in enumerate(stages):
        with replaced(site, "c", HELPER, f"{first}\n{stop}\n{rest}"):
            client = site.start(f"vclust alloc -N3 {VXLAN} tiny:3 -- sleep 100")
            (helper,) = eventually(stopped)
        if index == 2:
            helper.resume()
        eventually(reached)
        site.sh("scancel -u alice")
        assert "cancelled" in site.finish(client, 143).stderr
        site.await_nodes()
        assert not psutil.pid_exists(helper.pid)
        assert not [found for host in "abc" for found in (*site.devices(host), *site.markers(host))]
    site.sh("vclust alloc -N3 host:3 -- true")  # which clears what killed node agents left


def test_an_old_step_whose_release_fails_does_not_fail_the_next_job(site):
    """etcd refuses a request of this size, as a crowded one would let it time out."""
    stuck = """
from vclust.privileged.markers import locked_marker
from vclust.privileged.slurm import MARKERS
MARKERS.mkdir(exist_ok=True); (MARKERS / "99998.0").touch()
with locked_marker("99998.0", 1, MARKERS) as marker:
    marker.save(is_over=True, step="x" * 3_000_000)
"""
    site.python(stuck, user="root", host="a")
    try:
        site.sh("vclust alloc -w a host -- true")
        assert "99998.0" in [marker.name for marker in site.markers("a")]
    finally:
        site.as_root("rm /run/vclust-steps/99998.0", "a")


@pytest.mark.slow
def test_jobs_outlive_etcd_and_their_keys_go_with_each_hosts_next_cluster(site):
    job = site.out(f"vclust alloc -d -N2 -w a,b {VXLAN} host,tiny")
    site.as_root("kill $(cat /run/etcd.pid)")
    assert site.out("vclust run -w vm0 -- hostname") == "host-a"
    site.sh(f"vclust cancel {job}")
    site.await_nodes()
    assert site.markers("b")
    no_networks = request(counts="1,1", resource_set=None)
    second_host = f"echo {no_networks} | {HELPER} step-create 99999.0 0 1 2"
    logged = site.as_root(listening(f"{second_host}; {HELPER} step-delete 99999.0"), "b")
    site.start_etcd()
    assert re.search('unreleased=".*cannot reach etcd', logged)
    assert logged.count("<86>") == 2  # both were granted
    site.sh("vclust alloc -N2 -w a,b host:2 -- true")  # b has nothing of its own to tell etcd
    site.await_nodes()
    assert not site.markers("b")
