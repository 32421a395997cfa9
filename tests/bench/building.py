"""The row for `image build`."""

import os
from unittest.mock import patch

from tests.support.containers import small_system, write_image

from .own_software import no_way_out
from .rows import NEW, VCLUST, Row, command, medians, seconds

RECIPE = """FROM bench-base AS first
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/cache cat 0/* >/all
FROM bench-base
COPY --from=first /all /
CMD ["cat", "/all"]
"""
FILES = 500


def measure(runs, scratch):
    write_image(scratch / "bench-base", small_system())
    seconds(VCLUST, "image", "import", scratch / "bench-base", "bench-base")
    for number in range(FILES):
        (path := scratch / f"project/{number % 20}/{number}.py").parent.mkdir(0o755, True, True)
        path.write_bytes(os.urandom(10_000))
    (scratch / "project/Dockerfile").write_text(RECIPE)
    (scratch / "project/.dockerignore").write_text(".git\n**/*.pyc\n**/node_modules\n")
    build = command(VCLUST, "image", "build", "-q", "-t", "bench-built", scratch / "project")
    seconds(VCLUST, *NEW, "tiny", "--", "true")  # its kernel may have to be fetched
    with no_way_out():
        build()
    with patch.dict(os.environ, VCLUST_QEMU="/none"):  # a build that wanted a VM would fail
        work, base = medians(4 * runs + 1, build, command(VCLUST, "image", "list"))
    return [Row(f"an unchanged build, of {FILES} files", work, "s", "image list", base, 3)]
