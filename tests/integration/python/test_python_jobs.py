"""The Python interface beyond one held cluster: other jobs, the whole queue, and upkeep."""

import signal

from tests.support.guests import offline, templates
from tests.support.user import eventually, processes, wrap_qemu


def silently(user, code):
    result = user.sh("python -W error -", feed=code.encode())
    assert (result.out, result.err) == ("", "")


def test_a_batch_job_is_submitted_awaited_and_read(user):
    user.write("job.sh", "vclust task submit --wait -- true 2>/dev/null >&2; echo oops >&2; exit 3")
    silently(
        user,
        """
import dataclasses, json, os, pathlib, subprocess, pytest, vclust

jobs = vclust.Jobs()
job = jobs.submit("host:2", host_script=pathlib.Path("job.sh"), error="%x.err", name="b", cpus=1)
ended = jobs.wait(job, 60)
assert (ended.state, ended.exit_status, ended.ok) == ("failed", 3, False)
assert pathlib.Path(jobs.output_files("b")[1]).read_text() == "oops\\n"
assert [task.ok for task in jobs.tasks(int(job.id))] == [True]
assert (jobs.list(), set(jobs.list(ended=True))) == ([], {ended})
shown = json.loads(subprocess.check_output(["vclust", "show", "--json", "b"]))
assert json.loads(json.dumps(dataclasses.asdict(jobs.show("b")))) == shown
assert jobs.events(job) and jobs.events(job) in subprocess.getoutput("vclust logs b") + "\\n"
jobs.cancel(job)
for cause, call in {
    "either a definition": lambda: jobs.submit(),
    "nothing": lambda: jobs.start("nothing"),
    "missing.sh": lambda: jobs.submit("host", guest_script="missing.sh"),
    "not both": lambda: jobs.submit("host", ["true"], host_script="job.sh"),
    "wrong type": lambda: jobs.start("host", cpus="1"),
    "no job is named": lambda: jobs.wait("other"),
    "number of seconds": lambda: jobs.wait(job, -1),
}.items():
    with pytest.raises(vclust.UsageError, match=cause):
        call()
with pytest.raises(ChildProcessError):
    os.wait()
""",
    )


def test_a_started_cluster_outlives_its_program_and_its_queue_is_steered(user):
    silently(user, "import vclust; assert vclust.Jobs().start('host', name='s').state == 'running'")
    silently(
        user,
        """
import pytest, vclust

jobs = vclust.Jobs()
with pytest.raises(TimeoutError, match="has not ended"):
    jobs.wait("s", 0.1)
with vclust.connect(name="s") as cluster:
    cluster.limit_tasks(0)
    once, spare = cluster.submit_many(["test -e done || ! touch done", "true"], log="log")
    assert (cluster.task_limit(), cluster.cancel_tasks([])) == (0, [])
    with pytest.raises(TimeoutError, match="2 pending"):
        cluster.wait_tasks(timeout=0.2)
    assert cluster.cancel_tasks(spare.id) == [spare.id]
    cluster.limit_tasks(None)
    assert cluster.wait_tasks()["failed"] == 1
    assert cluster.retry_tasks(states="failed") == [once.id]
    assert cluster.wait_tasks([once.id])["succeeded"] == 1
    for wrong in ({"ids": "1"}, {"ids": 9}, {"states": "done"}, {"name": 1}):
        with pytest.raises(vclust.UsageError):
            cluster.cancel_tasks(**wrong)
    with pytest.raises(vclust.UsageError, match="not a limit"):
        cluster.limit_tasks(-1)
    cluster.start_service("talker", "printf 'a\\\\377'; sleep 100", settle=0)
    while not cluster.service_log("talker"):
        pass
    jobs.cancel("s")
    assert cluster.service_log("talker") == b"a\\xff"
    with pytest.raises(vclust.UsageError, match="no service"):
        cluster.service_log("other")
assert jobs.show("s").state == "cancelled"
assert [task.state for task in vclust.read_task_log("log")] == ["succeeded", "cancelled"]
""",
    )


def test_an_interrupted_start_cancels_its_job(vms):
    wrap_qemu(offline(vms), before='case "$*" in *-name*) exec sleep 100; esac')
    program = vms.start(
        """exec python -c 'import vclust; vclust.Jobs().start("tiny", cold=True)'"""
    )
    (job,) = eventually(lambda: vms.json("vclust ps --json"))
    eventually(lambda: processes("sleep 100"))
    program.send_signal(signal.SIGINT)
    assert b"KeyboardInterrupt" in program.communicate(timeout=60)[1]
    assert vms.job(job["id"])["state"] == "cancelled"


def test_a_job_is_cancelled_if_its_program_exits_just_as_it_would_learn_of_it(user):
    code = """
import sys, vclust
from vclust.protocol.blocking import Connection

Connection.note = lambda *_: sys.exit(7)
vclust.Jobs().submit("host", name="unknown")
"""
    user.sh("python -", 7, feed=code.encode())
    assert user.job("unknown")["state"] == "cancelled"


def test_a_wait_for_tasks_reads_the_logs_of_a_job_that_has_come_and_gone_meanwhile(user):
    silently(
        user,
        """
import vclust
from msgspec.structs import replace
from vclust.client.jobs import Jobs
from vclust.model.states import State

job = vclust.Jobs().wait(vclust.Jobs().submit("host", "vclust task submit --wait -- true"))
as_first_seen = replace(Jobs().select(job.id), state=State.STARTING, started_at=None)
assert vclust.Cluster(Jobs(), as_first_seen).wait_tasks()["succeeded"] == 1
""",
    )


def test_it_describes_templates_checks_the_host_and_clears_garbage(user):
    templates(offline(user), "small: {inherits: tiny, memory: 128}")
    damaged = user.local / "etcd/data.damaged"
    silently(
        user,
        f"""
import os, pytest, vclust

assert "small" in [it.name for it in vclust.list_templates()]
assert vclust.show_template("small").values["memory"].template == "small"
os.makedirs("{damaged}", 0o700)
for dry_run in (True, False):
    assert [it.path for it in vclust.gc(everything=True, dry_run=dry_run)] == ["{damaged}"]
    assert os.path.exists("{damaged}") == dry_run
os.environ["VCLUST_QEMU"] = "/no/qemu"
assert [it.check for it in vclust.doctor() if it.status == "failure"] == ["qemu"]
with pytest.raises(vclust.UsageError, match="needs Slurm"):
    vclust.doctor_nodes()
""",
    )
