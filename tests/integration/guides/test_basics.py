"""The guides to jobs, commands and files."""

import pytest

from tests.support import mpi
from tests.support.guests import boot_sector_disk
from tests.support.reader import CTRL_BRACKET, CTRL_D, reading


def check_tutorial(user, lines, notices):
    assert {"vm0: root", "vm1: root"} <= set(lines)
    assert lines.count("vm1") == 2
    assert "2 succeeded, 1 failed" in notices
    assert lines[-3:] == ["4 1.in", "4 2.in", "6 3.in"]
    attempts = user.json("vclust task list --json --log tutorial/sweep.jsonl")
    assert [task["attempts"] for task in attempts] == [1, 1, 2]


@pytest.mark.guide("tutorial")
def test_tutorial(owner, request):
    with reading(owner, request) as reader:
        reader.follow()
    check_tutorial(owner, reader.screen(), reader.text("task wait"))


@pytest.mark.guide("install")
def test_install(owner, request):
    with reading(owner, request) as reader:
        reader.follow()
        reader.type(["complete -p vclust"])
    assert "vclust" in (owner.home / ".config/fish/completions/vclust.fish").read_text()
    assert (owner.home / ".local/share/man/man1/vclust-run.1").exists()


@pytest.mark.guide("jobs")
def test_jobs(owner, request):
    with reading(owner, request) as reader:
        reader.follow()
    assert {"demo", "vm0", "vm1"} <= set(reader.text("vclust show").split())
    assert "job.sh" in reader.lines("vclust wait")
    assert {"vm0: vm0", "vm1: vm1"} <= set(reader.lines("cat names.txt"))
    cpus, memory = reader.lines("nproc")[-2:]
    assert cpus == "2"
    assert 432 << 10 < int(memory.split()[1]) < 512 << 10


@pytest.mark.guide("running-commands")
def test_running_commands(owner, request):
    ask = ("# ", "echo in $(hostname)\n")
    dialogues = {
        "run -w vm0 --pty": [ask, ("in vm0", ""), ("# ", CTRL_D)],
        "attach": [ask, ("in vm0", CTRL_BRACKET)],
    }
    with reading(owner, request) as reader:
        reader.follow(dialogues=dialogues)
    assert sorted(line[:4] for line in reader.lines("uname -r")) == ["vm0:", "vm1:", "vm2:"]
    assert sorted(reader.lines("-- hostname")) == ["vm0: vm0", "vm1: vm1"]
    assert reader.text("service list").count("running") == 2


@pytest.mark.guide("files")
def test_files(owner, request):
    owner.write("mine", "")
    with reading(owner, request) as reader:
        reader.follow()
    assert "mine" in reader.text("ls /src").split()
    size, *_, place = reader.lines("df -h")[-1].split()[1:]
    assert 18 < float(size.removesuffix("G")) <= 20 and place == "/data"
    assert "vm1" in (owner.home / "hosts.txt").read_text()
    for vm in ("vm0", "vm1"):
        assert (owner.home / f"notes/{vm}/note.txt").read_text() == "hello\n"


@pytest.mark.guide("templates")
def test_templates(owner, request):
    owner.write("disk", boot_sector_disk())
    owner.sh("vclust image import disk debian")
    with reading(owner, request) as reader:
        reader.follow()
    assert reader.lines("nproc")[-1] == "2"
    assert {"big", "worker", "debian", "tiny"} <= set(reader.text("template list").split())
    assert "build-essential" in reader.text("template show")


@pytest.mark.guide("tasks")
def test_tasks(user, request):
    user.write("solve", '#!/bin/sh\necho "solved $1"\n', 0o755)
    user.write("solver.c", mpi.PROGRAM.replace("count > 1", "0"))
    user.sh("mpicc.mpich -o solver solver.c")
    with reading(user, request) as reader:
        reader.follow(3)
        reader.type(["vclust task output 14"])
        reader.follow()
    assert "2 succeeded, 1 failed" in reader.text("task wait")
    assert [line.split()[0] for line in reader.lines("list --failed")[1:]] == ["3"]
    assert reader.lines("task output 2") == ["two"]
    assert reader.lines("cat out/7.txt") == ["solved case7"]
    assert sorted(line[:6] for line in reader.lines("task output 14")) == ["0 of 2", "1 of 2"]
    tasks = user.json("vclust task list --json --log sweep.jsonl")
    assert [it["attempts"] for it in tasks if it["state"] == "succeeded"] == [1, 1, 1]


@pytest.mark.guide("keys")
def test_keys(user, request):
    with reading(user, request) as reader:
        reader.follow()
    plans = [line for line in reader.lines("key barrier") if "plan" in line]
    assert sorted(plans) == [f"vm{rank}: the plan is: go north" for rank in range(3)]
    assert reader.lines("key get count") == ["1"]


@pytest.mark.guide("python")
def test_python(owner, request):
    """Its examples have their own assertions."""
    with reading(owner, request) as reader:
        assert len(reader.unread) >= 4
        reader.follow()
    assert (owner.home / "count.txt").read_text() == "3\n"


@pytest.mark.guide("troubleshooting", "", "The debug log")
def test_troubleshooting(owner, request):
    with reading(owner, request) as reader:
        reader.follow()
    assert "etcd" in reader.text("vclust doctor", 0)
    assert " starting " in reader.text("-vv")


@pytest.mark.guide("troubleshooting", "Clearing up")
def test_clearing_up(first_use, user, request):
    """With a copy of the caches, which other tests share."""
    user.sh(f"cp -a {first_use.env['XDG_CACHE_HOME']} $XDG_CACHE_HOME")
    user.sh("find $XDG_CACHE_HOME -exec touch -d '1 hour ago' {} +")
    with reading(user, request) as reader:
        reader.follow()
    assert reader.lines("--dry-run") == ["would free 0 MiB"]
    assert f"removed {user.root}/cache/vclust/images/" in reader.text("gc --all")
