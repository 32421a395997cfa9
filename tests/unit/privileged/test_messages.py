"""The typed requests, answers and markers, against the schema and against release 0.1.0."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from vclust.batch import sudo
from vclust.config.site import SiteSettings
from vclust.keystore.faults import EtcdFull
from vclust.keystore.values import Result
from vclust.model.errors import Denied, Unreachable, UsageError, VclustError
from vclust.privileged.cgroups import JobCgroups
from vclust.privileged.main import _refusal
from vclust.privileged.markers import locked_marker, peek
from vclust.privileged.messages import (
    Create,
    CreateStep,
    Delete,
    DeviceDemand,
    Init,
    Malformed,
    Resume,
)
from vclust.privileged.requests import parse_request
from vclust.system import codec

UUID = "0" * 8 + "-0000" * 3 + "-" + "0" * 12
DEVICES = DeviceDemand("gpu", [2, 0], 256)
CREATE = Create(UUID, None, "host", None, 1, 1, (0,), False, False, None, True)


@pytest.mark.parametrize(
    ("verb", "sent"),
    [
        ("init", Init()),
        ("init", Init(rejected=True)),
        ("create", CREATE),
        ("create", Create(UUID, None, "big,tiny", None, 2, (4, 1), None, True, False, None, True)),
        ("create", Resume(UUID, "7")),
        ("delete", Delete(UUID)),
        ("delete", Delete(UUID, "7", force=True)),
        ("delete", Delete(UUID, result=Result("failed", 3, "", 1_700_000_000))),
        ("step-create", CreateStep(UUID, "name", "tiny:2", 60, "1(x2)", None, False)),
        ("step-create", CreateStep(UUID, None, "tiny", 60, "1", "", False, DEVICES)),
        ("create", Create(UUID, None, "tiny", None, 1, 1, None, False, False, None, True, DEVICES)),
    ],
)
def test_each_request_passes_the_schema_and_arrives_as_it_was_sent(verb, sent):
    assert codec.convert(parse_request(verb, codec.encode(sent)), type(sent)) == sent


def helper_that_answers(tmp_path, monkeypatch, answer):
    (tmp_path / "answer").write_bytes(codec.encode(answer))
    helper = tmp_path / "helper"
    helper.write_text(f"#!/bin/sh\ncat {tmp_path}/answer; exit 125")
    helper.chmod(0o700)
    monkeypatch.setattr(sudo.os, "getuid", lambda: 0)  # so that it runs without sudo
    return SiteSettings(setup_helper=str(helper))


@pytest.mark.parametrize(
    "kind", [VclustError, UsageError, Unreachable, Denied, Malformed, EtcdFull]
)
def test_the_helpers_error_is_raised_again_with_its_hint(tmp_path, monkeypatch, kind):
    site = helper_that_answers(tmp_path, monkeypatch, _refusal(error := kind("no.", "Ask.")))
    with pytest.raises(VclustError) as caught:
        sudo.init(site)
    assert (type(caught.value), caught.value.message, caught.value.hint) == (kind, "no.", "Ask.")
    assert caught.value.cause == error.cause


def test_a_marker_of_the_earlier_release_is_read_up_to_a_line_that_was_cut_short(tmp_path):
    job = {"id": "7", "name": None, "user": "u", "host": "h", "definition": "host", "vm_count": 1}
    job |= {"cluster": UUID, "local_dir": "", "submitted_at": 1.5, "state": "starting", "tasks": {}}
    lines = [
        {"uid": 5, "launcher": [10, 20], "job": job, "request": json.loads(codec.encode(CREATE))},
        {"origin": [None, ["/a"], ["/a"], [0], [0], []]},
        {"job": job | {"state": "failed", "exit_status": 3, "started_at": 2}},
    ]
    text = "".join(json.dumps({"format": 1} | line) + "\n" for line in lines)
    (tmp_path / UUID).write_text(text + '{"uid": 6')
    marker = peek(UUID, tmp_path)
    assert (marker.notes.uid, marker.notes.launcher.pid, marker.notes.request) == (5, 10, CREATE)
    assert (marker.notes.job.id, marker.status.has_ended, marker.status.exit_status) == (
        "7",
        True,
        3,
    )
    assert [str(path) for path in JobCgroups.of(marker).paths] == [f"/a/vclust-{UUID}"]


def test_a_marker_has_one_holder_and_goes_again_unless_it_is_saved(tmp_path):
    with locked_marker("m", 0, tmp_path):
        for timeout in (0, 0.02):
            with pytest.raises(TimeoutError), locked_marker("m", timeout, tmp_path):
                pass
    assert peek("m", tmp_path) is None
    with locked_marker("m", 0, tmp_path) as marker:
        marker.save(uid=0)
    assert peek("m", tmp_path).notes.uid == 0


def test_who_waits_for_a_marker_gets_a_new_one_if_the_holder_removes_it(tmp_path):
    def wait():
        with locked_marker("m", 30, tmp_path) as marker:
            return marker.notes.uid

    with ThreadPoolExecutor() as pool:
        with locked_marker("m", 0, tmp_path) as marker:
            marker.save(uid=5)
            waiter = pool.submit(wait)
            with pytest.raises(TimeoutError):
                waiter.result(0.05)
            marker.remove()
        assert waiter.result() is None
