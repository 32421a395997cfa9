"""What is read from Grid Engine and PBS, and what is said to them."""

import json
import re
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, strategies as st
from msgspec.structs import replace

from vclust.batch.drmaa import environment, remote, states
from vclust.batch.drmaa.allocation import fit, launch_command
from vclust.batch.drmaa.host_files import Host, find_host, parse_nodefile, parse_pe_hostfile
from vclust.batch.drmaa.specification import Specification
from vclust.batch.drmaa.status_files import Exit
from vclust.config.batch import BatchSettings, parse_batch
from vclust.config.encoding import decode
from vclust.config.grid import LAUNCHERS, GridSettings
from vclust.jobs.reconcile import Observation, reconcile
from vclust.jobs.record import Job
from vclust.model.errors import UsageError
from vclust.model.request import Request
from vclust.model.states import State

PAGE = (Path(__file__).parents[3] / "doc/reference/schedulers.md").read_text()
JOB = Job("1", None, "u", "h", "tiny", 1, "c", "/l", 0, backend="drmaa").noting(cluster="grid")
# As the lab's Grid Engine wrote it.
PE_HOSTFILE = b"host-a 2 main@host-a UNDEFINED\nhost-b 1 main@host-b UNDEFINED\n"
NAMES = st.sampled_from(["n1", "n2.example.org", "n10", "10.0.0.1", "10.0.0.2", "gpu-1.a", "23"])


def site(*lines):
    text = "\n  ".join(["type: drmaa\nsettings:", *lines])
    return BatchSettings.from_values(parse_batch("f", text.encode()))


def asked(words, *lines, system="SGE 8.1.9", **fields):
    request = Request("tiny:3", scheduler_args=tuple(shlex.split(words)), **fields)
    return Specification(request, site(*lines)).text(system, 60)


def test_host_files_from_the_field():
    assert parse_pe_hostfile(decode(PE_HOSTFILE)) == [Host("host-a", 2, 0), Host("host-b", 1, 1)]
    two_queues = "n1.x 2 a@n1.x 0,0:0,1\nn2.x 1 a@n2.x <NULL>\nN1 3 b@n1.x <NULL>"
    assert parse_pe_hostfile(two_queues) == [Host("n1.x", 5, 0), Host("n2.x", 1, 1)]
    assert [host.name for host in parse_nodefile("n1.x\nn1.y\nn1\n")] == ["n1.x", "n1.y", "n1"]


@given(st.lists(st.tuples(NAMES, st.integers(1, 3)), min_size=1), st.data())
def test_a_host_file_means_the_same_however_it_was_saved(entries, data):
    end = data.draw(st.sampled_from(["\n", "\r\n", "\r", " \t\n\n", "\n# a note\n"]))
    start, last = (data.draw(st.sampled_from(some)) for some in (["", "\ufeff", "\n "], ["", end]))
    slots = Counter(name for name, count in entries for _ in range(count))
    for parse, lines in (
        (parse_pe_hostfile, [f"{name}\t{count} q@{name} UNDEFINED" for name, count in entries]),
        (parse_nodefile, [name for name, count in entries for _ in range(count)]),
    ):
        hosts = parse(decode((start + end.join(lines) + last).encode()))
        assert [host[:2] for host in hosts] == list(slots.items())
        names = [line.split()[0] for line in lines]
        assert [host.first_entry for host in hosts] == list(map(names.index, slots))


@given(st.binary(max_size=40) | st.text("an.-0 19\n\r#;$", max_size=20).map(str.encode))
def test_any_host_file_gives_safe_names_or_a_clear_error(data):
    for parse in (parse_pe_hostfile, parse_nodefile):
        try:
            hosts = parse(data.decode(errors="surrogateescape"))
        except UsageError as error:
            assert re.match(r"line \d+: |it names 0 hosts|\S+ is past the limit", str(error))
        else:
            assert all(
                shlex.quote(h.name) == h.name and h.name[0] != "-" and h.slots for h in hosts
            )


