"""A VM's rank, in cases that a real guest takes minutes to show, or shows only by chance."""

import asyncio
import itertools
import socket
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tests.support.specs import disk_spec
from vclust.config.settings import Settings
from vclust.images.blobs import Progress
from vclust.model.errors import Cause, VclustError
from vclust.model.stack.roster import Member, Roster
from vclust.model.states import VmState
from vclust.node.vm import power
from vclust.node.vm.rank import VmRank
from vclust.node.vm.saving.checkpoint import CheckpointSaver
from vclust.node.vm.saving.memory import MemoryCopy
from vclust.node.vm.snapshots import taking
from vclust.node.vm.starter import Starter
from vclust.node.vm.storage import VmStorage
from vclust.protocol.vm_calls import Verb
from vclust.vm.boot.cloud_init import UserData
from vclust.vm.console import Console
from vclust.vm.qemu.binary import Qemu
from vclust.vm.qemu.process import QemuFailed
from vclust.vm.spec import Size

QEMU = Qemu("qemu", "7.2", "q35", "tcg", True, True)


def answering(value):
    async def answer(*_):
        return value

    return answer


async def for_ever():
    await asyncio.Event().wait()


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "layer").touch()
    return disk_spec(str(tmp_path / "layer"))


@pytest.fixture
def node(tmp_path):
    return SimpleNamespace(
        job_dir=tmp_path,
        cluster_dir=tmp_path,
        networks=(),
        roster=Roster((Member("t"),)),
        settings=Settings(tmp_path / "local", *[tmp_path] * 6),
        children=SimpleNamespace(run=answering(None)),
        placement=SimpleNamespace(slots=[None], index_on_host=lambda _: 0),
        plan=SimpleNamespace(saved=(), request=SimpleNamespace(boot_timeout=60)),
        tell=lambda _: None,
    )


def test_a_vm_with_an_empty_drive_is_watched_while_it_boots(spec, tmp_path):
    counts = {"rd_operations": 0, "rd_bytes": 0}
    drives = [{"node-name": "seed", "stats": counts}, {"stats": counts}]
    guest = SimpleNamespace(
        console=Console(tmp_path / "log"),
        greet=for_ever,
        qemu=SimpleNamespace(
            execute=answering(drives), cpu_seconds=itertools.count(0, 99).__next__
        ),
        watch=lambda work: work,
    )
    assert asyncio.run(spec.boot.find_agent(guest, float("inf"))) is False


def test_a_ranks_own_user_data_is_there_to_be_searched_for_mounts(node, spec, tmp_path):
    script = "#!/bin/sh\nmount -t 9p home /home\n"
    (tmp_path / "data-0").write_text(script)
    spec = spec.with_boot(user_data=UserData(file=f"{tmp_path}/data-%{{vm_rank}}"))
    storage = VmStorage(node, spec, 0)
    asyncio.run(storage.open())
    storage.close()
    assert storage.spec.user_data.content == script


def test_a_snapshot_in_memory_leaves_the_vms_their_own(spec, tmp_path, monkeypatch):
    (tmp_path / "disk").write_bytes(b"x" * (3 << 20))
    storage = SimpleNamespace(spec=replace(spec, size=Size(1, 256)), own_files=[tmp_path / "disk"])
    monkeypatch.setattr(taking, "available_memory", lambda _: 1000)
    taking.check_room(Path("/dev/shm"), [storage])
    with pytest.raises(VclustError, match="needs 1030 MiB to spare, and 1000 MiB are available"):
        taking.check_room(Path("/dev/shm"), [storage] * 2)


def test_of_two_checkpoints_that_begin_at_one_moment_the_second_is_refused(node, spec):
    class Running(VmRank):
        async def _run(self):
            qemu = SimpleNamespace(execute=answering({}))
            resources = SimpleNamespace(unmerged={})
            self.starter.guest = SimpleNamespace(resources=resources, qemu=qemu, is_closed=False)
            self._ready_without_agent("has no agent", VmState.RUNNING)
            await for_ever()

    async def begin_both():
        vm = Running(node, 0, starter := Starter(node, 0, QEMU, spec, None, None))
        starter.storage = None
        await asyncio.sleep(0)
        first, second = (CheckpointSaver(node, 0, vm, Progress(), None, False) for _ in range(2))
        async with first.reserved():
            with pytest.raises(VclustError, match="vm0 is being saved"):
                async with second.reserved():
                    pass
            with pytest.raises(VclustError, match="vm0 is being saved"):
                vm.running()
        vm.running()

    asyncio.run(begin_both())


def test_a_failed_start_has_the_cause_of_the_vms_failure(node, spec):
    class Failing(VmRank):
        async def _run(self):
            pass

        async def power_on(self):
            raise QemuFailed("QEMU was killed.")

    async def start():
        vm = Failing(node, 0, starter := Starter(node, 0, QEMU, spec, None, None))
        starter.storage = SimpleNamespace(is_torn=False)
        await vm.await_life()
        with pytest.raises(VclustError, match="vm0 failed to start: QEMU was killed") as raised:
            await power.switch(vm, Verb.START, 1)
        assert raised.value.cause is Cause.QEMU
        with pytest.raises(VclustError) as raised:
            vm.running()
        assert raised.value.cause is Cause.VM_LOST

    asyncio.run(start())


def test_a_reset_gives_up_on_a_silent_qemu_and_is_finished_when_that_answers(monkeypatch):
    async def reset():
        answered, finished = asyncio.Event(), asyncio.Event()

        async def slowly():
            await answered.wait()
            finished.set()

        with pytest.raises(QemuFailed, match="vm0's QEMU gave no answer"):
            await power.reset(SimpleNamespace(name="vm0", reset=slowly))
        answered.set()
        await asyncio.wait_for(finished.wait(), 30)

    monkeypatch.setattr(power, "_ANSWER_SECONDS", 0.01)
    asyncio.run(reset())


def test_a_qemu_that_sends_no_memory_is_not_taken_for_a_fault_of_the_disk(tmp_path):
    @asynccontextmanager
    async def migrating(without_memory):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            yield ours

    async def copy():
        qemu = SimpleNamespace(migrating=migrating, expect=lambda *_, **__: asyncio.Future())
        memory = MemoryCopy(qemu, tmp_path, Progress(), 0.01)
        with pytest.raises(QemuFailed, match="QEMU has sent nothing"):
            await memory.finish()
        await memory.close()

    asyncio.run(copy())
