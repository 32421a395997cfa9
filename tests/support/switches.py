"""Several hosts' switches in memory, with trunks whose bytes a test carries."""

from vclust.network.frames import frames_in
from vclust.network.mesh import Mesh
from vclust.network.switch import Port, Switch

from .ethernet import layout_of


class Guest(Port):
    """A port with no QEMU. It keeps the frames that it has got."""

    def __init__(self, switch, rank):
        super().__init__(switch, None, rank)
        self.got, self._plugged_at = [], 0
        switch.of_rank[rank] = self
        switch.ports.add(self)

    def send(self, sender, runs, more_room=0):
        self.got += frames_in(b"".join(runs))

    def unplug(self):
        self._switch.ports.discard(self)


class Wire:
    """One direction of a connection. It leads to `end`."""

    def __init__(self):
        self.data, self.end = b"", None

    def write(self, data):
        self.data += data

    def get_write_buffer_size(self):
        return len(self.data)

    def carry(self, most=None):
        data, self.data = self.data[:most], self.data[most:] if most else b""
        assert self.end.feed(data)


class Hosts:
    """`hosts` has each rank's. Hosts get their numbers in that order."""

    def __init__(self, hosts):
        layout = layout_of(hosts)
        self.switches = [Switch(None) for _ in layout.hosts]
        self.wanted, self.wires, self.opened, self.blocked = [], [], [], set()
        self.meshes = [
            Mesh(it, layout, host, lambda other, host=host: self.wanted.append((host, other)))
            for host, it in enumerate(self.switches)
        ]
        self.guests = [Guest(self.switches[it], rank) for rank, it in layout.host_of_rank.items()]

    def open(self, host, other):
        if (host, other) in self.blocked:
            self.meshes[host].give_up(other)
            return
        there, back = Wire(), Wire()
        there.end, back.end = (
            self.meshes[other].join(host, back),
            self.meshes[host].join(other, there),
        )
        self.wires += there, back
        self.opened.append((host, other))

    def settle(self):
        """Open all that is wanted, and carry all. Return the frames that each rank has got."""
        while self.wanted or any(it.data for it in self.wires):
            while self.wanted:
                self.open(*self.wanted.pop(0))
            for wire in (it for it in self.wires if it.data):
                wire.carry()
        found = {it.rank: it.got[:] for it in self.guests if it.got}
        for guest in self.guests:
            guest.got.clear()
        return found

    def send(self, rank, frame):
        """Return the ranks that get it."""
        self.guests[rank].feed(frame)
        found = self.settle()
        assert all(it == [frame] for it in found.values())
        return set(found)
