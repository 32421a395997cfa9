"""Allocating, finding and describing jobs."""

import json
import os
import time

import jsonschema
import pytest

import vclust
from tests.support.terminal import Terminal
from tests.support.user import BIN, CLIENT, eventually
from vclust.system.package import shipped


def test_version(user):
    assert user.sh("vclust --version").out == f"vclust {vclust.__version__}\n"


def test_alloc_runs_a_command_here_with_the_job_as_its_target(user):
    script = "echo $VCLUST_JOB_ID $VCLUST_JOB_NAME; cat; vclust run -w vm1 -- echo inside; exit 22"
    result = user.sh(f"vclust alloc -J work host:2 -- sh -c '{script}'", 22, feed=b"fed\n")
    assert (result.out, result.err) == ("1 work\nfed\ninside\n", "")
    assert [user.job(1)[key] for key in ("state", "exit_status")] == ["failed", 22]


def test_alloc_reports_a_command_that_cannot_run_as_a_shell_does(user):
    assert "command not found" in user.sh("vclust alloc host -- nonesuch", 127).err
    user.sh("vclust alloc host -- /etc/passwd", 126)
    user.write("plain", "exit 6\n", 0o755)
    user.sh("vclust alloc host -- ./plain", 6)


def test_the_command_of_alloc_inherits_descriptors(user):
    assert user.lines("vclust alloc host -- cat <(echo passed)") == ["passed"]


def test_a_word_that_is_one_jobs_id_and_anothers_name_is_refused(user):
    user.detach("-J 9 host"), user.detach("-J 1 host")
    assert "Use -j or -J" in user.sh("vclust cancel 1", 2).err
    user.sh("vclust cancel 9 2")


def test_json_follows_its_schema(user):
    schema = json.loads(shipped("schemas/job.schema.json").read_bytes())
    job = user.detach("host")
    found = [user.job(job), *user.json("vclust ps --json")]
    found.append(user.json(f"vclust cancel && vclust wait --json {job}", status=143))
    for record in found:
        jsonschema.validate(record, schema)
    assert found[0].keys() == schema["properties"].keys()


def test_vclust_called_by_its_path_is_found_inside_the_job(user):
    script = f"{BIN}/vclust alloc host -- vclust run -- echo found"
    assert user.lines(script, env={"PATH": "/usr/bin:/bin"}) == ["found"]


@pytest.mark.parametrize(
    ("shell", "rc", "text"),
    [
        ("bash", ".bashrc", "PS1='mine> '"),
        ("zsh", ".zshrc", "PS1='mine> '"),
        ("fish", ".config/fish/config.fish", "function fish_prompt; printf 'mine> '; end"),
        ("sh", ".unused", ""),
    ],
)
def test_the_shell_has_the_job_in_the_users_own_prompt(user, shell, rc, text):
    user.write(rc, text + "\n")
    user.mkdir(user.write(".local/share/fish/.keep", "").with_name("generated_completions"))
    env = {"SHELL": shell, "XDG_RUNTIME_DIR": str(user.home), "TMPDIR": str(user.home)}
    prompt = "(vclust 1 lab) " + ("mine> " if text else "$ ")
    with Terminal(user, "exec vclust alloc -J lab host", env) as terminal:
        terminal.expect(prompt)
        terminal.type("vclust run -- sh -c 'expr 40 + 2; exec sleep 600'\r")
        terminal.expect("42\r\n")
        terminal.type("\x03")  # ends that command, and not the job
        terminal.expect(prompt)
        terminal.type("exit 3\r")
        assert terminal.status() == 3


