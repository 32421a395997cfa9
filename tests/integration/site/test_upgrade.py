"""A site that was set up with release 0.1.0 goes on with its keys, records and passwords."""

import json
import os
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.support import release
from tests.support.site.lab import PATCHED, TLS, Lab, install


@pytest.mark.slow
def test_a_sites_keys_outlive_the_upgrade():
    release.install()
    os.umask(0o022)
    with tempfile.TemporaryDirectory(prefix="vclust-installed-") as directory:
        install(Path(directory), release.SOURCE)
        with closing(Lab(Path(directory), 1)) as lab:
            lab.sh("root", f"vclust admin init --etcd-servers {lab.servers} {TLS}")
            lab.sh("alice", "vclust alloc -J earlier host -- sh -c 'exit 3'", 3)
            listing, secrets = "vclust ps --all --ended --json", "cksum /etc/vclust/[eu]*"
            jobs, sums = json.loads(lab.sh("bob", listing).stdout), lab.sh("root", secrets).stdout
            assert [(job["name"], job["exit_status"]) for job in jobs] == [("earlier", 3)]
            install(Path(directory))
            lab.sh("alice", "vclust ps --all")  # with the password that she has
            step = f"vclust admin init {PATCHED}"
            assert step in lab.sh("root", "vclust admin init", 2).stderr
            assert step in lab.sh("alice", "vclust doctor", 1).stdout
            assert json.loads(lab.sh("bob", listing).stdout) == [jobs[0] | {"cause": None}]
            lab.sh("alice", "vclust alloc host -- vclust key put a b")
            lab.sh("root", step)
            assert lab.sh("root", "vclust admin init").stdout == "nothing to change"
            assert lab.sh("root", secrets).stdout == sums
            assert lab.sh("alice", "vclust alloc host -- printenv VCLUST_JOB_ID").stdout == "3"
            lab.sh("alice", "vclust wait earlier", 3)
