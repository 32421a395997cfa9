"""The pytest plugin: options for `vclust.fixture`, and the report of a test that has failed.

pytest loads it in every project, so it imports nothing else of vclust.
"""

from collections.abc import Callable, Generator
from typing import Any

import pytest

# By the name of each of a test's clusters: what gives the titles and the texts of its report.
REPORTS = pytest.StashKey[dict[str, Callable[[], list[tuple[str, str]]]]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("vclust")
    group.addoption(
        "--vclust-backend",
        metavar="NAME",
        help="where the clusters of vclust.fixture run: local, slurm or drmaa",
    )
    group.addoption(
        "--vclust-scheduler-args",
        metavar="WORDS",
        help="options for their scheduler, as in --vclust-scheduler-args='-N2 -p debug'",
    )


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report = (yield).get_result()
    for sections in item.stash.get(REPORTS, {}).values() if report.failed else ():
        report.sections += sections()
