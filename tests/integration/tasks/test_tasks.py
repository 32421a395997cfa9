"""The task queue, while its job runs."""

from pathlib import Path

import pytest

from tests.support.user import TWO_CPUS, eventually, processes

AWAIT = "until [ -e {} ]; do sleep 0.02; done"


def inside(user, arguments):
    user.configure("grace-period: 1\n")
    job = user.env["VCLUST_JOB_ID"] = user.detach(arguments)
    yield user
    user.sh(f"vclust cancel {job}")


@pytest.fixture
def two(user):
    yield from inside(user, "host:2")


@pytest.fixture
def two_vms(vms):
    yield from inside(vms, f"{TWO_CPUS} --mem-per-cpu 128 tiny:2")


def tasks(user, arguments=""):
    return {task["id"]: task for task in user.json(f"vclust task list --json {arguments}")}


def test_results_say_how_each_task_ended_and_retry_runs_only_failures(one):
    one.write("cases", "echo out; echo err >&2\r\n\r\n[ $VCLUST_TASK_ATTEMPT = 4 ]\nkill -9 $$\n")
    script = """
        vclust task submit --from cases --log sweep.jsonl --retries 1
        vclust task submit --timeout 0.3 -- sh -c 'trap "exit 0" TERM; sleep 100 & wait'
        vclust task submit -- nowhere
        vclust task submit --cwd /nowhere -- true
        vclust task submit -- awk 'BEGIN { s = "x"; while (length(s) < 3e7) s = s s }'
        vclust task wait"""
    waited = one.sh(script, 1)
    assert waited.out.split() == ["1-3", "4", "5", "6", "7"]
    assert "2 succeeded, 5 failed" in waited.err
    found = tasks(one)
    assert [(it["outcome"], it["status"], it["attempts"]) for it in found.values()] == [
        ("exited", 0, 1),
        ("exited", 1, 2),
        ("signalled", 137, 2),
        ("timed-out", 124, 1),
        ("not-started", 127, 1),
        ("not-started", 126, 1),
        ("exited", 0, 1),
    ]
    assert found[5]["reason"] == "nowhere: command not found"
    assert "cannot enter /nowhere" in one.sh("vclust task show 6").out
    big, small = found[7], found[1]
    assert big["peak_memory"] > 3e7 > small["peak_memory"]
    assert 0 < big["cpu_time"] < 60
    assert big["submitted_at"] < big["started_at"] < big["ended_at"]
    printed = one.sh("vclust task output 1")
    assert (printed.out, printed.err) == ("out\n", "err\n")
    assert sorted(p.name for p in (one.home / "sweep.jsonl.d").iterdir()) == ["1.err", "1.out"]
    assert one.sh("vclust task retry --failed; vclust task wait 1-2").out == "2-6\n"
    assert [it["attempts"] for it in tasks(one, "1-2").values()] == [1, 4]
    assert "never run again" in one.sh("vclust task retry 1", 2).err


def test_a_task_has_its_surroundings_and_its_files_are_on_the_host(one):
    data = bytes(range(256)) * (6 << 10)
    one.write("in.1", data)
    show = "echo $VCLUST_TASK_ID $VCLUST_TASK_NAME $VCLUST_TASK_SLOTS $JOB_ID $JOB_NAME $NSLOTS"
    one.sh(
        f"""set -e
        vclust task submit -i in.%t -o new/%x-%t -- cat
        vclust task submit --name 'a b' --env A='$x,y' --cwd /tmp --merge -o 100% -- \\
            sh -c '{show} $SGE_O_WORKDIR $PWD $A; echo error >&2; cat; echo $OWN'
        printf 'echo a\\necho b\\n' | vclust task submit --from - -o shared
        vclust task wait""",
        env={"OWN": "caller's"},
    )
    assert (one.home / "new/cat-1").read_bytes() == data
    own = "caller's" if one.template == "host" else ""
    assert (one.home / "100%").read_text() == f"2 a b 1 2 a b 1 /tmp /tmp $x,y\nerror\n{own}\n"
    assert (one.home / "shared").read_text() == "a\nb\n"
    assert "caller's" not in Path(tasks(one)[1]["log"]).read_text()


def test_cancel_ends_all_that_a_task_has_started(one):
    task = '(trap "" TERM; setsid sleep 1001 &); trap "echo term; exit 0" TERM; '
    task += "echo up; sleep 1002 & wait"
    one.sh(f"vclust task submit -- sh -c '{task}'; vclust task submit -- true")
    count = "vclust run -- ps -eo args | grep -c '^sleep 100[12]'"
    eventually(lambda: "up" in one.sh("vclust task output 1").out)
    eventually(lambda: int(one.sh(count, None).out) == 2)
    assert "cancelled 1-2" in one.sh("vclust task cancel --all").err
    assert int(one.sh(count, None).out) == 0
    assert [(it["state"], it["attempts"]) for it in tasks(one).values()] == [
        ("cancelled", 1),
        ("cancelled", 0),
    ]
    assert one.sh("vclust task output 1").out == "up\nterm\n"
    one.sh("vclust task wait", 1)


