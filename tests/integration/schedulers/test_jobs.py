"""Slurm's states, what sbatch's users rely on, and failures."""

import json
import os
import signal

import pytest

from tests.support.lab.cluster import LOGIN
from tests.support.lab.fixtures import CONFIGURATION
from tests.support.user import TWO_CPUS, eventually


def wrap(lab, program, before="", after=""):
    """The real command behind a script, for answers that one small Slurm cannot be made to give."""
    lab.sh("rm -rf bin; mkdir bin")
    script = f'#!/bin/bash\n{before}\n/usr/bin/{program} "$@" {after}\n'
    lab.write(f"bin/{program}", script, 0o755)
    return "PATH=~/bin:$PATH"


def test_a_pending_job_says_why_and_can_be_cancelled(plain):
    queued = plain.out("vclust batch -H host")
    assert "JobHeldUser" in plain.out("vclust ps")
    client = plain.start("vclust alloc --begin=now+1hour host -- true")
    assert "pending: BeginTime" in client.stderr.readline()
    listed = plain.json("vclust ps --json")
    assert [job["state"] for job in listed] == ["pending"] * 2
    plain.sh(f"vclust cancel {queued} {listed[1]['id']}")
    assert "cancelled" in plain.finish(client, 125).stderr
    assert plain.json(f"vclust wait --json {queued}", status=143)["state"] == "cancelled"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_client_that_ends_while_pending_leaves_no_job(plain, number):
    client = plain.start("vclust alloc -H host -- true")
    client.stderr.readline()
    plain.client("alloc").send_signal(number)
    eventually(lambda: not plain.out("squeue -h"))


def test_a_cluster_outlives_the_thread_that_allocated_it(plain):
    code = """
import concurrent.futures, contextlib, time, vclust
with contextlib.ExitStack() as stack:
    with concurrent.futures.ThreadPoolExecutor() as pool:
        cluster = pool.submit(stack.enter_context, vclust.allocate("host")).result()
    print(cluster.run("sleep 2; squeue -ho %T").stdout.decode())
"""
    assert plain.python(code) == "RUNNING"


def test_dependencies_see_the_jobs_status(plain):
    good = plain.out("vclust batch host -- vclust run -- true")
    bad = plain.out(f"vclust batch -d afterok:{good} host -- sh -c 'exit 3'")
    plain.sh(f"vclust batch -W --export=NONE -d afternotok:{bad} host -- vclust run -- true")
    assert plain.slurm(bad, "State") == "FAILED"
    assert " ExitCode=3:0" in plain.out(f"scontrol show job {bad}")
    assert "to start at" in plain.sh("vclust batch --test-only host").stderr


def test_each_task_of_an_array_is_a_cluster(plain):
    plain.write(
        "task.sh", "#SBATCH --array=1-3%2 -H\necho task $VCLUST_JOB_ID; exit $SLURM_ARRAY_TASK_ID"
    )
    job = plain.out("vclust batch -b task.sh host")
    assert [task["id"] for task in plain.json("vclust ps --json")] == [f"{job}_{n}" for n in "123"]
    plain.sh(f"scontrol release {job}; vclust wait {job}", 3)
    plain.sh(f"vclust wait {job}_2", 2)
    assert plain.out(f"cat vclust-{job}_1.out") == f"task {job}_1"


def test_a_job_is_suspended_requeued_and_signalled(plain):
    script = "trap 'exit 9' USR1; echo run ${SLURM_RESTART_COUNT:-0} >>runs; sleep 100 & wait"
    plain.write("again.sh", script)
    job = plain.out("rm -f runs; vclust batch -E again.sh -w r2n1 host")
    first = plain.await_state(job, "running")
    eventually(lambda: plain.out("cat runs", status=None) == "run 0", 60)
    plain.as_root(f"scontrol suspend {job}")
    assert plain.job(job)["state"] == "suspended"
    plain.as_root(f"scontrol resume {job}")
    waiting = plain.start(f"vclust wait {job}")
    plain.as_root(f"scontrol requeuehold {job}")
    plain.await_state(job, "pending")
    plain.as_root(f"scontrol update job {job} StartTime=now; scontrol release {job}")
    eventually(lambda: plain.out("cat runs") == "run 0\nrun 1", 60)
    assert plain.job(job)["directory"] != first["directory"]
    plain.sh(f"scancel --batch --signal=USR1 {job}")
    plain.finish(waiting, 9)


