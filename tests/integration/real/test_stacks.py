"""A Compose file under KVM, with its volume and its job directory on NFS."""

from tests.support import counting_stack
from tests.support.counting_stack import numbers
from tests.support.user import eventually


def test_a_stack_with_a_shared_volume_is_saved_and_goes_on(lab, tmp_path):
    counting_stack.install(lab, tmp_path)
    lab.sh("rm -rf ck out; touch out")
    stack = "-f stack.yaml --exit-code-from count"
    job = lab.out(f"vclust batch -N2 --boot-timeout 900 -o out {stack}")
    eventually(lambda: numbers(lab.out("cat out")), 1500)
    lab.sh(f"vclust ckpt -j {job} ck; vclust wait {job}", 75)
    job = lab.out("vclust batch -N2 --boot-timeout 900 -o out2 -r ck")
    lab.sh(f"vclust run -j {job} -w count -- sh -c 'sleep 2; touch /stop'; vclust wait {job}")
    found = numbers(lab.out("cat out out2"))
    assert found == [*range(1, len(found) + 1)] == numbers(counting_stack.take_volume(lab))
