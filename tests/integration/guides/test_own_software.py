"""The README's first block, and the guides to containers and the host's own software."""

import pytest

from tests.support import mpi
from tests.support.containers import entry, small_system, squashed, write_image
from tests.support.reader import CTRL_D, reading


@pytest.mark.guide("README")
def test_readme(owner, hub, request):
    owner.write("solve.sh", "echo solved")
    with reading(owner, request) as reader:
        reader.follow()
    assert reader.lines("python -V")[-1].startswith("Python 3.")
    assert "1 packets received" in reader.text("ping")
    job = reader.lines("--ckpt")[-1]
    assert "solved" in owner.sh(f"vclust wait {job} && cat vclust-{job}.out").out


@pytest.mark.guide("containers")
def test_containers(owner, hub, request):
    owner.write("app.sif", squashed(small_system()))
    owner.write("train", "#!/bin/sh\necho trained >model\n", 0o755)
    write_image(owner.home / "layout", small_system(), [entry("version", b"1")])
    owner.sh("tar -cf app.tar -C layout .")
    with reading(owner, request) as reader:
        reader.follow()
    assert reader.lines("python -V")[-1].startswith("Python 3.")
    assert (owner.home / "model").read_text() == "trained\n"
    assert reader.lines("image pull")[-1] == "python-3.12@1"
    assert reader.lines("--image mine")[-1] == "ready"


@pytest.mark.guide("building-images")
def test_building_images(owner, hub, request):
    dialogue = [("# ", "cat /etc/motd\n"), ("made by root", ""), ("# ", CTRL_D)]
    with reading(owner, request) as reader:
        reader.follow(dialogues={"--pty": dialogue})
    assert reader.lines("build -t motd")[-1] == "motd@1"
    assert reader.lines("run --image motd")[-1] == "made by root"
    assert reader.lines("example.py")[-1] == "made by root"
    assert owner.json("vclust image show --json motd")["revision"] == 1


@pytest.mark.guide("hostfs")
def test_hostfs(owner, request):
    owner.write("Makefile", "check:\n\t@echo checked by $$(id -un)\n")
    owner.write("analyse.py", "import sys; print(sys.argv[0], 'ran in', sys.executable)")
    owner.write("modules/python", f"#%Module\nprepend-path PATH {owner.home}/python/bin\n")
    owner.sh("mkdir -p python/bin; ln -s /usr/bin/python3 python/bin/python")
    owner.write("solver.c", mpi.PROGRAM)
    with reading(owner, request) as reader:
        reader.type([". /usr/share/modules/init/bash; module use ~/modules"])
        reader.follow()
    assert reader.lines("make check")[-1] == "checked by root"
    assert reader.lines("analyse.py")[-1] == f"analyse.py ran in {owner.home}/python/bin/python"
    assert sorted(reader.lines("task output")) == ["0 of 2 on vm0: 1", "1 of 2 on vm1: 1"]
