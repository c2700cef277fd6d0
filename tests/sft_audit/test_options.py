"""The options, as the command line, Python and the manual offer them."""

import doctest
import re

import numpy as np
import pytest

from json_regress_sft import Failure, api, audit, compare
from json_regress_sft.checks import CODES
from json_regress_sft.options import declared
from tests.conftest import ROOT
from tests.sft_audit.helpers import X, sample

ROWS = [sample()]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("unpacked", "no"),
        ("mask_segments", 2),
        ("duplicates", "false"),
        ("roles", 3),
        ("roles", ["assistant", None]),
        ("roles", b"all"),
        ("accept", [1]),
        ("accept", {"NO_SUPERVISION": False}),
        ("contract", 1),
        ("chat_template", 1),
        ("vocab_size", "50"),
        ("vocab_size", True),
        ("vocab_size", 0),
        ("vocab_size", 1 << 63),
        ("max_findings", 1.5),
        ("max_findings", -1),
        ("limits", "small"),
        ("limits", []),
        ("jobs", "2"),
        ("dask", 8786),
    ],
)
def test_a_mistyped_option_is_named(name, value):
    for call in (lambda **options: audit(ROWS, **options), lambda **options: compare(ROWS, ROWS, **options)):
        with pytest.raises(Failure, match=f"^{name} .* cannot be {re.escape(repr(value))}") as raised:
            call(**{name: value})
        assert raised.value.code == "usage_error"


def test_other_mistakes():
    with pytest.raises(Failure, match="unpaked is not an option; did you mean unpacked"):
        audit(ROWS, unpaked=True)
    with pytest.raises(Failure, match="the evaluation set: "):
        audit(ROWS, overlap=True)
    with pytest.raises(Failure, match="not a name, a folder"):
        audit(ROWS, tokenizer=False)


def test_values_as_programs_have_them():
    rows = [{"input_ids": [7, 8], "labels": [X, X]}]
    plain = audit(rows, roles=["all"], unpacked=True, vocab_size=9, accept=["NO_SUPERVISION"])
    options = {"roles": "all", "unpacked": np.True_, "vocab_size": np.int64(9), "duplicates": None}
    for accept in ("NO_SUPERVISION", {"NO_SUPERVISION"}, iter(["NO_SUPERVISION"])):
        assert audit(rows, accept=accept, **options).to_json() == plain.to_json()
    assert plain


def test_the_help_and_the_manual_have_every_option(cli):
    manual, help = (ROOT / "docs/sft-audit.md").read_text("utf-8"), cli("sft", "audit", "--help").out
    for option in declared().values():
        assert f"`{option.flag}" in manual
        assert option.flag in help


def test_the_manual_has_every_code():
    manual = (ROOT / "docs/sft-findings.md").read_text("utf-8")
    assert set(re.findall(r"`([A-Z]+(?:_[A-Z]+)+)`", manual)) == CODES.keys()


def test_the_examples_in_the_docstrings():
    failed, attempted = doctest.testmod(api)
    assert attempted and not failed