def test_ps_and_show_describe_live_jobs(user):
    assert user.json("vclust ps --json") == []
    first, second = (
        user.detach("-J one -t 90 -c2 --mem-per-cpu 1M host,host:2"),
        user.detach("host"),
    )
    listed = user.json("vclust ps --json")
    assert [
        [job[key] for key in ("id", "name", "user", "state", "definition")] for job in listed
    ] == [
        [first, "one", user.account.name, "running", "host,host:2"],
        [second, None, user.account.name, "running", "host"],
    ]
    assert "1:30:00" in user.sh("vclust ps").out
    vms = user.json("vclust show -J one --json")["vms"]
    assert [
        [vm[key] for key in ("rank", "name", "host", "state", "cpus", "memory")] for vm in vms
    ] == [[rank, f"vm{rank}", os.uname().nodename, "running", 2, 2] for rank in range(3)]
    assert "vm2" in user.sh("vclust show one").out
    user.sh(f"vclust cancel one {second}")
    assert user.json("vclust ps --json") == []
    assert [job["state"] for job in user.json("vclust ps --ended --json")] == ["cancelled"] * 2


def test_the_target_is_j_then_name_then_environment_then_the_only_job(user):
    which = "-- printenv VCLUST_JOB_ID"
    assert "no running job" in user.sh(f"vclust run {which}", 2).err
    a = user.detach("-J a host")
    assert user.lines(f"vclust run {which}") == [a]
    b = user.detach("-J b host")
    error = user.sh(f"vclust run {which}", 2).err
    assert f"{a} (a)" in error
    assert f"{b} (b)" in error
    assert user.lines(f"VCLUST_JOB_ID={b} vclust run {which}") == [b]
    assert user.lines(f"VCLUST_JOB_ID={b} vclust run -J a {which}") == [a]
    assert user.lines(f"vclust run -J a -j {b} {which}") == [b]
    assert "no job '../1'" in user.sh(f"vclust run -j ../1 {which}", 2).err
    user.sh(f"vclust cancel {a} {b}")
    assert "has ended" in user.sh(f"vclust run -j {a} {which}", 2).err
    assert "already ended" in user.sh(f"vclust cancel {a}").err


def test_batch_returns_an_id_and_writes_output_to_a_file(user):
    script = "until [ -e go ]; do sleep 0.05; done; vclust run -- echo out; echo err >&2; exit 4"
    job = user.sh(f"vclust batch host -- sh -c '{script}'").out.strip()
    assert "has not ended" in user.sh(f"vclust wait --timeout 0.2 {job}", 124).err
    user.write("go", "")
    user.sh(f"vclust wait {job}", 4)
    assert (user.home / f"vclust-{job}.out").read_text() == "out\nerr\n"
    assert user.sh(f"vclust logs --output {job}").out == "out\nerr\n"
    assert "failed, with status 4\nout\nerr\n" in user.sh(f"vclust logs {job}").out
    assert user.json(f"vclust wait --json -j {job}", status=4)["state"] == "failed"


def test_batch_output_names_and_a_script_from_windows(user):
    user.write("job.sh", b"\xef\xbb\xbf\r\n#!/bin/bash -e\r\necho ${BASH+bash}\r\necho bad >&2\r\n")
    user.sh("vclust batch -J n -o %x-%j.%%o -e %j.err -E job.sh host && rm job.sh && vclust wait n")
    assert (user.home / "n-1.%o").read_text() == "bash\n"
    assert (user.home / "1.err").read_text() == "bad\n"


@pytest.mark.parametrize("template", ["host", "tiny"])
def test_a_batch_script_runs_in_vm0_beside_a_host_script(vms, template):
    vms.write("guest.sh", "cat; echo guest $VCLUST_RANK of $VCLUST_COUNT\r\nexit 5\r\n")
    vms.write("host.sh", "echo host ${VCLUST_RANK-none}\n")
    vms.sh(f"vclust wait $(vclust batch -b guest.sh -E host.sh -o out {template}:2)", 5)
    assert vms.lines("cat out") == ["guest 0 of 2", "host none"]


def test_run_waits_for_a_batch_job_to_start(vms):
    script = (
        "job=$(vclust batch --cold tiny); vclust ps; vclust run -- hostname; vclust cancel $job"
    )
    output = vms.sh(script).out
    assert "starting" in output
    assert output.endswith("vm0\n")


