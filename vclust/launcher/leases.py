"""The images, cache entries and checkpoint that a job holds while it runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..images import leases
from ..model.errors import VclustError
from ..model.request import Use
from ..node.plan import Plan
from ..vm.spec import SavedVm


@contextmanager
def holding(plan: Plan, cluster: str, job_dir: Path) -> Iterator[Plan]:
    """The plan as it stands at the job's start. An earlier job may have replaced its checkpoint."""
    if not plan.saved:
        with leases.claimed({u for it in plan.all_designs for u in it.uses}, cluster, job_dir):
            yield plan
        return
    from ..vm import checkpoint

    directory, saved = Path(plan.saved[0].design.home), plan.saved
    with ExitStack() as held:
        held.callback(checkpoint.prune, directory)
        while True:  # a generation is safe only if it is still the latest after the claim
            generation = saved[0].design.revision
            held.enter_context(leases.claimed([Use(str(directory), generation)], cluster, job_dir))
            if checkpoint.current(directory) == generation:
                break
            saved = _in_place_of(plan.saved, checkpoint.load(directory)[1], directory)
        yield plan._replace(saved=saved)


def _in_place_of(
    earlier: tuple[SavedVm, ...], later: list[SavedVm], directory: Path
) -> tuple[SavedVm, ...]:
    def size(vm: SavedVm) -> tuple[object, ...]:
        return vm.design.name, vm.cpus, vm.memory, vm.card_count

    if list(map(size, earlier)) != list(map(size, later)):
        raise VclustError(
            f"the checkpoint {directory} has been replaced by one of other VMs than this job was "
            "sized for.",
            "Submit it again.",
        )
    chosen = ("boot_timeout", "user_network")  # at the submission
    return tuple(
        new._replace(design=new.design._replace(**{it: getattr(old.design, it) for it in chosen}))
        for old, new in zip(earlier, later, strict=True)
    )
