"""Two users and root, on a site."""

import json
import os

import pytest

from tests.support.site.lab import HELPER
from tests.support.user import eventually
from vclust.system.machine.topology import cores

CORES = [core.cpus for core in cores(os.sched_getaffinity(0)) if core.cpus]
AFFINITY = "python -c 'import os; print(sorted(os.sched_getaffinity(0)))'"
WIDEN = AFFINITY.replace("print", "os.sched_setaffinity(0, range(999)); print")


def test_a_job_is_confined_to_its_cpuset_and_each_rank_has_its_own_core(lab):
    assert lab.sh("alice", f"vclust run --new host -- {WIDEN}").stdout == str(list(CORES[0]))
    assert lab.sh("alice", f"vclust alloc host -- {WIDEN}").stdout == str(list(CORES[0]))
    found = sorted(lab.sh("alice", f"vclust run --new host:2 -- {AFFINITY}").stdout.splitlines())
    assert found == [f"vm{rank}: {list(CORES[rank])}" for rank in range(2)]
    assert lab.sh("alice", f"vclust run --new host:{len(CORES) + 1} -b -- nproc").stdout.endswith(
        f"\n{sum(map(len, CORES))}"
    )


def test_users_list_all_jobs_and_touch_only_their_own(lab):
    a, b = lab.detach("alice", "-J same host"), lab.detach("bob", "-J same host:2")
    eventually(lambda: lab.state(b) == "running")

    def listed(options):
        return [(job["id"], job["user"]) for job in lab.json("bob", f"vclust ps --json {options}")]

    assert listed("") == [(b, "bob")]
    assert listed("-u alice") == [(a, "alice")]
    assert listed("--all") == [(a, "alice"), (b, "bob")]
    for command in ("show", "cancel", "cancel --force", "logs", "run -j"):
        assert (
            "alice"
            in lab.sh("bob", f"vclust {command} {a}" + " -- id" * ("run" in command), 2).stderr
        )
    assert "already named" in lab.sh("bob", "vclust alloc -J same host -- true", 2).stderr
    assert [vm["state"] for vm in lab.json("root", f"vclust show --json {b}")["vms"]] == [
        "running"
    ] * 2
    lab.sh("root", f"vclust cancel {a} {b}")
    assert "it was cancelled" in lab.sh("alice", f"vclust wait {a}", 143).stderr
    assert lab.json("bob", "vclust ps --json --ended -u alice")[-1]["exit_status"] == 143


def test_what_a_user_puts_in_their_status_cannot_spoil_a_listing(lab):
    job = lab.detach("alice", "host")
    eventually(lambda: lab.state(job) == "running")
    forged = {"format": 1, "state": "completed", "user": "bob", "started_at": "\x1b[2J"}
    for value in ("[" * 9999, json.dumps(forged)):
        lab.inside("write", f"/vclust/public/alice/status/{job}", value)
        (row,) = lab.sh("bob", "vclust ps --all").stdout.splitlines()[1:]
        assert row.split()[:3] == [job, "-", "alice"]
        assert row.isprintable()
    lab.sh("alice", f"vclust cancel {job}")


def test_a_job_is_seen_awaited_and_cancelled_from_another_host(lab):
    job = lab.detach("alice", "-J far host", host="other")
    assert [j["host"] for j in lab.json("alice", "vclust ps --json")] == ["other"]
    lab.sh("alice", "vclust alloc -J far host -- true")  # names are for one host
    assert "on other" in lab.sh("alice", f"vclust run -j {job} -- true", 2).stderr
    waiter = lab.start("alice", f"vclust wait {job}")
    lab.sh("alice", "vclust cancel far")
    assert waiter.wait(30) == 143


