"""Every kind of page in headless Chromium: no console error, no request, and text that stays text."""

import json
import os
import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from tests.conftest import ROOT
from tests.core.support import HOSTILE, write

EXAMPLES = ROOT / "examples"
SFT = EXAMPLES / "sft"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
MARKUP = "".join(HOSTILE[:2])


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert path, "install Chromium, or set CHROMIUM to its path"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def show(browser, cli, tmp_path):
    """Run a command with --html, and open its page. Anything the page logs or loads fails the test."""
    page = browser.new_page()
    url = (tmp_path / "page.html").as_uri()
    trouble = []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("request", lambda request: request.url == url or trouble.append(request.url))

    def run(*arguments, code=1):
        done = cli(*arguments, "--html", "page.html")
        assert done.code == code, done.out
        page.goto(url)
        return page

    yield run
    assert page.title() != "run"
    assert page.locator("img, iframe, a, [onerror], script:not([type]) ~ script").count() == 0
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.close()
    assert trouble == []


def click_a_finding(page):
    row = page.locator("tr.finding").first
    row.click()
    assert "open" in row.get_attribute("class")


def example(mode, actual="regression.json"):
    return [EXAMPLES / "files" / mode / name for name in ("expected.json", actual, "rules.json")]


@pytest.mark.parametrize(
    ("mode", "drawn"),
    [
        ("json", ["tr.group", "input[type=search]"]),
        ("tensor", ["rect.failing", "line.marker", "rect.heat"]),
        ("trajectory", ["h2:has-text('Reward by step')", "h2:has-text('Error by step')", "path.series"]),
        ("checkpoints", ["path.series", "path.limit", "text.marker:has-text('first divergence')"]),
    ],
)
def test_a_mismatch(show, mode, drawn):
    page = show("compare", *example(mode))
    assert "MISMATCH" in page.inner_text(".status")
    assert [selector for selector in drawn if not page.locator(selector).count()] == []
    click_a_finding(page)


@pytest.mark.parametrize("mode", ["json", "tensor", "trajectory", "checkpoints"])
def test_a_match(show, mode):
    assert show("compare", *example(mode, "match.json"), code=0).inner_text(".status") == "✓ MATCH"


def test_an_error(show):
    page = show("compare", "gone.json", MARKUP, code=2)
    assert "No such file" in page.inner_text("main")
    click_a_finding(page)


def test_a_replay_of_directories(show, cli, tmp_path):
    write(tmp_path, {"e/gone.txt": "", "a/new.txt": ""})
    np.save(tmp_path / "e/w.npy", np.zeros((70, 300)))
    np.save(tmp_path / "a/w.npy", np.eye(70, 300))
    cli("compare", "e", "a", "--repro", "failure.json")
    page = show("replay", "failure.json")
    files = page.locator("section:has(h2:text-is('Files that differ')) td:first-child")
    assert files.all_inner_texts() == ["gone.txt", "new.txt", "w.npy"]
    assert page.locator("rect.heat").count() > 10
    click_a_finding(page)


def test_the_filter(show, tmp_path):
    write(tmp_path, {"a.json": [{"name": n, "size": n} for n in range(9)], "b.json": [{"name": -1}] * 9})
    page = show("compare", "a.json", "b.json")
    rows = page.locator("tr.finding:visible")
    assert rows.count() == 18
    page.locator("section:has(tr.finding) input").fill("SIZE")
    assert rows.count() == 9


def test_a_click_on_a_finding_goes_to_its_token(show):
    page = show("sft", "audit", SFT / "chats-pad-is-eos.jsonl", "--tokenizer", SFT / "tokenizer")
    row = page.locator("tr[data-sample='row-3']").first
    row.click()
    assert page.input_value("#viewer select") == "row-3"
    assert page.get_attribute(".token.current", "data-index") == row.get_attribute("data-token")
    assert page.inner_text(".token.current") == "<|im_end|>"
    assert "label: masked · role: assistant" in page.inner_text(".detail")