@pytest.mark.slow
def test_a_batch_job_shuts_down_ahead_of_slurms_limit(plain):
    plain.write("slow.sh", "trap 'echo saved; exit' TERM; sleep 1000 & wait")
    # It ends a grace period and 5 s early, but by no more than a quarter of the limit.
    job = plain.out("vclust batch -t 5 -b slow.sh host")
    plain.await_state(job, "running")
    # slurmctld looks at limits only twice a minute, so its part is played here.
    plain.sh(f"scancel --batch --signal=URG {job}; vclust wait --timeout 1 {job}", 124)
    plain.as_root(f"scontrol update job {job} TimeLimit=1; sleep 0.1")
    plain.sh(f"scancel --batch --signal=URG {job}")
    assert plain.json(f"vclust wait --json {job}", status=143)["state"] == "timeout"
    assert "saved" in plain.out(f"vclust logs --output {job}")
    assert int(plain.slurm(job, "TimeUsed").partition(":")[2]) in range(45, 60)


def test_scancel_ends_an_alloc_as_cancelled(either):
    client = either.start("vclust alloc -N2 host:2 -- sh -c 'echo $SLURM_JOB_ID; exec sleep 100'")
    job = client.stdout.readline().strip()
    either.sh(f"scancel {job}")
    assert "it was cancelled" in either.finish(client, 143).stderr


@pytest.mark.slow
def test_scancel_is_named_also_if_srun_does_not_tell_of_it(plain):
    job = plain.out("vclust alloc -d -w r2n1 host")
    plain.processes("r2n1", "srun --jobid")[0].suspend()
    plain.sh(f"scancel {job}")
    assert plain.json(f"vclust wait --json {job}", status=143)["reason"] == "it was cancelled"


def test_a_job_that_is_requeued_before_its_step_exists_stays_queued(plain):
    # As srun does while it waits for a step, this gives up with the job and does not say why.
    path = plain.shadow("slow/srun", "while squeue -h -t running | grep -q .; do sleep .1; done")
    job = plain.out(f"{path} vclust batch -w r2n1 host")
    eventually(lambda: plain.processes("r2n1", "slow/srun"), 60)
    plain.as_root(f"scontrol requeuehold {job}")
    eventually(lambda: plain.slurm(job, "State") != "COMPLETING", 90)
    assert plain.slurm(job, "State") == "PENDING"
    plain.sh(f"vclust cancel {job}")


@pytest.mark.slow
def test_an_alloc_that_ends_while_slurm_is_away_frees_its_nodes(plain):
    client = plain.start("vclust alloc host -- sh -c 'echo up; read line'")
    client.stdout.readline()
    (salloc,) = (it for it in plain.client("alloc").children() if it.name() == "salloc")
    plain.processes(LOGIN, "slurmctld", users=["root"])[0].terminate()
    try:
        eventually(lambda: not plain.processes(LOGIN, "slurmctld", users=["root"]))
        print(file=client.stdin, flush=True)
        eventually(lambda: not salloc.is_running(), 90)
    finally:
        plain.as_root("slurmctld")
    plain.finish(client)
    assert plain.out("squeue -h -t running") == ""
    eventually(lambda: not plain.out("squeue -h"), 150)


def test_a_job_whose_slurmstepd_is_killed_frees_its_nodes(plain):
    job = plain.out("vclust batch -w r2n1 host -- sh -c 'until [ -e go ]; do sleep .1; done'")
    plain.await_state(job, "running")
    plain.processes("r2n1", f"slurmstepd: [{job}.batch]", users=["root"])[0].kill()
    assert plain.json(f"touch go; vclust wait --json {job}; rm go")["state"] == "completed"
    assert plain.slurm(job, "State") == "CANCELLED"


