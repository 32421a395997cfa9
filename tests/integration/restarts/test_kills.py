"""A launcher or a node dies during a save. The last whole checkpoint stands, and work goes on."""

import re

import pytest

from tests.support.counting import COUNTER, assert_counted
from tests.support.killing import HOOK, STAGES
from tests.support.user import eventually

from .work import await_start, read

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def without_repeats(text):
    """The output less vclust's notices, and less what one of those says is repeated."""
    kept = ""
    for line in text.splitlines(keepends=True):
        if found := re.search(r"in the last (\d+) bytes", line):
            kept = kept[: -int(found[1])]
        kept += line
    return "".join(re.findall(r"^(?:last )?\d+\n", kept, re.M))


def begin(lab, order):
    """Start a job that has one checkpoint, and give it cause to save again."""
    lab.sh("mkdir hook")
    lab.write("hook/sitecustomize.py", HOOK)
    lab.write("count.sh", COUNTER)
    batch = "vclust batch -N2 -t 10 --ckpt-margin 2 --ckpt ck -b count.sh -o out tiny:2"
    job = lab.out(f"PYTHONPATH=~/hook {batch}")
    eventually(lambda: "1\n" in read(lab, "out"), 120)
    lab.sh("vclust ckpt --continue ck")
    lab.write("kill", order)
    lab.as_root(f"scontrol update job={job} TimeLimit=2 && scancel --batch --signal=URG {job}")
    return job


def finish(lab, job):
    lab.sh(f"vclust run -j {job} -w vm0 -- touch /stop; vclust wait {job}")
    assert_counted(without_repeats(read(lab, "out")))
    assert len(list(lab.home.glob("ck/files-*"))) == 1


@pytest.mark.parametrize("stage", STAGES)
def test_after_a_killed_launcher_the_job_is_no_success_and_batch_r_goes_on(lab, stage):
    job = begin(lab, f"launcher {stage}")
    assert lab.sh(f"vclust wait {job}", None).returncode
    assert not (lab.home / "kill").exists()
    finish(lab, lab.out("vclust batch -N2 -t 10 -r ck"))


@pytest.mark.parametrize("stage", STAGES)
def test_after_a_killed_node_the_job_starts_again_by_itself(lab, stage):
    job = begin(lab, f"node {stage}")
    for process in lab.processes(eventually(lambda: read(lab, "victim"), 120)):
        process.kill()
    lab.as_root(f"scontrol update job={job} TimeLimit=10")
    (lab.home / "victim").unlink()
    await_start(lab, job, 1)
    finish(lab, job)


@pytest.mark.parametrize("index", [0, 1])
def test_a_node_that_goes_down_costs_only_the_work_since_the_last_periodic_save(lab, index):
    lab.write("count.sh", COUNTER)
    job = lab.out("vclust batch -N2 --ckpt ck --ckpt-every 0:05 -b count.sh -o out tiny:2")
    eventually((lab.home / "ck/manifest.json").exists, 120)
    host = lab.job(job)["vms"][index]["host"]
    for process in lab.processes(host):
        process.suspend()
    lab.as_root(f"scontrol update node={host} state=down reason=test")
    try:
        for process in lab.processes(host):
            process.kill()
        await_start(lab, job, 1)
    finally:
        lab.as_root(f"scontrol update node={host} state=resume || :")  # or it has by itself
    eventually(lambda: "repeats the work since then" in read(lab, "out"))
    lab.sh(f"vclust run -w vm0 -- touch /stop; vclust wait {job}")
    assert_counted(without_repeats(read(lab, "out")))
    lab.sh("vclust gc", host=host)
