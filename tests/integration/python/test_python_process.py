"""The Python interface leaves its caller's process alone, and is untouched by it."""

import pytest

from tests.support.user import eventually, processes


def test_forks_use_the_cluster_and_do_not_hold_up_its_release(user):
    user.python("""
import multiprocessing, os, sys, vclust

def work(cluster):
    return cluster.run("echo run").stdout, cluster.submit("exit 3").result(60).status

def inherited(_):
    return work(cluster), slow.result(60).ok

with vclust.allocate("host:2") as cluster:
    slow = cluster.submit("sleep 1")
    if not (child := os.fork()):
        sys.exit()  # through the block
    os.waitpid(child, 0)
    pool = multiprocessing.get_context("fork").Pool(2)
    assert pool.map(inherited, range(4)) == [((b"run\\n", 3), True)] * 4
    assert pool.apply(work, [cluster]) == work(cluster) == (b"run\\n", 3)
    held = {os.readlink(it) for pid in pool._pool for it in os.scandir(f"/proc/{pid.pid}/fd")}
    assert not [path for path in held if cluster._job.cluster in path]
assert not os.listdir(os.environ["VCLUST_LOCAL_DIR"] + "/clusters")
pool.terminate()
""")
    assert user.job(1)["state"] == "completed"


@pytest.mark.parametrize("end", ["os.kill(os.getpid(), 9)", "os.execlp('true', 'true')"])
def test_the_cluster_ends_with_its_program_though_a_fork_lives_on(user, end):
    program = f"""
import os, sys, vclust
with vclust.allocate("host"):
    if not os.fork():
        sys.stdin.read()
        os._exit(0)
    {end}
"""
    client = user.start(f"exec python {user.write('program.py', program)}")
    client.wait(60)
    eventually(lambda: not processes("vclust.node"))
    user.sh("vclust wait 1", 125)
    assert user.job(1)["reason"] == "its client has gone"
    client.stdin.close()


def test_an_interruption_anywhere_in_the_start_of_a_command_leaks_nothing(user):
    user.python("""
import gc, itertools, os, sys, threading, time, vclust

def held():
    gc.collect()
    return len(os.listdir("/proc/self/fd")), threading.active_count()

with vclust.allocate("host") as cluster:
    earlier = set(threading.enumerate())
    cluster.run("true")
    for thread in set(threading.enumerate()) - earlier:
        thread.join()
    before = held()
    for moment in itertools.count():
        lines, has_waited = itertools.count(), []

        def trace(frame, event, argument):
            if frame.f_code.co_name == "_await_readable":
                has_waited.append(True)
            name = os.path.basename(frame.f_code.co_filename)
            if name not in ("execution.py", "stdin_feeder.py", "routes.py") or has_waited:
                return None
            if event == "line" and next(lines) == moment:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            cluster.run("cat", input="text")
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
    assert moment > 40
    deadline = time.monotonic() + 30
    while held() != before:
        assert time.monotonic() < deadline, (held(), before)
""")


def test_loading_grpc_sets_no_variable_even_for_a_moment(user):
    user.python("""
import os, sys
before, seen = dict(os.environ), []
sys.addaudithook(lambda event, _: event == "import" and seen.append(dict(os.environ) == before))
import vclust.keystore.operations
assert len(seen) > 20 and all(seen)
assert os.system("printenv GRPC_VERBOSITY GRPC_ENABLE_FORK_SUPPORT | grep -q .")
""")
