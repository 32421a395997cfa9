"""Parts of root's programs, and of the keystore, that need neither root nor etcd."""

import os
import subprocess
import sys

import pytest

from vclust.admin.init import _check_readable
from vclust.config.batch import BatchSettings
from vclust.keystore.server.process import run_etcd
from vclust.model.errors import UsageError, VclustError


def test_a_host_that_has_nothing_to_tell_etcd_does_not_load_grpc():
    code = "import sys, vclust.privileged.slurm, vclust.privileged.devices\n"
    code += "print('grpc' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"False\n"


def test_an_etcd_that_cannot_be_run_leaves_no_descriptor_or_socket(tmp_path):
    before = set(os.listdir("/proc/self/fd"))
    with pytest.raises(VclustError, match="cannot run"), run_etcd("/nonexistent", tmp_path, []):
        pass
    assert len(os.listdir("/proc/self/fd")) <= len(before)
    assert os.listdir(tmp_path) == ["log"]


def test_a_certificate_that_is_missing_is_a_fault_of_the_configuration(tmp_path):
    with pytest.raises(UsageError, match=r"there is no file .*/ca\.pem"):
        _check_readable(BatchSettings(ca_cert=str(tmp_path / "ca.pem")))
