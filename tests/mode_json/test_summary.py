import json

import pytest

from json_regress import compare


@pytest.fixture
def summary(cli, tmp_path):
    def summarise(expected, actual, *options, suffix=".json"):
        for name, value in (("e", expected), ("a", actual)):
            text = json.dumps(value) if suffix == ".json" else "\n".join(map(json.dumps, value))
            (tmp_path / (name + suffix)).write_text(text)
        return cli("compare", "e" + suffix, "a" + suffix, *options).out

    return summarise


def advised(text):
    """The rule that a summary suggests, as an option."""
    advice = (line for line in text.splitlines() if line.startswith(("    if ", "    to ")))
    (rule,) = (line[line.index(': "') + 2 :] for line in advice)
    ((field, entries),) = json.loads("{" + rule + "}").items()
    return "--rule", f"{field}={json.dumps(entries)}"


RECORDS = [{"id": n, "name": f"n{n}", "a score": n + 0.5} for n in range(300)]


@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
@pytest.mark.parametrize(
    ("actual", "field", "afterwards"),
    [
        ([{"id": -1}, *RECORDS], "arrays", "MISMATCH  json  1 difference"),
        (RECORDS[::-1], "arrays", "MATCH"),
        ([each | {"a score": each["a score"] + 1e-6} for each in RECORDS], "tolerances", "MATCH"),
        ([each | {"name": "other"} for each in RECORDS], "matchers", "MATCH"),
        ([each | {"new": 1} for each in RECORDS], "allow_extra", "MATCH"),
        ([each | {"name": None} for each in RECORDS], "ignore_paths", "MATCH"),
    ],
)
def test_the_suggested_rule_expresses_the_intent(summary, actual, field, afterwards, suffix):
    option = advised(summary(RECORDS, actual, suffix=suffix))
    assert option[1].startswith(field)
    assert summary(RECORDS, actual, *option, suffix=suffix).startswith(afterwards)


def test_groups_count_past_the_bound(run):
    report = run(RECORDS, [each | {"id": each["id"] * 2} for each in RECORDS], max_findings=1)
    assert report["statistics"]["patterns"] == [
        {
            "pattern": "$[*].id",
            "code": "value_mismatch",
            "count": 299,
            "type": "number",
            "max_absolute_error": 299,
            "max_relative_error": 0.5,
        }
    ]


def test_what_where_and_by_how_much(summary):
    old = {"price": 9.99, "text": "x" * 200 + "old end", "name": "é", "gap": "a b", "gone": [1]}
    new = {"price": 10.49, "text": "x" * 200 + "new end", "name": "e\u0301", "gap": "a\u00a0b"}
    assert summary(old, new).splitlines()[:6] == [
        "MISMATCH  json  5 differences",
        '  /gap  expected "a b"  actual "a\\u00a0b"  at character 2: U+0020 against U+00A0',
        "  /gone  missing [1]",
        '  /name  expected "é"  actual "e\u0301"  at character 1: U+00E9 against U+0065 U+0301',
        "  /price  expected 9.99  actual 10.49  error 0.5",
        '  /text  expected ..."xxxxxxxxxxxxxxxold end"  actual ..."xxxxxxxxxxxxxxxnew end"'
        "  from character 201",
    ]


def test_the_limit_that_was_broken_is_shown_if_it_is_certain(summary):
    rules = [
        {"path": "$.a[*]", "absolute": 0.1},
        {"path": "/a/0", "absolute": 0.2},
        {"path": "/b", "relative": 0.3},
    ]
    text = summary({"a": [1, 1], "b": 1}, {"a": [2, 2], "b": 2}, "--rule", f"tolerances={json.dumps(rules)}")
    assert [line.partition("error 1, ")[2] for line in text.splitlines()[1:4]] == [
        "outside the tolerance",
        "outside the tolerance",
        "outside relative 0.3",
    ]


def test_the_page_shows_both_values_as_text(summary, tmp_path):
    summary({"a": {"<b>": "was here"}}, {"a": {"<b>": "</script>is here"}}, "--html", "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "was here" in page and "&lt;/script&gt;is here" in page and "/a/&lt;b&gt;" in page


@pytest.mark.parametrize("order", ["acb", "cba", "bac", "bca"])
def test_a_key_is_advised_though_a_noisy_record_stayed_in_its_place(summary, order):
    scores = {"a": 0.9, "b": 0.5, "c": 0.1}
    expected = [{"id": name, "score": score} for name, score in scores.items()]
    actual = [{"id": name, "score": scores[name] + 1e-8} for name in order]

    assert advised(summary(expected, actual))[1] == 'arrays=[{"path": "$", "match": "key", "keys": ["id"]}]'


def test_numbers_that_are_far_apart_get_no_advice_that_would_pass_any_number():
    expected, actual = ({"scores": [n + shift for n in (0.5, 1.5, 2.5)]} for shift in (0, 40))
    with_tolerance = compare(expected, actual, absolute=1e-6).summary()
    assert "too far apart for noise" in with_tolerance and "matchers" not in with_tolerance
    assert '"type": "number", "minimum": "LEAST", "maximum": "MOST"' in compare(expected, actual).summary()
