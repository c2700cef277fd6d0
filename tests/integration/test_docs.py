import pytest

from tests.doc_pages import PAGES, is_heavy, name, run_page


@pytest.mark.parametrize("page", [page for page in PAGES if is_heavy(page)], ids=name)
def test_the_examples_that_need_torch_or_a_model_run(page, tmp_path, monkeypatch):
    assert run_page(page, tmp_path, monkeypatch)
