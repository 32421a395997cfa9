"""What is read from Slurm, and what is said to it."""

import re
import shlex
from itertools import pairwise

import jsonschema
import pytest
import yaml
from hypothesis import given, strategies as st
from msgspec.structs import astuple, replace

from vclust.batch.scheduled.placement import (
    HOST_OVERHEAD,
    Share,
    hosts_in,
    in_blocks,
    memory_for,
    place,
    spread,
)
from vclust.batch.slurm import states, step
from vclust.batch.slurm.commands import Row
from vclust.batch.slurm.configuration import Configuration
from vclust.batch.slurm.holding import parse_holding, shares_of
from vclust.batch.slurm.host_lists import format_counts, parse_hosts
from vclust.batch.slurm.request import warning
from vclust.batch.slurm.request.arguments import Arguments, refine
from vclust.config.document import load_schema
from vclust.config.networks import load_networks
from vclust.jobs.reconcile import Observation, reconcile
from vclust.jobs.record import Job, SchedulerNotes
from vclust.model.definition import BUILT_IN, Template
from vclust.model.errors import UsageError, VclustError
from vclust.model.hosts.cores import Core
from vclust.model.hosts.counts import parse_counts
from vclust.model.request import Mount, Request
from vclust.model.scheduler_options import Option, parse_directives, parse_options
from vclust.model.states import State
from vclust.model.units import parse_ports
from vclust.node.cpus_and_gpus import deal
from vclust.protocol.envelope import Notice
from vclust.protocol.events import EventReader, encode
from vclust.system import codec
from vclust.system.package import shipped

# From the manual of squeue.
ALL_STATES = """BOOT_FAIL CANCELLED COMPLETED CONFIGURING COMPLETING DEADLINE FAILED NODE_FAIL
OUT_OF_MEMORY PENDING PREEMPTED RUNNING RESV_DEL_HOLD REQUEUE_FED REQUEUE_HOLD REQUEUED RESIZING
REVOKED SIGNALING SPECIAL_EXIT STAGE_OUT STOPPED SUSPENDED TIMEOUT"""
FINAL = (
    """BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT"""
)
COUNTING = Configuration.from_values({"SelectTypeParameters": "CR_CORE_MEMORY"})
JOB = Job("1", None, "u", "h", "tiny", 1, "c", "/l", 0, backend="slurm").noting(
    cluster="slurm", submission="/s"
)


def test_hosts_and_counts_from_the_field():
    assert parse_hosts("a[0010,0011],b5,c7") == ["a0010", "a0011", "b5", "c7"]
    shares = dict.fromkeys("wxyz", Share((0, 1), 0))
    placement = place(Request("tiny:7"), shares, in_blocks(parse_counts("2(x3),1")))
    assert [placement.host_index(rank) for rank in range(7)] == [0, 0, 1, 1, 2, 2, 3]


@given(st.text("ab019[],-(x)", max_size=30))
def test_any_list_is_read_or_refused(text):
    for parse in (parse_hosts, parse_counts):
        try:
            assert 0 < len(parse(text)) <= 65536
        except VclustError as error:
            assert "is not a list" in str(error)


@given(st.lists(st.integers(0, 3), min_size=1))
def test_counts_survive_being_written(counts):
    assert parse_counts(format_counts(counts)) == counts


@given(st.lists(st.integers(0, 9), min_size=1, max_size=8), st.data())
def test_ranks_are_spread_evenly_within_each_hosts_room(room, data):
    count = data.draw(st.integers(0, sum(room)))
    counts = spread(count, room)
    assert sum(counts) == count
    assert all(
        n == most or max(counts) - 1 <= n < most for n, most in zip(counts, room, strict=True)
    )


@given(st.integers(1, 9), st.sampled_from([0, 1 << 20]) | st.integers(1, 4000))
def test_the_vms_of_a_host_fit_its_memory_or_are_refused(count, limit):
    try:
        slots = place(Request(f"tiny:{count}"), {"a": Share((0,), limit)}, [0] * count).slots
    except UsageError:
        assert 0 < limit < count * (128 + 64 + 8) + HOST_OVERHEAD
    else:
        assert all(128 <= slot.memory <= 256 for slot in slots)
        assert not limit or sum(slot.memory + 64 for slot in slots) + HOST_OVERHEAD <= limit


@given(
    st.lists(st.tuples(st.integers(128, 3000), st.integers(1, 4)), min_size=1, max_size=3),
    st.data(),
)
def test_hosts_that_have_room_are_used_whatever_slurms_task_counts_say(mix, data):
    catalogue = tuple(Template(f"t{n}", True, size, 128, 64) for n, (size, _) in enumerate(mix))
    request = Request(",".join(f"t{n}:{it[1]}" for n, it in enumerate(mix)), catalogue=catalogue)
    count = len(request.templates())
    cuts = sorted(data.draw(st.sets(st.integers(1, count), max_size=3)) | {0, count})
    room = [last - first for first, last in pairwise(cuts)]
    shares = {f"h{n}": Share(range(16), memory_for(request, it)) for n, it in enumerate(room)}
    tasks = data.draw(st.permutations(room))
    slots = place(request, shares, hosts_in(request, list(shares.values()), tasks)).slots
    assert [slot.memory for slot in slots] == [it.memory for it in request.templates()]


