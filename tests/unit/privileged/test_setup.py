"""Parts of root's programs, and of the keystore, that need neither root nor etcd."""

import os
import shutil
import subprocess
import sys
from unittest.mock import Mock

import pytest

from vclust.admin.init import _check_readable
from vclust.config.batch import BatchSettings
from vclust.keystore.server.process import run_etcd
from vclust.model.errors import UsageError, VclustError
from vclust.privileged import caller, trust
from vclust.system.handles import Handle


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


def test_the_name_of_a_process_does_not_pass_for_its_uids_or_its_threads(tmp_path):
    def named(name):
        (tmp_path / name).symlink_to(shutil.which("cat"))
        return subprocess.Popen(["cat"], executable=tmp_path / name, stdin=subprocess.PIPE)

    with named("Uid:\t7\t7\t7") as child:
        assert caller._uids(child.pid) == {os.getuid()}
    with named("Threads:\t7") as child:
        child.stdin.close()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert Handle.of(child.pid) is None


def test_root_refuses_settings_that_do_not_go_together(tmp_path, monkeypatch):
    settings = "{etcd-servers: a, etcd-protocol: https, etcd-client-key: /key}"
    (tmp_path / "batch.yaml").write_text(f"type: local\nsettings: {settings}")
    monkeypatch.setattr(trust, "BATCH_FILE", tmp_path / "batch.yaml")
    with pytest.raises(UsageError, match="etcd-client-cert: it is missing"):
        trust.load_site(Mock(trust.Trust))
