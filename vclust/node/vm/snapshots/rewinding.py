"""Takes one VM through the steps of a rewind. The rank is reserved all the while."""

from ....model.service import rewind_mark
from ....model.states import VmState
from ....vm.devices import Drive, Share
from ...commands.restored import take_up_services
from ...rank import Node
from ..rank import VmRank
from .snapshot import VmSnapshot


class Rewinder:
    def __init__(self, node: Node, rank: int, vm: VmRank, snapshot: VmSnapshot) -> None:
        self._node, self._vm, self._snapshot = node, vm, snapshot
        self.rank = rank
        self._is_between = False  # its present is over, and its past has not begun

    async def stop(self, name: str) -> None:
        """End its present. New commands wait."""
        vm, self._is_between = self._vm, True
        await vm.end_life()
        vm.drop_work("was rewound", keeps_service=False)
        if (guest := vm.starter.guest) and not guest.spec.all(Drive):
            vm.starter.storage.is_torn = True
            guest.qemu.kill()
        await vm.starter.close_guest()
        vm.starter.console.write_line(mark := rewind_mark(name))
        for service in vm.services.values():
            service.note(mark)
        vm.services.clear()

    async def load(self) -> None:
        starter, snapshot = self._vm.starter, self._snapshot
        starter.identity.clock_offset = snapshot.clock_offset
        async with self._node.starting:
            await snapshot.put_disks_back(starter.storage)
            if not snapshot.state.is_off:
                memory = await snapshot.mapped_memory(starter.spec)
                guest = await starter.new_guest(memory, is_incoming=True)
                await guest.qemu.load_file(snapshot.stream)

    async def run(self) -> None:
        """Return once it takes commands, or is off as it was."""
        vm, snapshot, count = self._vm, self._snapshot, self._vm.change_count
        take_up_services(self._node, self.rank, vm, snapshot.work)
        self._is_between = False
        if snapshot.state.is_off:
            await vm.leave_off(
                snapshot.state, f"{snapshot.state.description} before the snapshot", is_earlier=True
            )
            return
        vm.begin_life(self._wake)
        await vm.await_change(count)
        vm.check_state(snapshot.state)

    async def end(self) -> None:
        """If it has not come as far as `run`, leave it off, for another rewind."""
        if self._is_between:
            self._is_between = False
            await self._vm.leave_off(VmState.KILLED, "was left off by a rewind that failed")

    async def _wake(self) -> None:
        vm, snapshot = self._vm, self._snapshot
        guest, _ = vm.present()
        await guest.qemu.execute("cont")
        async with guest.booting(vm.starter.deadline(), guest.spec.boot_timeout):
            if snapshot.has_agent:
                guest.session.expect(snapshot.work.channels)
                await guest.watch(guest.greet())
                if guest.spec.all(Share) or not guest.session.can_keep_commands:
                    await guest.configure(is_restored=True)
                else:  # nothing else has changed, and an emulated guest saves much time
                    await guest.session.set_clock(reseeds=True)
        await vm.go_on(guest, snapshot.has_agent, snapshot.state)
