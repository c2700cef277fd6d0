import json
import os

import hypothesis
import pytest

import json_regress


def full_rules(rules):
    return {"schema_version": 1, "mode": "json", **rules}


def quick(examples):
    """Settings for a property test. Set JSON_REGRESS_FUZZ to a multiplier for a longer hunt."""
    return hypothesis.settings(max_examples=examples * int(os.environ.get("JSON_REGRESS_FUZZ", "1")))


@pytest.fixture
def run(tmp_path):
    """Compare two texts as files, and return the report as a dict."""

    def compare(expected, actual, suffixes=(".json", ".json"), **rules):
        paths = [tmp_path / f"expected{suffixes[0]}", tmp_path / f"actual{suffixes[1]}"]
        for path, text in zip(paths, (expected, actual), strict=True):
            text = text if isinstance(text, str | bytes) else json.dumps(text)
            path.write_bytes(text.encode() if isinstance(text, str) else text)
        return json_regress.compare_files(*paths, full_rules(rules)).to_dict()

    return compare


def found(report):
    return [(finding["location"].get("path"), finding["code"]) for finding in report["findings"]]


def message(report):
    assert report["status"] == "error"
    return report["first_difference"]["details"]["message"]