@pytest.mark.parametrize(
    ("variable", "data", "cause"),
    [
        ("PE_HOSTFILE", b"a 1\n\nb\n", "line 3: expected a host and then its number of slots"),
        ("PE_HOSTFILE", b"a 0", "line 1: expected a host"),
        ("PE_HOSTFILE", b"a 99999", "past the limit"),
        ("PBS_NODEFILE", b"a slots=4", "'slots=4' follows it"),
        ("PBS_NODEFILE", b"-oProxyCommand=x", "is not a host's name"),
        ("PBS_NODEFILE", b"\r\n", "it names 0 hosts"),
        ("PBS_NODEFILE", None, "No such file"),
    ],
)
def test_a_bad_host_file_is_named_with_its_fault(tmp_path, variable, data, cause):
    path = tmp_path / "hosts"
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(UsageError) as caught:
        environment.hosts({variable: str(path)})
    assert all(part in str(caught.value) for part in (str(path), variable, cause))


def test_this_host_is_found_with_or_without_a_domain_and_never_guessed():
    assert find_host(["n1.x", "n2.x"], "N2") == "n2.x"
    assert find_host(["n1", "n2"], "n2.x") == "n2"
    assert find_host(["n1.x", "n1.y"], "n1") is None
    assert find_host(["n1.x"], "n1.y") is None


def test_a_jobs_id_is_its_number_and_task():
    grid = {"SGE_JOB_SPOOL_DIR": "/s", "JOB_ID": "7", "SGE_TASK_ID": "undefined"}
    assert environment.job_id(grid) == "7"
    assert environment.job_id(grid | {"SGE_TASK_ID": "2"}) == "7_2"
    assert environment.job_id({"PBS_NODEFILE": "/f", "PBS_JOBID": "7[2].pbs.example.org"}) == "7_2"
    assert environment.job_id({"PBS_NODEFILE": "/f", "PBS_JOBID": "../7"}) is None
    assert environment.job_id({"JOB_ID": "7"}) is None  # many other systems set that


def test_a_job_submitted_from_another_does_not_take_its_hosts(monkeypatch):
    for name in ("PBS_NODEFILE", "PBS_JOBID", "TMPDIR", "VCLUST_JOB_ID", "PBS_SERVER"):
        monkeypatch.setenv(name, "outer")
    assert [k for k, v in environment.for_submission().items() if v == "outer"] == ["PBS_SERVER"]


def test_vms_are_spread_over_hosts_that_have_room_for_a_whole_one():
    hosts = [Host("a", 5, 0), Host("b", 1, 1), Host("c", 2, 2)]
    placement = fit(Request("tiny:3", cpus=2), JOB, hosts)
    assert [slot.host for slot in placement.slots] == ["a", "a", "c"]
    with pytest.raises(UsageError, match=r"room for 3\..* 5 on a, 1 on b, 2 on c"):
        fit(Request("tiny:4", cpus=2), JOB, hosts)


@pytest.mark.parametrize(
    ("launcher", "nodes", "expected"),
    [
        ("pbsdsh", b"n1\nn1\nn2\nn2\n", "pbsdsh -n 2 -- run 'a b'"),
        ("aprun", b"22\n23\n", "aprun -q -b -n 1 -cc none -L 23 run 'a b'"),
        ("aprun", b"nid00022\nnid00023.x1\n", "aprun -q -b -n 1 -cc none -L 23 run 'a b'"),
        ("go -c%{slots} 'on %{host}'", b"a\nb\nb", "go -c2 'on b' run 'a b'"),
    ],
)
def test_launchers_name_a_host_in_their_own_ways(launcher, nodes, expected):
    words = site(f"launcher: {launcher}").grid.launcher_words
    assert launch_command(words, parse_nodefile(decode(nodes))[1], ["run", "a b"]) == shlex.split(
        expected
    )


@given(st.text(st.characters(codec="utf-8")) | st.just("/%{host}/\udcff"))
def test_a_job_directory_is_one_plain_word_to_a_remote_shell(path):
    command = remote.command("remote_shim", path)
    line = launch_command(GridSettings().launcher_words, Host("h", 1, 0), command)[-1]
    assert shlex.split(line) == command
    assert re.fullmatch(r"[\w%/.~-]*", command[-1], re.ASCII)
    assert remote.directory_in(command[-1]).path == Path(path)


