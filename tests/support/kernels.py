"""Debian's kernels for tiny, fetched once and kept in the environment."""

import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from vclust.images.tiny import packages
from vclust.model.report import Reporter

# Debian 12's own is 6.1. In Debian 13 the second name is the first's.
_NEWER = ("linux-image-6.12-amd64", "linux-image-amd64")


def newer():
    """Linux 6.12, whose 9p caches otherwise than 6.1's does."""
    place = Path(sys.prefix, "kernels", "6.12-whole")
    if not place.exists():
        place.parent.mkdir(exist_ok=True)
        work = Path(tempfile.mkdtemp(dir=place.parent))
        with patch.object(packages, "_META_PACKAGES", _NEWER):
            kernel = packages.fetch_kernel(work, Reporter())
        release = kernel.name.removeprefix("vmlinuz-")
        assert release.startswith("6.12."), release
        (work / "kept/lib").mkdir(parents=True)
        next(work.glob("**/lib/modules")).rename(work / "kept/lib/modules")
        kernel.rename(work / "kept/vmlinuz")
        (work / "kept").rename(place)
        shutil.rmtree(work)
    return place / "vmlinuz"
