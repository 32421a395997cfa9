"""Grid Engine through DRMAA, and clusters within its jobs and PBS's."""

import json
import os
import shlex
import signal
import time

import jsonschema
import psutil
import pytest

from tests.support.counting import COUNTER, assert_counted
from tests.support.user import eventually
from vclust.config.document import load_schema

pytestmark = pytest.mark.grid

# There is no PBS here. Like the real pbsdsh, this carries neither stdin nor stdout.
PBSDSH = """\
#!/bin/bash
[ "$1 $3" = '-n --' ] || exit 9
host=$(tr -d '\\r' <"$PBS_NODEFILE" | grep host- | sed -n "$(($2 + 1))p")
shift 3
exec ssh -n "$host" "$(printf '%q ' "$@")" >/dev/null 2>&1
"""
WAIT = """
import json, sys
from vclust.client.jobs import Jobs, summary
job = Jobs().select(sys.argv[1])
print("found", file=sys.stderr, flush=True)
input()
print(json.dumps(summary(Jobs().wait(job, None))))
"""
BURN = "import time\nwhile time.process_time() < 1: pass"


def in_pbs_job(grid, number, nodes):
    grid.write("nodes", nodes)
    return f"PBS_JOBID={shlex.quote(f'{number}.server')} PBS_NODEFILE=$HOME/nodes"


def ancestors(grid, host):
    (agent,) = grid.processes(host, "vclust.node")
    return {process.name() for process in agent.parents()}


def sessions(grid):
    return [line for line in grid.as_root("qconf -secl").splitlines() if "drmaa" in line.lower()]


def start_waiter(grid, job):
    """Return once the session that it waits in is open."""
    waiter = grid.start(f"/opt/vclust/bin/python -c {shlex.quote(WAIT)} {job}")
    waiter.stderr.readline()
    eventually(lambda: not sessions(grid))  # one that is closed is listed for a moment longer
    waiter.stdin.write("\n")
    waiter.stdin.flush()
    eventually(lambda: sessions(grid))
    return waiter


def first_and_second(grid, job):
    hosts = [vm["host"].removeprefix("host-") for vm in grid.job(job)["vms"]]
    return hosts[0], hosts[-1]


def test_a_job_gets_its_options_and_environment_and_reports_its_use(grid):
    grid.configure("queue: main", "native-specification: -ac size=%{vms}x%{cpus}")
    grid.write("burn.py", BURN)
    grid.write("job.sh", '#$ -cwd\necho "$TOKEN $QUEUE $PE $(umask) $PWD"\n'
               "vclust run -w vm1 -- /usr/bin/python3 ~/burn.py; exit 99")  # fmt: skip
    odd = 'export VCLUST_JOB_DIR="$HOME"/\'a b,"$(touch hit)\\;!\'"\'"; mkdir -p work; cd work'
    options = "-q other --pe pairs -c2 --native '-l h_core=0' -A physics -t 5 --hold -J 1st"
    submit = f"umask 027; TOKEN=hush vclust batch {options} -o '$HOME,%x' -E ../job.sh host:2"
    done = grid.sh(f"{odd}; {submit}")
    job = done.stdout
    assert "#$ lines are not read" in done.stderr
    listed = " ".join(grid.out(f"qstat -j {job}").split())
    asked = ("queue_list: other", "pairs range: 4", "h_core=0", "h_rt=364", "size=2x2", "physics")
    assert [word for word in (*asked, "vclust-1st") if word not in listed] == []
    assert "hush" not in listed
    (held,) = grid.json(f"{odd}; vclust ps --json")
    assert (held["id"], held["state"], held["reason"]) == (job, "pending", "held by its user")

    ended = grid.json(f"{odd}; qrls {job} >&2; vclust wait --json {job}", status=99)
    jsonschema.validate(ended, load_schema("job"))
    assert (
        (grid.home / "work/$HOME,1st")
        .read_text()
        .startswith("hush other pairs 0027 /home/alice/work\n")
    )
    assert ended["accounting"]["exit_status"] == 1  # for 99, Grid Engine would run it again
    assert ended["usage"]["cpu_seconds"] > ended["accounting"]["cpu"] + 0.5  # which misses ssh's
    assert grid.json(f"{odd}; vclust show --json {job}")["accounting"] == ended["accounting"]
    assert grid.out("find ~ -name hit -o -name environment.json") == ""


