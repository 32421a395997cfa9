"""The lines between a launcher and its node agents: orders on stdin, events on stdout."""

import json
import os
from collections.abc import Iterator
from typing import Any

from ..system import sockets
from ..system.debug_log import ignored

EVENT_START = b'{"event"'
# srun merges its tasks' output by lines, but only by those of up to 1,024 bytes.
_MAX_LINE = 1000
_PIECE = 400  # escaping can double it


def tell(**event: Any) -> None:
    with ignored(OSError):
        for line in encode(event):
            os.write(1, line)


def encode(event: sockets.Message) -> Iterator[bytes]:
    line = sockets.line(**event)
    if len(line) <= _MAX_LINE:
        yield line
        return
    text, name = line.decode(), os.urandom(8).hex()
    for start in range(0, len(text), _PIECE):
        yield sockets.line(event="piece", of=name, text=text[start : start + _PIECE])


class EventReader:
    def __init__(self) -> None:
        self._unfinished: dict[str, str] = {}

    def feed(self, line: bytes) -> sockets.Message | None:
        """An event, once it is whole. Raise ValueError if the line is none."""
        event: sockets.Message = json.loads(line)
        if event["event"] != "piece":
            return event
        text = self._unfinished.pop(event["of"], "") + event["text"]
        if text.endswith("\n"):
            return dict(json.loads(text))
        self._unfinished[event["of"]] = text
        return None
