"""Every relative link in the docs leads to a file, and to a heading if it names one."""

import re

import pytest

from interfaces.listings import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*.md")])


def outside_code_blocks(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them: lower case, without punctuation, and with a hyphen for each space."""
    headings = re.findall(r"^#+ (.*)", outside_code_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_every_relative_link_resolves(page):
    prose = re.sub(r"`[^`]+`", "", outside_code_blocks(page))
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose)
    assert not [link for link in links if not resolves(page, link)]
