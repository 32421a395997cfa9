"""What outlives a job, and how a new one goes on from it."""

import json

from tests.support.user import processes

ALLOC = "vclust alloc host:2 -- vclust task submit --wait"
SWEEP = "--from cases --log sweep.jsonl"


def states(user, where="--log sweep.jsonl"):
    return [(it["id"], it["outcome"]) for it in user.json(f"vclust task list --json {where}")]


def test_resume_after_a_killed_launcher_runs_only_what_has_not_succeeded(user):
    user.configure("grace-period: 1\n")
    slow = "echo $JOB_ID >>ran; [ -e again ] || { echo first; touch up$JOB_ID; sleep 100; }"
    lines = ["echo $JOB_ID >>ran; echo kept", "echo $JOB_ID >>ran; [ -e again ]", slow, slow, slow]
    user.write("cases", "\n".join(lines))
    job = user.detach("host:2")
    user.sh(f"vclust task submit {SWEEP}; until [ -e up3 -a -e up4 ]; do sleep 0.02; done")
    user.sh("vclust task list")
    assert f"job {job} is using" in user.sh(f"{ALLOC} {SWEEP} --resume", 2).err
    (launcher,) = processes("vclust.launcher")
    launcher.kill()
    user.sh(f"vclust task wait -j {job}", 1)
    expected = [(1, "exited"), (2, "exited"), (3, "lost"), (4, "lost"), (5, "not-started")]
    assert states(user) == states(user, f"-j {job}") == expected
    with (user.home / "sweep.jsonl").open("a") as log:
        log.write('{"event":"result","id":3,"outcome":"exi')
    assert "Add --resume" in user.sh(f"{ALLOC} {SWEEP}", 2).err
    user.write("cases", "\r\n".join(["echo $JOB_ID >>ran", *reversed(lines)]))
    resumed = user.sh(f"rm ran; touch again; {ALLOC} {SWEEP} --resume")
    assert "5 queued; 1 need not run again" in resumed.err
    assert user.lines("cat ran") == [*"23456"]
    assert user.sh("vclust task output --log sweep.jsonl").out == "kept\n"
    assert all(json.loads(line) for line in (user.home / "sweep.jsonl").read_text().splitlines())


def test_a_job_that_ends_first_says_so_and_its_log_alone_is_enough_to_resume(user):
    submit = "vclust task submit --log sweep.jsonl --env A=1 -- sh -c 'echo $A$B >x'"
    user.write("script", f"vclust task limit 0; {submit}")
    assert "--resume --log" in user.sh("vclust alloc host -- sh script", 1).err
    assert user.job(1)["tasks"]["failed"] == 1
    other = "vclust task submit -W -- true; vclust task submit -W --resume --log ../sweep.jsonl"
    resumed = user.sh(f"mkdir away; cd away; B=2 vclust alloc host -- sh -c '{other}'")
    assert "the ids 1 now mean tasks of" in resumed.err
    assert (user.home / "x").read_text() == "12\n"


def test_a_log_that_cannot_grow_pauses_the_queue_and_loses_nothing(user):
    job = user.env["VCLUST_JOB_ID"] = user.detach("host")
    wait = "until [ -e go ]; do sleep 0.02; done"
    user.write("cases", f"{wait}\n" + "sleep 0.1; echo $JOB_ID >>ran\n" * 4 + f": {'x' * 20000}")
    user.sh(f"vclust task submit {SWEEP}; vclust task list")
    (launcher,) = processes("vclust.launcher")

    def limit_files(size):
        user.sh(f"prlimit --pid {launcher.pid} --fsize={size}:unlimited")

    limit_files((user.home / "sweep.jsonl").stat().st_size + 10)
    assert "File too large" in user.sh("vclust task submit --log sweep.jsonl -- true", 125).err
    waiting = user.start("touch go; vclust task wait")
    assert any(b"No task starts until" in line for line in waiting.stderr)
    assert "pending" in user.sh("vclust task wait --timeout 1.5", 124).err
    limit_files("unlimited")
    assert waiting.wait(60) == 0
    user.sh(f"vclust cancel {job}")
    assert user.lines("cat ran") == [*"2345"]
    assert states(user) == [(task, "exited") for task in range(1, 7)]


def test_an_ended_job_lists_only_its_own_tasks_as_it_left_them(user):
    user.write("cases", "true\n[ -e again ]\n")
    user.sh(f"{ALLOC} {SWEEP}", 1)
    more = (
        "vclust task submit -W -- false; vclust task submit -W --log sweep.jsonl --resume -- true"
    )
    user.sh(f"vclust alloc host -- sh -c '{more}'")
    user.sh(f"touch again; {ALLOC} {SWEEP} --resume")
    found = [user.json(f"vclust task list -j {job} --json") for job in (1, 2, 3)]
    assert [[(it["id"], it["status"]) for it in of_job] for of_job in found] == [
        [(1, 0), (2, 1)],
        [(1, 1), (3, 0)],
        [(1, 0), (2, 0)],
    ]


def test_resume_tells_directories_apart_keeps_shared_output_and_survives_a_changed_log(user):
    user.env["VCLUST_JOB_ID"] = user.detach("host")
    submit = "vclust task submit -W --resume --log ../log"
    said = user.sh(f"for d in a b a; do mkdir -p $d; (cd $d; {submit} -- mktemp x.XXX); done")
    assert said.out.split() == [*"121"]
    assert "from another directory" in said.err
    assert len(list(user.home.glob("[ab]/x.*"))) == 2
    user.sh(f"cd a; {submit} -o all --from -", 1, b"echo one\ncat late")
    user.sh(f"cd a; echo two >late; {submit} -o all --from -", 0, b"cat late")
    assert (user.home / "a/all").read_text() == "one\ntwo\n"
    spoiler = b"echo >>../log\nuntil vclust task show 7 | grep -q changed; do sleep .1; done\n:"
    user.sh(f"cd a; {submit} --from -", 1, spoiler)
    assert "another program has changed" in user.sh("vclust task show 7").out
    user.sh(f"vclust task submit -W -- true && cd a && {submit} --from -", 0, b"true")
    user.sh("vclust cancel")
