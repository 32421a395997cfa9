"""-vv, and the files that the launcher and the node agents write."""

from pathlib import Path


def test_the_debug_logs_show_calls_and_ignored_errors_and_no_secret(user):
    script = "vclust -v key put -v k $SECRET; vclust task submit -vv -W --env A=$SECRET -- true"
    said = user.sh(f"vclust alloc -vv host -- sh -ec '{script}'", env={"SECRET": "hunter2"}).err
    assert "asking the launcher of job 1: PutKey" in said
    directory = Path(user.job(1)["directory"], "debug")
    launcher, node = (path.read_text() for path in sorted(directory.iterdir()))
    assert "a client asks: SubmitTasks" in launcher
    assert "ignored " in launcher
    assert "VmChanged(rank=0" in node
    assert "hunter2" not in said + launcher + node
    assert user.sh("vclust -v alloc host -- true").err == ""
