"""What holds on every backend, with or without the plugin, and at a production site."""

import signal
from collections import Counter

import jsonschema
import pytest

from tests.support.user import TWO_CPUS, eventually
from vclust.config.document import load_schema

FIXTURES = {
    "local": ("plain", ()),
    "slurm": ("plain", ()),
    "slurm with the plugin": ("site", ()),
    "slurm in production": ("production", pytest.mark.slow),
    "slurm in production with the plugin": ("production_site", pytest.mark.slow),
    "drmaa": ("grid", pytest.mark.grid),
}


@pytest.fixture(params=[pytest.param(name, marks=marks) for name, (_, marks) in FIXTURES.items()])
def lab(request):
    """`attached` goes before a command that holds its cluster, which DRMAA needs a job for."""
    lab = request.getfixturevalue(FIXTURES[request.param][0])
    lab.backend = request.param.split()[0]
    lab.where = {"local": "--backend local", "slurm": "-N2", "drmaa": ""}[lab.backend]
    lab.attached = "in-job" if lab.backend == "drmaa" else ""
    return lab


def test_alloc_runs_its_command_with_the_cluster_as_its_target(lab):
    inner = "vclust run -- sh -c 'echo $VCLUST_RANK/$VCLUST_COUNT $VCLUST_JOB_NAME' | sort"
    inner += "; vclust alloc host -- true; echo nested $?; vclust run -w vm2 -- sh -c 'exit 22'"
    done = lab.sh(f"{lab.attached} vclust alloc {lab.where} -J one host:3 -- sh", 22, feed=inner)
    assert done.stdout.splitlines() == [*(f"vm{n}: {n}/3 one" for n in range(3)), "nested 2"]
    assert lab.json("vclust ps --json") == []
    job = lab.json("vclust wait --json -J one", status=22)
    assert (job["state"], job["backend"]) == ("failed", lab.backend)


def test_a_detached_cluster_is_found_takes_any_bytes_and_is_cancelled(lab):
    job = lab.out(f"vclust alloc -d {lab.where} -J two --mem-per-cpu 300M -c2 host:2")
    shown = lab.json("vclust show --json -J two")
    jsonschema.validate(shown, load_schema("job"))
    assert (shown["id"], shown["state"], shown["user"]) == (job, "running", "alice")
    assert [(vm["cpus"], vm["memory"], vm["state"]) for vm in shown["vms"]] == [
        (2, 600, "running")
    ] * 2
    lab.sh("head -c 20M /dev/urandom >data; vclust run -w vm1 -- cat <data | cmp - data")
    lab.sh("vclust run -w vm1 -- yes | head -1", 141)
    waiting = lab.start("vclust run -- sh -c 'echo in; sleep 100'")
    waiting.stdout.readline()
    lab.sh(f"vclust wait --timeout 0.2 {job}", 124)
    lab.sh("vclust cancel two")
    assert lab.finish(waiting, None).returncode in (125, 143)
    assert lab.json(f"vclust wait --json {job}", status=143)["state"] == "cancelled"
    assert "has ended" in lab.sh(f"vclust run -j {job} -- true", 2).stderr


def test_batch_runs_its_scripts_and_keeps_their_output_and_status(lab):
    lab.write("host.sh", "\ufeff#!/bin/sh\r\necho host $VCLUST_JOB_ID\r\necho oops >&2\r\n")
    lab.write("guest.sh", "echo rank $VCLUST_RANK; exit 7")
    options = "-E host.sh -b guest.sh -o 'a b-%j' -e errors --wait"
    job = lab.out(f"vclust batch {lab.where} {options} host:2", status=7)
    assert sorted(lab.out(f"cat 'a b-{job}'").splitlines()) == [f"host {job}", "rank 0"]
    assert lab.out(f"vclust logs --output {job}").endswith("oops")
    assert "no directory" in lab.sh(f"vclust batch {lab.where} -o no/where host:2", 2).stderr


def test_the_counts_of_tasks_are_kept(lab):
    hold = "vclust task limit 0; yes true | head -3 | vclust task submit --from - >/dev/null"
    shown = "vclust show --json >shown; grep -q pending shown"
    finish = "vclust task limit 1; vclust task wait >/dev/null"
    lab.write("count.sh", f"{hold}\nuntil {shown}; do sleep 0.1; done\n{finish}")
    lab.sh(f"{lab.attached} vclust alloc {lab.where} -J counted host:2 -- sh -e count.sh")
    assert +Counter(lab.json("cat shown")["tasks"]) == {"pending": 3}
    assert +Counter(lab.json("vclust wait --json -J counted")["tasks"]) == {"succeeded": 3}


def test_a_time_limit_ends_the_job(lab):
    done = lab.sh(
        f"{lab.attached} vclust alloc {lab.where} -t 0:03 -J timed host:2 -- sleep 100", 143
    )
    assert "time limit" in done.stderr
    assert lab.json("vclust show --json -J timed")["state"] == "timeout"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_client_releases_everything(lab, number):
    alloc = f"{lab.attached} vclust alloc {lab.where} -J hit host:2"
    client = lab.start(f"{alloc} -- sh -c 'echo up; exec sleep 100'")
    client.stdout.readline()
    lab.client("alloc").send_signal(number)
    client.wait(30)
    expected = "cancelled" if number == signal.SIGTERM else "lost"
    eventually(lambda: lab.json("vclust show --json -J hit")["state"] == expected)


def test_vms_reach_each_other_and_share_a_directory(lab):
    lab.sh("mkdir -p shared; echo hello >shared/file")
    script = "ping -c1 -W20 vm$((1 - VCLUST_RANK)) >/dev/null && cat /src/file"
    options = f"{TWO_CPUS} --mount shared:/src"
    run = f"vclust run --new tiny:2 {lab.where} {options} -- sh -c '{script}' | sort"
    assert lab.out(f"{lab.attached} {run}") == "vm0: hello\nvm1: hello"


def test_python_submits_a_job_and_waits_for_it(lab):
    code = f"""
import vclust
jobs = vclust.Jobs()
job = jobs.wait(jobs.submit("host", "vclust run -- echo hello; exit 4", backend="{lab.backend}"))
print(job.backend, job.exit_status, open(jobs.output_files(job)[0]).readline())
"""
    assert lab.python(code).split() == [lab.backend, "4", "hello"]
