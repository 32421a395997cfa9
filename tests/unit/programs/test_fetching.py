"""Fetching programs with the real apt, from a small repository, and finding them afterwards."""

import errno
import json
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.support import apt_repository
from vclust.admin.doctor import programs
from vclust.config.settings import Settings
from vclust.model.errors import UsageError, VclustError
from vclust.model.report import Reporter
from vclust.programs import lookup
from vclust.programs.catalogue import ETCD, PASST, Program
from vclust.programs.lookup import find_program
from vclust.programs.store import Store
from vclust.system.files import entries

SHELL = Program("a shell", "", ("own-sh",), ("shell",), (), ("-c", "echo here"), "here")


def etcd(release):
    return f"#!/bin/sh\necho etcd Version: {release}\n".encode()


class Host(Reporter):
    """It has no program of its own but those in `bin`, and wants only etcd."""

    def __init__(self, path, repository):
        self.repository = repository
        self.bin = path / "bin"
        self.bin.mkdir()
        home = path / "o'dd: $ORIGIN%41;é"
        self.settings = Settings(path / "local", *[home] * 5, home / "programs", busybox="/none")
        self.store = Store(self.settings)
        self.wanted, self.notices = [ETCD], []

    def notice(self, text):
        self.notices.append(text)

    def install(self, name, content):
        (self.bin / name).write_bytes(content)
        (self.bin / name).chmod(0o755)
        lookup.is_fit.cache_clear()
        return str(self.bin / name)

    def fix(self, has_nodes=False, update=False):
        self.repository.asked.clear()
        return programs.fix(self.settings, has_nodes, update, self)

    def etcd_release(self):
        return subprocess.check_output([find_program(self.settings, ETCD)], text=True).split()[-1]

    def leftovers(self):
        return entries(self.store.path / "bundles") + entries(self.settings.local("packages"))


@pytest.fixture
def host(tmp_path, tmp_path_factory, monkeypatch):
    with apt_repository.running(tmp_path_factory.mktemp("apt")) as repository:
        repository.add("libc6", {})
        files = {"usr/bin/etcd": etcd("3.5.1"), "usr/share/doc/etcd/README": b"unwanted"}
        repository.add("etcd-server", files, depends="libc6")
        found = Host(tmp_path, repository)
        monkeypatch.setenv("APT_CONFIG", str(repository.configuration))
        monkeypatch.setattr(programs, "_usable", lambda: found.wanted)
        which = lookup._which
        monkeypatch.setattr(lookup, "_which", lambda name: which(str(found.bin / name)))
        yield found


def test_a_missing_program_is_fetched_once_and_then_found(host):
    with pytest.raises(UsageError, match="vclust doctor --fix"):
        find_program(host.settings, ETCD)
    with ThreadPoolExecutor() as pool:
        both = [it.result()[0] for it in [pool.submit(host.fix), pool.submit(host.fix)]]
    assert [it.status for it in both] == ["ok", "ok"]
    assert host.etcd_release() == "3.5.1"
    assert host.notices == [f"fetching etcd into {host.store.path}", host.notices[1]]
    assert host.notices[1].startswith("downloading 2 packages, ")
    assert host.leftovers() == [host.store.bundle_of(ETCD)]
    assert not list(host.store.path.rglob("README"))
    assert not host.repository.configuration.with_name("hook-has-run").exists()
    for killed in (f"bundles/.new-{os.uname().nodename}", host.settings.local("packages") / "x"):
        (host.store.path / killed).mkdir()
    assert host.fix()[0].detail == "no program is missing"
    assert host.leftovers() == [host.store.bundle_of(ETCD)]
    assert not host.repository.asked


def test_the_hosts_own_program_wins_unless_it_is_too_old_or_broken(host):
    host.install("etcd", etcd("3.4.0"))
    host.fix()
    assert not host.repository.asked
    host.fix(has_nodes=True)  # which may lack it
    assert host.store.bundle_of(ETCD)
    assert host.etcd_release() == "3.4.0"
    for own in (etcd("3.3.25"), b"#!/no/shell\n", b"#!/bin/sh\nexit 127\n"):
        path = host.install("etcd", own)
        assert host.etcd_release() == "3.5.1"
    assert find_program(replace(host.settings, etcd=path), ETCD) == path