def test_a_long_sample_is_paged_and_unknown_evidence_looks_unknown(show, tmp_path):
    ids = list(range(1000, 2000))
    write(tmp_path, {"rows.jsonl": {"input_ids": ids, "labels": [-100, *ids[1:900], 7, *ids[901:]]}})
    page = show("sft", "audit", "rows.jsonl")
    assert page.locator(".who .unknown").all_inner_texts()[:2] == ["? role unknown", "? source unknown"]
    assert "cannot be computed" in page.inner_text(".facts")
    first = page.inner_text("#viewer output")
    page.locator("tr[data-token='900']").first.click()
    assert page.inner_text(".token.current.wrong") == "1900"
    while page.is_enabled("text=Previous"):
        page.click("text=Previous")
    assert page.inner_text("#viewer output") == first


def test_an_audit_comparison(show):
    page = show("sft", "compare", SFT / "healthy.json", SFT / "role-leak.json")
    assert "ROLE_POLICY_VIOLATION" in page.inner_text("section:has(h2:text-is('New findings'))")
    click_a_finding(page)
    assert page.locator(".token.current").count() == 1
    before, after = page.locator(".runs").all()
    assert (before.inner_text().split()[0], after.inner_text().split()[0]) == ("Before", "After")
    index = page.get_attribute(".token.current", "data-index")
    assert "label: masked" in before.locator(f"[data-index='{index}']").get_attribute("title")
    assert "label: target" in after.locator(".current").get_attribute("title")
    assert "no --tokenizer was given" in page.inner_text("section:has(h2:has-text('did not run'))")


def test_an_audit_comparison_that_resolves_findings(show):
    page = show("sft", "compare", SFT / "role-leak.json", SFT / "healthy.json", code=0)
    assert "ROLE_POLICY_VIOLATION" in page.inner_text("section:has(h2:text-is('Resolved findings'))")


def test_hostile_keys_and_values(show, tmp_path):
    write(tmp_path, {"a.json": {text: text for text in HOSTILE}, "b.json": dict.fromkeys(HOSTILE, 1)})
    page = show("compare", "a.json", "b.json")
    assert "<script>document.title='run'<" in page.inner_text("main")
    assert page.inner_text("main").replace("\n", "").replace("\t", "").isprintable()
    click_a_finding(page)


@pytest.mark.parametrize("mode", ["checkpoints", "trajectory"])
def test_hostile_layer_and_episode_names(show, tmp_path, mode):
    for path in example(mode)[:2]:
        document = json.loads(path.read_text())
        for entry in document["checkpoints"] if mode == "checkpoints" else document:
            entry.update({key: MARKUP + entry[key] for key in ("layer", "episode_id") if key in entry})
        write(tmp_path, {path.name: document})
    page = show("compare", "expected.json", "regression.json", example(mode)[2])
    assert MARKUP in page.inner_text("main")
    click_a_finding(page)


def test_hostile_sample_ids_and_token_text(show, tmp_path):
    from tokenizers import Tokenizer

    shutil.copytree(SFT / "tokenizer", tmp_path / "tokenizer")
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer/tokenizer.json"))
    tokenizer.add_tokens(HOSTILE)
    tokenizer.save(str(tmp_path / "tokenizer/tokenizer.json"))
    ids = [tokenizer.token_to_id(text) for text in HOSTILE]
    rows = [{"id": text, "input_ids": ids, "labels": [-100, 0, *ids[2:]]} for text in HOSTILE]
    write(tmp_path, {"rows.jsonl": "\n".join(map(json.dumps, rows))})
    page = show("sft", "audit", "rows.jsonl", "--tokenizer", "tokenizer", "--vocab-size", "9999")
    for row in page.locator("tr[data-token='1']").all():
        row.click()
        assert page.input_value("#viewer select") == row.get_attribute("data-sample")
        assert page.inner_text(".token.current").startswith("</script><script>")
