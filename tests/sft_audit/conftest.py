import pytest

from json_regress_sft import data, plan


@pytest.fixture
def split(monkeypatch):
    """Set the tokens in a batch, and the bytes in a worker's piece."""

    def choose(batch_tokens, piece_bytes=data.PIECE_BYTES):
        monkeypatch.setattr(plan, "BATCH_TOKENS", batch_tokens)
        monkeypatch.setattr(data, "PIECE_BYTES", piece_bytes)

    return choose


@pytest.fixture(autouse=True)
def remember_grammars(monkeypatch, _grammars={}):  # noqa: B006
    """Render each template once: it takes a process, and many tests share a template."""
    from json_regress_sft.templates import probes

    real = probes.render

    def render(templates, named_tokens):
        key = tuple(templates.items()), tuple(named_tokens.items())
        if key not in _grammars:
            _grammars[key] = real(templates, named_tokens)
        return _grammars[key]

    monkeypatch.setattr(probes, "render", render)
