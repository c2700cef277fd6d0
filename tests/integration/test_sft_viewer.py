"""The audit's token viewer in Chromium, as a person uses it: in the offline page, and behind `sft serve`."""

import contextlib
import gzip
import http.client
import json
import os
import signal
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
import tokenizers
from playwright.sync_api import expect

from json_regress_sft import audit
from tests.integration.test_browser import MARKUP, SFT, browser, show  # noqa: F401

CHINESE, ARABIC = "今天的天气很好，我们去公园散步吧。", "مرحبا بكم في المدرسة اليوم"  # noqa: RUF001
EMOJI = "Well done 👩‍👩‍👧‍👦 ❤️ 🇯🇵 👍🏽!"
TEXTS = [CHINESE, ARABIC, EMOJI, "می‌خواهم नमस्ते"]
NO_EVIDENCE = ("--roles", "all", "--unpacked")
X = -100


def save(path, rows):
    text = "".join(json.dumps(row) + "\n" for row in rows).encode()
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    return path


def healthy(length):
    ids = list(range(1000, 1000 + length))
    return {"input_ids": ids, "labels": [X, *ids[1:]]}


def with_wrong_labels(length, *indices):
    row = healthy(length)
    for index in indices:
        row["labels"][index] = 7
    return row


def many_faults():
    """One code fills any list. Another comes once, on six tokens, at the end of the last row."""
    late = healthy(9000) | {"attention_mask": [1] * 8994 + [0] * 6}
    return [*(with_wrong_labels(2000, 3, 700, 701, 1500) for _ in range(400)), late]


