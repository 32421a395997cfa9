"""Which words of a command line are vclust's, and which it passes on."""

import pytest
from hypothesis import example, given, strategies as st

from vclust.cli import options
from vclust.cli.commands.allocate import alloc
from vclust.cli.commands.reference import pages
from vclust.cli.commands.run import run
from vclust.cli.commands.ssh import ssh
from vclust.cli.group import vclust
from vclust.cli.plain_run import recognise


def parse(command, line):
    """With vclust's settings, since click keeps the help option that a command first gets."""
    context = command.make_context(command.name, line.split(), **vclust.context_settings)
    return context.meta | context.params


@pytest.mark.parametrize(
    ("line", "own", "passed_on"),
    [
        ("-dt 5 -p debug tiny", {"detach": True, "time_limit": 300}, "-p debug"),
        ("-t5 --new-flag tiny", {"time_limit": 300}, "--new-flag"),
        (
            "--qos high -c 2 tiny -- ls -p x",
            {"cpus": 2, "command": ["ls", "-p", "x"]},
            "--qos high",
        ),
    ],
)
def test_unknown_options_are_the_schedulers_and_never_take_the_definition(line, own, passed_on):
    expected = own | {"words": ("tiny",), "scheduler_args": tuple(passed_on.split())}
    assert expected.items() <= parse(alloc, line).items()


@pytest.mark.parametrize(
    ("command", "line", "words", "passed_on"),
    [
        (alloc, "--image x -N 2", (), "-N 2"),
        (alloc, "-N 2 --image=x --hold 4", ("4",), "-N 2 --hold"),
        (run, "--image x -p debug", (), "-p debug"),
        (run, "-p debug --image x ls -l", ("ls", "-l"), "-p debug"),
    ],
)
def test_with_an_image_no_word_is_needed(command, line, words, passed_on):
    found = parse(command, line)
    assert (found["words"], found["scheduler_args"]) == (words, tuple(passed_on.split()))


@pytest.mark.parametrize("own", ["-j 7", "-j7", "--job=7"])
def test_all_from_the_first_other_word_on_is_sshs(own):
    found = parse(ssh, f"{own} -v vm0 make -j 4 -- x")
    assert (found["job_id"], found["words"]) == ("7", ["-v", "vm0", "make", "-j", "4", "--", "x"])


def test_no_two_parameters_of_a_command_have_one_name():
    """click would give both the value of whichever was written."""
    for page in pages():
        names = [param.name for param in page.command.params]
        assert len(names) == len(set(names)), page.command_path


@given(st.lists(st.sampled_from(["-j", "-w", "--", "7", "vm0", "", "-b", "-v", "-j7", "--new"])))
@example(["-w", "vm0", "-j", "7", "-w", "-j", "-j", "", "--", "--", "-w"])
def test_a_run_that_is_recognised_without_click_is_read_as_click_reads_it(words):
    plain = recognise(["run", *words])
    if plain:
        context = run.make_context("run", list(words), **vclust.context_settings)
        found = options.given(context.params)
        assert (context.meta["job_id"], context.meta["job_name"]) == (plain.job_id, None)
        assert found == options.given({"targets": plain.targets, "command": plain.argv})


def test_the_usual_forms_of_run_are_recognised():
    assert recognise(["run", "--", "true"]) == (None, (), ["true"])
    assert recognise(["run", "-j", "7", "-w", "vm0", "--", "ls", "-l"]) == (
        "7",
        ("vm0",),
        ["ls", "-l"],
    )
