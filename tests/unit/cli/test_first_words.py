"""What newcomers type, and what they are told. No job is started."""

import os
import re
import shlex

import click
import pytest
from hypothesis import given, strategies as st

from vclust.cli.commands.allocate import alloc
from vclust.cli.commands.reference import pages
from vclust.cli.commands.ssh import scp, ssh
from vclust.cli.definitions import definition_of
from vclust.cli.group import COMMANDS, dispatch
from vclust.client.allocation.batch_scripts import command_for
from vclust.client.allocation.mounts import mount_of
from vclust.model.errors import UsageError
from vclust.model.request import Mount

from .test_parsing import parse

FAMILIES = [it.info_name for it in pages() if it.parent and isinstance(it.command, click.Group)]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in ("CONFIG", "CACHE", "DATA", "STATE"):
        monkeypatch.setenv(f"XDG_{name}_HOME", str(tmp_path / f".{name}"))
    monkeypatch.setenv("VCLUST_LOCAL_DIR", str(tmp_path / ".local"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for name in ("job.sh", "solve", "my job", "ck/manifest.json", "tiny/file", "Dockerfile"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("true\n")
    (tmp_path / ".CONFIG/vclust").mkdir(parents=True)
    (tmp_path / ".CONFIG/vclust/batch.yaml").write_text("type: local\n")
    (tmp_path / ".CONFIG/vclust/templates.yaml").write_text("own.sh: {inherits: tiny}\n")
    return tmp_path


def refusal(line):
    with pytest.raises(UsageError) as caught:
        dispatch(shlex.split(line))
    return caught.value


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("batch job.sh", "`batch -b job.sh tiny`, which runs it in vm0"),
        ("batch solve", "-b solve tiny`,"),
        ("batch 'my job'", "-b 'my job' tiny`,"),
        ("batch elsewhere/run.py", "-b elsewhere/run.py tiny`,"),
        ("batch host:2 job.sh", "-b job.sh host:2`,"),
        ("batch job.sh hostfs 2", "-b job.sh hostfs:2`,"),
        ("batch --image x job.sh", "`batch -b job.sh`,"),
        ("batch job.sh input", "-b job.sh tiny`. Such a script takes no arguments"),
        ("alloc job.sh", "-E job.sh tiny`,"),
        ("alloc tiny ./job.sh input", "`alloc tiny -- ./job.sh input`"),
        ("alloc tiny 4", "`alloc tiny:4`"),
        ("alloc 4 tiny", "`alloc tiny:4`"),
        ("alloc 4", "`alloc tiny:4`"),
        ("alloc tiny 2 host 3", "`alloc tiny:2,host:3`"),
        ("alloc tiny 4 make check", "`alloc tiny:4 -- make check`"),
        ("run --new tiny 4 -- ls", "`run --new tiny:4`. Keep the rest of your line."),
        ("batch tiny 4 -b job.sh", "`batch tiny:4`. Keep the rest of your line."),
        ("run tiny:2 -- ls", "--new tiny:2"),
        ("alloc python:3.12", "--image docker://python:3.12"),
        ("run --new job.sh", "`run --new tiny -- job.sh`"),
        ("alloc app.sif:4", "`alloc --image app.sif 4`"),
        ("run --new docker://python:3 -- ls", "`run --image docker://python:3`"),
        ("alloc compose.yaml", "alloc -f compose.yaml"),
        ("batch ck", "batch -r ck"),
        ("alloc Dockerfile", "image build -f Dockerfile"),
        ("alloc --detatch tiny -t 5", "Did you mean '--detach' for --detatch?"),
        ("alloc --restor ./ck", "Did you mean '--restore' for --restor?"),
        ("run --ptty -- sh", "Did you mean '--pty'?"),
        ("run --nwe tiny -- sh", "Did you mean '--new'?"),
        ("ls", "Did you mean 'ps'?"),
        ("status", "Did you mean 'ps' or 'show'?"),
        ("exec", "Did you mean 'run'?"),
        ("frobnicate", "See `vclust --help`."),
        ("image rm", "Did you mean 'delete'?"),
        ("service kill", "Did you mean 'stop'?"),
        ("help task sumbit", "Did you mean 'submit'?"),
        ("cancel --all 7", "Give it, or name jobs."),
    ],
)
def test_the_hint_has_what_to_type(line, advice):
    assert advice in refusal(line).hint


def test_advice_for_a_whole_line_is_all_that_there_is_to_type():
    assert refusal("alloc tiny 4").hint == "Write `alloc tiny:4`."


@pytest.mark.parametrize("word", ["tiny", "tiny:2", "own.sh", "own.sh:2,host"])
def test_a_template_comes_before_a_file_of_its_name(word):
    assert definition_of("batch", [word], {"image": None}) == word


pieces = ["tiny", "host:2", "4", "job.sh", "a.sif:2", "c.yml", "ck", "x://", ":", ",", "", "\0/"]


@given(
    st.sampled_from(["alloc", "batch", "run"]),
    st.lists(st.sampled_from(pieces) | st.text(max_size=3), max_size=4),
    st.sampled_from([None, "x"]),
)
def test_any_words_are_a_definition_or_get_advice(command, words, image):
    try:
        found = definition_of(command, words, {"image": image, "scheduler_args": ()})
    except UsageError as error:
        found = error
    assert found.hint if isinstance(found, UsageError) else found == "".join(words)


@pytest.mark.parametrize("option", ["-N2", "-N 2", "--nodes=2", "-p debug", "--gres gpu:1"])
def test_an_option_of_the_schedulers_needs_a_new_cluster(option):
    name = re.match(r"--\w+|-.", option)[0]
    assert refusal(f"run {option} -- hostname").message.startswith(f"{name} needs --new")


def printed(line, capsys):
    assert dispatch(line.split()) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("family", FAMILIES)
def test_a_bare_family_gives_its_help(family, capsys):
    wanted = printed(f"{family} --help", capsys)
    assert wanted.startswith(f"Usage: vclust {family} ")
    for line in (family, f"help {family}", f"{family} help"):
        assert printed(line, capsys) == wanted


@pytest.mark.parametrize("command", ["", "task submit", "ssh", "run"])
def test_help_is_a_command(command, capsys):
    assert printed(f"help {command}", capsys) == printed(f"{command} --help", capsys)


def test_the_help_has_each_command_once_in_short_groups_and_the_common_ones_first(capsys):
    groups = printed("--help", capsys).partition("Common commands:")[2].split("\n\n")
    names = [re.findall(r"^  (\w+)  ", group, re.M) for group in groups]
    assert names[0][:4] == ["alloc", "run", "batch", "ps"]
    assert max(map(len, names)) <= 10
    assert [name for group in names for name in group] == list(COMMANDS)


@pytest.mark.parametrize("command", [ssh, scp])
def test_two_dashes_may_end_vclusts_options_before_sshs(command):
    found = parse(command, "-j 7 -- -i key -J far vm0 -- ls")
    assert (found["job_id"], found["job_name"]) == ("7", None)
    assert found["words"] == ["-i", "key", "-J", "far", "vm0", "--", "ls"]


def test_pcoccs_options_of_alloc_are_vclusts_own():
    found = parse(alloc, "--alloc-script s --user-data u --image debian -N2 big:2")
    assert [found[key] for key in ("host_script", "user_data", "image")] == ["s", "u", "debian"]
    assert (found["words"], found["scheduler_args"]) == (("big:2",), ("-N2",))


def test_a_script_of_alloc_runs_where_it_is_unless_it_must_be_mended(home):
    (home / "windows").write_bytes(b"#!/bin/bash\r\ntrue\r\n")
    with command_for("my job") as plain, command_for("job.sh 'a b'") as with_argument:
        assert plain == ["/bin/sh", f"{home}/my job"]
        assert with_argument == ["/bin/sh", f"{home}/job.sh", "a b"]
    with command_for("/bin/echo a") as program, command_for("windows") as (shell, copy):
        assert program == ["/bin/echo", "a"]
        assert (shell, (home / copy).read_bytes()) == ("/bin/bash", b"#!/bin/bash\ntrue\n")
    assert not os.path.exists(copy)
    assert "cannot read the script none.sh" in refusal("alloc -E none.sh host").message


def test_a_mount_with_one_path_has_it_in_the_guest_as_the_shell_does(home, monkeypatch):
    (home / "link").symlink_to("ck")
    monkeypatch.chdir("link")
    monkeypatch.setenv("PWD", f"{home}/link")
    assert mount_of(".") == Mount(".", f"{home}/link")
    assert mount_of("~/tiny/:ro") == Mount(f"{home}/tiny/", f"{home}/tiny", read_only=True)
    assert mount_of(".:/src") == Mount(".", "/src")
    monkeypatch.setenv("PWD", "/usr")  # as after a chdir in Python
    assert mount_of(".").guest == f"{home}/ck"
    assert "cannot mount over" in refusal("alloc --mount /etc tiny").message
    assert "pcocc's TAG=PATH" in refusal("alloc --mount data=/scratch tiny").hint
