"""Programs that follow the manual of release 0.1.0 keep working."""

from tests.integration.guides.test_basics import check_tutorial
from tests.support import release
from tests.support.reader import blocks_in


def examples(page, language):
    release.install()
    return [it.text for it in blocks_in(release.SOURCE / page) if it.language == language]


def test_its_tutorial(vms):
    said = vms.sh("set -e\n" + "".join(examples("doc/tutorial.md", "sh")), timeout=240)
    check_tutorial(vms, said.out.splitlines(), said.err)


def test_its_python_examples(vms):
    programs = examples("doc/python.md", "python")
    assert len(programs) == 4
    for program in programs:
        vms.python(program)
