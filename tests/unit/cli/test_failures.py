"""What counts as a failure with VCLUST_JSON_ERRORS."""

import json

from vclust.cli.main import _explain
from vclust.model.errors import Finished, UsageError


def test_a_failure_is_json_and_the_end_of_a_dry_run_is_a_notice(monkeypatch, capfd):
    monkeypatch.setattr("sys.argv", ["vclust"])
    monkeypatch.setenv("VCLUST_JSON_ERRORS", "1")
    assert _explain(UsageError("no \udcff.", "Try.")) == 2
    assert json.loads(capfd.readouterr().err) == {"cause": "other", "message": "no \udcff. Try."}
    assert _explain(Finished("it would start.")) == 0
    assert capfd.readouterr().err == "vclust: it would start.\n"
