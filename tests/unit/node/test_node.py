"""A VM's rank, in cases that a real guest takes minutes to show, or shows only by chance."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest

from vclust.images.blobs import Progress
from vclust.model.errors import VclustError
from vclust.node.vm import boot
from vclust.node.vm.rank import VmRank
from vclust.node.vm.resources import VmResources
from vclust.node.vm.save import VmSaver
from vclust.vm.console import Console
from vclust.vm.host_tools import HostTools
from vclust.vm.qemu.binary import Qemu
from vclust.vm.qemu.command_line import Hardware
from vclust.vm.spec import VmSpec

QEMU = Qemu("qemu", "7.2", "q35", "tcg", True, True)


def answering(value):
    async def answer(*_):
        return value

    return answer


async def for_ever():
    await asyncio.Event().wait()


@pytest.fixture
def design(tmp_path):
    (tmp_path / "layer").touch()
    return VmSpec("t", layers=(str(tmp_path / "layer"),))


@pytest.fixture
def node(tmp_path):
    return SimpleNamespace(
        job_dir=tmp_path,
        cluster_dir=tmp_path,
        networks=(),
        children=SimpleNamespace(run=answering(None)),
        placement=SimpleNamespace(slots=[None], index_on_host=lambda _: 0),
        plan=SimpleNamespace(saved=()),
        tell=lambda _: None,
    )


def test_a_vm_with_an_empty_drive_is_watched_while_it_boots(design, tmp_path):
    counts = {"rd_operations": 0, "rd_bytes": 0}
    drives = [{"node-name": "seed", "stats": counts}, {"stats": counts}]
    guest = SimpleNamespace(
        design=design,
        console=Console(tmp_path / "log"),
        session=SimpleNamespace(greet=for_ever),
        qemu=SimpleNamespace(
            execute=answering(drives), cpu_seconds=itertools.count(0, 99).__next__
        ),
        watch=lambda work: work,
    )
    assert asyncio.run(boot.find_agent(guest, float("inf"))) is False


def test_a_ranks_own_user_data_is_there_to_be_searched_for_mounts(node, design, tmp_path):
    script = "#!/bin/sh\nmount -t 9p home /home\n"
    (tmp_path / "data-0").write_text(script)
    design = design._replace(user_data_file=f"{tmp_path}/data-%{{vm_rank}}")
    assembly = VmResources(node, HostTools(design, QEMU), Hardware(QEMU, design, 1, 256), 0)
    asyncio.run(assembly.attach())
    assembly.close()
    assert assembly.hardware.design.user_data == script


def test_of_two_checkpoints_that_begin_at_one_moment_the_second_is_refused(node, design):
    class Running(VmRank):
        async def _run(self):
            assembly = SimpleNamespace(hardware=Hardware(QEMU, design, 1, 256))
            qemu = SimpleNamespace(execute=answering({}))
            self._guest = SimpleNamespace(assembly=assembly, qemu=qemu)
            self._ready_without_agent("has no agent")
            await for_ever()

    async def begin_both():
        vm = Running(node, 0, HostTools(design, QEMU), None, None)
        await asyncio.sleep(0)
        first, second = (VmSaver(node, 0, vm, Progress()) for _ in range(2))
        async with first.prepared():
            with pytest.raises(VclustError, match="vm0 is being saved"):
                async with second.prepared():
                    pass
            with pytest.raises(VclustError, match="vm0 is being saved"):
                vm.running()
        vm.running()

    asyncio.run(begin_both())
