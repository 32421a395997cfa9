"""Root's reader of configuration files agrees with the one that explains faults to users."""

from pathlib import Path

import pytest
from hypothesis import given, strategies as st

from vclust.config.document import parse_document
from vclust.config.site import BatchFile, check_setting, check_together
from vclust.config.site_networks import read_resources
from vclust.config.strict import parse_strictly
from vclust.model.errors import UsageError
from vclust.system.package import shipped

VALUES = ["", "~", "'~'", "7", "010", "yes", "x", "/p", "[]", "[x, 'y:2']", "[[x]]", "{}", "{a: b}"]
VALUES += ["https", "munge", "slurm", "ethernet", "[private]", "[private, private]", "'", "\t"]
VALUES += ["No", "ON"]


@st.composite
def edited(draw, name):
    """A sample with some lines dropped, repeated, misspelt, indented or given other values."""
    lines = shipped(f"etc/{name}.yaml").read_text().splitlines()
    lines = [line for line in lines if line and not line.strip().startswith("#")]
    for _ in range(draw(st.integers(0, 2))):
        line = lines[index := draw(st.integers(0, len(lines) - 1))]
        changed = f"{line.partition(':')[0]}: {draw(st.sampled_from(VALUES))}"
        edits = [[changed], [], [line, line], [line.replace(":", "x:", 1)], [f"  {line}"]]
        lines[index : index + 1] = draw(st.sampled_from(edits))
    return "\n".join(lines).encode()


def outcome(read, parse):
    try:
        return read(parse)
    except UsageError:
        return None


@given(edited("batch"))
def test_both_readers_take_the_same_batch_files_and_read_them_alike(text):
    def read(parse):
        return parse(Path("f"), text, "batch", BatchFile, check_setting, check_together)

    assert outcome(read, parse_strictly) == outcome(read, parse_document)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("site")


@given(edited("networks"), edited("resources"), st.sampled_from([None, "", "vxlan"]))
def test_both_readers_give_the_same_networks(directory, networks, resources, resource_set):
    (directory / "networks.yaml").write_bytes(networks)
    (directory / "resources.yaml").write_bytes(resources)

    def read(parse):
        return read_resources(resource_set, parse, directory)

    assert outcome(read, parse_strictly) == outcome(read, parse_document)
