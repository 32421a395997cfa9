"""Baselines: QEMU with vclust's own command line and image, and nothing of vclust around it."""

import json
import os
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from msgspec.structs import replace

from vclust.config.settings import load_settings
from vclust.guest import wire
from vclust.guest.command import Command
from vclust.guest.wire import Kind
from vclust.model.report import Reporter
from vclust.model.request import Request
from vclust.vm import warm
from vclust.vm.host_check import with_cached_files
from vclust.vm.layout import laid_out
from vclust.vm.qemu.binary import find_qemu
from vclust.vm.qemu.command_line import command_line, ram_in_file, with_control
from vclust.vm.spec import Size
from vclust.vm.templates.catalogue import Catalogue


class BareVm:
    def __init__(self, qemu, spec, image=None, is_incoming=False, memory=None):
        """With the descriptor `memory`, it boots on that file, and its process 1 is a shell."""
        self.ends, theirs = zip(*(socket.socketpair() for _ in range(4)), strict=True)
        fds = monitor, console, agent, network = [end.fileno() for end in theirs]
        backends = [str(agent), f"socket,fd={network}", "", "", spec.boot.modules]
        ram = ram_in_file(image.memory, is_written=False) if image else ""
        if memory:
            ram, fds = ram_in_file(memory, is_written=True), [*fds, memory]
        argv = with_control(command_line(qemu, spec, "bare", backends, ram), monitor, console)
        if memory:
            argv[argv.index("-append") + 1] += " rdinit=/bin/sh"
        is_incoming |= bool(image)
        argv = [*argv, "-incoming", "defer"] if is_incoming else [a for a in argv if a != "-S"]
        self.qemu = subprocess.Popen(
            argv, pass_fds=[*fds, *(image.fds if image else ())], stderr=subprocess.DEVNULL
        )
        for end in theirs:
            end.close()
        for end in self.ends:
            end.settimeout(120)
        self.monitor, self.console, self.agent, _ = self.ends
        self.replies = self.monitor.makefile("rb")
        self.decoder = wire.Decoder(wire.MAX_REPLY)

    def ask(self, command, fds=(), **arguments):
        message = json.dumps({"execute": command, "arguments": arguments}).encode()
        socket.send_fds(self.monitor, [message], fds) if fds else self.monitor.sendall(message)
        while "return" not in (reply := json.loads(self.replies.readline())):
            assert "error" not in reply, reply
        return reply["return"]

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

    def migrate(self, command, file, without_memory=False):
        states = {"x-ignore-shared": without_memory, "events": True}.items()
        wanted = [{"capability": name, "state": state} for name, state in states]
        self.ask("migrate-set-capabilities", capabilities=wanted)
        self.ask("migrate-set-parameters", **{"max-bandwidth": 1 << 40})
        self.ask("getfd", [file.fileno()], fdname="state")
        message = {"execute": command, "arguments": {"uri": "fd:state"}}
        self.monitor.sendall(json.dumps(message).encode())
        while b'"completed"' not in self.replies.readline():
            assert self.qemu.poll() is None
        while command == "migrate" and self.ask("query-status")["status"] == "finish-migrate":
            time.sleep(0.001)

    def exchange(self, request, answer):
        self.agent.sendall(request)
        while data := self.agent.recv(1 << 16):
            for kind, _, payload in self.decoder.feed(memoryview(data)):
                if kind is answer:
                    return wire.decode(payload)
        raise EOFError

    def greet(self):
        self.exchange(wire.SYNC_HEADER + bytes(wire.NONCE_SIZE), Kind.HELLO)

    def await_console(self, text):
        seen = b""
        while text not in seen:
            more = self.console.recv(4096)
            assert more
            seen += more

    def run_true(self):
        start = wire.encode({"window": 4096, "command": Command(["true"], {})._asdict()})
        assert self.exchange(wire.frame(Kind.START, 1, start), Kind.RESULT)["status"] == 0

    def close(self):
        self.qemu.kill()
        self.qemu.wait()
        for end in (self.replies, *self.ends):
            end.close()


class Bare:
    def __init__(self):
        self.settings = load_settings()
        self.qemu = find_qemu(self.settings)
        catalogue = Catalogue(self.settings)
        spec = catalogue.specs(catalogue.size(Request("tiny")))["tiny"]
        spec = replace(with_cached_files(self.settings, spec, Reporter()), size=Size(1, 256))
        self.spec = laid_out(spec, self.qemu, 1)

    def cold_boot(self):
        """Seconds until the agent answers."""
        begun = time.perf_counter()
        with closing(BareVm(self.qemu, self.spec)) as vm:
            vm.greet()
            return time.perf_counter() - begun

    @contextmanager
    def shell_image(self, path):
        """Give a function for the seconds until a clone with only a shell answers a command."""
        with path.open("w+b") as memory, path.with_suffix(".state").open("w+b") as state:
            memory.truncate(self.spec.size.memory << 20)
            with closing(BareVm(self.qemu, self.spec, memory=memory.fileno())) as vm:
                vm.await_console(b"# ")
                vm.ask("qmp_capabilities")
                vm.ask("stop")
                vm.migrate("migrate", state, without_memory=True)
            image = warm.WarmImage(memory.fileno(), path.with_suffix(".state").read_bytes(), None)

            def clone():
                begun = time.perf_counter()
                with closing(BareVm(self.qemu, self.spec, image)) as vm:
                    vm.resume(image.state)
                    vm.console.sendall(b"echo $((6 * 7))\n")
                    vm.await_console(b"42")
                    return time.perf_counter() - begun

            yield clone

    @contextmanager
    def running(self, count):
        """That many clones that have each run a command, and the seconds that this has taken."""
        place = self.settings.local("warm") / warm.warm_key(self.qemu, self.spec)
        with closing(warm.Entry(place)) as entry:
            image, vms = entry.open(), []

            def first_command(_):
                vms.append(vm := BareVm(self.qemu, self.spec, image))
                vm.resume(image.state)
                vm.greet()
                vm.run_true()

            begun = time.perf_counter()
            try:
                with ThreadPoolExecutor(count) as pool:
                    list(pool.map(first_command, range(count)))
                yield vms, time.perf_counter() - begun
            finally:
                os.close(image.memory)
                for vm in vms:
                    vm.close()

    def clones(self, count):
        """Seconds until each has run a first command. Ending them is not counted."""
        with self.running(count) as (_, seconds):
            return seconds
