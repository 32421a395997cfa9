"""A Compose file through a requeue, and through `scancel`."""

import pytest

from tests.support import counting_stack
from tests.support.counting_stack import numbers
from tests.support.user import eventually

from .work import await_start, read


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_stack_goes_on_after_a_requeue_and_stops_in_order_when_slurm_ends_it(lab, tmp_path):
    counting_stack.install(lab, tmp_path)
    job = lab.out("vclust batch -N2 --ckpt ck -o out -f stack.yaml --exit-code-from count")
    eventually(lambda: numbers(read(lab, "out")), 200)
    lab.sh(f"scontrol requeue {job}")
    await_start(lab, job, 1)
    before = len(numbers(read(lab, "out")))
    eventually(lambda: len(numbers(read(lab, "out"))) > before + 3, 60)
    lab.sh(f"vclust run -w count -- touch /stop; vclust wait {job}")
    found = numbers(read(lab, "out"))
    assert found == [*range(1, len(found) + 1)]

    job = lab.out("vclust batch -N2 --begin now+3 -o out2 -f stack.yaml")
    follower = lab.start(f"vclust logs -f {job}")
    eventually(lambda: numbers(read(lab, "out2")), 200)
    lab.sh(f"scancel {job}; vclust wait {job}", 143)
    stored = counting_stack.take_volume(lab)
    assert numbers(stored) == found + numbers(read(lab, "out2"))
    assert stored.endswith("last")
    assert "count | bye" in read(lab, "out2")
    assert "count | bye" in lab.finish(follower).stdout
