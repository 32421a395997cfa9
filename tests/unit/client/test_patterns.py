"""Patterns in the paths of `cp`, whose candidates come from a guest that may lie."""

import glob
import subprocess

import pytest
from hypothesis import given, strategies as st

from vclust.client.copy.fetches import Source, plan
from vclust.client.copy.patterns import loosened, matches
from vclust.client.copy.scripts import LIST


def test_a_guest_cannot_pass_off_a_name_that_the_pattern_lacks():
    lies = ["/out/.profile.csv", "/out/run.sh", "/etc/a.csv", "/out/../a.csv", "/out/d/a.csv", ""]
    assert matches("/out/*.csv", [*lies, "/out/a.csv"]) == ["/out/a.csv"]
    assert matches("/out/.*", ["/out/.", "/out/..", "/out/.a"]) == ["/out/.a"]


@given(
    st.sampled_from(["/out/*", "./.*", "/*/*.csv", "/out/[.a]*", "/out/??"]),
    st.lists(st.lists(st.sampled_from(["out", "", ".", "..", "a.csv", ".b"])).map("/".join)),
)
def test_whatever_a_guest_lists_goes_to_a_name_within_the_target(pattern, candidates):
    _, fetches = plan([Source(0, path) for path in matches(pattern, candidates)], "/")
    steps = {step for fetch in fetches for place in fetch.places.values() for step in place}
    assert steps <= ({".b"} if pattern == "./.*" else {"out", "a.csv"})


@pytest.mark.parametrize("shell", [["sh"], ["bash"], ["busybox", "sh"]])
def test_every_shell_lists_what_glob_finds(tmp_path, shell):
    for name in ("a.csv", "b c.csv", "-d\n.csv", ".e.csv", "f\\g/h.csv", "$(i)/j", "k[1]"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    def found(pattern):
        argv = [*shell, "-c", LIST, "sh", pattern, loosened(pattern)]
        return matches(pattern, subprocess.check_output(argv, text=True).split("\0"))

    for end in ("*.csv", ".*", "[!a]*", "?.csv", "*/*", "f\\g/*", "$(i)/*", "b c*", "z*"):
        assert found(f"{tmp_path}/{end}") == sorted(glob.glob(f"{tmp_path}/{end}")), end
    assert found(f"{tmp_path}/k[1]") == [f"{tmp_path}/k[1]"]
    assert found(f"{tmp_path}/*/") == [f"{tmp_path}/$(i)", f"{tmp_path}/f\\g"]


def test_many_names_of_one_directory_share_few_archives():
    sources = [Source(0, f"/out/{number}") for number in range(450)]
    _, fetches = plan([*sources, Source(0, "/out/."), Source(1, "/out/0", is_apart=True)], "/")
    assert [len(it.places) for it in fetches] == [200, 200, 50, 1, 1]
    assert fetches[-1].places == {"0": ("vm1", "0")}
