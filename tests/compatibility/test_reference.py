"""Holds the reference pages to the headers and the docstrings."""

import re

import interface
import pytest
from reference import PAGES, TORCH_HOOKS, UNDOCUMENTED


@pytest.mark.parametrize(
    ("page", "record"), list(zip(PAGES, interface.INTERFACES, strict=True)), ids=lambda p: p.name
)
def test_a_page_is_whole_and_up_to_date(page, record):
    text = PAGES[page]()
    assert not re.findall(rf"- (.*)\n\n *{re.escape(UNDOCUMENTED)}", text), "these need a comment"
    names = {re.split(r"[. ]", name)[-1] for name in interface.read(record)}
    assert names - set(re.findall(r"\w+", text)) <= {"BEVEL_API", "__init__", *TORCH_HOOKS}
    if page.read_text() != text:
        pytest.fail(f"Run `make record` and commit {page.name}")
