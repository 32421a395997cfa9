"""The Python interface, and the examples of its manual."""

import subprocess
import sys

import pytest

import vclust
from tests.support.accounts import CHECKOUT
from tests.support.guests import boot_sector_disk, offline, templates
from tests.support.reader import blocks_of

EXAMPLES = [block.text for block in blocks_of("python")]


def test_the_examples_pass_a_type_checker_that_would_notice_a_mistake(tmp_path):
    (tmp_path / "examples.py").write_text("\n".join([*EXAMPLES, "cluster.submit('x', cores='2')"]))
    argv = [sys.executable, "-m", "mypy", "--allow-redefinition", tmp_path / "examples.py"]
    if (cache := CHECKOUT / ".mypy_cache").exists():
        argv += ["--cache-dir", cache]
    said = subprocess.run(argv, cwd=CHECKOUT, capture_output=True, text=True).stdout.splitlines()
    assert len(said) == 2, said
    assert '"cores"' in said[0]


def test_the_manual_names_all_that_is_public():
    manual = (CHECKOUT / "doc/reference/python.md").read_text()
    for name in vclust.__all__:
        assert name in manual
        assert getattr(vclust, name)
    for name in (*dir(vclust.Cluster), *dir(vclust.Jobs)):
        assert name.startswith("_") or f"`{name}" in manual
    with pytest.raises(AttributeError):
        vclust.Settings  # noqa: B018


def test_it_is_silent_keeps_the_callers_signals_and_raises_what_goes_wrong(user):
    user.configure("grace-period: 1\n")
    result = user.sh(
        "python -W error -",
        feed=b"""
import concurrent.futures as cf, os, signal, sys, threading, pytest, vclust

def signals():
    handlers = [signal.getsignal(n) for n in signal.valid_signals()]
    return handlers, signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.set_wakeup_fd(-1)

before = signals()
with pytest.raises(vclust.UsageError, match="nothing"), vclust.allocate("nothing"):
    pass
with pytest.raises(ZeroDivisionError), vclust.allocate("host:2", time_limit=100) as cluster:
    assert cluster.run("cat; exit 3", 1, input="\\0a").stdout == b"\\0a"
    assert cluster.run(["sleep", "9"], timeout=0.1).outcome == "timed-out"
    for wrong in ({"cores": 2}, {"cores": "1"}, {"env": {"A": 1}}, {"vms": []}, {"timeout": -1}):
        with pytest.raises(vclust.UsageError):
            cluster.submit("true", **wrong)
    with pytest.raises(TypeError, match="core"):
        cluster.submit("true", core=1)
    with cf.ThreadPoolExecutor(4) as pool:
        futures = list(pool.map(lambda n: cluster.submit(f"exit {n}"), range(20)))
    assert [future.result(60).status for future in futures] == list(range(20))
    assert not futures[0].cancel()
    first, second, third, last = cluster.submit_many(["sleep 100"] * 4)
    assert (first.running(), third.status()) == (True, "pending")
    assert third.cancel() and first.cancel()
    assert cf.wait([first, third], 10).not_done == set()
    assert (first.info().outcome, third.info().attempts) == ("cancelled", 0)
    os.system(f"vclust task cancel -j {cluster.job_id} {second.id} 2>/dev/null")
    with pytest.raises(cf.CancelledError):
        second.result(30)
    cf.wait(cluster.submit_many(["true"]))
    descriptors = len(os.listdir("/proc/self/fd"))
    for _ in range(25):
        with vclust.connect(cluster.job_id) as other:
            again = other.submit_many(["echo >>ran", "false", "false"], log="log", resume=True)
            again[0].add_done_callback(lambda _: threading.current_thread().daemon and sys.exit())
            assert not cf.wait(again, 30).not_done
    assert os.path.getsize("ran") == 1
    assert len(os.listdir("/proc/self/fd")) < descriptors + 10
    with vclust.connect(cluster.job_id) as other:
        dropped = other.submit("sleep 100")
    assert "closed" in str(dropped.exception(0))
    assert signals() == before
    1 / 0
assert last.result(0).outcome == "lost"
assert len(cluster.tasks()) == 29
with pytest.raises(vclust.VclustError):
    cluster.run("true")
assert signals() == before
""",
    )
    assert (result.out, result.err) == ("", "")


def test_it_resets_checkpoints_and_restores_and_its_notices_go_to_the_logger(vms):
    offline(vms).python("""
import logging.handlers, pytest, subprocess, vclust

logging.getLogger("vclust").addHandler(heard := logging.handlers.BufferingHandler(100))
with vclust.allocate("tiny") as cluster:
    cluster.run("echo kept >/file; echo on the console >/dev/console")
    cluster.start_service("idler", ["sleep", "1000"], settle=0)
    with pytest.raises(vclust.UsageError, match="no disk"):
        cluster.save()
    run = ["vclust", "run", "--", "sh", "-c", "echo; sleep 1000"]
    client = subprocess.Popen(run, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    client.stdout.readline()
    cluster.checkpoint("ck")
client.communicate()
assert "on the console" in cluster.console_log()
assert "vm0: 'sh -c echo; sleep 1000'" in heard.buffer[-1].getMessage()
with vclust.restore("ck", name="again") as cluster:
    assert [(it.name, it.state) for it in cluster.services()] == [("idler", "running")]
    assert cluster.run("cat /file").stdout == b"kept\\n"
    cluster.reset()
    assert cluster.run("cat /file").status == 1
""")


def test_it_imports_saves_resizes_exports_and_deletes_images(user):
    offline(user).write("disk.raw", boot_sector_disk(b"payload"))
    templates(user, "quick: {image: bare, cloud-init: no, memory: 128}")
    user.python("""
import pathlib, vclust

images = vclust.Images()
assert images.add(pathlib.Path("disk.raw"), "bare") == "bare@1"
with vclust.allocate("quick") as cluster:
    assert cluster.save(image="kept") == "kept@1"
assert images.resize("kept", "+1M") == "kept@2"
assert [it.size >> 20 for it in images.show("kept").revisions] == [1, 2]
images.delete("bare")
assert [(it.name, it.revision) for it in images.list()] == [("kept", 2)]
images.export("kept@1", "out.raw")
""")
    assert (user.home / "out.raw").read_bytes() == boot_sector_disk(b"payload")
