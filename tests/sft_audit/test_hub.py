"""A tokenizer by its name on the Hub, which here is a server on this machine that never answers."""

import shutil
import socket

import pytest

from json_regress_sft import Failure, audit
from json_regress_sft.templates import loading
from tests.sft_audit.helpers import EXAMPLES

CHATS = EXAMPLES / "chats.jsonl"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Put the example's tokenizer in the cache, under a revision."""

    def keep(revision, commit):
        repository = tmp_path / "models--some--model"
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / revision).write_text(commit)
        return shutil.copytree(EXAMPLES / "tokenizer", repository / "snapshots" / commit)

    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setattr(loading, "HUB_ANSWER_SECONDS", 0.3)
        yield keep


def test_a_silent_hub_gives_way_to_the_cached_revision(cache):
    cache("main", "a" * 40)
    (cache("v1", "b" * 40) / "chat_template.jinja").unlink()
    assert audit(CHATS, tokenizer="some/model").status == "pass"
    assert "no chat template" in audit(CHATS, tokenizer="some/model@v1").summary()


def test_a_silent_hub_and_no_cached_copy(cache):
    cache("main", "a" * 40)
    with pytest.raises(Failure, match=r"some/model@v2: no such folder.* did not answer in 0\.3 seconds"):
        audit(CHATS, tokenizer="some/model@v2")


def test_offline(cache, cli, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    run = cli("sft", "audit", CHATS, "--tokenizer", "some/model", "--format", "json")
    assert run.code == 2
    assert "some/model: no such folder, and the tokenizer could not be fetched" in run.json["error"]
