"""Under Slurm, a VM is pinned unless other clusters may have the same CPUs."""

import pytest

from tests.support.guests import THREAD_FOR_EACH_CPU, boot_sector_disk

ONE_THREAD = '#!/bin/bash\nexec qemu-system-x86_64 "${@/#tcg,/tcg,thread=single,}"\n'
# The CPUs that each of the VM's two virtual ones may run on.
LOOK = """
for thread in $(vclust vm monitor vm0 info cpus | grep -o 'thread_id=[0-9]*' | cut -d= -f2); do
    srun --overlap -n1 taskset -cp $thread | cut -d' ' -f6
done
"""


@pytest.mark.slow
def test_only_a_cluster_with_an_allocation_of_its_own_is_pinned(plain):
    plain.write("look", LOOK)
    plain.write("qemu", THREAD_FOR_EACH_CPU)
    threaded = "chmod +x qemu; VCLUST_QEMU=$PWD/qemu"
    plain.python(f"open('disk', 'wb').write({boot_sector_disk()[:512]}.ljust(1 << 20, bytes(1)))")
    plain.write("pair.yaml", "pair: {image: pair, cloud-init: no, memory: 128, cpus: 2}")
    plain.sh("mkdir -p .config/vclust/templates.d; mv pair.yaml $_; vclust image import disk pair")
    first, second = plain.out(f"{threaded} vclust alloc pair -- sh look").split()
    assert int(first) != int(second)
    plain.write("serial", ONE_THREAD)
    both = plain.out("chmod +x serial; VCLUST_QEMU=$PWD/serial vclust alloc pair -- sh look")
    assert both.split() == [",".join(sorted((first, second), key=int))] * 2
    within = f"{threaded} salloc -Q -c2 --mem=1G"
    first, second = plain.out(f"{within} vclust alloc pair -- sh look").split()
    assert first == second and not first.isdigit()
    plain.sh(
        "rm look disk qemu serial .config/vclust/templates.d/pair.yaml; vclust image delete pair"
    )
