"""Parts of root's programs, and of the keystore, that need neither root nor etcd."""

import subprocess
import sys


def test_a_host_that_has_nothing_to_tell_etcd_does_not_load_grpc():
    code = "import sys, vclust.setup.slurm, vclust.setup.devices; print('grpc' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"False\n"
