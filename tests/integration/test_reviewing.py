"""What a reviewer does with a failing page, in Chromium: with the keyboard, by touch, and on a phone."""

import pytest

from tests import reviewing
from tests.integration.test_browser import browser, show  # noqa: F401

# The fixtures are imported, and so each argument that names one looks like a redefinition.
# ruff: noqa: F811

FOCUS = "[...document.querySelectorAll('*')].indexOf(document.activeElement)"
OFF_SCREEN = """[...document.querySelectorAll('td, dd, pre, .readout')].filter(
    (part) => part.getBoundingClientRect().right > innerWidth || part.scrollWidth > part.clientWidth + 1
).map((part) => part.textContent)"""


def chart(page, title):
    return page.locator(f"section:has(> h2:text-is('{title}')):visible")


@pytest.mark.parametrize("job", reviewing.JOBS)
def test_a_person_tabs_through_clicks_every_finding_and_reads_it_on_a_phone(show, tmp_path, job):
    page = show("compare", *job(tmp_path), code=2 if job is reviewing.directories else 1)
    stops = []
    while not page.evaluate("document.activeElement.matches('main > :last-child pre')"):
        page.keyboard.press("Tab")
        stops.append(page.evaluate(FOCUS))
        assert stops == sorted(set(stops)) and len(stops) < 30

    rows = page.locator("tr.finding:visible")
    for row in rows.element_handles():
        x, y = row.evaluate(
            "row => { row.scrollIntoView({block: 'center'}); const box = row.getBoundingClientRect();"
            " return [box.x + 5, box.y + box.height / 2] }"
        )
        page.mouse.click(x, y)
    assert page.locator("tr.finding.open").count() == rows.count() > 0

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate(OFF_SCREEN) == []


def test_the_arrow_keys_reach_a_finding_and_its_value_can_be_copied(show, tmp_path):
    page = show("compare", *reviewing.crowded(tmp_path))
    search = chart(page, "Findings").locator("input")
    search.fill("/users")
    assert "20 of 115 listed" in page.locator("tr.group:visible").inner_text()
    assert "--rule max_findings=616 lists them all" in chart(page, "Findings").inner_text()
    while not page.evaluate("document.activeElement.matches('tr')"):
        page.keyboard.press("Tab")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    assert page.inner_text("tr.open td") == "/users/1/name"

    page.locator("tr.open td").nth(2).select_text()
    assert page.evaluate("document.activeElement.matches('tr')")
    page.keyboard.press("Control+C")
    search.fill("")
    page.keyboard.press("Control+V")
    assert search.input_value().strip() == '"user 1 new"'


def test_the_changed_words_of_long_texts_are_marked(show, tmp_path):
    page = show("compare", *reviewing.texts(tmp_path))
    prose = page.locator("tr.finding", has_text='/0/prose (id="q7"')
    assert (prose.locator("del").all_inner_texts(), prose.locator("ins").all_inner_texts()) == (
        ["word1200"],
        ["changed"],
    )
    removed = page.locator("tr.diff .removed").all_inner_texts()
    assert removed == ["- c d", "- line 400 of the script", "- line 410 of the script"]


def test_a_chart_of_any_episode_is_read_without_a_mouse(show, tmp_path):
    page = show("compare", *reviewing.episodes(tmp_path))
    page.focus("select.picker")
    for _ in range(11):
        page.keyboard.press("ArrowDown")
    page.keyboard.press("Tab")
    for _ in range(20):
        page.keyboard.press("ArrowRight")
    errors, rewards = (chart(page, f"{name} by step: run-11") for name in ("Error", "Reward"))
    assert errors.locator(".readout").inner_text() == "step 150 · action: NaN · reward: 0.0002"
    assert errors.locator(".area text.broken").count() == 1
    page.keyboard.press("Tab")
    assert rewards.locator(".readout").inner_text() == "step 130 · expected: 1 · actual: 1.0002"
    labels = rewards.locator("text[text-anchor=end][dy]").all_text_contents()
    assert len(set(labels)) == len(labels) > 2


def test_a_chart_is_read_by_touch(browser, cli, tmp_path):
    cli("compare", *reviewing.episodes(tmp_path), "--html", "page.html")
    page = browser.new_page(has_touch=True, viewport={"width": 360, "height": 700})
    page.goto((tmp_path / "page.html").as_uri())
    rewards = chart(page, "Reward by step: run-0")
    rewards.scroll_into_view_if_needed()
    box = rewards.locator(".frame").bounding_box()
    page.touchscreen.tap(box["x"] + box["width"] * 180 / 199, box["y"] + 50)
    assert rewards.locator(".readout").inner_text() == "step 180 · expected: 1 · actual: 1.0002"
    page.close()


def test_any_step_of_a_recording_and_any_cell_of_a_map_can_be_read(show, tmp_path):
    page = show("compare", *reviewing.checkpoints(tmp_path))
    page.select_option("select.picker", label="step 28 to step 29")
    layers, heat = chart(page, "Error by layer"), chart(page, "Where the runs differ")
    layers.locator(".plot").press("End")
    assert "h.11 · step 28: infinite · step 29: infinite" in layers.locator(".readout").inner_text()
    for key in ["End", *["ArrowDown"] * 5]:
        heat.locator(".plot").press(key)
    assert heat.locator(".readout").inner_text() == "step 29 · layer h.5: 1"
