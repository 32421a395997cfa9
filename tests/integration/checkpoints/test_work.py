"""A restore takes up a job's script, its services and its tasks."""

import json
from collections import Counter

import pytest

from tests.support import current_qemu
from tests.support.guests import offline
from tests.support.user import eventually

# It writes without a pause, so a checkpoint always finds output on its way.
CHATTER = """
i=0
until [ -e /stop ]; do i=$((i + 1)); echo $i; echo e$i >&2; done
echo last $i; exit 7
"""
SWEEP = "".join(
    f"printf 'begun {n} '; until [ -e /go ]; do usleep 50000; done; echo ended; echo {n} >>/ran\n"
    for n in range(1, 7)
)


def test_the_script_goes_on_in_the_same_files_and_gives_the_job_its_status(vms):
    offline(vms).write("script", CHATTER)
    job = vms.sh("vclust batch -b script -o out -e err tiny").out.strip()
    eventually((vms.home / "out").read_text)
    vms.sh("vclust ckpt --continue ck")
    assert "vclust batch -r ck" in vms.sh("vclust ckpt ck").err
    assert (vms.job(job)["state"], vms.job(job)["exit_status"]) == ("checkpointed", 75)
    so_far = (vms.home / "out").read_text()
    looked = vms.sh("vclust alloc -r ck -- vclust run -- true")
    assert "logs/script.log" in looked.err
    assert (vms.home / "out").read_text() == so_far
    heir, other = (vms.sh("vclust batch -r ck").out.strip() for _ in range(2))
    for job in (heir, other):
        vms.sh(f"vclust run -j {job} -- touch /stop; vclust wait {job}", 7)
    *numbers, last = (vms.home / "out").read_text().splitlines()
    assert numbers == [str(n + 1) for n in range(int(last.split()[1]))]
    assert (vms.home / "err").read_text().split() == [f"e{n}" for n in numbers]
    copy = (vms.home / f"vclust-{other}.out").read_text().split("\n")
    assert str(so_far.count("\n") + 2) in copy
    assert "1" not in copy or so_far == ""


def test_services_and_tasks_go_on_and_each_restore_has_its_own_record(vms):
    offline(vms).write("sweep", SWEEP)
    job = vms.detach("tiny:2")
    vms.sh(
        """set -e
        vclust service start talker -w vm1 --pty -- sh -c 'echo early; exec cat'
        vclust service start done -w vm0 -- sleep 1000; vclust service stop done
        vclust task submit --log log --from sweep"""
    )
    eventually(lambda: vms.sh("vclust task output --log log").out.count("begun") == 2)
    assert "are lost" not in vms.sh("vclust ckpt ck").err
    assert vms.job(job)["state"] == "checkpointed"
    listed = Counter(task["state"] for task in vms.json("vclust task list --log log --json"))
    assert listed == {"running": 2, "pending": 4}
    first, second = vms.detach("-r ck"), vms.detach("-r ck")
    for job in (first, second):
        vms.env["VCLUST_JOB_ID"] = job
        states = {it["name"]: it["state"] for it in vms.json("vclust service list --json")}
        assert states == {"talker": "running", "done": "stopped"}
        assert "early" in vms.sh("vclust service logs talker").out
        vms.sh("vclust run -- touch /go; vclust task wait")
        assert vms.lines("vclust task output") == [f"begun {n} ended" for n in range(1, 7)]
        assert sorted(line[-1] for line in vms.lines("vclust run -- cat /ran")) == [*"123456"]
        assert {task["attempts"] for task in vms.json("vclust task list --json")} == {1}
    vms.await_echo("vclust attach talker", b"late\n")
    vms.sh(f"vclust service stop talker && vclust cancel {first} {second}")
    events = [json.loads(line) for line in (vms.home / "log").read_text().splitlines()]
    assert sorted(it["id"] for it in events if it["event"] == "result") == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_a_tasks_input_and_its_lines_in_a_shared_file_are_neither_lost_nor_repeated(vms):
    offline(vms).sh("seq 500000 >numbers")
    vms.detach("tiny:2")
    gate = "touch /here; until [ -e /go ]; do usleep 50000; done"
    vms.write("lines", f"printf half; {gate}; echo ' and half'\n")
    reader = f"dd bs=1000 count=1 2>/dev/null; {gate}; cat"
    vms.sh(f"vclust task submit -i numbers -o copy -- sh -c '{reader}'")
    vms.sh("vclust task submit -o shared --from lines")
    eventually(lambda: not vms.sh("vclust run -- ls /here", None).returncode)
    vms.sh(
        "vclust ckpt ck; vclust alloc -r ck -- sh -c 'vclust run -- touch /go; vclust task wait'"
    )
    vms.sh("cmp numbers copy")
    assert (vms.home / "shared").read_text() == "half and half\n"


