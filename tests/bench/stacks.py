"""The row for Compose files."""

import time
from contextlib import chdir

from tests.support.containers import small_system, write_image

from .own_software import no_way_out
from .rows import VCLUST, Row, etcd_running, medians, seconds

SERVICES = 5


def measure(runs, scratch):
    write_image(scratch / "service", small_system())
    seconds(VCLUST, "image", "import", scratch / "service", "service")
    rows = (f"  s{it}: {{image: service, command: /bin/sleep 999}}\n" for it in range(SERVICES))
    (scratch / "compose.yaml").write_text("services:\n" + "".join(rows))

    def until_ready(*arguments):
        def timed():
            begun = time.time()
            seconds(VCLUST, "alloc", *arguments, "--", "touch", "ready")
            return (scratch / "ready").stat().st_mtime - begun

        return timed

    stack, plain = (
        until_ready("-f", "compose.yaml"),
        until_ready("--image", "service", f"{SERVICES}"),
    )
    with chdir(scratch), no_way_out(), etcd_running():
        stack(), plain()
        work, base = medians(2 * runs + 1, stack, plain)
    for name in ("ready", "compose.yaml"):
        (scratch / name).unlink()
    return [Row("five services are ready", work, "s", "alloc --image NAME 5", base, 1.3)]
