"""The private etcd, and the registry on it."""

import shutil
import socket
import stat
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.user import eventually, processes
from vclust.keystore.server.process import run_etcd
from vclust.system.files import disk_usage


def etcd():
    return processes("--data-dir=data")


def test_racing_commands_share_one_server_and_unnamed_jobs_never_clash(user):
    user.write("etcd", f'#!/bin/sh\necho >>{user.home}/starts\nexec etcd "$@"\n', 0o755)
    user.env["VCLUST_ETCD"] = str(user.home / "etcd")
    user.configure("etcd-idle-time: 120\n")  # from the last submitter to the first launcher
    ids = user.lines("for i in $(seq 8); do vclust alloc --detach host & done; wait")
    assert len(set(ids)) == 8
    assert (user.home / "starts").read_text() == "\n"
    user.sh(f"vclust cancel {' '.join(ids)}")


def test_one_of_several_racing_jobs_gets_a_name_which_is_free_again_afterwards(user):
    result = user.sh("for i in $(seq 6); do vclust alloc --detach -J n host & done; wait")
    (winner,) = result.out.split()
    assert result.err.count(f"your job {winner} is already named 'n'") == 5
    assert [job["id"] for job in user.json("vclust ps --ended --json")] == [winner]
    user.sh("vclust cancel n && vclust alloc -J n host -- true")


def test_a_job_has_one_key_a_heartbeat_and_a_result_that_outlives_its_cluster(user):
    job, name = user.detach("-J n host:2"), user.account.name
    status = f"/vclust/public/{name}/status/{job}"
    eventually(lambda: user.stored().get(status, {}).get("state") == "running")
    keys = user.stored()
    cluster = keys[f"/vclust/global/jobs/{job}"]["cluster"]
    assert keys[f"/vclust/private/{name}/clusters/{cluster}/placement"]["slots"][0]["count"] == 2
    assert f"/vclust/public/{name}/heartbeats/{job}" in keys
    assert {value["format"] for value in keys.values()} == {1}
    user.sh(f"vclust cancel {job}")
    user.stop_etcd()
    assert user.stored()["/vclust/global/ended/" + job.zfill(20)]["exit_status"] == 143


def test_the_server_is_reachable_only_through_a_private_directory(user):
    job = user.detach("host")
    listening = etcd()[0].net_connections("all")
    assert listening
    assert {connection.family for connection in listening} == {socket.AF_UNIX}
    sockets = [path for path in user.local.rglob("*") if path.is_socket()]
    assert {path.name for path in sockets} >= {"client:0", "keeper", "node", "launcher"}
    for path in (*(path.parent for path in sockets), *user.home.rglob(f"jobs/*/{job}")):
        assert stat.S_IMODE(path.stat().st_mode) == 0o700
    user.sh(f"vclust cancel {job}")


def test_the_server_stays_while_a_job_runs_and_goes_when_idle(user):
    user.configure("etcd-idle-time: 0.5\n")
    job = user.detach("host")
    # It may go idle before the launcher connects.
    eventually(lambda: any("/heartbeats/" in key for key in user.stored()))
    server = etcd()
    user.sh("vclust run -- sleep 1.5")
    assert etcd() == server
    user.sh(f"vclust cancel {job}")
    eventually(lambda: not processes())
    user.sh("vclust ps && vclust ps --ended")
    assert not processes()


def test_a_job_outlives_its_etcd_and_registers_again_in_an_empty_one(user):
    job = user.detach("-J n host")
    (launcher,) = processes("vclust.launcher")
    launcher.suspend()
    processes("keystore.server.supervisor")[0].kill()
    eventually(lambda: not etcd())
    shutil.rmtree(user.local / "etcd/data")
    assert user.lines("vclust run -- echo alive") == ["alive"]
    assert [job["state"] for job in user.json("vclust ps --json")] == ["running"]
    launcher.resume()
    eventually(lambda: any("/heartbeats/" in key for key in user.stored()))
    assert "already named" in user.sh("vclust alloc -J n host -- true", 2).err
    user.sh(f"vclust cancel {job}")


