"""Each of the campaign's checks fails on a vclust that has been broken on purpose."""

import re
from contextlib import closing
from textwrap import dedent

import pytest

from .arena import Arena
from .campaign import account, play
from .plan import FaultPlan, JobPlan, Plan


def sabotage(arena, patches):
    """Add code to the end of modules, in the arena's own copy."""
    (package,) = arena.root_of().glob("opt/vclust/lib/*/site-packages/vclust")
    for module, code in patches.items():
        with (package / f"{module}.py").open("r+") as source:
            source.read()
            source.write(dedent(code))


def assert_found(verdict, *patterns):
    missed = [it for it in patterns if not re.search(it, "\n".join(verdict.failures))]
    assert not missed, account(verdict)


def run(name, patches, jobs, faults=(), **options):
    with closing(Arena(name)) as arena:
        sabotage(arena, patches)
        return play(arena, Plan(jobs, list(faults), is_together=True, **options), "broken", 3)


def test_doubles_leftovers_and_miscounted_tasks_are_found():
    patches = {
        "keystore/registry": """
            _name_key = lambda job, real=_name_key: real(job) + job.cluster
            Registry.release = lambda *_, **__: None
        """,
        "model/cores": "choose = lambda job, m, d, _, real=choose, **__: real(job, m, d, [])",
        "jobs/cluster_dir": """
            ClusterDirectory.remove = ClusterDirectory.end_processes = lambda *_: None
        """,
        "launcher/launcher": """
            import subprocess
            subprocess.Popen(["setsid", "-f", "/bin/sleep", "999"], env={}, stdout=-3, stderr=-3)
        """,
        "tasks/log": "ending = lambda *fields, real=ending: 2 * real(*fields)",
    }
    job = JobPlan("alice", "detached", "host", "twin", "--exclusive --core-set 0", tasks=2)
    assert_found(
        run("local", patches, [job, job]),
        "both held alice's name twin",
        "both held alice's CPUs",
        "do not have exactly one final result",
        "a process, /bin/sleep 999",
        "a socket, .*/launcher",
        "a scratch file, .*/cluster.json",
        "a key, /vclust/global/jobs/",
    )


@pytest.mark.slow
def test_a_command_that_hangs_or_hides_its_cause_is_found():
    patches = {
        "launcher/agents": """
            Agents._hear = lambda self, event, real=Agents._hear: real(
                self,
                events.Failed("something went wrong") if type(event) is events.Failed else event,
            )
        """,
        "client/tasks/queue": "__import__('time').sleep(999 * ('wait' in __import__('sys').argv))",
    }
    jobs = [JobPlan(user, "attached", "host", "job", tasks=2) for user in ("alice", "bob")]
    fault = FaultPlan("SIGKILL node agent", 0, "running", 0, 0)
    assert_found(
        run("local", patches, jobs, [fault], deadline=30),
        "broken-0: .* named no cause: .*something went wrong",
        "broken-0: its record names no cause",
        "broken-1: `vclust task wait.* passed its deadline",
    )


@pytest.mark.slow
def test_results_that_a_stricken_job_never_wrote_are_found():
    patches = {
        "tasks/log": "ending = lambda *fields, real=ending: real(*fields) * (fields[1] != 1)"
    }
    job = JobPlan("alice", "detached", "host", "job", tasks=2)
    fault = FaultPlan("SIGKILL node agent", 0, "ending", 0, 0)
    assert_found(run("local", patches, [job], [fault]), r"tasks \[1\] were reported done")


@pytest.mark.slow
def test_an_id_that_is_given_again_is_found():
    plan = Plan([JobPlan("alice", "attached", "host", "job", tasks=1)], [])
    patches = {
        "keystore/keys": "ended = lambda _: ENDED + __import__('os').urandom(4).hex()",
        "keystore/registry": "Registry.next_id = lambda *_: '1'",
        "jobs/store": """
            NumberedStore.create = lambda self, job_id, real=NumberedStore.create: (
                remove_tree(self._root / job_id) or real(self, job_id)
            )
        """,
    }
    with closing(Arena("local")) as arena:
        sabotage(arena, patches)
        assert not play(arena, plan, "first").failures
        assert_found(play(arena, plan, "second"), "first-0 and second-0 both got the id 1")


@pytest.mark.slow
def test_a_job_that_dies_of_an_outage_and_leaves_its_cgroup_is_found():
    patches = {
        "batch/allocation": """
            def _await_cancel(self, status):
                status = type(status)(self._access.connect(2))
                with __import__("contextlib").suppress(Exception):
                    while not self._publisher.stopped.wait(0.2):
                        status.find(self.job.id)
                self._observer.on_end(lifecycle.failed("etcd is gone"))
            Allocation._await_cancel = _await_cancel
        """,
        "privileged/cgroups": "JobCgroups.remove = lambda self, spared, _: self._send_home(spared)",
    }
    job = JobPlan("alice", "detached", "host", "job", tasks=2)
    outage = FaultPlan("loss of quorum", 0, "running", 4, 10)
    assert_found(run("local-site", patches, [job], [outage]), "was harmed", "a cgroup, vclust-")


@pytest.mark.slow
def test_a_shared_network_id_and_what_is_left_on_a_node_are_found():
    patches = {
        "keystore/steps": """
            Step.join = lambda self, *given, real=Step.join: real(self, *given) and [10]
        """,
        "privileged/devices": """
            def remove(_):
                drain = "scontrol update nodename=a state=drain reason=sabotage"
                __import__("os").system(f"PATH=/usr/bin; mount -t tmpfs left /mnt; {drain}")
        """,
    }
    jobs = [
        JobPlan(user, "detached", "tiny", "job", f"-w {node}", tasks=1)
        for user, node in (("alice", "a"), ("bob", "b"))
    ]
    assert_found(
        run("slurm-site", patches, jobs),
        "both held the network id 10",
        "a device, a:vc00000a",
        "a mount, a:/mnt",
        "a job or node, a drain",
    )
