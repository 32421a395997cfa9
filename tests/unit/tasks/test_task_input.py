"""Task logs, lists of commands, ids and file patterns."""

import codecs
import io
import json
import subprocess
import tracemalloc
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, strategies as st
from msgspec import to_builtins

from vclust.client.tasks.lists import parse_commands
from vclust.model.errors import UsageError, VclustError
from vclust.model.shell import ANY_SHELL
from vclust.model.tasks.ids import fold_ids, parse_ids
from vclust.model.tasks.task import MAX_TASKS, expand, task_argv
from vclust.tasks import store
from vclust.tasks.log import History, read_history

# As the first release that had tasks wrote it.
STORED = Path(__file__).with_name("task-log-format-1.jsonl")
LOG = STORED.read_bytes()
LINES = LOG.splitlines(keepends=True)


def read(data):
    return History("log", {}).take(io.BytesIO(data))


def facts(data):
    return [to_builtins(task.describe()) for task in read(data).tasks.values()]


def test_a_log_of_format_1_opens_whole():
    found = [
        (t["command"], t["state"], t["outcome"], t["status"], t["attempts"]) for t in facts(LOG)
    ]
    assert found == [
        ("echo é", "succeeded", "exited", 0, 1),
        ("exit 3", "failed", "exited", 3, 6),
        (["sleep", "100"], "cancelled", "cancelled", 143, 1),
        (["sleep", "200"], "failed", "lost", 125, 1),
        (["true"], "failed", "not-started", 125, 0),
    ]


@given(st.integers(0, len(LOG)), st.sampled_from([b"", b"\0" * 50]))
def test_a_log_torn_anywhere_keeps_every_whole_line(size, debris):
    whole = LOG[: LOG.rfind(b"\n", 0, size + 1) + 1]
    history = read(LOG[:size] + debris)
    assert [to_builtins(task.describe()) for task in history.tasks.values()] == facts(whole)
    assert history.size >= len(whole) - 1
    assert (LOG[:size] + debris)[: history.size].rstrip(b"\0\n") == whole.rstrip(b"\n")


def test_a_log_that_an_editor_has_saved_reads_the_same():
    assert facts(codecs.BOM_UTF8 + LOG.replace(b"\n", b"\r\n\r\n")) == facts(LOG)


@given(st.integers(1, len(LINES) - 2), st.integers(1, 30))
def test_damage_before_the_last_line_is_refused_by_its_number(index, kept):
    lines = [*LINES[:index], LINES[index][: min(kept, 15)] + b"\n", *LINES[index + 1 :]]
    with pytest.raises(UsageError, match=f"line {index + 1} .* is damaged"):
        read(b"".join(lines))


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("a\0%", max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text("a=", max_size=2), inner, max_size=2)
    ),
    max_leaves=4,
)


@given(st.integers(0, len(LINES) - 1), st.data(), values)
def test_any_value_in_any_field_is_read_or_refused(index, data, value):
    record = json.loads(LINES[index])
    record[data.draw(st.sampled_from(sorted(record)))] = value
    with suppress(VclustError):
        found = facts(
            b"".join([*LINES[:index], json.dumps(record).encode() + b"\n", *LINES[index + 1 :]])
        )
        assert all(isinstance(task["name"], str) for task in json.loads(json.dumps(found)))


@pytest.mark.parametrize(
    "data", [b"echo 1", b"echo 1\necho 2\n", b'{"a": 1}\n', b"[]", b"\xff\xfe", b"7\n", bytes(5000)]
)
def test_another_file_is_never_taken_for_a_torn_log(data):
    with pytest.raises(UsageError, match="is not a task log"):
        read(data)


@pytest.mark.parametrize(
    ("event", "change"),
    [
        ("start", {"at": 10**400}),
        ("start", {"slots": [[0, float("inf")]]}),
        ("result", {"started_at": ""}),
    ],
    ids=["huge", "infinite", "empty"],
)
def test_a_time_or_a_count_that_cannot_be_is_damage(event, change):
    record = next(it for it in map(json.loads, LINES) if it["event"] == event)
    with pytest.raises(UsageError, match="is damaged"):
        read(LOG + json.dumps(record | change).encode())


def test_a_later_format_is_refused():
    with pytest.raises(VclustError, match="later vclust"):
        read(LOG.replace(b'"format":1', b'"format":2'))


commands = st.lists(
    st.from_regex(r"[a-zé$'\"]([a-zé #$;'\"\t]*[a-z])?", fullmatch=True), min_size=1
)


