"""The rows for Compose files."""

import time
from contextlib import chdir

from tests.support.containers import small_system, write_image

from .own_software import no_way_out
from .rows import NEW, VCLUST, Row, etcd_running, medians, seconds

SERVICES = 5


def measure(runs, scratch):
    write_image(scratch / "service", small_system())
    seconds(VCLUST, "image", "import", scratch / "service", "service")
    rows = (f"  s{it}: {{image: service, command: /bin/sleep 999}}\n" for it in range(SERVICES))
    (scratch / "compose.yaml").write_text("services:\n" + "".join(rows))

    def until_ready(*arguments, first=":"):
        def timed():
            begun = time.time()
            seconds(VCLUST, "alloc", *arguments, "--", "sh", "-c", f"{first} && touch ready")
            return (scratch / "ready").stat().st_mtime - begun

        return timed

    plain = "--image", "service", f"{SERVICES}"
    stack, idle = until_ready("-f", "compose.yaml"), until_ready(*plain)
    used = until_ready(*plain, first="vclust run -- /bin/true")
    seconds(VCLUST, *NEW, "tiny", "--", "true")  # which may fetch the kernel
    with chdir(scratch), no_way_out(), etcd_running():
        stack(), idle()
        work, base, with_commands = medians(2 * runs + 1, stack, idle, used)
    for name in ("ready", "compose.yaml"):
        (scratch / name).unlink()
    return [
        Row("five services are ready", work, "s", "alloc --image NAME 5", base, 1.3),
        Row("  the same", work, "s", "that, and run -- true", with_commands),
    ]