@pytest.fixture
def conversations(tmp_path):
    """Raw chats, with a tokenizer whose tokens are bytes and pieces that straddle characters."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    template = (SFT / "tokenizer/chat_template.jinja").read_text()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=330,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<|im_start|>", "<|im_end|>", "<pad>"],
    )
    tokenizer.train_from_iterator([*TEXTS, *["user assistant"] * 3], trainer)
    (tmp_path / "bytes").mkdir()
    tokenizer.save(str(tmp_path / "bytes/tokenizer.json"))
    settings = {"chat_template": template, "eos_token": "<|im_end|>", "pad_token": "<pad>"}
    (tmp_path / "bytes/tokenizer_config.json").write_text(json.dumps(settings))
    contents = [*TEXTS, "a\u202eb\u200bc\x1b", MARKUP]
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]
    return save(tmp_path / "chats.jsonl", [{"messages": messages}]), "--tokenizer", tmp_path / "bytes"


@contextlib.contextmanager
def serving(folder, *arguments, code=0, stop=signal.SIGTERM):
    """The address that `sft serve` prints. It must stop on an interrupt, and leave no file behind."""
    (temporary := folder / "temporary").mkdir()
    command = [sys.executable, "-m", "json_regress", "sft", "serve", *map(str, arguments)]
    environment = os.environ | {"TMPDIR": str(temporary)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=environment, **pipes) as server:
        try:
            yield next(line.split()[1] for line in server.stdout if line.startswith("Open "))
        finally:
            server.send_signal(stop)
            errors = server.stderr.read()
    assert (server.returncode, errors, list(temporary.iterdir())) == (code, "", [])


@pytest.fixture(scope="module")
def start_url(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("start")) as url:
        yield url


@pytest.fixture
def page(browser):  # noqa: F811
    """A page on which no script fails, and no request has a Referer or goes to another host."""
    page = browser.new_page()
    trouble, requests = [], []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: "status of 400" in message.text or trouble.append(message.text))
    page.on("request", lambda request: requests.append(request))
    yield page
    assert {urlsplit(request.url).hostname for request in requests} == {"127.0.0.1"}
    assert not any(request.headers.get("referer") for request in requests)
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.close()
    assert trouble == []


def click_every_finding(page):
    rows = page.locator("section:has(h2:text-is('Findings')) tr.finding")
    assert rows.count() == page.locator("section:has(h2:text-is('Findings')) tr:has(td)").count() > 0
    # One script clicks them all, since Playwright takes a tenth of a second for each.
    missed = rows.evaluate_all(
        """async (rows) => {
          const missed = [];
          for (const row of rows) {
            document.querySelector(".current")?.classList.remove("current");
            row.click();
            for (let tries = 0; tries < 1000 && !document.querySelector(".current"); tries++) {
              await new Promise((resume) => setTimeout(resume, 5));
            }
            const [sample, tokens] = [...row.cells].map((cell) => cell.textContent);
            const chip = document.querySelector(".current");
            const isThere = tokens === "the whole sample"
              || (chip?.dataset.index === tokens.split(" ")[0] && chip.matches(".flagged"));
            if (!chip || !isThere || document.querySelector("#viewer select").value !== sample) {
              missed.push(row.textContent);
            }
          }
          return missed;
        }"""
    )
    assert missed == []


def check_many_faults(page):
    findings = page.locator("section:has(h2:text-is('Findings'))")
    assert "LABEL_TOKEN_MISMATCH, 1,600 findings in 400 of 401 samples" in findings.inner_text()
    assert "This list leaves out 1,3" in findings.inner_text()
    findings.locator("tr", has_text="8994 to 8999").first.click()
    expect(page.locator(".token.current")).to_have_text("9994")
    assert page.locator(".token.flagged[data-index]").count() == 6
    click_every_finding(page)


def check_drawn_text(page):
    turns = page.locator(".run:has(.who b:text-matches('user|assistant'))")
    expect(turns).to_have_count(6)
    for turn, text in zip(turns.all(), [*TEXTS, r"a\u202eb\u200bc\u001b"], strict=False):
        assert turn.locator(".text").text_content().split("\n")[1] == f"{text}<|im_end|>"
        turn.get_by_text("Plain text").click()
        assert f"\n{text}<|im_end|>" in turn.locator(".plain").inner_text()
    assert page.locator(".token:text-is('👩‍👩‍👧‍👦')").count() == 1
    lefts = (
        turns.nth(1)
        .locator(".token")
        .evaluate_all(
            r"""(chips) => chips.filter((chip) => /\p{Script=Arabic}/u.test(chip.textContent))
          .map((chip) => chip.getBoundingClientRect().left)"""
        )
    )
    assert len(lefts) > 3
    assert lefts == sorted(lefts, reverse=True)


def test_every_listed_finding_leads_to_its_token(show, tmp_path):  # noqa: F811
    page = show("sft", "audit", save(tmp_path / "rows.jsonl", many_faults()), *NO_EVIDENCE)
    check_many_faults(page)
    assert "of 401 samples, and only parts of" in page.inner_text("section:has(#viewer)")
    page.locator("tr[data-sample='row-40']").first.click()
    assert "not in this page" in page.inner_text(".gap")


def test_text_is_drawn_as_it_was_written(show, conversations):  # noqa: F811
    check_drawn_text(show("sft", "audit", *conversations, code=0))


def test_an_accepted_warning_cuts_no_row_and_is_not_advised_again(show, tmp_path):  # noqa: F811
    save(tmp_path / "rows.jsonl", [healthy(4096)] * 300)
    page = show(
        "sft", "audit", "rows.jsonl", "--roles", "all", "--accept", "SOURCE_PROVENANCE_MISSING", code=0
    )
    assert "only parts" not in page.inner_text("main")
    assert "--unpacked" not in page.inner_text("section:has(h2:text-is('Causes'))")
    seen = 0
    while page.input_value("#viewer select") == "row-1":
        seen += page.locator(".text .token").count()
        page.get_by_role("button", name="Next", exact=True).click()
    assert seen == 4096


def test_tokens_are_read_by_keyboard(show, tmp_path):  # noqa: F811
    page = show(
        "sft", "audit", save(tmp_path / "rows.jsonl", [with_wrong_labels(900, 5, 6, 800)]), *NO_EVIDENCE
    )
    page.focus("text=Next finding")
    for key in ("Enter", "Tab", "ArrowRight"):
        page.keyboard.press(key)
    assert page.inner_text(".detail").startswith("token 6 · id 1006 · label: wrong")
    page.click("text=Next finding")
    expect(page.locator(".token.current")).to_have_text("1800")


def test_a_served_dataset(page, tmp_path):
    path = save(tmp_path / "rows.jsonl.gz", many_faults())
    with serving(tmp_path, path.name, *NO_EVIDENCE, code=1) as url:
        page.goto(url)
        check_many_faults(page)

        def open_by_id(name):
            page.fill("[name=id]", name)
            page.keyboard.press("Enter")

        open_by_id("row-402")
        expect(page.locator("#message")).to_have_text("no sample has the id 'row-402'; the first is 'row-1'")
        open_by_id("row-399")
        expect(page.locator("#viewer select")).to_have_value("row-399")
        for token in ("1700", "2500"):
            page.click("text=Next finding")
            expect(page.locator(".token.current")).to_have_text(token)

        page.select_option("[name=code]", "PADDING_SUPERVISED")
        expect(page.locator("#samples output")).to_have_text("1 to 1 of 1")
        page.click(".entries button")
        expect(page.locator(".token.current")).to_have_text("9994")
        for _ in range(5):
            page.click("text=Previous")
        expect(page.locator("#viewer output")).to_have_text("tokens 5400 to 5999 of 9,000")
        page.click("text=Next finding")
        expect(page.locator(".token.current")).to_have_text("9994")
        page.select_option("[name=code]", "LABEL_TOKEN_MISMATCH")
        expect(page.locator("#samples output")).to_have_text("1 to 50 of 400")
        page.click("text=Later")
        expect(page.locator(".entries b").first).to_have_text("row-51")

        with page.expect_download() as download:
            page.click("text=Download the report")
        assert download.value.path().read_text() == audit(path, roles="all", unpacked=True).to_json()
        assert request(url + "upload?name=a.jsonl", "POST", b"{}")[0] == 404


@pytest.fixture
def hang_up():
    """SIGHUP, which a server that is started from here will hear even if the tests run under `nohup`."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield signal.SIGHUP
    signal.signal(signal.SIGHUP, before)


