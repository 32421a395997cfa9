"""Programs that follow the manual of release 0.1.0 keep working."""

from tests.integration.install.test_tutorial import follow_tutorial
from tests.integration.python.test_python import examples_in
from tests.support import release


def test_its_tutorial(vms):
    release.install()
    follow_tutorial(vms, release.SOURCE / "doc/tutorial.md")


def test_its_python_examples(vms):
    release.install()
    examples = examples_in(release.SOURCE / "doc/python.md")
    assert len(examples) == 4
    for example in examples:
        vms.python(example)
