"""Keeps a user's private etcd running, and starts it if need be."""

import socket
import time
from pathlib import Path

from ...config.settings import Settings
from ...model.errors import Unreachable
from ...system import sockets, spawn
from ...system.files import locked
from .supervisor import CLIENT_SOCKET, KEEPER_SOCKET, START_LOCK, START_SECONDS


def find_etcd(settings: Settings) -> str:
    return spawn.find_program(settings.etcd, ["etcd"], "etcd", "etcd")


class PrivateServer:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._directory = settings.local("etcd")
        self._hold: socket.socket | None = None

    @property
    def address(self) -> Path:
        return self._directory / CLIENT_SOCKET

    @property
    def running(self) -> bool:
        return self.address.exists()

    def request(self) -> socket.socket:
        """Ask for the server without waiting for it."""
        path = self._directory / KEEPER_SOCKET
        self._hold = self._hold or sockets.connect(path)
        while not self._hold:
            self._settings.local("etcd")
            with locked(self._directory / START_LOCK, START_SECONDS, "another start of etcd"):
                self._hold = sockets.connect(path) or self._start_keeper(path)
        return self._hold

    def _start_keeper(self, path: Path) -> socket.socket | None:
        arguments = [find_etcd(self._settings), str(self._settings.etcd_idle_time)]
        with sockets.listen(path) as listener:
            hold = sockets.connect(path)
            keeper = spawn.start(
                [
                    *spawn.light_module("vclust.keystore.server.supervisor"),
                    str(listener.fileno()),
                    *arguments,
                ],
                env=spawn.essential_environment(),
                cwd=self._directory,
                fds=[listener.fileno()],
                session=True,
            )
        spawn.reap_later(keeper)
        return hold

    def wait(self, timeout: float) -> None:
        """Return once it answers. It then runs until `release`."""
        deadline = time.monotonic() + timeout
        fault = "its keeper exited at once."
        for _ in range(5):  # a keeper on its way out hangs up without an answer
            hold = self.request()
            hold.settimeout(max(deadline - time.monotonic(), 0.01))
            try:
                with hold.makefile("rb") as stream:
                    answer = next(sockets.messages(stream), None)
            except TimeoutError:
                answer = {"error": f"it did not answer within {timeout:.0f} s."}
            if answer and not answer["error"]:
                return
            self.release()
            if answer:
                fault = answer["error"]
                break
        raise Unreachable(f"cannot start etcd in {self._directory}: {fault}")

    def release(self) -> None:
        if self._hold:
            self._hold.close()
            self._hold = None
