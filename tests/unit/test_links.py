"""Each link of the manual leads to a file, and to a heading that it has."""

import re

from tests.support.accounts import CHECKOUT

PAGES = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("doc/**/*.md")])


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}


def links(page):
    """The file and the anchor of each that stays in the checkout."""
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        if "://" not in link:
            yield (page.parent / name).resolve() if name else page, anchor


def test_no_link_is_broken():
    broken = [
        f"{page.relative_to(CHECKOUT)}: {file.name}#{anchor}"
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken, "\n".join(broken)


def test_the_readme_lists_every_page():
    listed = {file for file, _ in links(CHECKOUT / "README.md")}
    assert set(CHECKOUT.glob("doc/**/*.md")) - listed == set()
