"""Baselines: QEMU with vclust's own command line and image, and nothing of vclust around it."""

import json
import os
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from tests.support.specs import tiny_spec
from vclust.config.settings import load_settings
from vclust.guest import wire
from vclust.guest.command import Command
from vclust.guest.wire import Kind
from vclust.images.tiny.build import obtain_tiny
from vclust.model.report import Reporter
from vclust.vm import warm
from vclust.vm.layout import laid_out
from vclust.vm.qemu.binary import find_qemu
from vclust.vm.qemu.command_line import command_line, ram_in_file, with_control


class BareVm:
    def __init__(self, qemu, spec, empty, image=None):
        self.ends, theirs = zip(*(socket.socketpair() for _ in range(4)), strict=True)
        fds = monitor, console, agent, network = [end.fileno() for end in theirs]
        backends = [str(agent), f"socket,fd={network}", *(empty for _ in spec.devices[2:])]
        ram = ram_in_file(image.memory, is_written=False) if image else ""
        argv = with_control(command_line(qemu, spec, "bare", backends, ram), monitor, console)
        argv = [*argv, "-incoming", "defer"] if image else [a for a in argv if a != "-S"]
        self.qemu = subprocess.Popen(argv, pass_fds=[*fds, *(image.fds if image else ())])
        for end in theirs:
            end.close()
        for end in self.ends:
            end.settimeout(120)
        self.monitor, _, self.agent, _ = self.ends
        self.replies = self.monitor.makefile("rb")
        self.decoder = wire.Decoder(wire.MAX_REPLY)

    def ask(self, command, fds=(), **arguments):
        message = json.dumps({"execute": command, "arguments": arguments}).encode()
        socket.send_fds(self.monitor, [message], fds) if fds else self.monitor.sendall(message)
        while "return" not in (reply := json.loads(self.replies.readline())):
            assert "error" not in reply, reply

    def resume(self, state):
        self.ask("qmp_capabilities")
        wanted = [{"capability": name, "state": True} for name in ("x-ignore-shared", "events")]
        self.ask("migrate-set-capabilities", capabilities=wanted)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self.ask("getfd", [theirs.fileno()], fdname="state")
            self.ask("migrate-incoming", uri="fd:state")
            ours.sendall(state)
            while b'"completed"' not in self.replies.readline():
                assert self.qemu.poll() is None
        self.ask("cont")

    def exchange(self, request, answer):
        self.agent.sendall(request)
        while data := self.agent.recv(1 << 16):
            for kind, _, payload in self.decoder.feed(memoryview(data)):
                if kind is answer:
                    return wire.decode(payload)
        raise EOFError

    def greet(self):
        self.exchange(wire.SYNC_HEADER + bytes(wire.NONCE_SIZE), Kind.HELLO)

    def run_true(self):
        start = wire.encode({"window": 4096, "command": Command(["true"], {})._asdict()})
        assert self.exchange(wire.frame(Kind.START, 1, start), Kind.RESULT)["status"] == 0

    def close(self):
        self.qemu.kill()
        self.qemu.wait()
        for end in (self.replies, *self.ends):
            end.close()


class Bare:
    def __init__(self, empty):
        self.settings, self.empty = load_settings(), str(empty)
        self.qemu = find_qemu(self.settings)
        self.spec = laid_out(tiny_spec(*obtain_tiny(self.settings, "", Reporter())), self.qemu, 1)

    def cold_boot(self):
        """Seconds until the agent answers."""
        begun = time.perf_counter()
        with closing(BareVm(self.qemu, self.spec, self.empty)) as vm:
            vm.greet()
            return time.perf_counter() - begun

    def clones(self, count):
        """Seconds until each has run a first command. Ending them is not counted."""
        place = self.settings.local("warm") / warm.warm_key(self.qemu, self.spec)
        with closing(warm.Entry(place)) as entry:
            image, vms = entry.open(), []

            def first_command(_):
                vms.append(vm := BareVm(self.qemu, self.spec, self.empty, image))
                vm.resume(image.state)
                vm.greet()
                vm.run_true()

            begun = time.perf_counter()
            try:
                with ThreadPoolExecutor(count) as pool:
                    list(pool.map(first_command, range(count)))
                return time.perf_counter() - begun
            finally:
                os.close(image.memory)
                for vm in vms:
                    vm.close()
