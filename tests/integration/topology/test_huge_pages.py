"""A large VM maps no file, and so gets huge pages. This machine must offer transparent ones."""

import re
from pathlib import Path

import pytest

from tests.support.guests import offline, templates
from tests.support.user import processes


def qemu():
    """Whether its memory is mapped from a file, and how many KiB of it are in huge pages."""
    (process,) = processes("memory-backend-", "size=4096M")
    summary = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    is_mapped = "memory-backend-file" in " ".join(process.cmdline())
    return is_mapped, int(re.search(r"AnonHugePages: *(\d+)", summary)[1])


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_large_vm_boots_cold_and_is_rewound_by_loading_unless_it_asks_to_be_warm(vms):
    text = "large: {inherits: tiny, memory: 4G}\ncloned: {inherits: large, warm: true}"
    templates(offline(vms), text)
    huge = {}
    for name in ("large", "cloned"):
        vms.detach(f"--boot-timeout 110 {name}")
        is_mapped, huge[name] = qemu()
        assert is_mapped == (name == "cloned")
        vms.sh("vclust snapshot take then && vclust rewind then && vclust run -- true")
        assert qemu()[0] == (name == "cloned")
        vms.sh("vclust cancel")
    assert huge["large"] > huge["cloned"] + (64 << 10)