@given(
    commands,
    st.sampled_from(["\n", "\r\n", "\r", "\n\n", " \n\t", "\r\n# a note\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.booleans(),
)
def test_a_list_of_commands_reads_the_same_however_it_was_saved(lines, ending, encoding, is_closed):
    assert parse_commands((ending.join(lines) + ending * is_closed).encode(encoding)) == lines


@given(st.binary(max_size=60))
def test_any_bytes_give_runnable_commands_or_a_reason(data):
    with suppress(ValueError):
        assert all(line and not {"\0", "\n"} & set(line) for line in parse_commands(data))


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (b"\n# only a note\n", "holds no command"),
        (b"a\n\nb \\\n  c\n", "line 3 is continued"),
        (b"a\nb\0", "line 2 holds a NUL"),
        (b"a\n" + b"b" * (128 << 10), "line 2 is past the limit of 128 KiB"),
        (b"a\n" * (MAX_TASKS + 1), "limit of 1,000,000 tasks"),
        (b"a\n#DISBATCH BARRIER\nb\n", "line 2 is a #DISBATCH directive"),
        (b"#!/bin/sh\n#$ -t 1-9\nb\n", r"line 2 is a #\$ directive"),
        (b"a & wait\nb \\&\nc & # later\n", "line 3 ends in &"),
        ("a\nb".encode("utf-16")[:-1], "is not text"),
    ],
    ids=["empty", "continued", "binary", "long", "many", "barrier", "array", "background", "cut"],
)
def test_a_bad_list_of_commands_is_refused_with_its_cause(data, fault):
    with pytest.raises(ValueError, match=fault):
        parse_commands(data)


def test_lists_from_windows_can_be_joined_and_keep_a_carriage_return_within_a_line():
    assert parse_commands("a '\r'\r\n".encode("utf-8-sig") * 2) == ["a '\r'"] * 2


def test_a_line_keeps_its_bytes_and_an_escaped_space():
    assert parse_commands(b"echo \xe9\necho a\\  \necho \\\\\n") == [
        "echo \udce9",
        "echo a\\ ",
        "echo \\\\",
    ]


@given(st.sets(st.integers(1, 60), min_size=1))
def test_folded_ids_read_back(ids):
    assert {it for a, b in parse_ids(fold_ids(ids)) for it in range(a, b + 1)} == ids


@given(st.text("ab/.-=,:@%+ \t$*?~#;'\\{}!é", max_size=8))
def test_a_line_that_needs_no_shell_gets_the_words_that_a_shell_would_give(arguments):
    line = f"/usr/bin/printf %s: {arguments}"
    if (argv := task_argv(line))[0] != "/bin/sh":
        assert subprocess.check_output(argv) == subprocess.check_output(["/bin/sh", "-c", line])


@pytest.mark.parametrize("line", ["cd /tmp", "A=/b c", "~/a", "./a >b", "./a $B", "./a\n./b"])
def test_builtins_assignments_and_expansions_go_to_the_shell(line):
    assert task_argv(line) == [*ANY_SHELL, line]
    assert task_argv("./a --b=c  d") == ["./a", "--b=c", "d"]


def test_a_name_in_a_pattern_stays_text():
    assert expand("/a/%x-%t-%%t", 7, "../%t") == "/a/.._%t-7-%t"


def test_without_bash_a_line_that_sh_would_misread_fails(tmp_path):
    shell = [word.replace("/bin/bash", "/nowhere").replace("/bin/sh", "dash") for word in ANY_SHELL]
    done = subprocess.run([*shell, "false &> log"], capture_output=True, cwd=tmp_path)
    assert (done.returncode, b"misreads &>" in done.stderr) == (126, True)
    assert subprocess.run([*shell, "exit 3"]).returncode == 3


@pytest.mark.parametrize("start", [b"", b"\n", b"{", b'{"event":"open"'])
def test_a_huge_file_that_is_no_log_is_refused_by_its_first_block(tmp_path, start):
    with (path := tmp_path / "huge").open("wb") as file:
        file.write(start)
        file.truncate(1 << 30)
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match="is not a task log"):
            read_history(str(path))
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_device_is_no_log():
    with pytest.raises(UsageError, match="must be a plain file"):
        read_history("/dev/zero")


@pytest.mark.parametrize("in_memory", range(4))
def test_a_log_reads_the_same_through_a_temporary_file(monkeypatch, in_memory):
    monkeypatch.setattr(store, "IN_MEMORY", in_memory)
    history = History("log", store.TaskStore()).take(io.BytesIO(LOG))
    assert [to_builtins(task.describe()) for task in history.tasks.values()] == facts(LOG)
