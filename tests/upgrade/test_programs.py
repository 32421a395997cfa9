"""Programs that follow the manual of release 0.1.0 keep working."""

from tests.system.test_python import examples_in
from tests.system.test_tutorial import follow_tutorial

from . import release


def test_its_tutorial(vms):
    release.install()
    follow_tutorial(vms, release.SOURCE)


def test_its_python_examples(vms):
    release.install()
    examples = examples_in(release.SOURCE)
    assert len(examples) == 4
    for example in examples:
        vms.python(example)
