"""No block of a guide goes untested."""

import importlib

from tests.support.accounts import CHECKOUT
from tests.support.reader import NOT_RUN, blocks_of, lines_to_type

PAGES = ["README", *(path.stem for path in CHECKOUT.glob("doc/guide/*.md"))]
# The sections that CI has no time for.
SLOW = {
    ("images", ""),  # a second cold boot of Debian
    ("testing", ""),  # three members of etcd, under emulation
}


def followed():
    """The page and section of each block that a test follows, and whether that test is slow."""
    for path in CHECKOUT.glob("tests/integration/**/test_*.py"):
        if "\n@pytest.mark.guide(" not in path.read_text():
            continue
        module = importlib.import_module(".".join(path.relative_to(CHECKOUT).with_suffix("").parts))
        shared = getattr(module, "pytestmark", [])
        shared = shared if isinstance(shared, list) else [shared]
        for test in (value for name, value in vars(module).items() if name.startswith("test_")):
            marks = {mark.name: mark.args for mark in (*shared, *getattr(test, "pytestmark", []))}
            if "guide" in marks:
                page, *sections = marks["guide"]
                for block in blocks_of(page, sections):
                    yield (page, block.section), "slow" in marks


def test_each_page_has_a_test_and_each_block_is_followed():
    tests = set(followed())
    assert {page for (page, _), _ in tests} == set(PAGES)
    sections = {(it, b.section) for it in PAGES for b in blocks_of(it) if lines_to_type(it, b)}
    assert sections - {section for section, _ in tests} == set()
    assert sections - {section for section, is_slow in tests if not is_slow} == SLOW


def test_each_exception_is_still_needed():
    for page, start, _ in NOT_RUN:
        assert any(f"\n{start}" in f"\n{block.text}" for block in blocks_of(page)), start
