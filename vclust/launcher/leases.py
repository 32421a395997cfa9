"""The images, cache entries and checkpoint that a job holds while it runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ..images import leases
from ..model.errors import VclustError
from ..model.request import Use
from ..node.plan import Plan
from ..vm.devices import Card, NatCard
from ..vm.spec import SavedVm

if TYPE_CHECKING:
    from ..checkpoints.store import Checkpoint


@contextmanager
def holding(
    plan: Plan, own: Path | None, cluster: str, job_dir: Path
) -> Iterator[tuple[Plan, "Checkpoint | None"]]:
    """Claim what a plan uses, and yield it with the checkpoint that is to be restored, if any.

    That is the one in `own`, which an earlier start of the job has saved, and else the one that
    the directory of `-r` has now.
    """
    if not plan.saved and not own:
        with leases.claimed({u for it in plan.all_specs for u in it.uses}, cluster, job_dir):
            yield plan, None
        return
    from ..checkpoints import store

    submitted = Path(*plan.saved[0].spec.source or ()) if plan.saved else Path()
    directory = own or submitted.parent
    with ExitStack() as held:
        held.callback(store.prune, directory)
        while True:  # a generation is safe only if it is still the latest after the claim
            generation = Use(str(directory), store.current(directory))
            held.enter_context(leases.claimed([generation], cluster, job_dir))
            if (found := store.load(directory, reads_all=False)).files.name == generation.id:
                break
        store.prune(directory)
        saved = tuple(found.vms) if own else _in_place_of(plan.saved, found.vms, directory)
        plan = replace(plan, specs={}, saved=saved, work=found.work.ranks)
        yield replace(plan, is_verified=found.files == submitted), found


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
