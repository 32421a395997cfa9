"""The features of a VM's CPU. A restored guest goes on using all that it has seen."""

import asyncio
from collections.abc import Sequence

from ...model.errors import UsageError
from ..spec import QemuChoices, VmSpec
from ..topology import Topology
from .process import QemuFailed, QemuProcess

_known: dict[tuple[str, QemuChoices, Topology | None], asyncio.Task[dict[str, bool]]] = {}


async def present(qemu: QemuProcess, spec: VmSpec) -> list[str]:
    """The features that the VM's CPU has. Of a host's VMs of one kind, the first is asked."""
    return sorted(name for name, is_there in (await _features(qemu, spec)).items() if is_there)


async def check(qemu: QemuProcess, needed: Sequence[str], spec: VmSpec) -> None:
    await qemu.connect()
    found = await _features(qemu, spec) if needed else {}
    if lacking := [name for name in needed if not found.get(name, True)]:
        raise UsageError(
            f"its checkpoint was made on a CPU with {', '.join(lacking)}, which this one lacks.",
            "Restore it on the kind of host that made it; `cpu-model` in a template makes "
            "checkpoints that more hosts can take.",
        )


async def _features(qemu: QemuProcess, spec: VmSpec) -> dict[str, bool]:
    if (kind := (spec.name, spec.qemu, spec.size.topology)) not in _known:
        _known[kind] = asyncio.create_task(_ask(qemu))
    try:
        return await asyncio.shield(_known[kind])
    except QemuFailed:
        _known.pop(kind, None)
        raise


async def _ask(qemu: QemuProcess) -> dict[str, bool]:
    """Read the CPU's own properties, which alone show what is left of a model on this host."""
    model = await qemu.execute("query-cpu-model-expansion", type="static", model={"name": "max"})
    names = [name for name, value in model["model"]["props"].items() if isinstance(value, bool)]
    path = (await qemu.execute("query-cpus-fast"))[0]["qom-path"]
    answers = (qemu.execute("qom-get", path=path, property=name) for name in names)
    return dict(zip(names, await asyncio.gather(*answers), strict=True))
