"""Rows for a full Debian guest. Building its image takes root, once."""

import os
from pathlib import Path
from unittest.mock import patch

from tests.support import current_qemu, debian_image

from .rows import ALLOC, VCLUST, Row, command, medians, seconds


def measure(runs, scratch):
    templates = Path(os.environ["XDG_CONFIG_HOME"], "vclust/templates.yaml")
    templates.parent.mkdir(parents=True, exist_ok=True)
    templates.write_text("debian: {inherits: debian, warm: true, nat: false}\n")
    seconds(VCLUST, "image", "import", debian_image.obtain(), "debian")
    ssh = ["debian", "--", VCLUST, "ssh", "vm0", "true"]
    warm, cold = command(VCLUST, *ALLOC, *ssh), command(VCLUST, *ALLOC, "--cold", *ssh)
    warm()
    (work,), (base,) = medians(runs, warm), medians(runs // 2 + 1, cold)
    mounted = command(VCLUST, *ALLOC, "--mount", f"{scratch}:/src", *ssh)
    with patch.dict(os.environ, current_qemu.environment()):
        warm()
        shared, plain = medians(runs, mounted, warm)
    return [
        Row("alloc debian -- vclust ssh vm0 true, warm", work, "s", "the same, cold", base, 0.1),
        Row("  with a mount, QEMU 10", shared, "s", "without", plain, 1.5),
    ]
