from tests.support import reference


def test_the_command_reference_is_current():
    assert reference.PATH.read_text() == reference.render(), (
        "run: python -m tests.support.reference"
    )
