"""When a VM gives up a quick start for huge pages.

QEMU asks for transparent huge pages, and anonymous memory gets them. The memory of a clone or of a
rewound VM is a private mapping of a file, which gets none.
"""

from ..system.numa import offers_huge_pages
from .spec import VmSpec

LARGE = 4096  # MiB. doc/internals/vms.md has the measurement


def may_map_memory(spec: VmSpec) -> bool:
    """Whether the VM may start from a file that has its memory."""
    if not spec.has_one_memory:
        return False
    # With virtiofs, memory is shared, and of the same kind however the VM starts.
    is_cheap = spec.size.memory < LARGE or spec.uses_virtiofs
    return is_cheap or spec.insists_on_warm or not offers_huge_pages()