def test_a_job_that_slurm_holds_past_its_cluster_is_reported_and_can_be_cancelled(plain):
    client = plain.start("vclust alloc host -- sh -c 'echo $SLURM_JOB_ID; exec sleep 100'")
    job = client.stdout.readline().strip()
    (salloc,) = (it for it in plain.client("alloc").children() if it.name() == "salloc")
    record = f"{plain.job(job)['directory']}/job.json"
    salloc.suspend()
    plain.client("alloc").kill()
    salloc.kill()
    plain.await_state(job, "lost")
    plain.sh(f"""sed -i -E 's/"ended_at": [0-9.]+/"ended_at": 1/' {record}""")  # long ago
    for command in ("ps", f"show {job}", f"wait {job}"):
        assert f"vclust cancel {job}" in plain.sh(f"vclust {command}", None).stderr
    assert plain.slurm(job, "State") == "RUNNING"
    plain.sh(f"vclust cancel {job}")


@pytest.mark.slow
def test_cancel_names_the_host_that_slurm_waits_for(plain):
    job = plain.out("vclust alloc -d -N2 host:2")
    (slurmd,) = (it for it in plain.processes("r2n10", users=["root"]) if it.name() == "slurmd")
    slurmd.suspend()
    try:
        assert "no answer from r2n10 yet" in plain.sh(f"vclust cancel {job}", 125).stderr
    finally:
        slurmd.resume()
    plain.sh(f"vclust wait {job}", 143)


def test_run_says_that_a_job_was_cancelled_before_its_launcher_began(plain):
    (slurmd,) = (it for it in plain.processes("r2n1", users=["root"]) if it.name() == "slurmd")
    slurmd.suspend()
    try:
        job = plain.out("vclust batch -w r2n1 host")
        plain.await_state(job, "starting")
        plain.sh(f"scancel {job}")
        plain.await_state(job, "ending")
        client = plain.start(f"vclust run -j {job} -- true")
        assert plain.sh(f"timeout 2 vclust run -j {job} -- true", 124).stderr == ""
    finally:
        slurmd.resume()
    assert "has ended: it was cancelled" in client.communicate(timeout=90)[1]


def test_a_job_that_is_cancelled_as_its_launcher_begins_counts_as_cancelled(plain):
    # The launcher's first question to Slurm comes just after the scancel.
    cancel = "trap '' TERM; [ -z $SLURM_JOB_ID ] || scancel $SLURM_JOB_ID"
    path = plain.shadow("late/scontrol", f'{cancel}\nPATH=${{PATH#*late:}} exec scontrol "$@"')
    job = plain.out(f"{path} vclust batch host")
    ended = plain.json(f"vclust wait --json {job}", status=143)
    assert (ended["state"], ended["reason"]) == ("cancelled", "it was cancelled")


def test_a_dead_vm_and_a_dead_node_agent_are_named(plain):
    client = plain.start(f"vclust alloc -N2 {TWO_CPUS} tiny:2 -- sh -c 'echo up; exec sleep 100'")
    client.stdout.readline()
    plain.processes("r2n10", "qemu-system")[0].kill()
    eventually(lambda: "vm1 on r2n10 failed: QEMU was killed" in client.stderr.readline())
    plain.processes("r2n10", "vclust.node")[0].kill()
    assert "the node agent on r2n10 ended: Killed" in plain.finish(client, 125).stderr
    plain.sh("vclust alloc -w r2n10 host -- true")  # which clears what that one left


def test_a_job_directory_that_is_not_shared_is_named_with_its_setting(plain):
    local = "VCLUST_JOB_DIR=/tmp/jobs vclust"
    queued = plain.out(f"{local} batch host")
    error = plain.sh(f"{local} alloc host -- true", 125).stderr
    assert "/tmp/jobs/slurm" in error
    for text in (
        error,
        plain.sh(f"{local} wait {queued}", 125).stderr,
        plain.out(f"cat vclust-{queued}.out"),
    ):
        assert "job-dir" in text


