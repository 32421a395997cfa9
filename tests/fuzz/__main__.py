"""Fuzzes one parser with Atheris, guided by coverage. Further options go to libFuzzer.

python -m tests.fuzz manifest -max_total_time=600

An input that takes more than 20 s or 1 GiB is a finding too.
"""

import random
import sys
import tempfile
from pathlib import Path

import atheris

from .catalogue import WATCHED, load

_LIMITS = ("-timeout=20", "-rss_limit_mb=1024", "-max_len=16384")
_DEPTH = "-mutate_depth=2"  # after more changes in a row, few inputs are still valid


def main():
    name = sys.argv[1] if sys.argv[1:] else ""
    if name not in WATCHED:
        sys.exit(f"{__doc__}\nThe parsers: {', '.join(WATCHED)}")
    with atheris.instrument_imports(include=["vclust"], exclude=_unwatched(name)):
        target = load(name)

    def mutate(data, size, seed):
        return target.mutate(data, random.Random(seed))[:size]

    with tempfile.TemporaryDirectory(prefix="vclust-fuzz-") as corpus:
        for number, data in enumerate(target.seeds()):
            Path(corpus, str(number)).write_bytes(data)
        argv = [sys.argv[0], corpus, *_LIMITS, _DEPTH, *sys.argv[2:]]
        atheris.Setup(argv, target.run, custom_mutator=mutate)
        atheris.Fuzz()


def _unwatched(name):
    root, watched = Path(__file__).parents[2], tuple(f"vclust.{it}" for it in WATCHED[name])
    files = (path.relative_to(root).with_suffix("") for path in root.glob("vclust/**/[!_]*.py"))
    return [it for path in files if not (it := ".".join(path.parts)).startswith(watched)]


if __name__ == "__main__":
    main()