def test_a_vanished_file_is_named_and_a_changed_program_is_refused(vms):
    offline(vms).env |= current_qemu.environment()
    vms.write("d/gone", "")
    vms.write("d/place/file", "")
    vms.detach("tiny --mount d:/d")
    start = """cp /.vclust/bin/busybox /d/sleep; cd /d/place
        /d/sleep 1000 </d/gone >/dev/null 2>&1 &
        until [ "$(readlink /proc/$!/exe)" = /d/sleep ]; do usleep 50000; done"""
    vms.sh(f"vclust run -- sh -c '{start}'; vclust ckpt ck; rm -r d/gone d/place")
    said = vms.sh("vclust alloc -r ck -- vclust run -- pidof sleep").err
    for name in ("gone", "place"):
        assert f"vm0 has {vms.home}/d/{name} open, which has vanished" in said
    said = vms.sh("echo >>d/sleep; vclust alloc -r ck -- true", 125).err
    assert f"runs {vms.home}/d/sleep, which has changed" in said


@pytest.mark.slow
def test_freed_memory_is_left_out(vms):
    offline(vms).detach("--mem-per-cpu 1G --boot-timeout 110 tiny")
    fill = "dd if=/dev/urandom of=/dev/shm/x bs=1M count=300"
    vms.sh(f"vclust run -- {fill}; vclust ckpt --continue full; vclust run -- rm /dev/shm/x")
    vms.sh("vclust ckpt freed")
    full, freed = (int(vms.sh(f"du -sm {name}").out.split()[0]) for name in ("full", "freed"))
    assert full - freed > 270


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("is_current", [False, True])
def test_a_checkpoint_of_a_vm_that_runs_on_has_its_memory_and_disks_of_one_moment(vms, is_current):
    """The script rewrites a file in memory and one on a disk, and checks both in each round."""
    offline(vms).env |= current_qemu.environment() if is_current else {}
    vms.write(
        "script",
        """until [ -e /stop ]; do
            sum=$(head -c 3000000 /dev/urandom | tee /memory /data/file | md5sum)
            sync; echo 3 >/proc/sys/vm/drop_caches
            [ "$(md5sum </memory)$(md5sum </data/file)" = "$sum$sum" ] || exit 1
            echo round
        done""",
    )
    job = vms.sh(
        "vclust batch -b script -o out --disk 1G:/data --boot-timeout 110 tiny"
    ).out.strip()
    eventually(lambda: "round" in (vms.home / "out").read_text(), 200)
    for number in range(4):
        vms.sh(f"vclust ckpt --continue ck{number}")
    vms.sh(f"vclust run -- touch /stop; vclust wait {job}")
    for number in range(4):
        job = vms.sh(f"vclust batch -r ck{number} -o out{number}").out.strip()
        eventually(lambda: (vms.home / f"out{number}").read_text().count("round") > 1, 100)  # noqa: B023
        vms.sh(f"vclust run -- touch /stop; vclust wait {job}")


@pytest.mark.slow
def test_of_jobs_that_restore_at_once_one_goes_on_in_the_tasks_files(vms):
    offline(vms).detach("tiny")
    task = "echo 1; until [ -e /go ]; do usleep 50000; done; echo 2"
    vms.sh(f"vclust task submit --log log -o t%t.out -- sh -c '{task}'")
    eventually(lambda: (vms.home / "t1.out").exists() and (vms.home / "t1.out").read_text())
    vms.write("finish", "vclust run -- touch /go; vclust task wait; vclust task output >done$$")
    vms.sh("vclust ckpt ck")
    started = [
        vms.start(f"vclust {how} -r ck -- sh finish") for how in ("alloc", "batch -W", "batch -W")
    ]
    said = [process.communicate(timeout=100)[1] for process in started]
    assert [process.returncode for process in started] == [0] * 3
    assert sum(b"files of its own" in text for text in said) == 2
    assert [path.read_text() for path in vms.home.glob("done*")] == ["1\n2\n"] * 3
    assert (vms.home / "t1.out").read_text() == "1\n2\n"


@pytest.mark.slow
def test_a_job_whose_host_command_is_cut_short_or_that_is_given_a_task_meanwhile_is_no_success(vms):
    job = offline(vms).sh("vclust batch tiny -- sleep 1000").out.strip()
    vms.sh(f"vclust ckpt ck; vclust wait {job}", 75)
    job = vms.detach("tiny:2")
    saving = vms.start("vclust ckpt late")
    eventually(lambda: list(vms.home.glob("late/files-*/*")))
    is_accepted = not vms.sh(f"vclust task submit -j {job} -- sleep 1000", None).returncode
    saving.communicate(timeout=60)
    assert vms.job(job)["exit_status"] == (75 if is_accepted else 0)
