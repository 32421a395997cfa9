from contextlib import suppress

import pytest
from hypothesis import given, strategies as st

from vclust.client.allocation.batch_scripts import parse_script
from vclust.jobs.vm_sets import fold, ranks_in
from vclust.model import units
from vclust.model.definition import parse_definition
from vclust.model.errors import UsageError
from vclust.model.hosts.counts import MAX_RANKS
from vclust.model.request import Mount, check_job_name, parse_mount
from vclust.model.scheduler_options import parse_options
from vclust.model.text import printable
from vclust.vm.boot.user_data import normalised

PARSERS = [
    units.parse_time_limit,
    units.parse_timeout,
    units.parse_offset,
    units.parse_size,
    lambda text: units.parse_numbers(text, 100),
    parse_definition,
    parse_mount,
    check_job_name,
    lambda text: ranks_in(text, 8),
]
tokens = ["tiny", "vm", "ro", "9" * 30, "9" * 5000, "٣", "²", *"0159:,-./[]!&^@ \nGKs"]


@pytest.mark.parametrize("parse", PARSERS)
@given(st.text(max_size=20) | st.lists(st.sampled_from(tokens), max_size=8).map("".join))
def test_any_text_parses_or_gets_a_short_printable_error(parse, text):
    try:
        parse(text)
    except UsageError as error:
        assert str(error).isprintable()
        assert len(str(error)) < 600


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 5400),
        ("1:30", 90),
        ("1:02:03", 3723),
        ("2-3", 183600),
        ("2-3:04", 183840),
        ("2-3:04:05", 183845),
        ("0", None),
        ("unlimited", None),
    ],
)
def test_time_limits_mean_what_they_do_to_slurm(text, seconds):
    assert units.parse_time_limit(text) == seconds


def test_a_time_limit_may_have_a_unit():
    texts = ("90s", "2 min", "30m", "1.1h", "2 days", "0.2s")
    assert [units.parse_time_limit(it) for it in texts] == [90, 120, 1800, 3960, 172800, 1]


@given(st.integers(1, units.MAX_SECONDS))
def test_a_printed_duration_parses_back(seconds):
    text = units.format_duration(seconds)
    assert units.parse_time_limit(text) == units.parse_timeout(text) == seconds


def test_timeouts_are_seconds_and_sizes_mebibytes():
    assert [units.parse_timeout(text) for text in ("30", ".5", "2m", "1h")] == [30, 0.5, 120, 3600]
    sizes = ("512", "1.50G", "1T", "1k", "2GiB", "0")
    assert [units.parse_size(text) for text in sizes] == [512, 1536, 1 << 20, 1, 2048, 0]


@pytest.mark.parametrize("text", ["0", "-1", "nan", "inf", "1e3", "0:00", "9999d"])
def test_a_timeout_must_be_a_real_time(text):
    with pytest.raises(UsageError):
        units.parse_timeout(text)


@given(st.lists(st.tuples(st.sampled_from(["tiny", "host"]), st.integers(1, 50)), min_size=1))
def test_ranks_follow_the_definitions_order(groups):
    text = ",".join(name if count == 1 else f"{name}:{count}" for name, count in groups)
    expected = [name for name, count in groups for _ in range(count)]
    assert [template.name for template in parse_definition(text)] == expected


def test_the_limit_itself_is_allowed():
    assert len(parse_definition(f"host:{MAX_RANKS}")) == MAX_RANKS


@given(
    st.text(min_size=1),
    st.from_regex(r"/m[a-z ,]*", fullmatch=True),
    st.sampled_from(["", ":ro", ":rw"]),
)
def test_a_mounts_host_path_may_be_anything(host, guest, mode):
    assert parse_mount(f"{host}:{guest}{mode}") == Mount(host, guest, mode == ":ro")


@pytest.mark.parametrize("guest", ["/", "//", "/x/..", "/proc/", "/.vclust/lib", "/x:readonly"])
def test_a_mount_may_not_hide_what_the_agent_needs(guest):
    with pytest.raises(UsageError):
        parse_mount(f"a:{guest}")


@given(st.sets(st.integers(0, 120), min_size=1).map(sorted))
def test_a_folded_set_of_vms_parses_back(ranks):
    assert ranks_in(fold(ranks), 121) == ranks


@pytest.mark.parametrize("text", ["vm[0-99999999]", "vm[0-9999]x[0-9999]", "vm[0-9999][0-9999]"])
def test_a_huge_set_of_vms_is_refused_without_being_expanded(text):
    with pytest.raises(UsageError, match=r"limit|not a set"):
        ranks_in(text, 4)


@given(st.text())
def test_printable_text_has_no_control_characters(text):
    assert printable(text).isprintable()
    assert printable(printable(text)) == printable(text)


@given(
    st.lists(st.from_regex(r"[a-zé #$]{1,9}", fullmatch=True), min_size=1, max_size=5),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.integers(0, 2),
)
def test_a_script_is_the_same_however_it_was_saved(body, newline, encoding, blanks):
    lines = ["#!/usr/bin/env -S a b", *body, ""]
    script = parse_script(newline.join([""] * blanks + lines).encode(encoding))
    assert (script.interpreter, script.text) == (
        ["/usr/bin/env", "-S a b"],
        "\n".join(lines).encode(),
    )


@given(st.binary())
def test_a_unix_script_keeps_an_appended_payload(payload):
    text = b"#!/bin/sh\ntail -n +3 $0; exit\n\0" + payload + b"\r\n" * 9
    assert parse_script(text).text == text


def test_a_unix_script_keeps_the_windows_lines_of_a_here_document():
    text = b"#!/bin/sh\ncat <<E\n" + b"a\r\n" * 9 + b"E\n"
    assert parse_script(text).text == text
    assert normalised(text, "user-data").encode() == text


@given(st.binary())
def test_any_script_gets_an_interpreter_that_can_be_an_argument_or_is_refused(text):
    with suppress(ValueError):
        assert "\0" not in "".join(parse_script(text).interpreter)


@pytest.mark.parametrize(
    ("word", "passed_on"),
    [("--part=a", "--partition=a"), ("--extra-n=2", "--extra-node-info=2"), ("--extra=a",) * 2],
)
def test_only_an_abbreviation_of_a_schedulers_option_is_spelt_out(word, passed_on):
    assert parse_options([word])[0].words == [passed_on]


@pytest.mark.parametrize(
    "text", ["2 GB", "2GB", "2 g", "2Gi", "2\xa0GiB", " 2.0 G ", "2 gigabytes", "2048 MB", "2 Gigs"]
)
def test_a_size_may_be_written_as_people_do(text):
    assert units.parse_size(text) == 2048


@pytest.mark.parametrize("text", ["1,5 GB", "2 048", "2 B", "2 GBit", "G", "2 G B"])
def test_an_unclear_size_is_refused(text):
    with pytest.raises(UsageError, match="is not a size"):
        units.parse_size(text)


def test_a_timeouts_unit_may_be_a_word():
    times = ("30 s", "2 min", "2 minutes", "1 hour", "1day")
    assert [units.parse_timeout(text) for text in times] == [30, 120, 120, 3600, 86400]
