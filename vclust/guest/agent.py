"""The guest agent: process 1 of `tiny`, a service of another VM, or a process for a `host` rank."""

import os
import signal
import sys
from contextlib import suppress
from functools import partial
from typing import Any

from . import faults, first_mounts, wire
from .command import NOT_STARTED, Command, Result
from .inode_limit import InodeLimit
from .link import Link
from .loop import Loop
from .processes.process import Process
from .processes.process_tree import has_child, signal_children
from .programs import BUSYBOX
from .setup import mounts
from .setup.machine import Machine, configure, set_clock
from .wire import Kind, Payload

# What busybox's halt, poweroff and reboot send to process 1. TERM also stops a service.
_POWER_SIGNALS = {signal.SIGUSR1: "poweroff", signal.SIGUSR2: "poweroff", signal.SIGTERM: "reboot"}
# Lets the command that asked for it exit by itself.
_POWER_DELAY = 0.3
# How long after KILL a shutdown still waits for slow readers.
_LAST_OUTPUT_SECONDS = 1


class Agent:
    """Serves a node agent's frames on one descriptor, until it is told to shut down."""

    def __init__(self, fd: int, grace: float, in_vm: bool) -> None:
        self._loop = Loop()
        self._inode_limit = InodeLimit(self._loop)
        self._grace = grace
        self._in_vm = in_vm
        self._is_init = in_vm and first_mounts.IS_INIT
        self._processes: set[Process] = set()
        self._channels: dict[int, Process] = {}  # those that have a client, or await one
        self._caller_env: dict[str, str] | None = None
        self._shutting_down = self._killing = self._overdue = self._stopped = False
        self._power: str | None = None
        decoder = wire.Decoder(wire.MAX_REQUEST, wire.SYNC_HEADER)
        self._link = Link(
            self._loop, fd, decoder, self._on_frame, self._on_disconnect, self._on_sent
        )

    def run(self) -> None:
        signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for number in (signal.SIGCHLD, signal.SIGHUP, *_POWER_SIGNALS):
            signal.signal(number, lambda *_: None)
        self._loop.add_reader(signals, partial(self._on_signals, signals))
        self._loop.run()
        if self._power and self._is_init:
            os.spawnv(os.P_WAIT, BUSYBOX, [self._power, "-f"])

    def _on_frame(self, kind: Kind, channel: int, payload: Payload) -> None:
        if kind is Kind.SYNC:
            for number, earlier in list(self._channels.items()):
                if not earlier.awaits_restore:  # it runs on, with no client
                    del self._channels[number]
                    earlier.drop_streams()
                    earlier.resume(0)
            self._link.send(kind, channel, payload)
            hello = {"version": wire.VERSION, "level": wire.LEVEL}
            self._link.send(Kind.HELLO, 0, wire.encode(hello))
        elif kind is Kind.CONFIGURE:
            self._configure(wire.decode(payload))
        elif kind is Kind.PING:
            self._link.send(kind)
        elif kind is Kind.CLOCK and self._in_vm:
            set_clock(**wire.decode(payload))
        elif kind is Kind.HOLD:
            for running in self._channels.values():
                running.hold()
            self._link.send(kind)
        elif kind is Kind.SHUTDOWN:
            self._shut_down()
        elif kind is Kind.START:
            request = wire.decode(payload)
            fields = request["command"]
            if "is_same_caller" in request:
                fields["caller_env"] = self._caller_env
            self._caller_env = fields.get("caller_env") or self._caller_env
            self._start(channel, Command.from_json(fields), request["window"])
        elif process := self._channels.get(channel):  # else it has just ended
            self._deliver(process, kind, payload)

    @staticmethod
    def _deliver(process: Process, kind: Kind, payload: Payload) -> None:
        if kind is Kind.STDIN:
            process.write(payload)
        elif kind is Kind.CREDIT:
            process.add_credit(wire.number(payload))
        elif kind is Kind.STDIN_END:
            process.end_input()
        elif kind is Kind.SIGNAL:
            process.send_signal(wire.number(payload))
        elif kind is Kind.RESIZE:
            process.resize(*wire.TERMINAL_SIZE.unpack(payload))
        elif kind is Kind.CLOSE:
            process.close_output(Kind(wire.number(payload)))
        elif kind is Kind.STOP:
            process.stop(**wire.decode(payload))
        elif kind is Kind.RESUME:
            process.resume(wire.number(payload))
        elif kind is Kind.ABORT:
            process.stop()
            process.drop_streams()

    def _configure(self, request: dict[str, Any]) -> None:
        error, code = None, 0
        self._grace = request["grace"]
        try:
            configure(machine := Machine.from_json(request["machine"]))
            self._inode_limit.keep_below(machine.max_inodes)
            if machine.ends_commands:
                for process in self._processes - {*self._channels.values()}:
                    process.stop()
        except (OSError, KeyError) as failure:
            error, code = str(failure), faults.code_of(failure)
        self._link.send(Kind.CONFIGURED, 0, wire.encode({"error": error, "code": code}))

    def _start(self, channel: int, command: Command, window: int) -> None:
        def send(kind: Kind, payload: Payload) -> None:
            if kind is Kind.RESULT:
                self._processes.remove(process)
            if self._channels.get(channel) is process:
                self._link.send(kind, channel, payload)
                if kind is Kind.RESULT:
                    del self._channels[channel]

        if self._shutting_down:
            result = Result.lost("is shutting down")
        else:
            try:
                process = Process(self._loop, command, window, send, self._grace, self._in_vm)
            except OSError as error:
                result = Result(NOT_STARTED, 126, f"cannot start a process: {error.strerror}")
            else:
                self._processes.add(process)
                self._channels[channel] = process
                return
        self._link.send(Kind.RESULT, channel, wire.encode(result._asdict()))

    def _on_signals(self, fd: int) -> None:
        for number in set(os.read(fd, 4096)) - {signal.SIGCHLD}:
            if not self._in_vm:
                self._link.send(Kind.LEAVING)
                self._shut_down()
            elif number in _POWER_SIGNALS and not self._power:
                self._power = _POWER_SIGNALS[signal.Signals(number)]
                self._link.send(Kind.LEAVING)
                self._loop.call_later(_POWER_DELAY, self._shut_down)
        self._reap()

    def _reap(self) -> None:
        by_pid = {process.pid: process for process in self._processes}
        with suppress(ChildProcessError):
            while (child := os.wait4(-1, os.WNOHANG))[0]:
                if process := by_pid.get(child[0]):
                    process.exited(*child[1:])
        for process in by_pid.values():
            process.finish_if_done()
        if self._killing:
            self._signal_everything(signal.SIGKILL)
        self._leave_if_idle()

    def _on_sent(self, count: int) -> None:
        self._leave_if_idle()

    def _on_disconnect(self, fault: wire.ProtocolError | None) -> None:
        for process in list(self._processes):
            process.drop_streams()
        self._shut_down()
        self._leave_if_idle()

    def _shut_down(self) -> None:
        if self._shutting_down:
            return
        self._shutting_down = True
        if has_child():
            for process in self._processes:
                process.expect_shutdown()
            self._signal_everything(signal.SIGTERM)
            self._signal_everything(signal.SIGCONT)
        self._loop.call_later(self._grace, self._kill_everything)
        self._leave_if_idle()

    def _kill_everything(self) -> None:
        self._killing = True
        self._loop.call_later(_LAST_OUTPUT_SECONDS, self._give_up_on_output)
        self._reap()

    def _give_up_on_output(self) -> None:
        self._overdue = True
        self._leave_if_idle()

    def _signal_everything(self, number: int) -> None:
        if self._is_init:
            with suppress(ProcessLookupError):
                os.kill(-1, number)
        else:
            signal_children(number)

    def _leave_if_idle(self) -> None:
        if not self._shutting_down or has_child():
            return
        if (self._processes or self._link.outbox.pending) and not self._overdue:
            return
        if self._power or not self._in_vm:
            self._loop.stop()
        elif not self._stopped:
            self._stopped = True
            if not self._is_init:
                os.sync()
            elif not first_mounts.are_all():
                mounts.sync_all_but_root()
            self._link.send(Kind.STOPPED)


def main() -> None:
    """Run the agent. Its arguments are `vm DEVICE`, or `host DESCRIPTOR GRACE`."""
    if sys.argv[1] == "vm":
        from . import libc  # which a host rank has no time for

        libc.read_accounts_from_files()
        if not first_mounts.IS_INIT:
            libc.adopt_orphans()
        Agent(os.open(sys.argv[2], os.O_RDWR), 0, in_vm=True).run()
    else:
        os.set_inheritable(int(sys.argv[2]), False)
        Agent(int(sys.argv[2]), float(sys.argv[3]), in_vm=False).run()
