"""The launcher's side of its node agents."""

import queue
import threading
from collections.abc import Callable
from contextlib import suppress

from msgspec import to_builtins

from ..batch.manager import Allocation
from ..jobs.directory import Endpoint
from ..model.errors import VclustError
from ..model.states import VmState
from ..node.events import EVENT_START, EventReader
from ..node.plan import Plan
from ..system import sockets, spawn

# Beyond the grace periods: for a guest's last answer, and QEMU's exit.
_STOP_MARGIN = 12
_GREETING_SECONDS = 2
_LOOKOUT_SECONDS = 0.5  # a job that is over by then has no use for one


class Nodes:
    """`on_event` also hears `gone`, with a `text`, when the agents exit."""

    def __init__(
        self, allocation: Allocation, plan: Plan, on_event: Callable[[sockets.Message], None]
    ) -> None:
        self._allocation = allocation
        self._on_event = on_event
        self._grace, self._margin = plan.grace, _STOP_MARGIN
        has_disks = any(design.layers for design in plan.all_designs)
        secret = allocation.directory.make_ssh_secret() if has_disks else ""
        self._child, part = allocation.launch()
        self._hosts = allocation.placement.hosts
        self._announced: set[str] = set()
        self._greetings: dict[str, sockets.Message] = {}
        self._endpoints: list[Endpoint] = []
        self._unlinked = set(self._hosts) if "remote" in part else set()
        self._is_remote = bool(self._unlinked)
        self._withheld: list[sockets.Message] = []
        self._exited = threading.Event()
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        order = {
            "job": to_builtins(allocation.job),
            "placement": allocation.placement.to_json(),
            "plan": plan.to_json(),
            "job_dir": str(allocation.directory.path),
            "ssh_secret": secret,
            "time_limit": allocation.time_limit,
        }
        self._outbox.put(sockets.line(**order, **part))
        for work in (self._write, self._listen):
            threading.Thread(target=work, daemon=True).start()

    @property
    def silent(self) -> list[str]:
        """The hosts that have not come as far as the others, or else all."""
        linked = set(self._hosts) - self._unlinked
        for done in (self._announced | set(self._greetings), self._greetings, linked):
            if done and (behind := [host for host in self._hosts if host not in done]):
                return behind
        return [*self._hosts]

    def stop_ranks(self) -> None:
        """The agents stay, and say how the VMs with drives have ended."""
        self._outbox.put(sockets.line(stop=True))

    def stop(self) -> None:
        self._outbox.put(None)
        if not self._await_exit():
            self._allocation.abandon(self._child)
            if not self._exited.wait(self._margin):
                self._child.kill()
                self._exited.wait(5)

    def _await_exit(self) -> bool:
        """A late agent may be stopped, or its slurmstepd. Neither remedy may move the deadline."""
        if self._is_remote and len(self._greetings) < len(self._hosts):
            late, last = _GREETING_SECONDS / 4, float(_GREETING_SECONDS)
        else:
            late, last = self._grace + _GREETING_SECONDS, 2 * self._grace + self._margin
        if not self._exited.wait(late):
            for remedy in (self._allocation.wake, self._dismiss):
                threading.Thread(target=remedy, daemon=True).start()
        return self._exited.wait(last - late)

    def _dismiss(self) -> None:
        if self._endpoints:
            from .agent_monitor import dismiss

            dismiss(self._allocation.directory.path, self._endpoints)

    def _write(self) -> None:
        """On a thread, since a scheduler reads nothing until it has started the agents."""
        assert self._child.stdin
        with suppress(BrokenPipeError), self._child.stdin as orders:
            while line := self._outbox.get():
                orders.write(line)
                orders.flush()

    def _listen(self) -> None:
        assert self._child.stdout
        other, reader = b"", EventReader()
        with self._child.stdout as lines:
            for line in lines:
                with suppress(ValueError):
                    if line.startswith(EVENT_START):
                        if event := reader.feed(line):
                            self._handle(event)
                        continue
                other = (other + line)[-4096:]
                self._allocation.on_output(line.decode(errors="replace").rstrip())
        how = spawn.describe_exit(self._child.wait()) + spawn.excerpt(other)
        who = (
            "the step of its node agents"
            if self._is_remote
            else f"the node agent on {self._hosts[0]}"
        )
        self._on_event({"event": "gone", "text": f"{who} {how}"})
        self._exited.set()

    def _handle(self, event: sockets.Message) -> None:
        """No VM counts as running until clients and all other hosts can reach it."""
        if event["event"] == "here":
            self._announced.add(event["host"])
        elif event["event"] == "hello":
            self._greetings[event["host"]] = event
            if len(self._greetings) == len(self._hosts):
                self._introduce([self._greetings[host] for host in self._hosts])
        elif event["event"] == "linked":
            self._unlinked.discard(event["host"])
            while self._withheld and not self._unlinked:
                self._on_event(self._withheld.pop())
        elif self._unlinked and event["event"] == "vm" and event["state"] == VmState.RUNNING:
            self._withheld.append(event)
        elif event["event"] != "signal" or event["host"] == self._hosts[0]:
            self._on_event(event)

    def _introduce(self, greetings: list[sockets.Message]) -> None:
        if sharing := [hello["host"] for hello in greetings if hello["shares"]]:
            text = (
                f"VMs share cores on {name_some(sharing)}, as the job has too few real ones there"
            )
            self._on_event({"event": "notice", "text": text})
        try:
            endpoints = self._allocation.introduce(greetings)
        except VclustError as error:
            self._on_event({"event": "gone", "text": str(error)})
        else:
            self._endpoints = endpoints
            self._outbox.put(sockets.line(endpoints=[end._asdict() for end in endpoints]))
            threading.Thread(target=self._look_out, args=[endpoints], daemon=True).start()

    def _look_out(self, endpoints: list[Endpoint]) -> None:
        def on_silent(host: str) -> None:
            self._on_event({"event": "notice", "text": f"its host {host} does not answer"})

        def on_gone(host: str) -> None:
            self._margin = _GREETING_SECONDS  # the scheduler would wait for it in vain
            self._on_event({"event": "gone", "text": f"the node agent on {host} has gone."})

        if not self._exited.wait(_LOOKOUT_SECONDS):
            from .agent_monitor import watch

            watch(self._allocation.directory.path, endpoints, on_silent, on_gone)


def name_some(hosts: list[str]) -> str:
    return ", ".join(hosts[:5]) + f" and {len(hosts) - 5} more" * (len(hosts) > 5)