def test_agents_that_ssh_started_go_with_a_deleted_job(grid):
    job = grid.out("vclust alloc -d host:2")
    first, second = first_and_second(grid, job)
    assert "sshd" in ancestors(grid, second)
    waiter = start_waiter(grid, job)
    grid.sh("vclust run -w vm1 -- sh -c 'setsid sleep 300 >/dev/null 2>&1 &'")
    grid.sh(f"qdel {job}")
    ended = json.loads(grid.finish(waiter).stdout)
    assert (ended["state"], ended["accounting"]["exit_status"]) == ("cancelled", 137)
    eventually(lambda: not grid.processes(second))
    grid.sh("vclust ps", host=first)  # Grid Engine has left nobody there to tidy up


def test_qrsh_keeps_agents_within_the_job_and_a_dead_one_is_named(grid):
    grid.configure("launcher: qrsh")
    job = grid.out("vclust alloc -d host:2")
    _, second = first_and_second(grid, job)
    assert ancestors(grid, second) & {"sge_shepherd", "sshd"} == {"sge_shepherd"}
    grid.processes(second, "vclust.node")[0].kill()
    assert (
        f"agent on host-{second} was killed by signal 9"
        in grid.sh(f"vclust wait {job}", 125).stderr
    )


@pytest.mark.slow
def test_a_session_is_reopened_and_an_outage_ends_no_job(grid):
    job = grid.out("vclust batch --hold host")
    waiter = start_waiter(grid, job)
    (session,), family = sessions(grid), psutil.Process(waiter.pid).children(recursive=True)
    (helper,) = (process for process in family if "drmaa.helper" in process.cmdline()[-1])
    grid.as_root(f"qconf -kec {session.split()[0]}")  # which is how a session expires
    eventually(lambda: not helper.is_running() and sessions(grid))
    grid.kill_master()
    try:
        done = grid.sh("vclust ps --json")
        assert "cannot reach the scheduler" in done.stderr
        assert [found["state"] for found in json.loads(done.stdout)] == ["pending"]
        assert "cannot reach the scheduler" in grid.sh(f"vclust cancel {job}", 125).stderr
    finally:
        grid.start_master()
    assert waiter.poll() is None
    grid.sh(f"vclust cancel {job}")
    assert json.loads(grid.finish(waiter).stdout)["state"] == "cancelled"


def test_what_cannot_be_submitted_is_refused_with_its_cause(grid):
    grid.sh("mkdir -p bare; echo 'raise ImportError' >bare/drmaa.py")
    before = set(grid.home.glob(".local/state/vclust/drmaa/runs/*"))
    for command, cause in {
        "vclust batch -q nope host": 'unknown queue "nope"',
        "vclust batch -pe spread 2 host:2": "--native '-pe",
        "vclust alloc host -- true": "--detach",
        "DRMAA_LIBRARY_PATH=/no/lib.so vclust batch host": "/no/lib.so: cannot open",
        "PYTHONPATH=~/bare vclust batch host": "pip install drmaa",
    }.items():
        assert cause in grid.sh(command, 2).stderr
    assert set(grid.home.glob(".local/state/vclust/drmaa/runs/*")) == before


def test_a_job_that_cannot_start_says_what_to_look_at(grid):
    done = grid.sh("VCLUST_JOB_DIR=/tmp/not-shared vclust alloc -d host", 125)
    assert "must share vclust and that directory" in done.stderr


def test_a_host_that_ssh_cannot_reach_is_named(grid):
    (grid.home / ".config/vclust/batch.yaml").unlink()
    variables = in_pbs_job(grid, 9002, "host-a\nlogin\n")  # which has no sshd
    done = grid.sh(f"{variables} vclust alloc host:2 -- true", 125, host="a")
    assert "no node agent started on login" in done.stderr
    assert "Connection refused" in done.stderr
    assert "1 on host-a, 1 on login" in grid.sh(f"{variables} vclust alloc host:3", 2).stderr


