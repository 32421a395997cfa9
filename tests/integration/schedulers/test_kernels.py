"""Kernel work on Slurm, from the login node."""

import pytest

from tests.integration.kernels.debuggers import gdb, gdb_lines


@pytest.mark.slow
def test_gdbs_line_names_the_node_and_a_dump_needs_shared_storage(plain):
    node = plain.nodes[1]
    notices = plain.sh(f"vclust alloc -d -w {node} tiny --gdb --append x=1").stderr
    assert f"to debug vm0, on {node}, run: gdb " in notices
    line = gdb(gdb_lines(notices)["vm0"], "monitor info name")
    assert "-vm0" in plain.out(f"srun -w {node} {line} 2>&1")
    assert plain.out("vclust run -- cat /proc/cmdline").endswith(" nokaslr x=1")
    assert (
        f"/tmp is not on storage that {node} shares"
        in plain.sh("vclust vm dump vm0 /tmp/core", 2).stderr
    )
    assert "VMCOREINFO" in plain.out("vclust vm dump vm0 core && readelf -n core")
    plain.sh("vclust cancel; rm core")