@given(st.text("BR:@019SIGUTERM", max_size=12) | st.text(max_size=12))
def test_a_warning_goes_to_the_launcher_or_is_left_for_slurm_to_refuse(text):
    option, wanted = warning.carried(text)
    assert re.fullmatch(r"R*B:URG(@\d+)?", option.value) if wanted.number else option.value == text


@pytest.mark.parametrize(
    ("text", "asked", "wanted"),
    [("sigusr2@90", "B:URG@90", (12, False)), ("RB:15", "RB:URG", (15, True))],
)
def test_a_warning_keeps_its_time_and_its_flags(text, asked, wanted):
    assert warning.carried(text) == (Option("signal", asked), wanted)


@given(st.text(max_size=40).filter(lambda name: "\n" not in name), st.permutations("abc"))
def test_a_jobs_name_changes_nothing_and_its_hosts_keep_slurms_order(name, order):
    text = (
        f"JobId=1 JobName={name} JobState=FAILED\n   JobState=RUNNING Reason=None\n"
        "     Nodes=a,c CPU_IDs=0-3 Mem=700 GRES=gpu:a100:2(IDX:0-1)\n"
        "     Nodes=b CPU_IDs=6 Mem=300 GRES=\n"
    )
    holding = parse_holding(text)
    shares = shares_of(holding, {"SLURM_JOB_NODELIST": ",".join(order)})
    assert (holding.state, list(shares)) == ("RUNNING", order)
    assert (shares["b"], shares["c"]) == (((6,), 300, 0), ((0, 1, 2, 3), 700, 2))


@given(st.text("0123456789- ", max_size=13))
def test_a_range_of_ports_is_read_or_refused(text):
    try:
        first, last = parse_ports(text)
    except UsageError as error:
        assert "FIRST-LAST" in str(error)
    else:
        assert 1024 <= first < last < 65536


