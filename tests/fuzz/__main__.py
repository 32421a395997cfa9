"""Fuzzes one parser with Atheris, guided by coverage. Further options go to libFuzzer.

python -m tests.fuzz manifest -max_total_time=600
"""

import importlib
import json
import random
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

_WATCHED = ["vclust.model", "vclust.guest.wire", "vclust.guest.command", "vclust.jobs.vm_sets"]
_WATCHED += [
    "vclust.client.tasks.lists",
    "vclust.compose",
    "vclust.privileged.requests",
    "vclust.tasks",
    "vclust.checkpoints.store",
]
_VALUES = [
    None,
    True,
    0,
    -1,
    2**63,
    1.5,
    float("nan"),
    "",
    "../x",
    "/x",
    "\0",
    "\n",
    "\ud800",
    [],
    {},
]
_VALUES += [[[]], [None], ["a"], {"a": 1}, [[1, 2]], "9" * 5000]


def _changed(value, dice):
    if not isinstance(value, dict | list) or not value or dice.random() < 0.15:
        return dice.choice(_VALUES)
    key = dice.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if dice.random() < 0.1:
        del value[key]
    else:
        value[key] = _changed(value[key], dice)
    return value


def mutate(data, size, seed):
    """Changed bytes are seldom JSON still, so every other change is to one value within it."""
    dice = random.Random(seed)
    with suppress(ValueError, RecursionError):
        if dice.random() < 0.5:
            lines = data.split(b"\n")
            head, brace, rest = lines[at := dice.randrange(len(lines))].partition(b"{")
            lines[at] = head + json.dumps(_changed(json.loads(brace + rest), dice)).encode()
            return b"\n".join(lines)[:size]
    return atheris.Mutate(data, size)


def main():
    with atheris.instrument_imports(include=["vclust"], exclude=_unwatched()):
        targets = importlib.import_module("tests.fuzz.targets")
    name = sys.argv[1] if sys.argv[1:] else ""
    if name not in targets.TARGETS:
        sys.exit(f"{__doc__}\nThe parsers: {', '.join(targets.TARGETS)}")
    with tempfile.TemporaryDirectory(prefix="vclust-fuzz-") as corpus:
        for number, data in enumerate(targets.seeds(name)):
            Path(corpus, str(number)).write_bytes(data)
        argv = [sys.argv[0], corpus, "-timeout=20", "-max_len=16384", *sys.argv[2:]]
        atheris.Setup(argv, targets.TARGETS[name], custom_mutator=mutate)
        atheris.Fuzz()


def _unwatched():
    root = Path(__file__).parents[2]
    files = (path.relative_to(root).with_suffix("") for path in root.glob("vclust/**/[!_]*.py"))
    return [name for path in files if not (name := ".".join(path.parts)).startswith((*_WATCHED,))]


if __name__ == "__main__":
    main()
