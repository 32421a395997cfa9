"""`batch --ckpt` on the local backend, where nothing requeues a job."""

import json
import re
from pathlib import Path

import pytest

from tests.support import current_qemu
from tests.support.counting import COUNTER, assert_counted
from tests.support.guests import boot_sector_disk, offline, templates
from tests.support.killing import HOOK
from tests.support.user import eventually, processes

LONG = "-t 60 --ckpt ck -b script -o out"


@pytest.fixture
def counter(vms):
    vms.write("script", COUNTER + "exit 7")
    return offline(vms)


def output(user):
    return (user.home / "out").read_text()


def test_a_job_is_saved_ahead_of_its_limit_and_batch_r_goes_on_with_it(counter):
    limits = "-t 0:40 --ckpt-margin 0:24"
    said = counter.sh(f"vclust batch -W -J a {limits} --ckpt ck -b script -o out tiny", 75).err
    assert f"vclust batch -r {counter.home}/ck -t 0:" in said
    assert counter.job("a")["state"] == "checkpointed"
    assert "vclust batch -r" in counter.sh(f"vclust batch {LONG} tiny", 2).err
    counter.sh("vclust batch -W -t 0:40 -r ck -b script -o out", 75)  # it has inherited the rest
    job = counter.sh("vclust batch -r ck").out.strip()
    for rival in (f"vclust batch {LONG} tiny", "vclust alloc tiny -- vclust ckpt ck"):
        assert f"belongs to job {job}" in counter.sh(rival, 2).err
    counter.sh(f"vclust run -j {job} -- touch /stop; vclust wait {job}", 7)
    assert_counted(output(counter))


def test_what_cannot_be_saved_is_refused_at_once(counter):
    counter.write("d/file", "")
    counter.write("bare.raw", boot_sector_disk())
    counter.sh("vclust image import bare.raw bare && truncate -s 1M drive")
    templates(counter, "t: {image: bare, cloud-init: no, persistent-drives: ['~/drive']}")
    for arguments, cause in (
        ("--ckpt ck tiny,host", "cannot save a host rank"),
        ("--ckpt ck -t 0:3 tiny", "too short to make progress"),
        ("--ckpt ck -t 5 --ckpt-margin 5 tiny", "too short to make progress"),
        ("--ckpt ck --ckpt-every 0 tiny", "--ckpt-every cannot be 0"),
        ("--ckpt ck --ckpt-every 5 t", "persistent drive"),
        ("--ckpt ck --mount d:/d tiny", "install QEMU 8.2 and virtiofsd 1.11"),
        ("--ckpt d tiny", "has other files"),
        ("--max-restarts 3 tiny", "needs --ckpt"),
    ):
        assert cause in counter.sh(f"VCLUST_VIRTIOFSD=/none vclust batch {arguments}", 2).err
    assert counter.json("vclust ps --ended --json") == []


def test_after_a_crash_only_the_work_since_the_last_checkpoint_is_repeated(vms):
    """Of three tasks, the first ends before the checkpoint, the second after it, and one never."""
    gate = "echo early; until [ -e /go{0} ]; do usleep 50000; done; echo late {0}\n"
    offline(vms).write("sweep", "echo one\n" + gate.format(2) + gate.format(3))
    vms.write("drive", "set -e; vclust service start s -- sleep 1000\n")
    vms.sh("echo 'vclust task submit --from sweep; vclust task wait' >>drive")
    job = vms.sh("vclust batch --ckpt ck -E drive -o out tiny").out.strip()
    eventually(lambda: "early" in vms.sh("vclust task output 2", None).out)
    vms.sh("vclust ckpt --continue ck; vclust run -- touch /go2; vclust task wait 2")
    vms.sh("vclust task submit -- echo by hand")
    processes("vclust.launcher")[0].kill()
    vms.sh(f"vclust wait {job}", 125)
    job = vms.sh("vclust batch -r ck").out.strip()
    vms.sh(f"vclust run -- touch /go2 /go3; vclust wait {job}")
    assert "repeats the work since then, such as 1 task" in output(vms)
    shown = vms.sh(f"vclust task output -j {job}").out
    assert shown == "one\nearly\nlate 2\nearly\nlate 3\n"
    assert "by" in Path(re.search(r"For any others, see (.*)", output(vms))[1]).read_text()
    (log,) = vms.home.glob("ck/tasks-*.jsonl")
    events = map(json.loads, log.read_text().splitlines())
    assert sorted(it["id"] for it in events if it["event"] == "result") == [1, 2, 3]


@pytest.mark.slow
def test_a_launcher_that_dies_in_a_periodic_save_leaves_the_one_before(counter):
    counter.write("hook/sitecustomize.py", HOOK)
    job = counter.sh(f"PYTHONPATH=~/hook vclust batch {LONG} --ckpt-every 0:01 tiny").out.strip()
    eventually((counter.home / "ck/manifest.json").exists, 60)
    counter.write("kill", "launcher WriteVms")
    counter.sh(f"vclust wait {job}", 125)
    job = counter.sh("vclust batch -r ck --ckpt-every 60").out.strip()
    counter.sh(f"vclust run -- touch /stop; vclust wait {job}", 7)
    before, count, after = re.split(r"vclust: .* in the last (\d+) bytes .*\n", output(counter))
    assert_counted(before[: -int(count)] + after)