def test_vms_get_whole_cores_and_only_the_granted_ones():
    machine = [Core((n, n + 4), n // 2) for n in range(4)]
    assert deal(machine, range(8), [4, 4]) == ([(0, 1, 4, 5), (2, 3, 6, 7)], False)
    assert deal(machine, range(4, 8), [1, 1]) == ([(2, 6), (3, 7)], False)
    assert deal(machine, range(2), [1, 1]) == ([(0,), (4,)], False)
    assert deal(machine[:1], range(8), [4, 4]) == ([(0, 4)] * 2, True)
    assert deal(machine, range(8), [1, 3, 2]) == ([(0, 4), (1, 2, 5, 6), (3, 7)], False)
    assert deal(machine, range(6), [4, 1, 1]) == ([(0, 1, 4, 5), (2,), (6,)], False)


@given(st.lists(st.tuples(st.sampled_from(["comment", "qos", "new-thing"]), st.text())))
def test_a_value_stays_text_on_the_command_line_and_in_a_directive(pairs):
    options = [Option(name, value) for name, value in pairs if not {"\0", "\n"} & set(value)]
    words = [word for option in options for word in option.words]
    assert parse_options(words) == options
    assert parse_directives(f"#!/bin/sh\n#SBATCH {shlex.join(words)}\n".encode()) == options


@given(st.binary())
def test_any_directive_is_read_or_refused_with_its_line(text):
    try:
        assert all(option.name is not None for option in parse_directives(b"#SBATCH " + text))
    except UsageError as error:
        assert str(error).startswith("line ")


@pytest.mark.parametrize("option", ["--mem-per-gpu=1G", "--mem=1G"])
def test_no_second_memory_option_is_added(option):
    request = Request("tiny", scheduler_args=("-HN3", option))
    argv = Arguments("sbatch", request, ["--mem-per-cpu", "5", "-N1"]).argv(COUNTING)
    assert [word for word in argv if word.startswith(("--mem", "--nodes"))] == ["--nodes=3", option]


def test_the_users_variables_win_over_the_site_and_memory_is_left_out_where_uncounted(monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "mine")
    argv = Arguments("sbatch", Request("tiny"), ["-p", "site", "-A", "site"]).argv(
        Configuration.from_values({})
    )
    assert argv[1:] == ["--job-name=vclust", "--wait-all-nodes=1", "--account=site", "--ntasks=1"]


@given(st.sampled_from([*ALL_STATES.split(), "NEW"]), st.sampled_from(State), st.integers(0, 1))
def test_a_job_ends_only_when_slurm_or_its_launcher_says_so(slurms, own, restarts):
    record, row = replace(JOB, state=own), Row("1", slurms, None, None, restarts, "None", "/s")
    job = reconcile(record, Observation(states.view_of(row, record)))
    if slurms in FINAL.split():
        assert job.state.ended
        assert job.exit_status or job.state is own
    elif not own.ended or (restarts and slurms != "REVOKED"):
        assert not job.state.ended


@pytest.mark.parametrize(
    ("own", "slurms", "expected"),
    [
        ({}, {}, True),
        ({"ended_at": 301}, {}, False),  # its launcher may be about to exit
        ({"state": State.RUNNING}, {}, False),
        ({"scheduler": SchedulerNotes(is_borrowed=True)}, {}, False),
        ({}, {"started_at": 201}, False),  # another job with that id
        ({"state": State.LOST, "started_at": 101, "scheduler": SchedulerNotes()}, {}, True),
        ({"state": State.LOST, "started_at": 99, "scheduler": SchedulerNotes()}, {}, False),
        ({}, {"started_at": None}, False),
        ({}, {"state": "STAGE_OUT"}, False),
    ],
)
def test_only_the_allocation_of_a_cluster_that_is_long_over_is_left_over(own, slurms, expected):
    job = replace(JOB, **{"state": State.COMPLETED, "ended_at": 200} | own)
    row = Row("1", "RUNNING", 100, None, 0, "None", "/s")._replace(**slurms)
    assert states.is_left_over(job, row, before=300) is expected


@given(st.lists(st.text(max_size=3000), min_size=1, max_size=3))
def test_events_of_any_length_survive_sruns_merging(texts):
    events = [Notice(text * 20) for text in texts]
    streams, reader, seen = [list(encode(event)) for event in events], EventReader(), []
    for turn in range(max(map(len, streams))):
        for line in (stream[turn] for stream in streams if turn < len(stream)):
            assert len(line) <= 1024
            seen += filter(None, [reader.feed(line)])
    assert sorted(seen, key=str) == sorted(events, key=str)


def test_a_request_survives_storage():
    request = Request("tiny", mounts=(Mount("/a", "/b"),), scheduler_args=("-N2",))
    assert codec.decode(codec.encode(request), Request) == request


def test_the_samples_of_networks_are_valid_however_they_are_saved(tmp_path):
    for name in ("networks", "resources"):
        text = shipped(f"etc/{name}.yaml").read_text().replace("#i", "i").replace("#m", "m")
        jsonschema.validate(yaml.safe_load(text), load_schema(name))
        (tmp_path / f"{name}.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    (network,) = load_networks("vxlan", tmp_path)
    assert astuple(network)[:4] == ("private", "ib0", 1450, 4789)
    assert load_networks("", tmp_path) == load_networks("encrypted", tmp_path) == []


def test_every_fault_of_a_network_is_given_with_its_line(tmp_path):
    text = "a:\n  settings:\n    mtu: 5\n    prot: 1\n    first-id: 9\n    last-id: 3\nb c: {}\n"
    (tmp_path / "networks.yaml").write_text(text)
    with pytest.raises(UsageError) as caught:
        load_networks("", tmp_path)
    assert [line.split(":")[1] for line in str(caught.value).splitlines()] == list("13467")
    assert "Did you mean 'port'" in str(caught.value)


def test_a_step_that_srun_could_not_start_is_not_taken_for_cancelled():
    line = "srun: error: Task launch for StepId=3.0 failed on node b: Socket timed out"
    assert step.diagnose(line, ["a", "b"]).reason == (
        "Slurm could not start the node agent on b: Socket timed out."
    )


def test_a_step_that_cannot_start_while_slurmctld_is_away_has_that_cause():
    away = "Unable to contact slurm controller (connect failure)"
    line = f"srun: error: Unable to confirm allocation for job 24: {away}"
    assert step.diagnose(line, ["a"]).cause == "scheduler-away"
    assert not step.diagnose(f"srun: error: {away}", ["a"])  # a step that runs outlives that


def test_only_the_set_up_of_its_own_host_explains_an_agents_exit():
    exited, here, elsewhere = (
        step.diagnose(line, ["a", "b"])
        for line in (
            "srun: error: b: task 1: Exited with exit code 1",
            "vclust set-up failed on node 1 at its network",
            "vclust set-up failed on node 0 at its network",
        )
    )
    assert step.explains(here, exited)
    assert not step.explains(elsewhere, exited)
    assert not step.explains(exited, here)


def test_a_scripts_one_cpu_overrides_the_templates_four():
    request = Request("tiny", catalogue=(BUILT_IN["tiny"]._replace(cpus=4),))
    assert refine(request, b"#SBATCH --cpus-per-task=1\n").most_cpus == 1
