"""Keeps a user's private etcd running, and starts it if need be."""

import json
import signal
import socket
import time
from contextlib import ExitStack
from pathlib import Path

from ...config.settings import Settings
from ...programs.catalogue import ETCD
from ...programs.lookup import find_program
from ...system import signals, sockets, spawn
from ...system.debug_log import ignored
from ...system.files import locked
from ..faults import EtcdAway
from .process import LEAST_START_SECONDS, STARTING
from .supervisor import CLIENT_SOCKET, START_LOCK, START_SECONDS, SUPERVISOR_SOCKET


def find_etcd(settings: Settings) -> str:
    return find_program(settings, ETCD)


class PrivateServer:
    """A hold on this user's etcd, through a connection to its supervisor."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._directory = settings.local("etcd")
        self._start_seconds = max(settings.boot_timeout, LEAST_START_SECONDS)
        self._hold: socket.socket | None = None

    @property
    def address(self) -> Path:
        return self._directory / CLIENT_SOCKET

    @property
    def running(self) -> bool:
        return self.address.exists()

    def request(self) -> socket.socket:
        """Ask for the server without waiting for it."""
        path = self._directory / SUPERVISOR_SOCKET
        self._hold = self._hold or sockets.connect(path)
        while not self._hold:
            self._settings.local("etcd")
            with locked(self._directory / START_LOCK, START_SECONDS, "another start of etcd"):
                self._hold = sockets.connect(path) or self._start_supervisor(path)
        return self._hold

    def _start_supervisor(self, path: Path) -> socket.socket | None:
        times = self._settings.etcd_idle_time, self._start_seconds
        arguments = [find_etcd(self._settings), *map(str, times)]
        with sockets.listen(path) as listener, ExitStack() as undo:
            undo.callback(path.unlink)
            hold = sockets.connect(path)
            command = spawn.light_module("vclust.keystore.server.supervisor")
            # It inherits the mask, so that a TERM waits until it can remove its socket.
            with signals.blocked([signal.SIGTERM]):
                supervisor = spawn.start(
                    [*command, str(listener.fileno()), *arguments],
                    env=spawn.essential_environment(),
                    cwd=self._directory,
                    fds=[listener.fileno()],
                    session=True,
                )
            undo.pop_all()
        spawn.reap_later(supervisor)
        return hold

    def wait(self, timeout: float) -> None:
        """Wait until etcd answers. It then runs until `release`.

        `timeout` is for an etcd that is up. One that is starting gets the boot timeout.
        """
        begun, fault = time.monotonic(), ""
        for _ in range(5):  # a supervisor on its way out hangs up without an answer
            hold = self.request()
            is_starting = not self.running or (self._directory / STARTING).exists()
            seconds = max(timeout, self._start_seconds) if is_starting else timeout
            hold.settimeout(max(begun + seconds - time.monotonic(), 0.01))
            try:
                with ignored(ConnectionError), hold.makefile("rb") as stream:
                    if (line := stream.readline()).endswith(b"\n"):
                        fault = json.loads(line)["error"]
                        if not fault:
                            return
            except TimeoutError:
                advice = " (see --boot-timeout)" if is_starting else ""
                fault = f"it did not answer within {seconds:.0f} s{advice}."
            self.release()
            if fault:
                break
        fault = fault or "its supervisor exited at once."
        raise EtcdAway(f"cannot start etcd in {self._directory}: {fault}")

    def release(self) -> None:
        if self._hold:
            self._hold.close()
            self._hold = None