def test_a_clusters_keys_expire_ten_minutes_after_it_ends(lab):
    client = lab.start("alice", "vclust alloc host -- sh -c 'echo $VCLUST_ALLOCATION; exec cat'")
    prefix = f"/vclust/private/alice/clusters/{client.stdout.readline().decode().strip()}/"
    eventually(lambda: lab.inside("seconds_left", prefix))
    client.communicate(timeout=60)
    assert lab.inside("seconds_left", prefix) == [600]


def test_a_job_takes_a_lost_lease_again_and_does_not_notice_a_new_user(lab):
    job = lab.detach("alice", "host")
    eventually(lambda: lab.state(job) == "running")
    (launcher,) = lab.processes("vclust.launcher")
    launcher.suspend()
    lab.inside("revoke", "/vclust/public/alice/heartbeats/")
    lab.inside("add_user", "carol")
    assert [j["state"] for j in lab.json("bob", "vclust ps --all --json")] == ["stale"]
    assert lab.helper("bob", "init", {})["swept"] == []
    launcher.resume()
    eventually(lambda: lab.state(job) == "running")
    assert lab.sh("alice", "vclust run -- echo alive").stdout == "alive"
    lab.sh("root", f"vclust cancel {job}")
    assert lab.state(job) == "cancelled"


def test_a_stale_job_of_another_host_is_reaped_only_by_force(lab):
    job = lab.detach("alice", "-J far host", host="other")
    eventually(lambda: lab.state(job) == "running")
    cluster = lab.markers()[0].name
    request = {"cluster": cluster, "job": job, "force": True}
    assert "has not lapsed" in lab.helper("alice", "delete", request, 125)["error"]
    (launcher,) = lab.processes("vclust.launcher")
    launcher.suspend()
    lab.inside("revoke", "/vclust/public/alice/heartbeats/")
    assert lab.helper("alice", "init", {})["swept"] == []
    assert "cancel --force" in lab.sh("alice", f"vclust cancel {job}", 125).stderr
    assert "belongs to alice" in lab.helper("bob", "delete", request, 125)["error"]
    assert lab.state(job) == "stale"
    lab.sh("alice", f"vclust cancel --force {job}")
    assert lab.state(job) == "lost"
    launcher.resume()  # it was only cut off, and now ends
    eventually(lambda: not lab.processes())


def test_root_ends_a_job_whose_launcher_does_not_answer(lab):
    job = lab.detach("alice", "host")
    eventually(lambda: lab.state(job) == "running")
    lab.processes("vclust.launcher")[0].suspend()
    lab.inside("revoke", "/vclust/public/alice/heartbeats/")
    lab.sh("root", f"vclust cancel {job}")
    assert lab.processes() == []
    lab.sh("alice", f"vclust wait {job}", 125)


@pytest.mark.slow
def test_exclusive_jobs_wait_their_turn(lab):
    everything = f"--exclusive -c{len(CORES)} host"
    holder = lab.detach("alice", everything)
    for options in ("--exclusive host", "host"):
        assert f"job {holder}" in lab.sh("bob", f"vclust alloc {options} -- true", 2).stderr
    note = "sh -c 'echo $VCLUST_JOB_ID >>/tmp/order'"
    lab.sh("root", "install -m 666 /dev/null /tmp/order")
    queue = [
        (user, lab.sh(user, f"vclust batch -t 0:10 {options} -- {note}").stdout)
        for user, options in (
            ("bob", everything),
            ("bob", everything),
            ("alice", "--exclusive host"),
        )
    ]
    assert [lab.state(job) for _, job in queue] == ["pending"] * 3
    lab.sh("bob", f"vclust cancel {queue.pop(0)[1]}")
    lab.sh("alice", f"vclust cancel {holder}")
    for user, job in queue:
        lab.sh(user, f"vclust wait {job}")
    assert lab.sh("root", "cat /tmp/order").stdout.split() == [job for _, job in queue]