def test_a_fetched_program_runs_on_its_own_libraries_and_its_children_do_not(host):
    listing = subprocess.check_output(["ldd", "/bin/sh"], text=True).split()
    libraries = [Path(word) for word in listing if word.startswith("/")]
    files = {f"lib/x86_64-linux-gnu/{it.name}.real": it.read_bytes() for it in libraries}
    files |= {name.removesuffix(".real"): f"/{name}" for name in files}
    host.repository.add("libc6", files, "2")
    host.repository.add("shell", {"bin/own-sh": Path("/bin/sh").read_bytes()}, depends="libc6")
    host.wanted = [SHELL]
    assert host.fix()[0].status == "ok"
    script = 'cat /proc/$$/comm; grep -h libc.so /proc/$$/maps; echo "$0"; env; cat /proc/self/maps'
    argv = [find_program(host.settings, SHELL), "-c", script, "two words"]
    said = subprocess.check_output(argv, text=True, env={"PATH": os.defpath})
    own, of_children = said.split("two words\n")
    assert own.startswith("own-sh\n")
    assert str(host.store.path) in own
    assert "libc.so" in of_children
    assert str(host.store.path) not in of_children
    assert "LD_" not in of_children


def test_damage_is_repaired_and_an_update_keeps_the_old_bundle_for_running_jobs(host):
    host.repository.add("libc6", {"usr/lib64/libpurged.so.1": b"x"}, "2")
    host.fix()
    first = host.store.bundle_of(ETCD)
    next(first.rglob("libpurged*")).unlink()
    assert programs.fetching.is_missing(host.settings, ETCD)
    host.fix()
    second = host.store.bundle_of(ETCD)
    assert second != first
    host.repository.add("etcd-server", {"usr/bin/etcd": etcd("3.6.0")}, "2")
    for bundle in (first, second):
        os.utime(bundle, (0, time.time() - 31 * 86400))
    host.fix(update=True)
    assert host.etcd_release() == "3.6.0"
    assert not first.exists()
    assert host.store.trim() == []
    assert second.exists()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("stranger", "is not signed"),
        ("tampered", "Hash Sum mismatch"),
        ("no lists", "cannot fetch the package lists"),
        ("full", "No space left"),
    ],
)
def test_a_fetch_that_fails_says_why_and_leaves_nothing(host, monkeypatch, fault, cause):
    def fill(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if fault == "stranger":
        host.repository.publish("stranger")
    elif fault == "tampered":
        package = host.repository.pool / "etcd-server.deb"
        package.write_bytes(package.read_bytes().replace(b"3.5.1", b"6.6.6"))
    elif fault == "no lists":
        shutil.rmtree(host.repository.pool)
    else:
        monkeypatch.setattr(os, "fsync", fill)  # which is where NFS tells
    (finding,) = host.fix()
    assert finding.status == "failure"
    assert cause in finding.detail
    assert not host.store.has(ETCD)
    assert not host.leftovers()


def test_one_program_or_source_that_is_lacking_does_not_stop_the_others(host):
    with host.repository.sources.open("a") as sources:
        sources.write("deb http://packages.invalid/gone ./\n")
    host.repository.add("shell", {"bin/own-sh": b"#!/bin/sh\necho no libfoo; exit 127\n"})
    host.wanted = [PASST, ETCD, SHELL]
    fetched, absent, broken = host.fix()
    assert (fetched.status, absent.status, broken.status) == ("ok", "warning", "warning")
    assert absent.detail == "passt is in none of this host's repositories"
    assert "no libfoo" in broken.detail
    assert any("without some package lists" in it for it in host.notices)
    assert [it for it in host.wanted if host.store.has(it)] == [ETCD]


def test_neither_another_users_programs_are_run_nor_those_of_a_later_vclust(host, monkeypatch):
    host.fix()
    record = host.store.bundle_of(ETCD) / "bundle.json"
    record.write_text(json.dumps({"format": 2}))
    with pytest.raises(VclustError, match="later vclust"):
        find_program(host.settings, ETCD)
    if os.getuid():
        monkeypatch.setattr(os, "getuid", lambda: 0)
    else:
        os.chown(host.store.path, 4711, 4711)
    with pytest.raises(UsageError, match="cannot find etcd"):
        find_program(host.settings, ETCD)
    with pytest.raises(UsageError, match="another user's"), host.store.new_bundle():
        pass
