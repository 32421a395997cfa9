"""A short, seeded run of each fuzzer."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fuzz import catalogue, targets
from vclust.model.errors import UsageError


@pytest.mark.parametrize("name", catalogue.WATCHED)
def test_a_parser_accepts_or_refuses_whatever_it_gets(name, tmp_path):
    argv = [sys.executable, "-m", "tests.fuzz", name, "-seed=1", "-atheris_runs=500"]
    env = os.environ | {"TMPDIR": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[2])}
    run = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, errors="replace")
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-3000:]
    assert "Done 500" in run.stderr


def test_the_seeds_are_accepted_so_that_changes_to_them_reach_deep():
    targets.manifests(*targets.seeds("manifest"))
    assert targets.store.load(targets._checkpoint()[1].parent).request.definition == "tiny"
    for verb, data in zip(targets.VERBS, targets.seeds("request"), strict=True):
        assert targets.parse_request(verb, data[1:])


@pytest.mark.parametrize("name", [it for it in catalogue.WATCHED if it not in targets.TARGETS])
def test_the_seeds_of_the_larger_fuzzers_are_accepted(name):
    target = catalogue.load(name)
    assert all(map(target.run, target.seeds()))


@pytest.mark.parametrize("layer", [None, ""])
def test_a_manifest_with_a_nameless_layer_is_refused(layer):
    content = json.loads(*targets.seeds("manifest"))
    content["vms"][0]["spec"]["boot"] = {"type": "disk", "layers": [layer]}
    targets.manifests(json.dumps(content).encode())
    with pytest.raises(UsageError, match="is damaged"):
        targets.store.load(targets._checkpoint()[1].parent)