@pytest.mark.slow
def test_a_queue_costs_two_requests_to_start_each_job_and_one_at_its_turn(lab):
    counting = "mkdir -p bin; cat >bin/sudo; chmod +x bin/sudo"
    lab.sh(
        "bob", counting, feed=b'#!/bin/sh\necho $4 >>/run/home/bob/calls; exec /usr/bin/sudo "$@"'
    )
    everything = f"--exclusive -c{len(CORES)} host"
    holder = lab.detach("alice", everything)
    jobs = [
        lab.sh("bob", f"PATH=~/bin:$PATH vclust batch {everything} -- true").stdout for _ in "abc"
    ]
    lab.sh("alice", f"vclust cancel {holder}")
    for job in jobs:
        lab.sh("bob", f"vclust wait {job}")
    assert lab.sh("bob", "cat calls").stdout.split().count("create") == 3 * 3


def test_shared_jobs_get_different_cores_and_root_cancels_a_dead_one_through_the_sweep(lab):
    a, b = lab.detach("alice", "host"), lab.detach("bob", "host")
    held = [lab.json("root", f"vclust show --json {job}")["vms"][0]["cores"] for job in (a, b)]
    assert held == [list(core) for core in CORES[:2]]
    lab.processes("vclust.launcher", users=["alice"])[0].kill()
    lab.sh("root", f"timeout 30 vclust cancel {a} {b}")
    lab.sh("alice", "vclust ps")


def test_racing_exclusive_jobs_never_get_the_same_core(lab):
    both = ",".join(
        str(i) for i, core in enumerate(cores(os.sched_getaffinity(0))) if core.cpus in CORES[:2]
    )
    racers = [
        (user, lab.start(user, f"vclust alloc --detach --exclusive --core-set {both} host"))
        for user in ("alice", "bob") * 2
    ]
    winners = [
        (user, job) for user, racer in racers if (job := racer.communicate()[0].decode().strip())
    ]
    held = [lab.json(user, f"vclust show --json {job}")["vms"][0]["cores"] for user, job in winners]
    assert sorted(map(tuple, held)) == CORES[:2]
    for user, job in winners:
        lab.sh(user, f"vclust cancel {job}")


def test_a_batch_job_outlives_the_job_that_submitted_it(lab):
    inner = lab.sh("alice", "vclust alloc host -- vclust batch host:2").stdout
    assert len(lab.sh("alice", f"vclust run -j {inner} -- echo").stdout.split()) == 2
    lab.sh("alice", f"vclust cancel {inner}")


def test_delete_kills_what_hides_and_what_forks_for_ever(lab):
    # Each process starts the next and exits, so the load is bounded; the count bounds its life.
    hop = "[ $1 -gt 0 ] && setsid env -i sh ./hop $(($1 - 1)) & echo $1 >>hops"
    lab.sh("alice", "cat >hop", feed=hop.encode())
    command = "for i in 1 2 3; do sh hop 99999; done; setsid env -i sleep 600 & "
    command += "until [ $(wc -l <hops) -gt 100 ]; do sleep 0.1; done"
    lab.sh("alice", f"vclust alloc host -- sh -c '{command}' <&- >&- 2>&-")
    counts = lab.sh("alice", "wc -l <hops; sleep 0.5; wc -l <hops").stdout.split()
    assert counts[0] == counts[1]


def test_init_sweeps_orphans_and_leaves_the_living(lab):
    dead, live = lab.detach("alice", "host"), lab.detach("bob", "host")
    lab.sh("alice", "vclust run -- sh -c 'setsid env -i sleep 600 <&- >&- 2>&- &'")
    doomed = lab.processes("vclust.", users=["alice"])
    for action in ("suspend", "kill"):
        for process in doomed:
            getattr(process, action)()
    eventually(lambda: not lab.processes("vclust.", users=["alice"]))
    assert lab.helper("bob", "init", {})["swept"] == [dead]
    assert lab.processes(users=["alice"]) == []
    assert [lab.state(job) for job in (dead, live)] == ["lost", "running"]
    lab.sh("bob", f"vclust cancel {live}")
    lab.sh("alice", "vclust ps")


