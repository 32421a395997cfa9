"""What `doctor --nodes` makes of a node's output, which a site's prolog and epilog add to."""

import json

import pytest

from vclust.batch.manager import Visit
from vclust.client.doctor import findings_of
from vclust.model.findings import FAILURE, OK, Finding

FINDING = Finding("kvm", OK, "it works")
REPORT = json.dumps([{"host": "n1", **FINDING._asdict()}], indent=2) + "\n"


@pytest.mark.parametrize("before", ["", "Job 7 starts on [n1]\n"])
@pytest.mark.parametrize("after", ["", "Job 7 has used 2 s\n"])
def test_a_report_is_found_among_what_else_is_printed(before, after):
    assert findings_of(Visit(before + REPORT + after, "it failed")) == [FINDING]


@pytest.mark.parametrize("output", ["", REPORT[:-9]], ids=["empty", "cut short"])
def test_a_node_without_a_whole_report_fails(output):
    (finding,) = findings_of(Visit(output, "it failed"))
    assert finding[:3] == ("node", FAILURE, "it failed")