def test_priority_limit_and_slots_decide_what_runs(two):
    two.sh("""set -e
        vclust task limit 0
        for p in 0 5 -5 5; do vclust task submit -p $p -- sh -c 'echo $JOB_ID >>order'; done""")
    assert "4 pending" in two.sh("vclust task wait --timeout 0.2", 124).err
    assert two.sh(
        "vclust task limit 1; vclust task wait; vclust task limit; cat order"
    ).out.split() == [*"12413"]
    alone = "mkdir busy$VCLUST_RANK && sleep 0.01 && rmdir busy$VCLUST_RANK\n"
    two.write("cases", alone * 40)
    two.sh("vclust task limit none; vclust task submit -W --from cases")
    assert {it["vms"][0] for it in tasks(two, "5-44").values()} == {"vm0", "vm1"}
    two.sh("vclust task submit -W -w vm1 --name there --from cases")
    assert {it["vms"][0] for it in tasks(two, "--name there").values()} == {"vm1"}


def test_bad_submissions_are_refused_and_nothing_is_lost(two):
    cases = two.write("cases", "true\n")
    for arguments, cause in {
        "submit -c 2 -- true": "can never start: the largest VM for it has 1",
        "submit -c 3 --mpi -- true": "can never start",
        "submit -c 0 -- true": "cores must be",
        "submit -w vm2 -- true": "no VM 'vm2'",
        "submit --from cases --log cases": "not a task log",
        "submit --from cases --log no/log": "No such file",
        "submit --from cases -o cases": "would overwrite",
        "submit --from cases --name cases -o ./%x": "would overwrite",
        "submit -i ./x.%t -o x.%t -- cat": "both the input and the output",
        "submit --from cases --resume": "needs the log",
        "submit --log missing --resume": "no task log",
        "submit -i missing -- cat": "plain file",
        "show 1": "no task 1",
        "cancel": "say which",
        "limit many": "not a limit",
    }.items():
        assert cause in two.sh(f"vclust task {arguments}", 2).err
    assert cases.read_text() == "true\n"
    assert tasks(two) == {}


def test_output_that_cannot_be_written_is_no_success(two):
    (two.home / "out.1").symlink_to("/dev/full")
    two.sh("vclust task submit -W -o out.%t -- echo text", 1)
    two.sh("vclust task submit -W -o /proc/no/%t -- true", 1)
    first, second = tasks(two).values()
    assert (first["outcome"], second["outcome"]) == ("lost", "not-started")
    assert "No space left" in first["reason"]


def test_the_tasks_of_a_lost_host_rank_run_elsewhere_and_only_there(two):
    task = f"echo $PPID >>agents; {AWAIT.format('go')}; echo $VCLUST_RANK >>ran"
    two.sh(f"vclust task submit -w vm1 -- sh -c '{AWAIT.format('go')}'")
    two.sh(f"vclust task submit -- sh -c '{task}'; vclust task submit -w vm0 -- true")
    agent = int(eventually(lambda: two.sh("cat agents", None).out))
    next(it for it in processes("vclust.guest") if it.pid == agent).kill()
    two.sh("vclust task wait 3; touch go; vclust task wait 1-2")
    assert (two.home / "ran").read_text() == "1\n"
    found = tasks(two)
    assert (found[2]["vms"], found[2]["attempts"]) == (["vm1"], 2)
    assert (found[3]["outcome"], found[3]["attempts"]) == ("not-started", 0)
    assert "vm0 is gone" in found[3]["reason"]


def test_mpirun_reaches_its_vms_and_the_tasks_of_a_lost_vm_are_requeued(two_vms):
    """tiny has no MPI, so a script stands for mpirun. The lab has a real one."""
    script = "for vm in $(cat $1); do $VCLUST_RSH -x $vm hostname; done; $VCLUST_RSH vm1 exit $0"
    two_vms.configure(f"mpirun: sh -c '{script}' %{{slots}} %{{machinefile}}\n")
    two_vms.sh("vclust task submit -W --mpi -c 3 --merge -- unused", 1)
    assert tasks(two_vms)[1]["status"] == 3
    assert two_vms.sh("vclust task output").out.split() == ["vm0", "vm0", "vm1"]
    two_vms.sh("vclust task submit -W --mpi -w vm0 -- unused", 1)
    assert "no free slot in 'vm1'" in two_vms.sh("vclust task output 2").err

    group = "/sys/fs/cgroup$(sed -n s/^0:://p /proc/self/cgroup)"
    task = f"[ $VCLUST_TASK_ATTEMPT = 2 ] || poweroff -f; cat {group}/cpu.weight; echo {group} >&2"
    said = two_vms.sh(
        f"vclust task submit -W -c 2 -- sh -c '{task}' &>/dev/null; vclust task output 3"
    )
    assert said.out == "200\n"
    (vm,) = tasks(two_vms)[3]["vms"]
    two_vms.sh(f"vclust run -w {vm} -- test ! -e {said.err.strip()}")


def test_tasks_go_on_without_etcd_which_gets_only_the_counts(two):
    two.sh("vclust task submit -W --name secret -- true")
    counts = eventually(lambda: [it["tasks"] for it in two.stored().values() if "tasks" in str(it)])
    assert sum(counts[0].values()) == 1
    assert "secret" not in str(two.stored())
    (etcd,) = processes("--data-dir=data")
    etcd.suspend()
    try:
        two.sh("vclust task submit -W --from -", feed=b"true\n" * 50)
        assert {it["state"] for it in tasks(two).values()} == {"succeeded"}
        assert len(tasks(two)) == 51
    finally:
        etcd.resume()
