"""`fixture`: a cluster that boots once for a pytest run, and is rewound before each test."""

import os
import shlex
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Unpack

from ...client.volumes import Volumes
from ...jobs.directory import JobDirectory
from ...model.errors import UsageError, VclustError
from ...system.files import digest
from ..allocation import allocate
from ..arguments import keywords
from ..cluster import Cluster
from ..requests import ClusterOptions
from .reports import failure_report

if TYPE_CHECKING:
    import pytest

_SNAPSHOT = "pytest"
Setup = Callable[[Cluster], object]


def fixture(
    definition: str | None = None,
    *,
    setup: Setup | None = None,
    lifetime: Literal["session", "module"] = "session",
    **options: Unpack[ClusterOptions],
) -> Any:
    """A pytest fixture that gives each test a `Cluster`, just as `setup` has left it.

    Assign it to a name in a test module or in conftest.py. The other arguments are those of
    `allocate`. The cluster is released at the end of its `lifetime`.
    """
    import pytest

    keywords(options, ClusterOptions)
    if lifetime not in ("session", "module"):
        raise UsageError(f"a fixture's lifetime is 'session' or 'module', not {lifetime!r}.")
    kept = _KeptCluster(definition, setup, options)

    def cluster(request: pytest.FixtureRequest) -> Cluster:
        """A vclust cluster, rewound for this test."""
        __tracebackhide__ = True
        owner = request.session if lifetime == "session" else request.node.getparent(pytest.Module)
        return kept.for_test(request, owner or request.session)

    return pytest.fixture(cluster)


class _KeptCluster:
    def __init__(
        self, definition: str | None, setup: Setup | None, options: ClusterOptions
    ) -> None:
        self._definition, self._setup, self._options = definition, setup, options
        self._held = ExitStack()
        self._cluster: Cluster | None = None
        self._snapshots: set[str] = set()  # those that no test has taken
        self._failure = ""  # of its start, which is not tried again for each test

    def for_test(self, request: "pytest.FixtureRequest", owner: "pytest.Collector") -> Cluster:
        import pytest

        __tracebackhide__ = True
        if self._failure:
            pytest.fail(self._failure, pytrace=False)
        if self._cluster:
            try:
                return self._rewound(self._cluster, request)
            except VclustError as error:  # as after a test that has ended the job
                text = f"the cluster `{request.fixturename}` starts anew, as it cannot be rewound"
                warnings.warn(f"{text}: {error}", stacklevel=1)
            with suppress(VclustError):
                self._release()
        owner.addfinalizer(self._release)
        try:
            return self._rewound(self._start(request), request)
        except (Exception, pytest.fail.Exception) as error:
            self._failure = f"the cluster `{request.fixturename}` has failed to start: {error}"
            if isinstance(error, VclustError) and not self._cluster:
                raise pytest.fail.Exception(self._failure, pytrace=False) from None
            raise

    def _start(self, request: "pytest.FixtureRequest") -> Cluster:
        options = self._chosen_options(request)
        self._cluster = cluster = self._held.enter_context(allocate(self._definition, **options))
        _report_on(cluster, request)
        if self._setup:
            self._setup(cluster)
        cluster.snapshot(_SNAPSHOT)
        self._snapshots = {it.name for it in cluster.snapshots()}
        return cluster

    def _rewound(self, cluster: Cluster, request: "pytest.FixtureRequest") -> Cluster:
        cluster.rewind(_SNAPSHOT, cancel_tasks=True)
        for name in {it.name for it in cluster.snapshots()} - self._snapshots:
            cluster.delete_snapshot(name)
        _report_on(cluster, request)
        return cluster

    def _chosen_options(self, request: "pytest.FixtureRequest") -> ClusterOptions:
        options, chosen = self._options.copy(), partial(request.config.getoption, default=None)
        if backend := chosen("vclust_backend"):
            options["backend"] = backend
        if words := chosen("vclust_scheduler_args"):
            options["scheduler_args"] = [*options.get("scheduler_args", ()), *shlex.split(words)]
        if options.get("compose") and not options.get("project_name"):
            # Its volumes start empty, and are neither the user's nor another worker's.
            own = digest(request.config.rootpath, request.fixturename, options["compose"])[:8]
            project = f"pytest-{own}-{os.environ.get('PYTEST_XDIST_WORKER', 'main')}"
            options["project_name"] = project
            _delete_volumes(project)
            self._held.callback(_delete_volumes, project)
        return options

    def _release(self) -> None:
        self._cluster, self._failure = None, ""
        self._held.close()


def _report_on(cluster: Cluster, request: "pytest.FixtureRequest") -> None:
    from ...pytest_plugin import REPORTS

    name, directory = str(request.fixturename), JobDirectory.of(cluster._job)
    reports = vars(request.node).setdefault(REPORTS, {})
    reports[name] = partial(failure_report, directory, name, _SNAPSHOT)


def _delete_volumes(project: str) -> None:
    volumes = Volumes()
    volumes.delete(*(it.name for it in volumes.list() if it.project == project))
