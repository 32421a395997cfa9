"""The pytest plugin: options for `vclust.fixture`, and the report of a test that has failed.

pytest loads it in every project. So it imports nothing else of vclust, and suits any pytest.
"""

from collections.abc import Generator
from typing import Any

import pytest

# An attribute of a test: for each of its clusters, a function that gives titles and texts.
REPORTS = "_vclust_reports"


def pytest_addoption(parser: "pytest.Parser") -> None:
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
def pytest_runtest_makereport(item: "pytest.Item") -> Generator[None, Any, None]:
    report = (yield).get_result()
    for sections in getattr(item, REPORTS, {}).values() if report.failed else ():
        report.sections += sections()
