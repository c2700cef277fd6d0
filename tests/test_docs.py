import re

import pytest

from tests.doc_pages import PAGES, blocks, is_heavy, name, run_page

RUNNABLE = [page for page in PAGES if {kind for kind, _ in blocks(page)} & {"python", "console", "json"}]


@pytest.mark.parametrize("page", [page for page in RUNNABLE if not is_heavy(page)], ids=name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    assert run_page(page, tmp_path, monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