def test_a_cluster_takes_a_pbs_jobs_hosts_and_ends_with_that_job(grid):
    grid.configure("launcher: pbsdsh")
    grid.install("pbsdsh", PBSDSH)
    variables = in_pbs_job(
        grid, "9003[4]", "\ufeffhost-a.lab\r\n\r\nhost-a\r\nhost-a\r\nhost-b\r\n"
    )
    grid.as_root("sed -i 's/ host-a$/& host-a.lab/' /etc/hosts")
    assert grid.out(f"{variables} vclust alloc -d host:4", host="a") == "9003_4"
    found = grid.out("vclust run -- hostname | sort").split()[1::2]
    assert found == ["host-a"] * 3 + ["host-b"]
    (grid.home / "nodes").unlink()
    assert "the job that it ran in has ended" in grid.sh("vclust wait 9003_4", 143).stderr


def test_a_cluster_whose_job_was_killed_outright_is_known_as_lost_without_drmaa(grid):
    variables = in_pbs_job(grid, 9004, "host-b\n")  # as on a Cray, the script runs elsewhere
    grid.sh(f"{variables} vclust alloc -d host", host="a")
    directory = grid.job("9004")["directory"].removeprefix("/home/alice/")
    victims = grid.processes("a")
    for process in victims:
        process.send_signal(signal.SIGSTOP)
    eventually(lambda: all(process.status() == "stopped" for process in victims))

    def state_after(seconds):
        os.utime(grid.home / directory / "pulse", (time.time() - seconds,) * 2)
        return grid.job("9004")["state"]

    assert state_after(100) == "stale"
    for process in victims:
        process.kill()
    eventually(lambda: not grid.processes("b"))
    assert state_after(100) == "lost"
    assert (grid.home / directory / "member.pem").exists()  # a firewall would look the same
    assert grid.json("vclust ps --json", host="a") == []


@pytest.mark.slow
def test_a_cluster_whose_host_is_silent_is_released_only_by_force(grid):
    variables = in_pbs_job(grid, 9005, "host-a\n")
    grid.sh(f"{variables} vclust alloc -d host", host="a")
    directory = grid.job("9005")["directory"].removeprefix("/home/alice/")
    silent = grid.processes("a")
    for process in silent:
        process.send_signal(signal.SIGSTOP)
    try:
        os.utime(grid.home / directory / "pulse", (time.time() - 100,) * 2)
        assert "add --force" in grid.sh("vclust cancel 9005", 125).stderr
        assert grid.job("9005")["state"] == "stale"
        grid.sh("vclust cancel --force 9005")
        assert grid.job("9005")["state"] == "cancelled"
    finally:
        for process in silent:
            process.kill()
    assert grid.json("vclust ps --json", host="a") == []


def test_a_job_is_safe_from_another_cell_and_from_defaults_that_publish_the_environment(grid):
    job = grid.out("echo -V >.sge_request; TOKEN=hush vclust batch --hold host; rm .sge_request")
    shown = grid.out(f"qstat -j {job}", user="bob")
    assert "HOME=/home/alice" in shown
    assert "hush" not in shown
    assert "is in the cell" in grid.sh(f"SGE_CELL=other vclust cancel {job}", 2).stderr
    assert grid.job(job)["state"] == "pending"
    grid.sh(f"vclust cancel {job}")
    assert "answers" in grid.out("vclust doctor | grep drmaa")
    assert "drmaa-library" in grid.sh("DRMAA_LIBRARY_PATH=/no/lib.so vclust doctor", 1).stdout


@pytest.mark.slow
def test_a_job_that_is_saved_at_its_limit_is_checkpointed_and_batch_r_goes_on(grid):
    grid.write("count.sh", COUNTER)
    grid.sh("vclust batch -W -t 1 --ckpt-margin 0:35 --ckpt ck -b count.sh -o counted tiny", 75)
    job = grid.out("vclust batch -r ck")
    grid.sh(f"vclust run -j {job} -- touch /stop; vclust wait {job}")
    assert_counted(grid.out("cat counted; rm -r ck"))