@pytest.mark.slow
def test_a_frozen_etcd_ends_no_job_and_a_later_command_finishes_the_release(user):
    job = user.detach("-J n host")
    (server,) = etcd()
    server.suspend()
    assert [job["state"] for job in user.json("vclust ps --json")] == ["running"]
    user.sh(f"vclust cancel {job}")
    assert not processes("vclust.node")
    server.resume()
    assert user.job(job)["state"] == "cancelled"


@pytest.mark.slow
def test_a_lapsed_heartbeat_shows_as_stale_and_is_taken_again(user):
    job = user.detach("host")
    (launcher,) = processes("vclust.launcher")
    launcher.suspend()
    eventually(lambda: user.job(job)["state"] == "stale", 40)
    launcher.resume()
    eventually(lambda: user.job(job)["state"] == "running")
    launcher.suspend()
    eventually(lambda: launcher.status() == psutil.STATUS_STOPPED)
    user.sh(f"vclust cancel {job}")
    assert user.job(job)["state"] == "cancelled"


def test_ids_are_not_reused_when_the_local_directory_is_wiped_or_damaged(user):
    user.sh("vclust alloc host -- true; vclust alloc host -- true")
    user.stop_etcd()
    shutil.rmtree(user.local)
    assert user.lines("vclust alloc host -- printenv VCLUST_JOB_ID") == ["3"]
    user.stop_etcd()
    (user.local / "etcd/data/member/snap/db").write_bytes(b"damaged" * 9999)
    assert user.lines("vclust alloc host -- printenv VCLUST_JOB_ID") == ["4"]
    assert len(user.json("vclust ps --ended --json")) == 4


def test_exclusive_jobs_take_turns_without_a_helper_too(user):
    shared = user.detach("host")
    assert f"because of job {shared}" in user.sh("vclust alloc --exclusive host -- true", 2).err
    queued = user.sh("vclust batch --exclusive host -- vclust run -- nproc").out.strip()
    assert user.job(queued)["state"] == "pending"
    user.sh(f"vclust cancel {shared} && vclust wait {queued}")
    threads = len(user.job(queued)["vms"][0]["cores"])
    assert user.lines(f"vclust logs --output {queued}") == [str(threads)]


def test_an_etcd_that_fails_is_quoted(user):
    user.write("etcd", "#!/bin/sh\necho 'out of luck' >&2; exit 3\n", 0o755)
    error = user.sh("VCLUST_ETCD=./etcd vclust alloc host -- true", 125).err
    assert "exited with status 3" in error
    assert "out of luck" in error


@pytest.mark.slow
def test_an_etcd_that_is_slow_to_start_has_as_long_as_a_boot(user):
    user.write("etcd", '#!/bin/sh\nsleep 65\nexec etcd "$@"\n', 0o755)
    user.configure("boot-timeout: 110\n")
    assert user.lines("VCLUST_ETCD=./etcd vclust alloc host -- echo ran") == ["ran"]


def test_etcd_gets_no_option_that_release_3_8_has_dropped(user):
    refusal = 'case "$*" in *--max-snapshots*|*--experimental-*|*--enable-v2*) exit 2; esac'
    user.write("etcd", f'#!/bin/sh\n{refusal}\nexec etcd "$@"\n', 0o755)
    assert user.lines("VCLUST_ETCD=./etcd vclust alloc host -- echo ran") == ["ran"]


def test_in_a_tmpfs_etcd_reserves_no_memory_for_its_log():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        options = [f"--{kind}-client-urls=unix://client:0" for kind in ("listen", "advertise")]
        with run_etcd("etcd", Path(name), options) as server:
            server.await_ready()
            assert any(Path(name).glob("data/member/wal/*.wal"))
            assert disk_usage(Path(name)) < 4 << 20


def test_the_keystore_works_in_a_program_that_imported_protobuf_first(user):
    code = """
import os
from google.protobuf import timestamp_pb2
from vclust.batch.etcd_access import EtcdAccess
from vclust.config.settings import load_settings
from vclust.keystore.registry import Registry
print(Registry(EtcdAccess(load_settings()).connect()).next_id(41))
from google.protobuf import duration_pb2
print(duration_pb2.Duration(seconds=3).ToJsonString(), "GRPC_VERBOSITY" in os.environ)
"""
    assert user.python(code) == "42\n3s False\n"
