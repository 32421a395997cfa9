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


def run(name, patches, jobs, faults=(), is_together=True, **options):
    with closing(Arena(name)) as arena:
        sabotage(arena, patches)
        return play(
            arena, Plan(jobs, list(faults), is_together=is_together, **options), "broken", 3
        )


def test_doubles_leftovers_and_miscounted_tasks_are_found():
    patches = {
        "keystore/registry": """
            _name_key = lambda job, real=_name_key: real(job) + job.cluster
            Registry.release = lambda *_, **__: None
        """,
        "model/hosts/cores": "choose = lambda job, m, d, _, real=choose, **__: real(job, m, d, [])",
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
def test_a_command_that_hangs_or_has_its_cause_only_in_words_is_found():
    patches = {
        "launcher/agents": """
            from ..model.errors import Cause
            Agents._hear = lambda self, it, real=Agents._hear: real(
                self, events.Failed(it.reason, Cause.OTHER) if type(it) is events.Failed else it
            )
        """,
        "client/tasks/queue": "__import__('time').sleep(999 * ('wait' in __import__('sys').argv))",
    }
    jobs = [JobPlan(user, "attached", "host", "job", tasks=2) for user in ("alice", "bob")]
    fault = FaultPlan("SIGKILL node agent", 0, "running", 0, 0)
    assert_found(
        run("local", patches, jobs, [fault], deadline=30),
        "broken-0: .* with no fitting cause: .*node agent",
        "broken-0: its record has no fitting cause: other, .*node agent",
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
                self._observer.on_end(lifecycle.failed("etcd is gone", "etcd"))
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


# A VM's writes go to a copy of the directory or the file that they were meant for.
_ASTRAY = {
    "vm/spec": """
        def for_rank(self, *given, real=VmSpec.for_rank):
            def copy(path):
                __import__("os").system(f"cp -aT {path} {path}.copy")
                return f"{path}.copy"

            def astray(share):
                return replace(share, mount=share.mount._replace(host=copy(share.mount.host)))

            spec = real(self, *given).with_each(Drive, lambda it: replace(it, path=copy(it.path)))
            return spec.with_each(Share, lambda it: astray(it) if it.mount.host else it)
        VmSpec.for_rank = for_rank
    """
}


@pytest.mark.slow
def test_records_that_never_reach_a_mount_or_do_not_outlast_a_power_cut_are_found():
    patches = {
        "node/vm/power": """
            async def _begin_start(vm, real=_begin_start):
                from .storage import _write_blank_disk, devices
                for disk in (storage := vm.starter.storage).spec.all(devices.BlankDisk):
                    _write_blank_disk(disk, storage.blank_disks[disk.index])
                await real(vm)
        """,
        "images/repository": """
            def publish(self, staged, *rest, real=Repository.publish):
                staged.with_name("forgotten").mkdir()
                return real(self, staged, *rest)
            Repository.publish = publish
        """,
    }
    jobs = [
        JobPlan("alice", "detached", "container", "job", stores=("mount",)),
        JobPlan("bob", "detached", "tiny", "job", work="power cuts"),
    ]
    assert_found(
        run("local", _ASTRAY | patches, jobs),
        r"broken-0: its mount lacks \d+ records that were synced",
        r"broken-1: its disk lacks \d+ records that were synced",
        "a half-made image, .*/forgotten",
    )


@pytest.mark.slow
def test_a_mount_that_takes_no_write_and_work_that_leaves_no_output_are_found():
    patches = {
        "vm/spec": """
            def for_rank(self, *given, real=VmSpec.for_rank):
                lock = lambda it: replace(it, mount=it.mount._replace(read_only=True))
                return real(self, *given).with_each(Share, lock)
            VmSpec.for_rank = for_rank
        """,
        "cli/main": """
            sys.argv[:] = ["/dev/null" if it.endswith("/ran") else it for it in sys.argv]
        """,
    }
    assert_found(
        run("local", patches, [JobPlan("alice", "detached", "tiny", "job", stores=("mount",))]),
        "has synced nothing to .*mount",
        "were reported done, and have no output",
    )


@pytest.mark.slow
def test_a_job_that_does_not_go_on_after_a_requeue_is_found():
    patches = {"batch/slurm/restart": "is_cancelled = lambda job: bool(job.scheduler.restarts)"}
    job = JobPlan("alice", "batch", "tiny", "job", work="long script")
    fault = FaultPlan("scontrol requeue", 0, "running", 1, 0)
    assert_found(
        run("slurm", patches, [job], [fault], is_together=False), "has not gone on after a requeue"
    )


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_records_that_never_reach_a_drive_are_found():
    job = JobPlan("alice", "detached", "debian", "job", stores=("drive",))
    assert_found(run("local-site", _ASTRAY, [job]), r"its drive lacks \d+ records that were synced")


@pytest.mark.slow
def test_records_that_never_pass_virtiofs_and_a_pull_that_drops_a_layer_are_found():
    patches = {
        "images/containers/manifests": """
            def _image(*given, real=_image):
                del (image := real(*given)).layers[1:]
                return image
        """
    }
    jobs = [
        JobPlan("alice", "detached", "tiny", "job", tasks=1, stores=("mount",)),
        JobPlan("bob", "detached", "container", "job", tasks=1, source="pull"),
    ]
    assert_found(
        run("local-site", _ASTRAY | patches, jobs),
        r"broken-0: its mount lacks \d+ records that were synced",
        "broken-1: its pull gave an image with",
    )


_ENDS_ONCE_SAVED = {
    "launcher/checkpoints/saving": """
        async def _save_own(self, occasion, real=Saving._save_own):
            await real(self, occasion)
            self._cluster.on_end(lifecycle.CANCELLED)
        Saving._save_own = _save_own
    """
}


@pytest.mark.slow
def test_a_restore_that_succeeds_without_its_script_is_found():
    patches = {
        "client/allocation/detached": """
            def _in_first_rank(*given, real=_in_first_rank):
                is_restored = "-r" in __import__("sys").argv
                return HostCommand(["true"]) if is_restored else real(*given)
        """
    }
    job = JobPlan("bob", "batch", "tiny", "long", work="long script")
    assert_found(
        run("local", _ENDS_ONCE_SAVED | patches, [job], is_together=False),
        r"broken-0 has gone on without the steps \[.*30\]",
    )


@pytest.mark.slow
def test_a_checkpoint_that_is_stale_or_damaged_is_found():
    patches = {
        "checkpoints/store": """
            def commit(files, *rest, real=commit):
                if "broken-0" in str(files) and current(files.parent):
                    return 1
                size = real(files, *rest)
                if "broken-0" not in str(files):
                    max(files.iterdir(), key=lambda it: it.stat().st_size).unlink()
                return size
        """,
    }
    jobs = [
        JobPlan("alice", "detached", "tiny", "stale", work="checkpoints"),
        JobPlan("alice", "detached", "tiny", "damaged", work="checkpoints"),
        JobPlan("bob", "batch", "tiny", "long", work="long script"),
    ]
    assert_found(
        run("local", _ENDS_ONCE_SAVED | patches, jobs, is_together=False),
        "broken-0: turn 2 was saved, and it restores '1'",
        "broken-1: its checkpoint does not restore",
        "broken-2: its checkpoint does not restore",
    )


@pytest.mark.slow
def test_a_success_without_its_work_is_found():
    patches = {
        "model/lifecycle": """
            Lifecycle.result = lambda self, real=Lifecycle.result: (
                (State.COMPLETED, 0, "") if self._faults else real(self)
            )
        """,
        "client/vm/snapshots": "Snapshots.rewind = lambda *_: None",
        "client/build/machine": """
            Machine.do = lambda self, *order, real=Machine.do, **options: (
                order[0] == "run" or real(self, *order, **options)
            )
        """,
    }
    jobs = [
        JobPlan("alice", "batch", "tiny", "script", work="script"),
        JobPlan("alice", "detached", "tiny", "rewinds", work="rewinds"),
        JobPlan("bob", "detached", "container", "built", tasks=1, source="build"),
    ]
    fault = FaultPlan("SIGKILL QEMU", 0, "running", 1, 0)
    assert_found(
        run("local", patches, jobs, [fault], is_together=False),
        r"broken-0 has succeeded without the steps \[.*30\]",
        "broken-1: after a rewind to turn 1, its VMs have '2'",
        "broken-2: its build gave an image with",
    )