@pytest.mark.slow
def test_init_never_sweeps_a_job_that_is_starting(lab):
    sweeper = lab.start("root", f"until [ -e /tmp/enough ]; do {HELPER} init </dev/null; done")
    for _ in range(3):
        lab.sh("alice", "vclust wait $(vclust batch host -- true) && vclust alloc host -- true")
    lab.sh("root", "touch /tmp/enough")
    answers = sweeper.communicate()[0].splitlines()
    assert len(answers) > 3
    assert {json.dumps(json.loads(answer)) for answer in answers} == {'{"swept": []}'}


def test_after_a_restart_of_the_host_its_jobs_are_released(lab):
    job = lab.detach("alice", "--exclusive host")
    doomed = lab.processes()
    for action in ("suspend", "kill"):
        for process in doomed:
            getattr(process, action)()
    eventually(lambda: not lab.processes())
    eventually(lambda: not any((it / "cgroup.procs").read_text() for it in lab.job_cgroups()))
    lab.sh("root", "rm -r /run/vclust/jobs /tmp/vclust-61001")
    for cgroup in lab.job_cgroups():
        cgroup.rmdir()
    lab.sh("bob", f"vclust alloc --exclusive -c{len(CORES)} host -- true")
    assert lab.state(job) == "lost"


def test_a_job_runs_and_ends_through_an_outage_of_etcd(lab):
    job = lab.detach("alice", "host")
    members = "$(cat /run/etcd?.pid)"
    lab.sh("root", f"kill -STOP {members}")
    try:
        listing = lab.start("alice", "vclust ps")
        assert lab.sh("alice", "vclust run -- echo alive").stdout == "alive"
        cancel = lab.start("alice", f"vclust cancel {job}")
        eventually(lambda: not lab.job_cgroups())
        assert b"cannot reach etcd" in listing.communicate()[1]
        assert listing.returncode == cancel.wait(60) == 0
    finally:
        lab.sh("root", f"kill -CONT {members}")
    lab.helper("bob", "init", {})
    assert lab.state(job) == "cancelled"
    lab.sh("alice", "vclust ps")


def test_a_password_is_private_refused_when_loose_and_renewed_when_wrong(lab):
    file = "~/.local/state/vclust/passwords/*"
    mode, password = lab.sh(
        "alice", f"vclust ps >/dev/null; stat -c %a {file}; cat {file}"
    ).stdout.split()
    assert mode == "600"
    assert password != lab.sh("bob", f"vclust ps >/dev/null; cat {file}").stdout
    job = lab.detach("alice", "host")
    seen = json.dumps([lab.inside("dump"), [(p.cmdline(), p.environ()) for p in lab.processes()]])
    assert password not in seen
    lab.sh("alice", f"vclust cancel {job}; chmod 640 {file}")
    for command in ("ps", "alloc host -- true"):
        assert "chmod 600" in lab.sh("alice", f"vclust {command}", 2).stderr
    lab.sh("alice", f"chmod 600 {file}; echo wrong >{file}; vclust ps --all")
    lab.inside("set_password", "vclust-alice")
    assert lab.sh("alice", f"vclust ps --all >/dev/null; cat {file}").stdout == password


def test_a_job_whose_directory_cannot_be_made_is_on_record_as_failed_with_that_cause(lab):
    locked = "mkdir -p locked/site-jobs/$(hostname); chmod 500 locked/site-jobs/*"
    lab.sh("alice", f"{locked}; VCLUST_JOB_DIR=~/locked vclust alloc -d -J homeless host", 125)
    (job,) = (
        it for it in lab.json("alice", "vclust ps --ended --json") if it["name"] == "homeless"
    )
    assert (job["state"], job["reason"].endswith("Permission denied.")) == ("failed", True)
