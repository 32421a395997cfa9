"""When a job with --ckpt starts again on Slurm, and when it does not."""

import pytest

from tests.support.counting import COUNTER, assert_counted
from tests.support.user import eventually

from .work import BRIEF, await_start, read, restarts

COUNT = "vclust batch --ckpt ck -b count.sh"


@pytest.fixture(autouse=True)
def script(lab):
    lab.write("count.sh", COUNTER)
    lab.write("out", "from an earlier job\n")


def counted(lab, name="out"):
    """The output without the notices of a first start."""
    lines = read(lab, name).splitlines(keepends=True)
    return "".join(lines[lines.index("1\n") :] if "1\n" in lines else [])


def test_a_job_outlasts_a_requeue_and_a_preemption_under_its_id(lab):
    job = lab.out(f"{COUNT} -p debug -o out tiny")
    after = lab.out(f"sbatch --parsable --dependency afterok:{job} -o after --wrap 'tail -1 out'")
    eventually(lambda: counted(lab), 120)
    lab.sh(f"scontrol requeue {job}")
    await_start(lab, job, 1)
    lab.sh("sbatch -N3 --exclusive -o /dev/null --wrap true")
    await_start(lab, job, 2)
    assert lab.slurm(after, "State") == "PENDING"
    lab.sh(f"vclust run -- touch /stop; vclust wait {job}")
    assert "earlier" not in read(lab, "out")
    assert_counted(counted(lab))
    assert eventually(lambda: read(lab, "after")).startswith("last")
    assert (lab.job(job)["state"], lab.slurm(job, "State")) == ("completed", "COMPLETED")


@pytest.mark.slow
def test_a_preempted_job_that_then_fails_keeps_its_status_until_its_user_requeues_it(lab):
    lab.write("count.sh", f"{COUNTER}exit 3")
    job = lab.out(f"{COUNT} -p debug -o out tiny")
    eventually(lambda: counted(lab), 120)
    lab.sh("sbatch -N3 --exclusive -o /dev/null --wrap true")
    await_start(lab, job, 1)
    lab.sh(f"vclust run -- touch /stop; vclust wait {job}", 3)
    assert_counted(counted(lab))
    assert lab.slurm(job, "State") == "FAILED"
    lab.sh(f"scontrol requeue {job}")
    await_start(lab, job, 2)
    lab.sh(f"vclust run -- touch /stop; vclust wait {job}", 3)
    assert "repeats the work since then" in read(lab, "out")


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_without_requeues_a_chain_of_jobs_goes_on_and_wait_and_cancel_follow_it(lab):
    job = lab.out(f"{COUNT} {BRIEF} --no-requeue -o out%j tiny")
    waiting = lab.start(f"vclust wait {job}")
    ids = f"{lab.job(job)['directory']}/../../ids"
    watch = f"cd -P {ids}; until [ -e ~/seen ]; do find . -xtype l; sleep 0.01; done; rm ~/seen"
    dangling, seen = lab.start(watch), {job}
    while len(seen) < 3:
        seen.add(eventually(lambda: (now := lab.job(job)["id"]) not in seen and now, 120))
    lab.await_state(job, "running")
    lab.sh(f"touch seen; vclust run -j {job} -- touch /stop")
    lab.finish(waiting)
    assert not lab.finish(dangling).stdout, "for a moment, an id has led to no record"
    assert_counted(counted(lab, f"out{job}"))
    assert len(list(lab.home.glob("out?*"))) == 1
    job = lab.out(f"{COUNT} {BRIEF} --no-requeue -o out tiny")
    eventually(lambda: lab.job(job)["id"] != job, 120)
    lab.sh(f"vclust cancel {job}")
    assert (lab.job(job)["state"], lab.out("squeue -h -t pending,running")) == ("cancelled", "")


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("command", ["scancel", "vclust cancel"])
@pytest.mark.parametrize("moment", ["running", "saving", "requeued"])
def test_a_cancel_really_ends_it(lab, command, moment):
    job = lab.out(f"{COUNT} {BRIEF} -o out tiny")
    has_come = {
        "running": lambda: counted(lab),
        "saving": lambda: list(lab.home.glob("ck/files-*")),
        "requeued": lambda: restarts(lab, job),
    }
    eventually(has_come[moment], 120)
    lab.sh(f"{command} {job}; vclust wait {job}", 143)
    assert (lab.job(job)["state"], lab.slurm(job, "State")) == ("cancelled", "CANCELLED")


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_past_max_restarts_it_is_checkpointed_and_afterok_does_not_fire(lab):
    job = lab.out(f"{COUNT} {BRIEF} --max-restarts 1 -o out -e err tiny")
    after = lab.out(f"sbatch --parsable --dependency afterok:{job} --wrap true")
    assert "--max-restarts" in lab.sh(f"vclust wait {job}", 75).stderr
    assert (lab.job(job)["state"], restarts(lab, job)) == ("checkpointed", 1)
    eventually(lambda: lab.slurm(after, "Reason") == "DependencyNeverSatisfied")
    job = lab.out(f"scancel {after}; vclust batch -t 10 -r ck")
    lab.sh(f"vclust run -j {job} -- touch /stop; vclust wait {job}")
    assert_counted(read(lab, "out"))


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("option", ["", "--no-requeue"])
def test_each_task_of_an_array_has_its_own_checkpoint(lab, option):
    stop = "[ $((i / 250)) = 0 ] || touch /stop"
    lab.write(
        "count.sh", COUNTER.replace("usleep", f"{stop}; usleep") + "exit $SLURM_ARRAY_TASK_ID"
    )
    job = lab.out(f"{COUNT} {BRIEF} --array 0,4 {option} -o out%a tiny")
    assert "belongs to job" in lab.sh(f"{COUNT} tiny", 2).stderr
    lab.sh(f"vclust wait {job}", 4)
    lab.sh(f"vclust wait {job}_0")
    for index in "04":
        assert (lab.home / f"ck/{index}/manifest.json").exists()
        assert_counted(counted(lab, f"out{index}"))


@pytest.mark.slow
def test_old_programs_and_a_short_limit_are_found_when_the_job_starts(lab):
    said = lab.sh(f"VCLUST_VIRTIOFSD=/none {COUNT} -W --mount d:/d -o out tiny", 125).stderr
    assert "install QEMU 8.2 and virtiofsd 1.11" in said
    said = lab.sh(f"SBATCH_TIMELIMIT=1 {COUNT} -W --ckpt-margin 2 -o out tiny", 125).stderr
    assert "too short to make progress" in said
    assert not counted(lab)


@pytest.mark.slow
def test_a_job_that_has_lost_its_slurmstepd_is_still_requeued(lab):
    job = lab.out(f"{COUNT} -w a -t 10 --ckpt-margin 2 -o out tiny")
    eventually(lambda: counted(lab), 120)
    lab.processes("a", f"slurmstepd: [{job}.batch]", users=["root"])[0].kill()
    lab.sh(f"scontrol requeue {job}")
    await_start(lab, job, 1)
    lab.sh(f"vclust run -- touch /stop; vclust wait {job}")
    assert_counted(counted(lab))
