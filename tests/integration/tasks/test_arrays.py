"""A sweep over numbers, and a list of commands that is given as a command."""

import pytest

from tests.support.guests import offline
from tests.support.terminal import Terminal
from tests.support.user import eventually

from .test_tasks import tasks, two

__all__ = ["two"]

# It fails if another one runs, and until the file `mended` is there if its index is 20.
ALONE = """mkdir busy || exit 9; echo $VCLUST_TASK_INDEX | tee -a ran; sleep 0.05; rmdir busy
[ $VCLUST_TASK_INDEX != 20 -o -e mended ]"""


def test_an_array_keeps_its_indexes_and_its_limit_when_it_is_resumed(user):
    user.write("alone", ALONE)
    submit = "vclust alloc host:2 -- vclust task submit -W --log log"
    assert user.sh(f"{submit} --array 30,0-20:10%1 -o out/%a -- sh alone", 1).out == "1-4\n"
    assert user.lines("grep . out/*") == [f"out/{it}:{it}" for it in (0, 10, 20, 30)]
    user.sh(f"{submit} --resume", 1)
    wider = user.sh(f"touch mended; {submit} --resume -a 10-40:10%1 -- sh alone")
    assert (wider.out, "2 queued; 2 need not" in wider.err) == ("2-5\n", True)
    assert user.sh("cat ran").out.split() == ["0", "10", "20", "30", "20", "20", "40"]
    rows = [row.split()[:2] for row in user.sh("vclust task list --log log").out.splitlines()]
    assert rows == [["ID", "INDEX"], ["1", "0"], ["2", "10"], ["3", "20"], ["4", "30"], ["5", "40"]]


def test_python_submits_an_array_whose_tasks_can_share_a_file(two):
    code = """
import vclust
with vclust.connect() as cluster:
    futures = cluster.submit_array("echo $VCLUST_TASK_INDEX", range(9, 6, -1), stdout="all")
    print([it.result().index for it in futures], cluster.submit_array("true", []))
    print(cluster.submit("echo ${VCLUST_TASK_INDEX-none}", stdout="%a").result().index)
"""
    assert two.python(code) == "[7, 8, 9] []\nNone\n"
    assert two.lines("cat all %a") == ["7", "8", "9", "none"]
    assert "needs one COMMAND" in two.sh("vclust task submit -a 1-2 --from all", 2).err
    long = "vclust task submit -a 1-999999 -- echo $(seq 50)"
    assert "limit of 128 MiB" in two.sh(long, 2).err


def test_a_list_in_place_of_a_command_suggests_from_and_the_list_has_reasons(two):
    two.write("cases.txt", "true\n")
    assert "--from cases.txt" in two.sh("vclust task submit cases.txt", 2).err
    assert tasks(two) == {}
    assert "--from cases.txt" in two.sh("vclust task submit -W -- cases.txt", 1).err
    titles, row = two.sh("vclust task list").out.splitlines()
    assert row[titles.index("REASON") :] == tasks(two)[1]["reason"] != ""
    with Terminal(two, "stty cols 60; vclust task list; echo end") as terminal:
        terminal.expect("end\r\n")
    assert terminal.screen()[0].split() == ["ID", "STATE", "RESULT", "COMMAND", "REASON"]
    assert max(map(len, terminal.screen())) <= 60


@pytest.mark.slow
def test_an_array_in_a_vm_goes_on_after_a_checkpoint_with_its_indexes_and_its_limit(vms):
    offline(vms).detach("tiny:2")
    script = "echo $VCLUST_TASK_INDEX; until [ -e /go ]; do sleep 0.1; done"
    vms.sh(f"vclust task submit --log log --array 7-9%1 -- sh -c '{script}'")
    eventually(lambda: vms.sh("vclust task output").out == "7\n")
    vms.sh("vclust ckpt ck")
    job = vms.detach("-r ck")
    assert [it["state"] for it in tasks(vms).values()] == ["running", "pending", "pending"]
    vms.sh("vclust run -- touch /go && vclust task wait")
    assert vms.sh(f"vclust task output && vclust cancel {job}").out == "7\n8\n9\n"