def test_served_raw_conversations(page, conversations, tmp_path, hang_up):
    with serving(tmp_path, *conversations, stop=hang_up) as url:
        page.goto(url)
        check_drawn_text(page)


def test_every_example_is_one_click_away(page, start_url):
    page.goto(start_url)
    for name in page.locator("[data-example]").all_inner_texts():
        page.click(f"[data-example='{name}']")
        expect(page.locator("h1")).to_have_text(f"Audit of {name}", timeout=30_000)
        status = page.inner_text(".status").split()[1].lower()
        listed = next(line for line in (SFT / "README.md").read_text().splitlines() if f"`{name}`" in line)
        assert f"| `{status}`" in listed
        expect(page.locator(".text .token").first).to_be_visible()
        if status != "pass":
            click_every_finding(page)
        if name == "raw-pairs.jsonl":
            page.fill("[name=id]", "row-2")
            page.click("text=Open")
            expect(page.locator("#viewer select")).to_have_value("row-2/chosen")
        page.click("text=Audit another file")


def test_uploads(page, start_url):
    def pick(name, data):
        page.set_input_files("[type=file]", {"name": name, "mimeType": "text/plain", "buffer": data})

    row = json.dumps(healthy(5)).encode() + b"\n"
    page.goto(start_url)
    for name, data, said in [
        ("cut.jsonl", row + row[:-9], "cut.jsonl: line 2"),
        ("huge.jsonl", row * 100_000, "huge.jsonl is too large. An upload may have 200 samples"),
        ("many.jsonl", row * 201, "many.jsonl is too large"),
        ("binary.json", bytes(range(256)), "binary.json: "),
        ("<b>.csv", b"a,b", "<b>.csv: an upload must be a .json or .jsonl file"),
        ("raw.jsonl", (SFT / "raw-chats.jsonl").read_bytes(), "pass --tokenizer"),
    ]:
        pick(name, data)
        expect(page.locator("#message")).to_contain_text(said)

    samples = json.loads((SFT / "role-leak.json").read_text())["samples"]
    rows = "".join(json.dumps(sample) + "\n" for sample in samples)
    pick("leak.jsonl", rows.encode())
    expect(page.locator(".status")).to_contain_text("FAIL")
    page.select_option("[name=role]", "trains user")
    expect(page.locator("#samples output")).to_have_text("1 to 1 of 1")
    assert "ROLE_POLICY_VIOLATION" in page.inner_text(".entries")
    page.select_option("[name=role]", "has user")
    expect(page.locator("#samples output")).to_have_text("1 to 2 of 2")
    with page.expect_download() as download:
        page.click("text=Download the report")
    assert download.value.path().read_text() == audit(samples).to_json().replace('"rows"', '"jsonl"')

    page.click("text=Audit another file")
    page.check("[value=user]")
    dropped = page.evaluate_handle(
        """(text) => {
          const data = new DataTransfer();
          data.items.add(new File([text], "a.jsonl"));
          return data;
        }""",
        rows,
    )
    page.dispatch_event(".drop", "drop", {"dataTransfer": dropped})
    expect(page.locator(".status")).to_contain_text("PASS")
    page.click("text=Audit another file")
    pick("document.json", (SFT / "role-leak.json").read_bytes())
    expect(page.locator(".status")).to_contain_text("FAIL")


def request(url, method="GET", body=None, **headers):
    parts = urlsplit(url)
    with contextlib.closing(http.client.HTTPConnection(parts.netloc)) as connection:
        connection.request(method, f"{parts.path}?{parts.query}", body, headers)
        answer = connection.getresponse()
        return answer.status, answer.read().decode(), answer.headers


def test_the_server_answers_only_its_own_page(start_url):
    parts = urlsplit(start_url)
    root = f"http://{parts.netloc}"
    status, _, headers = request(start_url, Origin=root)
    assert (parts.hostname, status, headers["Referrer-Policy"]) == ("127.0.0.1", 200, "no-referrer")
    for url, headers in [
        (root + "/", {}),
        (root + "/audits/1/report.json", {}),
        (start_url[:-2] + "/", {}),
        (root + "/%C3%A9/", {}),
        (start_url, {"Host": f"other.example:{parts.port}"}),
        (start_url, {"Origin": "http://other.example"}),
        (start_url, {"Origin": "http://127.0.0.1:1"}),
        (start_url, {"Origin": "null"}),
    ]:
        status, text, _ = request(url, **headers)
        assert status == 403
        assert parts.path.strip("/") not in text
    for path in ("ask.js", "examples/chats.jsonl", "audits/1/../../pages.py"):
        assert request(start_url + path)[0] == 404
    for path, said in [("example?name=../pages.py", "there is no example"), ("upload", "malformed")]:
        status, text, _ = request(start_url + path, "POST")
        assert (status, said in text) == (400, True)
    assert "only the last 8 are kept" in request(start_url + "audits/999/sample")[1]


def test_a_port_that_is_taken(cli, start_url):
    done = cli("sft", "serve", "--port", urlsplit(start_url).port)
    assert (done.code, "Pass another --port" in done.out) == (2, True)