def test_the_jobs_own_etcd_has_the_map_and_nothing_lets_a_stranger_in(plain):
    job = plain.out("vclust alloc -d -N2 host:2")
    directory = plain.job(job)["directory"]
    read = f"""
from vclust.client.jobs import Jobs
from vclust.batch.etcd_access import EtcdAccess
from vclust.keystore.job_status import JobStatus
jobs = Jobs(); job = jobs.select("{job}")
status = JobStatus(EtcdAccess(jobs.settings).connect(job=job))
print(status.placement(job) and status.placement(job).hosts)
"""
    eventually(lambda: plain.python(read) == "('r2n1', 'r2n10')")
    first = plain.json(f"cat {directory}/endpoints.json")["hosts"][0]
    other = plain.out("vclust alloc -d host", user="bob")
    theirs = plain.json(f"vclust show --json {other}", user="bob")["directory"]
    knock = """
import socket, ssl
for port in ({port}, {etcd_port}):
    for certificate in (None, "{certificate}/member.pem"):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        certificate and tls.load_cert_chain(certificate)
        try:
            peer = tls.wrap_socket(socket.create_connection(("{address}", port), 10))
            peer.sendall(b"{{}}\\n" if port == {port} else b"GET /health HTTP/1.0\\n\\n")
            print("in" if peer.recv(1) else "out")
        except OSError:
            print("out")
"""
    assert (
        plain.python(knock.format(certificate=theirs, **first), user="bob").split() == ["out"] * 4
    )
    assert plain.python(knock.format(certificate=directory, **first)).split() == ["out", "in"] * 2
    plain.processes("r2n1", "--client-cert-auth", users=["alice"])[0].kill()
    assert plain.out(f"vclust run -j {job} -w vm1 -- hostname") == "host-r2n10"
    plain.sh(f"vclust cancel {job}")
    plain.sh(f"vclust cancel {other}", user="bob")


def test_an_etcd_that_cannot_even_write_its_log_names_the_full_disk(plain):
    start = """
import pathlib
from vclust.keystore.server.process import run_etcd
try:
    with run_etcd("etcd", pathlib.Path("/tmp/full"), []) as server:
        server.await_ready()
except Exception as error:
    print(error)
"""
    plain.as_root("mkdir /tmp/full; mount -t tmpfs -o size=4k full /tmp/full; echo >/tmp/full/x")
    try:
        assert plain.python(start) == "etcd cannot write in /tmp/full: No space left on device."
    finally:
        plain.as_root("umount /tmp/full; rmdir /tmp/full")


def test_a_job_that_finds_the_disk_full_at_its_start_says_so(plain):
    job = plain.out("vclust batch -H -o /dev/null host")
    before = os.statvfs(plain.home)
    plain.as_root(f"mount -o remount,nr_inodes={before.f_files - before.f_ffree} /home")
    try:
        assert "No space left" in plain.sh(f"scontrol release {job}; vclust wait {job}", 125).stderr
    finally:
        plain.as_root(f"mount -o remount,nr_inodes={before.f_files} /home")


def test_sbatch_that_complains_or_times_out_gives_one_job(plain):
    for after in (
        '; echo "sbatch: error: plugin: no quota" >&2; exit 1',
        '>/dev/null; echo "sbatch: error: Socket timed out on send/recv" >&2; exit 1',
    ):
        job = plain.out(f"{wrap(plain, 'sbatch', after=after)} vclust batch -H host")
        assert plain.out("squeue -h -o %i") == job
        plain.sh(f"vclust cancel {job}")


