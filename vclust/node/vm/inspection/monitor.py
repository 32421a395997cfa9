"""Asks QEMU's human monitor.

Each command has a connection of its own. One such as `info tlb` can print more than a QMP client
takes, which would end the connection by which the node agent controls the VM.
"""

import asyncio
from pathlib import Path

from qemu.qmp import ExecuteError, QMPClient, QMPError

from ....model.errors import VclustError
from ....system import sockets
from ....system.debug_log import ignored
from ....vm.qemu.process import QemuFailed

_SECONDS = 120


async def ask(socket: Path, command: str) -> str:
    try:
        async with asyncio.timeout(_SECONDS):
            return await _ask(socket, command)
    except TimeoutError:
        raise QemuFailed(f"QEMU's monitor did not answer within {_SECONDS} s.") from None


async def _ask(socket: Path, command: str) -> str:
    client = QMPClient()
    if not (connection := await asyncio.to_thread(sockets.connect, socket)):
        raise QemuFailed("QEMU has ended.")
    with connection:
        try:
            await client.connect(connection)
            return str(await client.execute("human-monitor-command", {"command-line": command}))
        except ExecuteError as error:
            raise VclustError(f"QEMU refused the command: {error}.") from None
        except (QMPError, EOFError, OSError):
            raise VclustError(
                "the monitor's answer was lost.", "Either it is too long, or QEMU has ended."
            ) from None
        finally:
            with ignored(QMPError, EOFError, OSError, ValueError):
                await client.disconnect()
