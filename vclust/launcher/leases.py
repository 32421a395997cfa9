"""The images, cache entries and checkpoint that a job holds while it runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from msgspec.structs import replace

from ..images import leases
from ..model.errors import VclustError
from ..node.plan import Plan
from ..vm.devices import Card, NatCard
from ..vm.spec import SavedVm


@contextmanager
def holding(plan: Plan, cluster: str, job_dir: Path) -> Iterator[Plan]:
    """Claim what a plan uses, and yield it with the checkpoint that its directory has now."""
    if not plan.saved:
        with leases.claimed({u for it in plan.all_specs for u in it.uses}, cluster, job_dir):
            yield plan
        return
    from ..vm import checkpoint

    saved = plan.saved
    with ExitStack() as held:
        while True:  # a generation is safe only if it is still the latest after the claim
            (generation,) = saved[0].spec.uses
            directory = Path(generation.home)
            held.callback(checkpoint.prune, directory)
            held.enter_context(leases.claimed([generation], cluster, job_dir))
            if checkpoint.current(directory) == generation.id:
                break
            saved = _in_place_of(plan.saved, checkpoint.load(directory)[1], directory)
        yield replace(plan, saved=saved)


def _in_place_of(
    earlier: tuple[SavedVm, ...], later: list[SavedVm], directory: Path
) -> tuple[SavedVm, ...]:
    def size(vm: SavedVm) -> tuple[object, ...]:
        return vm.spec.name, vm.spec.size.cpus, vm.spec.size.memory, len(vm.spec.all(Card))

    if list(map(size, earlier)) != list(map(size, later)):
        raise VclustError(
            f"the checkpoint {directory} has been replaced by one of other VMs than this job was "
            "sized for.",
            "Submit it again.",
        )
    return tuple(map(_as_submitted, earlier, later))


def _as_submitted(old: SavedVm, new: SavedVm) -> SavedVm:
    """The new VM, with what was chosen for the old one at the job's submission."""
    spec = new.spec.with_user_network(any(it.wanted == "user" for it in old.spec.all(NatCard)))
    return replace(new, spec=replace(spec, boot_timeout=old.spec.boot_timeout))
