"""A task's result and output are what happened, and a listing of any length is cheap."""

import json
from collections import Counter

import pytest

from tests.unit.tasks.test_task_input import LINES

PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)"
)


def test_a_line_that_redirects_as_bash_does_has_its_programs_status(one):
    one.write("cases", "sh -c 'sleep 0.2; echo said; exit 3' &> log\n")
    one.sh("vclust task submit --from cases --wait", 1)
    assert one.json("vclust task show --json 1")["status"] == 3
    assert one.sh("vclust run -- cat log").out == "said\n"


def test_a_line_on_a_host_rank_has_the_functions_that_its_caller_exports(user):
    script = "greet() { echo hello; }; export -f greet; echo greet | vclust task submit -f - -W"
    user.write("job", f"{script}; vclust task output 1")
    assert user.sh("vclust alloc host -- bash job").out == "1\nhello\n"


def test_tasks_that_share_an_output_file_write_whole_lines(user):
    halves = "for i in 1 2 3 4 5; do printf {0}; sleep 0.02; echo {0}; done; printf {0}{0}\n"
    user.write("cases", "".join(map(halves.format, "abcd")))
    user.sh("vclust alloc host:4 -- vclust task submit --from cases -o all --wait")
    lines = (user.home / "all").read_text().splitlines()
    assert Counter(lines) == {"aa": 6, "bb": 6, "cc": 6, "dd": 6}


def test_a_result_is_true_only_if_it_is_ok(user):
    user.python("""
import vclust
with vclust.allocate("host") as cluster:
    assert cluster.run("true") and not cluster.run("false") and not cluster.run("false &>log")
    assert cluster.submit("true").result() and not cluster.submit("false").result()
""")


def peak_of_listing(user, arguments):
    """In MiB, and what was listed."""
    result = user.sh(f"python -c '{PEAK}' vclust task list {arguments}")
    return int(result.err) / 1024, result.out


@pytest.mark.parametrize("form", [pytest.param("", marks=pytest.mark.slow), "--json"])
def test_listing_a_log_takes_memory_that_does_not_grow_with_it(user, form):
    peaks = []
    for count in (10_000, 50_000):
        tasks = ({"event": "submit", "id": n + 1, "command": f"echo {n}"} for n in range(count))
        user.write("log", b"".join(LINES[:2]) + "\n".join(map(json.dumps, tasks)).encode())
        peak, text = peak_of_listing(user, f"--log log {form}")
        assert len(json.loads(text) if form else text.splitlines()[1:]) == count
        peaks.append(peak)
    assert peaks[1] < peaks[0] + 8


def test_listing_a_queue_takes_memory_that_does_not_grow_with_it(user):
    job = user.env["VCLUST_JOB_ID"] = user.detach("host")
    user.sh("vclust task limit 0; seq 40000 | vclust task submit --from -")
    few, many = (peak_of_listing(user, ids) for ids in ("1-8000", ""))
    assert len(many[1].splitlines()) == 40_001
    assert many[0] < few[0] + 8
    user.sh(f"vclust cancel {job}")


def test_a_job_that_ends_before_its_tasks_has_not_succeeded(user):
    error = user.sh("vclust alloc host -- vclust task submit -- sleep 1000", 1).err
    assert "it ended before its tasks had" in error
