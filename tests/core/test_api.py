import json
import pickle
from decimal import Decimal

import numpy as np
import pytest

import json_regress
from json_regress import RegressionError, assert_matches, compare, compare_files
from tests.core.support import rules


def test_the_api_gives_the_commands_exact_text(cli, pair):
    report = compare_files(pair / "a.json", str(pair / "b.json"))
    assert report.to_json() == cli("compare", "a.json", "b.json", "--format", "json").out
    assert report.to_json() == compare({"x": 1, "y": "k"}, {"y": "k", "x": 2}).to_json()
    assert (report.status, report.exit_code, report.to_dict()) == (
        "mismatch",
        1,
        json.loads(report.to_json()),
    )


def test_only_a_match_is_true():
    assert compare([1], [1.0])
    assert not compare([1], [2])
    assert not compare([object()], [object()])


def test_values_pick_their_mode_and_keywords_set_rules():
    ones = np.ones(3)
    assert compare(ones, ones + 1e-6).status == "mismatch"
    report = compare(ones, ones + 1e-6, absolute=1e-5)
    assert (report.status, report.to_dict()["rules"]) == ("match", rules("tensor", absolute=1e-5))


def test_a_path_stands_for_its_file_but_a_string_is_a_value(pair):
    assert compare(pair / "a.json", {"x": 1, "y": "k"})
    assert not compare(str(pair / "a.json"), str(pair / "same.json"))


def test_assert_matches_carries_the_summary_and_the_report():
    assert assert_matches({"t": 1}, {"t": 2}, rules(ignore_paths=["/t"])).status == "match"
    with pytest.raises(AssertionError, match=r"^MISMATCH  json") as caught:
        assert_matches({"t": 1}, {"t": 2})
    error = pickle.loads(pickle.dumps(caught.value))
    assert "/t" in error.summary
    assert error.report.to_dict()["findings_total"] == 1


def test_assert_matches_fails_on_an_error_too():
    with pytest.raises(RegressionError, match=r"^ERROR.*invalid_rules"):
        assert_matches(1, 1, rules(nonsense=True))


def test_the_callers_rules_are_not_changed():
    given = rules()
    assert compare(1, 1, given, max_findings=3)
    assert given == rules()


def test_an_unknown_name_is_an_attribute_error():
    assert not hasattr(json_regress, "nonsense")


@pytest.mark.parametrize(("bound", "listed", "truncated"), [(1, 1, True), (2, 2, False), (3, 2, False)])
def test_findings_are_truncated_only_past_the_bound(bound, listed, truncated):
    report = compare([1, 2], [3, 4], max_findings=bound).to_dict()
    assert (len(report["findings"]), report["findings_truncated"]) == (listed, truncated)


def test_long_decimals_stay_exact_on_request():
    long = Decimal("0.1234567890123456789012")
    report = compare(long, 0.5)
    for shown, wanted in ((report.to_exact_dict(), long), (report.to_dict(), float(long))):
        values = [side["value"] for side in shown["first_difference"]["details"].values()]
        assert [(type(value), value) for value in values] == [(float, 0.5), (type(wanted), wanted)]


def test_a_report_is_a_read_only_mapping_with_a_summary():
    report = compare({"n": 1}, {"n": 2})
    assert dict(report) == report.to_dict()
    assert report.summary().startswith("MISMATCH  json  1 difference\n")
    assert repr(report) == report.summary().rstrip()
    assert pickle.loads(pickle.dumps(report)).summary() == report.summary()
    with pytest.raises(TypeError):
        report["status"] = "match"


def test_jobs_is_an_option_and_not_a_rule(pair):
    assert assert_matches([1], [1], jobs=1)["rules"] == {"schema_version": 1, "mode": "json"}
    assert compare_files(pair / "a.json", pair / "b.json", jobs=2).status == "mismatch"
    assert compare([1], [1], jobs=0)["first_difference"]["code"] == "usage_error"