def test_a_job_that_went_to_another_cluster_is_asked_for_there(plain):
    path = wrap(plain, "sbatch", after="| sed 's/$/;c2/'")
    for program in ("squeue", "scancel"):
        note = f'echo {program} $1 >>calls; [ "$1" != --clusters=c2 ] || shift'
        plain.write(f"bin/{program}", f'#!/bin/sh\n{note}\nexec /usr/bin/{program} "$@"', 0o755)
    elsewhere = f"{path} VCLUST_JOB_DIR=~/elsewhere vclust"
    job = plain.out(f"{elsewhere} batch -H host")
    assert job.isdigit()
    assert [listed["id"] for listed in plain.json(f"{elsewhere} ps --json")] == [job]
    plain.sh(f"{elsewhere} cancel -j {job}")
    assert "scancel --clusters=c2" in plain.out("cat calls")


def test_silence_from_slurm_ends_nothing(plain):
    job = plain.out("vclust alloc -d host")
    timeout = "echo 'squeue: error: slurm_receive_msg: Socket timed out on send/recv' >&2; exit 0"
    deaf = f"{wrap(plain, 'squeue', timeout)} vclust"
    for command in ("ps", f"show {job}"):
        done = plain.sh(f"{deaf} {command}")
        assert "unknown" in done.stderr
        assert "running" in done.stdout
    plain.sh(f"{deaf} wait --timeout 1 {job}", 124)
    plain.sh(f"{deaf} run -- true; vclust cancel {job}")


def test_an_array_outlives_its_cancelled_tasks_and_has_one_name(plain):
    job = plain.out("vclust batch -J many --arr=1-4%1 host -- sleep 100")
    plain.await_state(f"{job}_1", "running")
    plain.sh(f"vclust cancel {job}_2; scancel '{job}_[3-4]'; vclust ps")
    assert plain.job("many")["state"] == "running"
    plain.sh("vclust cancel many")
    assert [plain.job(f"{job}_{n}")["state"] for n in "12"] == ["cancelled"] * 2
    assert plain.json("vclust wait --json many", status=143)["id"] == job
    assert "use batch" in plain.sh("vclust alloc -d --array=1-2 host", 2).stderr


def test_a_cancelled_command_can_still_use_its_cluster_and_start_another(either):
    script = "trap 'sleep .3; vclust run -- echo saved; exit' TERM; vclust run --new host -- true"
    either.write(".config/vclust/config.yaml", "grace-period: 30\n")
    try:
        client = either.start(f'vclust alloc host -- sh -c "{script} && echo; sleep 100 & wait"')
        client.stdout.readline()
    finally:
        either.write(".config/vclust/config.yaml", CONFIGURATION)
    (job,) = either.json("vclust ps --json")
    either.sh("vclust cancel", host=either.nodes[1])
    assert either.finish(client, 143).stdout == "saved"
    assert either.slurm(job["id"], "State") == "CANCELLED"


def test_a_host_that_goes_down_is_named_also_if_the_job_is_requeued(plain):
    job = plain.out("vclust batch -N2 host:2")
    plain.await_state(job, "running")
    plain.as_root("scontrol update node=r2n10 state=down reason=test")
    try:
        eventually(lambda: "its host r2n10 failed" in plain.out(f"cat vclust-{job}.out"))
    finally:
        plain.as_root(f"scancel {job}; scontrol update node=r2n10 state=resume || :")


def test_a_launcher_that_finds_slurmctld_away_says_so_in_the_jobs_record(plain):
    """The controller would have to go within the moment in which the launcher starts."""
    away = "echo 'slurm_load_ctl_conf error: Unable to contact slurm controller' >&2; exit 1"
    wrapper = f'[ -z "$SLURMD_NODENAME" ] || {{ {away}; }}; exec /usr/bin/scontrol "$@"'
    plain.sh("mkdir away; cat >away/scontrol; chmod +x away/*", feed=f"#!/bin/sh\n{wrapper}\n")
    plain.sh("rm -f /tmp/vclust-$UID/probes/slurm-*", host=(node := plain.nodes[0]))
    job = plain.out(f"PATH=~/away:$PATH vclust batch -o /dev/null -w {node} host -- true")
    ended = json.loads(plain.out(f"vclust wait --json {job}", status=125))
    plain.sh("rm -r away")
    assert (ended["state"], ended["cause"]) == ("failed", "scheduler-away")
