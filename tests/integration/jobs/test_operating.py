"""doctor, gc, completion and man pages, on a workstation."""

import os
import subprocess

import pytest

from tests.support.terminal import Terminal
from tests.support.user import eventually, processes, wrap_qemu
from vclust.cli.commands.reference import pages


def faults(user, status, **env):
    found = user.json("vclust doctor --backend local --json", status=status, env=env)
    assert all(bool(it["fix"]) == (it["status"] != "ok") for it in found)
    return {
        it["check"]: f"{it['detail']} / {it['fix']}" for it in found if it["status"] == "failure"
    }


def test_doctor_passes_a_sound_host_and_gives_each_failure_its_fix(user):
    report = user.sh("vclust doctor --backend local").out
    for check in ("qemu", "kvm", "cgroups", "scratch", "etcd", "credentials", "mtu"):
        assert f" {check} " in report
    old = user.write("etcd", "#!/bin/sh\necho etcd Version: 3.3.25\n", 0o755)
    found = faults(user, 1, VCLUST_QEMU="/no/qemu", VCLUST_ETCD=str(old), VCLUST_JOB_DIR="/proc/no")
    assert found.keys() == {"qemu", "etcd", "job-dir"}
    assert "/ Install it, or give its path in VCLUST_QEMU" in found["qemu"]
    assert "is not etcd 3.4 or newer / Install" in found["etcd"]
    assert "mode 1777" in faults(user, 1, VCLUST_LOCAL_DIR=str(_open(user)))["scratch"]
    user.configure("grace-periud: 1\n")
    assert "Did you mean 'grace-period'" in faults(user, 1)["settings"]
    user.configure("")
    assert "needs Slurm" in user.sh("vclust doctor --backend local --nodes", 2).err


@pytest.mark.parametrize(("version", "warns"), [("8.0.5", True), ("8.1.0", False)])
def test_doctor_warns_of_a_qemu_that_emulates_in_one_thread(user, version, warns):
    wrap_qemu(user, before=f'[ "$1" != -version ] || exec echo QEMU emulator version {version}')
    user.configure("accelerator: tcg\n")
    assert ("in one thread" in user.sh("vclust doctor --backend local").out) == warns


def _open(user):
    (path := user.mkdir(user.home / "open")).chmod(0o1777)
    return path


def test_gc_shows_and_then_clears_what_crashes_left_and_spares_a_running_job(user):
    user.configure("grace-period: 1\n")
    crashed = user.sh("vclust batch host -- sh -c 'touch up; exec sleep 1001'").out.strip()
    eventually((user.home / "up").exists)
    (launcher,) = processes("vclust.launcher")
    wiped, living = user.detach("host"), user.detach("host")
    cluster = next(
        it
        for it in user.local.glob("clusters/*")
        if f'"id": "{wiped}"' in (it / "cluster.json").read_text()
    )
    for process in (launcher, *processes("vclust.launcher", cluster.name)):
        process.kill()
        process.wait(30)
    eventually(lambda: len(processes("vclust.node")) == 1)
    subprocess.run(["rm", "-r", cluster], check=True)  # as a cleaner of /tmp would
    for _ in range(2):
        shown = user.json("vclust gc --dry-run --json")
        assert [(it["kind"], it["processes"]) for it in shown] == [("cluster", 1), ("keys", 0)]
    assert shown[1]["path"] in user.stored()
    assert processes("sleep 1001")
    assert user.json("vclust gc --json") == shown
    assert not processes("sleep 1001")
    assert shown[1]["path"] not in user.stored()
    assert user.sh("vclust gc").out == "freed 0 MiB\n"
    assert user.job(crashed)["state"] == "lost"
    user.sh(f"vclust run -j {living} -- true && vclust cancel {living}")


def test_gc_spares_the_image_of_a_job_that_waits_its_turn(first_use, user):
    user.sh(f"cp -a {first_use.env['XDG_CACHE_HOME']} $XDG_CACHE_HOME")
    # Other tests may have cached more there. Only the kernel of `tiny` is kept.
    others = "images $(find kernels/* -prune ! -name 'package-*')"
    user.sh(f"cd $XDG_CACHE_HOME/vclust; rm -rf {others}")
    first = user.detach("--exclusive --core-set 0 host")
    waiting = user.sh("vclust batch --exclusive --core-set 0 tiny -- true").out.strip()
    eventually(lambda: user.job(waiting)["state"] == "pending")
    user.sh("touch -d yesterday $XDG_CACHE_HOME/vclust/*/*")
    assert user.json("vclust gc --all --json") == []
    user.sh(f"vclust cancel {waiting}; vclust cancel {first}")
    assert [it["kind"] for it in user.json("vclust gc --all --json")] == ["cache"] * 2


def test_shells_complete_commands_options_and_jobs(user):
    job = user.detach("-J sweeper host")
    user.write("cases.txt", "")
    fish = "vclust completion fish | source; for line in $argv; complete -C $line; end"
    lines = (
        "ser",
        "task submit --resu",
        "run -J ",
        "show -j ",
        "alloc -N3 --det",
        "alloc ti",
        "task submit --from cas",
    )
    lines = " ".join(f"'vclust {line}'" for line in lines)
    said = user.sh(f"fish --no-config -c '{fish}' {lines} | cut -f1")
    assert (said.out.split(), said.err) == (
        ["service", "--resume", "sweeper", job, "sweeper", "--detach", "tiny", "cases.txt"],
        "",
    )
    for shell, set_up in (("bash --norc", ""), ("zsh -f", "autoload compinit; compinit -u -D; ")):
        with Terminal(user, f"exec {shell}") as terminal:
            terminal.type(
                f'{set_up}eval "$(vclust completion {shell.split()[0]})"; echo set$((1))\n'
            )
            terminal.expect("set1")
            terminal.type("vclust sho\tswee\t\n")
            terminal.expect("definition:")
            terminal.type("exit\n")
            assert terminal.status() == 0
    user.sh(f"vclust cancel {job}")


def test_each_command_has_a_man_page_that_renders_without_complaint(user):
    user.sh("vclust manpages man")
    names = {f"{page.command_path.replace(' ', '-')}.1" for page in pages()}
    assert set(os.listdir(user.home / "man/man1")) == names
    rendered = user.sh("groff -ww -man -Tascii -P-cbou -rLL=200n man/man1/*")
    assert rendered.err == ""
    for text in ("--mem-per-cpu SIZE", "vclust cp src 'vm[0-3]:/opt'", "vclust-task-submit(1)"):
        assert text in rendered.out