def test_a_batch_job_outlives_the_job_that_submitted_it(user):
    inner = user.sh("vclust alloc host -- vclust batch host").out.strip()
    assert user.lines(f"vclust run -j {inner} -- echo alive") == ["alive"]
    user.sh(f"vclust cancel {inner}")
    assert "from a host rank" in user.sh("vclust run --new host -- vclust batch host", 2).err


def test_results_are_kept_for_seven_days(user):
    live = user.detach("host")
    user.sh("vclust alloc host -- true && vclust alloc host -- true")
    for job, days in ((live, 9), ("2", 7.1), ("3", 6.9)):
        then = time.time() - days * 86400
        os.utime(user.job(job)["directory"], (then, then))
    key = "/vclust/global/ended/" + "2".zfill(20)
    aged = json.dumps(user.stored()[key] | {"ended_at": time.time() - 7.1 * 86400}).encode()
    user.python(CLIENT + f"client.transact([put({key!r}, {aged!r})])")
    user.sh("vclust alloc host -- true")
    assert [job["id"] for job in user.json("vclust ps --ended --json")] == [live, "3", "4"]
    assert [key[-1] for key in user.stored() if "/ended/" in key] == ["3", "4"]
    assert "on record for 7 days" in user.sh("vclust wait 2", 2).err
    user.sh(f"vclust cancel {live}")


def test_directories_may_have_long_and_awkward_names(user):
    local = user.mkdir(user.root / ("a, b%:" + "x" * 150)) / "local"
    user.env |= {"VCLUST_LOCAL_DIR": str(local), "XDG_STATE_HOME": str(user.home / "s t,é")}
    user.local = local
    assert user.lines("vclust alloc host -- vclust run -- echo fine") == ["fine"]


def test_with_no_settings_the_local_directory_is_private_in_tmp(user):
    script = "from vclust.config.settings import *; print(load_settings().local_dir)"
    del user.env["VCLUST_LOCAL_DIR"]
    assert user.python(script) == f"/tmp/vclust-{user.account.uid}\n"


def test_a_slow_step_shows_progress_on_a_terminal_only(vms):
    with Terminal(vms, "exec vclust run --new tiny --cold -- echo finished") as terminal:
        terminal.expect("starting: 0 of 1 ready")
        terminal.expect("\r\x1b[Kfinished")
        assert terminal.status() == 0
    assert vms.sh("vclust run --new tiny:2 -- true").err == ""


def test_the_leak_check_finds_processes_directories_and_keys(user):
    job = user.detach("host")
    assert {found.split()[0] for found in user.leftovers(0)} == {"process", "directory"}
    user.sh(f"vclust cancel {job}")
    change = CLIENT + "client.transact([%s])"
    user.python(change % "put('/stray', b'{}')")
    assert user.leftovers() == ["key /stray"]
    user.python(change % "delete('/stray')")
    user.python("import socket; socket.socket(socket.AF_UNIX).bind('stray')")
    assert eventually(user.leftovers) == [f"socket {user.home}/stray"]
    (user.home / "stray").unlink()


def test_j_takes_a_name_and_cancel_takes_all(user):
    first, second = user.detach("-J web host"), user.detach("-J 2030 host")
    ask = "-- printenv VCLUST_JOB_ID"
    found = user.sh(f"vclust run -j web {ask}; vclust run -b -j 2030 {ask} | tail -1").out
    assert found.split() == [first, second]
    assert "no job 'nothing'" in user.sh("vclust key list -j nothing", 2).err
    user.sh("VCLUST_JOB_ID=web vclust show", 2)
    user.sh("vclust cancel --all")
    assert [job["state"] for job in user.json("vclust ps --ended --json")] == ["cancelled"] * 2
    assert "no job to cancel" in user.sh("vclust cancel --all").err
    user.python("import vclust; jobs = vclust.Jobs(); jobs.start('host'); jobs.cancel_all()")
    assert user.json("vclust ps --json") == []


def test_alloc_runs_a_script_on_the_host_and_ends_with_it(user):
    user.write("drive.sh", "vclust run -w vm1 -- printenv VCLUST_RANK\nexit 3\n")
    assert user.sh("vclust alloc -E drive.sh host:2", 3).out == "1\n"
