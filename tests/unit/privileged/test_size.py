"""Root's code stays small, so it repeats a few facts that it would otherwise import."""

from pathlib import Path

import grimp
import pytest

from vclust.config.document import load_schema
from vclust.guest.setup import network
from vclust.jobs import record
from vclust.keystore import registry
from vclust.keystore.values import Result
from vclust.model.states import State
from vclust.privileged import devices
from vclust.system.package import PACKAGE

MOST_LINES = 3950
MOST_IN_ONE_PROGRAM = 3500


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph("vclust", cache_dir=None)


def importable(graph, entries, never=None):
    """Every module that those can reach, also in functions, with its packages."""
    found, waiting = {"vclust", never}, set(entries)
    while waiting:  # what `vclust` itself imports is the Python API, on its first use
        found.add(name := waiting.pop())
        waiting |= {name.rpartition(".")[0], *graph.find_modules_directly_imported_by(name)} - found
    return {module: lines_of(module) for module in sorted(found - {never})}


def lines_of(module):
    path = Path(PACKAGE.parent, *module.split("."))
    path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return len(path.read_text().splitlines())


def test_root_imports_little_of_vclust_and_nothing_of_the_guest(graph):
    sizes = importable(graph, graph.find_descendants("vclust.privileged"))
    assert not [module for module in sizes if module.startswith("vclust.guest")]
    assert sum(sizes.values()) <= MOST_LINES, sizes


@pytest.mark.parametrize(
    ("entry", "never"),
    [("main", "slurm"), ("main", "helper"), ("broker", "main")],
    ids=["through-sudo", "from-slurm", "broker"],
)
def test_each_of_roots_programs_imports_less(graph, entry, never):
    """`main` imports `helper` for a verb of sudo's, or else `slurm` for one of the plugin's."""
    sizes = importable(graph, [f"vclust.privileged.{entry}"], f"vclust.privileged.{never}")
    assert sum(sizes.values()) <= MOST_IN_ONE_PROGRAM, sizes


@pytest.mark.parametrize(("rank", "card"), [(0, 0), (255, 1), (64_999, 3)])
def test_root_forwards_to_the_addresses_that_guests_take(rank, card):
    assert devices.mac(rank, card) == network.mac(rank, card).hex(":")


def test_root_knows_how_a_job_can_end():
    result = load_schema("setup-request")["$defs"]["delete"]["properties"]["result"]
    ended = {state for state in State if state.ended}
    assert {state for state in State if Result(state).has_ended} == ended
    assert set(result["properties"]["state"]["enum"]) == ended


def test_root_records_a_lost_job_as_its_owner_would():
    job = record.Job("1", None, "u", "h", "host", 1, "c", "", 1.0)
    assert job.as_lost(None).reason == registry.LOST_REASON
    assert registry.RETENTION_SECONDS == record.RETENTION_SECONDS
