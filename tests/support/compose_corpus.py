"""Says which Compose files below a directory vclust accepts, and if docker-compose agrees.

python -m tests.support.compose_corpus DIRECTORY
"""

import re
import sys
from pathlib import Path

from vclust.model.errors import UsageError

from . import docker_compose


def judge(path):
    """Whether the file is accepted, and the reasons or the differences."""
    try:
        return True, docker_compose.differences(path.parent, [path.name])
    except UsageError as error:
        return False, str(error).splitlines()
    except docker_compose.Refused as error:
        return True, [f"docker-compose refuses it: {error}"]


def main(directory):
    paths = [p for p in directory.rglob("*") if re.fullmatch(r"(docker-)?compose\.ya?ml", p.name)]
    accepted = agreed = 0
    for path in sorted(paths):
        is_accepted, lines = judge(path)
        accepted += is_accepted
        agreed += is_accepted and not lines
        verdict = "accepted, but read differently" if lines else "accepted, and read alike"
        lines.insert(0, f"{path.relative_to(directory)}: {verdict if is_accepted else 'refused'}")
        sys.stdout.write("\n    ".join(lines) + "\n")
    sys.stdout.write(f"{accepted} of {len(paths)} accepted; docker-compose agrees on {agreed}\n")
    return accepted != agreed


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).absolute()) if len(sys.argv) == 2 else __doc__)