def test_the_reference_has_each_launchers_command_and_templates_that_work():
    assert [name for name, line in LAUNCHERS.items() if f"`{name}` | `{line}`" not in PAGE] == []
    templates = re.findall(r"\| `(-(?:pe|l) .*)` \|", PAGE)
    nodes = ["-N2" * ("hosts" in template) for template in templates]
    assert [
        asked(n, f"parallel-environment: {template}", cpus=2, memory_per_cpu=256)
        for n, template in zip(nodes, templates, strict=True)
    ] == [
        "-r n -pe mpi 6 -l mem_free=384M",
        "-r n -l select=3:ncpus=2:mpiprocs=2:mem=768mb",
        "-r n -l nodes=2:ppn=4",
    ]


def test_the_command_line_wins_over_the_settings():
    lines = ("queue: a", "parallel-environment: mpi", "native-specification: -P x")
    assert asked("", *lines) == "-r n -pe mpi 3 -P x -q a"
    assert asked("-p c --pe smp", *lines, "batch-args: [-qb]") == "-r n -pe smp 3 -P x -q c"
    assert asked("--native '-pe big 8'", *lines) == "-r n -P x -pe big 8 -q a"
    assert asked("--native '-q b'", *lines).endswith("-P x -q b")
    native = "native-specification: -pe spread %{slots} -P x -q a"
    assert asked("--pe pairs -q b", native).split()[2::3] == ["-pe", "-P", "b"]
    assert asked("", *lines, time_limit=90000).endswith(" -l h_rt=25:01:00")
    assert asked("", *lines, time_limit=5, system="Torque").endswith(" -l walltime=0:01:05")
    with pytest.raises(UsageError, match="that of 'SLURM 22'"):
        asked("", *lines, system="SLURM 22")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "needs 3 slots"),
        ("--pe mpi -N2", "-N has no effect"),
        ("--qos=x", "no option --qos"),
        ("--mem=4G", "no option --mem"),
        ("--detatch", "unrecognized option --detatch"),
        ("--queue", "needs a value"),
        ("-q 'a -V'", "not a name"),
        ("--native '-t 1-4'", "makes an array"),
        ("--native h_vmem=1G", "does not begin with an option"),
        ("--native '-N \"a'", "left open"),
    ],
)
def test_an_option_that_cannot_be_passed_on_is_refused(words, cause):
    with pytest.raises(UsageError, match=cause):
        asked(words)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("launcher: qrhs", "Did you mean 'qrsh'"),
        ("launcher: ssh -p 22", "does not say where to run"),
        ("launcher: ssh {host}", "as %{host}"),
        ("parallel-environment: -pe mpi %{slot}", "Did you mean 'slots'"),
        ("drmaa-library: libdrmaa.so", "not an absolute path"),
        ("spank-plugin: true", "needs `type: slurm`"),
    ],
)
def test_a_bad_setting_has_its_line_and_cause(line, cause):
    with pytest.raises(UsageError, match=f"f:3: settings.{line.partition(':')[0]}: ") as caught:
        site(line)
    assert cause in str(caught.value)


def observed(job, state):
    return reconcile(job, Observation(states.view_of(state, job)))


def explained(job, exit, was_cancelled):
    return reconcile(job, Observation(exit=states.report_of(exit, job, was_cancelled)))


def test_only_the_schedulers_word_that_a_job_is_over_ends_it():
    running = replace(JOB, state=State.RUNNING, started_at=1)
    for state in ("undetermined", "running", "queued_active", "new"):
        assert observed(running, state) == running
    assert observed(running, "user_suspended").state is State.SUSPENDED
    lost = observed(running, "gone")
    assert (lost.state, lost.exit_status) == (State.LOST, 125)
    killed = Exit(None, "SIGKILL", False, {"end_time": 9.0})
    job = explained(lost, killed, False)
    assert (job.ended_at, job.accounting) == (9, {"end_time": 9})
    assert "killed by SIGKILL" in job.reason
    done = replace(running, state=State.COMPLETED, exit_status=0)
    assert explained(observed(done, "failed"), killed, True).state is State.COMPLETED


def test_a_launcher_spares_the_shell_that_a_scheduler_runs_it_in():
    code = "from vclust.system.processes import *; print([h.pid for h in session_members()])"
    script = 'sleep 60 >/dev/null & echo $!; "$@"; kill $!'
    argv = ["sh", "-c", script, "sh", sys.executable, "-c", code]
    other, found = subprocess.check_output(argv, start_new_session=True).splitlines()
    assert json.loads(found) == [int(other)]