@pytest.mark.slow
def test_a_save_that_fails_or_is_late_is_no_success_and_the_last_checkpoint_stands(counter):
    counter.sh("vclust batch -W -t 0:12 --ckpt-margin 0:06 --ckpt ck -b script -o out tiny", 75)
    manifest = (counter.home / "ck/manifest.json").read_text()
    job = counter.sh("vclust batch -t 0:15 -r ck").out.strip()
    counter.sh("vclust run -- true; chmod a-w ck")
    said = counter.sh(f"vclust wait {job}; s=$?; chmod u+w ck; exit $s", 143).err
    assert re.search("time limit; its save failed: .*Permission denied; its checkpoint of", said)
    job = counter.sh("vclust batch -t 0:15 -r ck").out.strip()
    counter.sh("vclust run -- true")
    processes("qemu", "-name")[0].suspend()
    assert "its save was too late" in counter.sh(f"! vclust wait {job}").err
    assert (counter.home / "ck/manifest.json").read_text() == manifest


@pytest.mark.slow
def test_cancel_lets_the_script_tidy_up_and_a_finished_jobs_directory_can_be_used_again(counter):
    counter.write("tidy", "trap 'echo tidied; exit' TERM; echo up; sleep 1000 & wait")
    job = counter.sh("vclust batch --ckpt ck -b tidy -o out tiny").out.strip()
    eventually(lambda: "up" in output(counter))
    counter.sh(f"vclust cancel {job}")
    assert ("tidied" in output(counter), counter.job(job)["state"]) == (True, "cancelled")
    program = """
import vclust
jobs = vclust.Jobs()
job = jobs.submit("tiny", "vclust ckpt --continue ck", ckpt="ck", ckpt_every=600, max_restarts=1)
print(jobs.wait(job).state)
"""
    assert [counter.python(program) for _ in range(2)] == ["completed\n"] * 2


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_hostfs_vm_goes_on_with_its_tasks_and_what_it_wrote_to_its_system(vms):
    offline(vms).env |= current_qemu.environment()
    wait = (
        "import os, time\nwhile not os.path.exists('go'): time.sleep(0.1)\nprint(os.environ['A'])"
    )
    vms.write("work/wait.py", wait)
    vms.write("work/sweep", "/usr/bin/python3 wait.py\ncat /etc/mine; echo $A\n")
    vms.write("work/drive", "vclust task submit --wait --from sweep")
    job = vms.sh("cd work; A=kept vclust batch --boot-timeout 200 --ckpt ../ck -E drive hostfs").out
    eventually(lambda: not vms.sh("vclust run --cwd / -- pidof python3", None).returncode, 250)
    vms.sh("vclust run --cwd / -- sh -c 'echo own >/etc/mine'; vclust ckpt ck; touch work/go")
    job = vms.sh("vclust batch -W -r ck").out.strip()
    assert vms.sh(f"vclust task output -j {job}").out == "kept\nown\nkept\n"


@pytest.mark.slow
@pytest.mark.parametrize("log", ["", "--log log"])
@pytest.mark.parametrize("is_driven", [True, False])
def test_a_task_log_that_is_younger_than_the_checkpoint_is_taken_back_too(counter, log, is_driven):
    submit = f"vclust task submit {log} --wait -- echo done"
    counter.write("drive", f"until [ -e go ]; do sleep 0.1; done; {submit}")
    job = counter.sh(f"vclust batch {LONG} {'-E drive' * is_driven} tiny").out.strip()
    counter.sh(f"vclust ckpt --continue ck; touch go; {'' if is_driven else submit}")
    eventually(lambda: counter.sh("vclust task output", None).out == "done\n")
    processes("vclust.launcher")[0].kill()
    counter.sh(f"vclust wait {job}", 125)
    job = counter.sh("vclust batch -r ck").out.strip()
    eventually(lambda: counter.sh("vclust task output", None).out == "done\n")
    counter.sh(f"vclust run -- touch /stop; vclust wait {job}", 7)
    assert [it["attempts"] for it in counter.json(f"vclust task list -j {job} --json")] == [1]


@pytest.mark.slow
def test_a_vm_that_is_off_stays_so_and_a_fault_that_passes_costs_no_save(counter):
    job = counter.sh("vclust batch -t 1 --ckpt-margin 0:50 --ckpt ck -b script -o out tiny:2").out
    counter.sh("vclust run -w vm1 -- poweroff; chmod a-w ck")
    eventually(lambda: "its save failed" in counter.sh("vclust logs").out)
    counter.sh(f"chmod u+w ck; vclust wait {job}", 75)
    job = counter.sh("vclust batch -r ck").out.strip()
    assert "powered off" in counter.sh("vclust run -w vm1 -- true", 125).err
    counter.sh("vclust ckpt ck")
    job = counter.sh("vclust batch -r ck").out.strip()
    counter.sh(f"vclust run -w vm0 -- touch /stop; vclust wait {job}", 7)
    assert_counted(output(counter))


@pytest.mark.slow
def test_a_new_job_never_resumes_the_checkpoint_of_a_finished_one(counter):
    counter.sh("vclust batch -W --ckpt ck tiny -- vclust ckpt --continue ck")
    counter.sh(f"vclust cancel $(vclust batch {LONG} tiny)")
    assert "not a checkpoint" in counter.sh("vclust batch -r ck", 2).err


@pytest.mark.slow
def test_no_save_replaces_the_last_checkpoint_once_the_script_may_be_lost(vms):
    offline(vms).write("script", "until [ -e /go ]; do usleep 50000; done; exit 125")
    job = vms.sh("vclust batch --ckpt ck --ckpt-every 0:02 -b script -o out tiny").out.strip()
    eventually(lambda: "saved" in vms.sh(f"vclust logs {job}").out, 120)
    vms.sh("vclust run -- touch /go")
    last = (vms.home / "ck/manifest.json").read_text()
    vms.sh(f"vclust wait {job}", 125)
    assert (vms.home / "ck/manifest.json").read_text() == last
