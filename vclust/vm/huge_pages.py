"""When a VM gives up a quick start for huge pages.

QEMU asks for transparent huge pages, and anonymous memory gets them. The memory of a clone or of a
rewound VM is a private mapping of a file, which gets none.
"""

from ..system.machine.numa import offers_huge_pages
from .spec import VmSpec

LARGE = 4096  # MiB. doc/internals/vms.md has the measurement


def prefers_quick_start(spec: VmSpec) -> bool:
    """Whether the VM is better off as a clone, and with its memory mapped after a rewind."""
    if spec.size.memory < LARGE or spec.insists_on_warm:
        return True
    # With virtiofs, memory is shared, and of the same kind however the VM starts.
    return spec.has_one_memory and (spec.uses_virtiofs or not offers_huge_pages())
