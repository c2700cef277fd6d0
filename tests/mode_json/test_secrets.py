"""What the rules ignore is in no report, bundle or baseline, and taking it out changes no report."""

import json

import msgspec
import pytest
from hypothesis import given

from json_regress.plugin import Failure, Source
from json_regress_json.plugin import json_regress_redact
from json_regress_json.rules import JsonRules
from tests.mode_json import strategies
from tests.mode_json.conftest import found, full_rules, quick

BY_ID = [{"path": "", "match": "key", "keys": ["id"]}]
UNORDERED = [{"path": "", "match": "unordered"}]
ALIGNED = [{"path": "", "match": "aligned"}]
TOKEN = {"ignore_paths": ["/user/token"]}
USER = {"user": {"token": "SECRET-1"}}
MATCHED = {"matchers": [{"path": "$..token", "type": "string"}]}
RECORDS = [{"id": 1, "pin": "SECRET-1"}, {"id": 2, "pin": "public"}, {"id": 3}]
MOVED = [{"id": 4}, {"id": 2, "pin": "public"}, {"id": 3}, {"id": 1, "pin": "SECRET-2"}]

CASES = {
    "becomes a list": (USER, {"user": [{"token": "SECRET-2"}]}, TOKEN),
    "was a list": ({"user": [{"token": "SECRET-2"}]}, USER, TOKEN),
    "parent renamed": (USER, {"account": {"token": "SECRET-2"}}, TOKEN),
    "moves up": (USER, {"user": {}, "token": "SECRET-2"}, TOKEN),
    "in a preview": (USER, {"user": [{"token": "SECRET-2"}] * 500}, TOKEN),
    "an element": ({"a": {"pins": [1, "SECRET"]}}, {"pins": [1, "SECRET"]}, {"ignore_paths": ["/a/pins/1"]}),
    "all members": ({"a": {"env": {}}}, {"env": {"k": "SECRET"}}, {"ignore_paths": ["$.a.env.*"]}),
    "an allowed extra": (USER | {"n": 1}, {"user": {}, "b": USER, "n": 2}, TOKEN | {"allow_extra": [""]}),
    "under a matcher": (
        USER | {"b": {}, "n": 1},
        {"user": {}, "b": USER, "n": 2},
        TOKEN | {"matchers": [{"path": "/b", "type": "object"}]},
    ),
    "by key": (RECORDS, MOVED, {"arrays": BY_ID, "ignore_paths": ["/0/pin"]}),
    "by key, whole": (RECORDS, MOVED, {"arrays": BY_ID, "ignore_paths": ["/0"]}),
    "unordered": (RECORDS, MOVED, {"arrays": UNORDERED, "ignore_paths": ["/0/pin"]}),
    "unordered, whole": (RECORDS, MOVED, {"arrays": UNORDERED, "ignore_paths": ["/0"]}),
    "aligned": (RECORDS, [{"id": 0}, *RECORDS], {"arrays": ALIGNED, "ignore_paths": ["/0/pin"]}),
    "only reordered": (
        {"a": RECORDS, "n": 1},
        {"a": RECORDS[::-1], "n": 2},
        {"arrays": [{"path": "/a", "match": "unordered"}], "ignore_paths": ["/a/0"]},
    ),
    "an ignored key": (
        [{"id": "SECRET-1", "n": 1}, {"id": "SECRET-2", "n": 2}],
        [{"id": "SECRET-2", "n": 3}, {"id": "SECRET-1", "n": 1}],
        {"arrays": BY_ID, "ignore_paths": ["$..id"]},
    ),
}


@pytest.fixture
def redacted(tmp_path):
    """Redact one text as a baseline is, or two as the files of a bundle are."""

    def redact(*texts, suffix=".json", **rules):
        rules = msgspec.convert(full_rules(rules), JsonRules, dec_hook=lambda kind, limit: kind(str(limit)))
        sources = []
        for side, text in zip(("expected", "actual"), texts, strict=False):
            path = tmp_path / f"{side}-whole{suffix}"
            path.write_bytes((text if isinstance(text, str) else json.dumps(text)).encode())
            sources.append(Source.from_path(side, path))
        others = sources[::-1] if len(sources) == 2 else [None]
        stored = [json_regress_redact(*both, None, rules) for both in zip(sources, others, strict=True)]
        return [
            (b"".join(each.chunks) if each else source.read_bytes()).decode()
            for each, source in zip(stored, sources, strict=True)
        ]

    return redact


@pytest.mark.parametrize("case", CASES)
def test_a_secret_is_in_neither_the_report_nor_the_files_and_they_give_the_same_report(run, redacted, case):
    expected, actual, rules = CASES[case]
    report = run(expected, actual, **rules)
    texts = redacted(expected, actual, **rules)
    assert report["status"] == "mismatch"
    assert "SECRET" not in str([report, texts])
    assert run(*texts, **rules) == report


@pytest.mark.parametrize("actual", [{"new": {"token": "SECRET"}}, {"token": "SECRET"}, [{"token": "SECRET"}]])
def test_a_matched_member_is_hidden_in_a_new_parent(run, actual):
    for sides in ({}, actual), (actual, {}):
        report = run(*sides, **MATCHED)
        assert report["status"] == "mismatch" and "SECRET" not in str(report)


def test_a_namesake_that_both_sides_have_is_compared_and_shown(run, redacted):
    sides = USER | {"word": {"token": "a"}}, USER | {"word": {"token": "b"}}
    assert run(*sides, **TOKEN)["first_difference"]["details"]["actual"]["value"] == "b"
    assert found(run(*redacted(*sides, **TOKEN), **TOKEN)) == [("/word/token", "value_mismatch")]
    assert json.loads(*redacted(sides[0], **TOKEN))["word"] == {"token": "a"}


@quick(200)
@given(case=strategies.cases(("aligned", "unordered", "key")))
def test_any_redacted_files_give_the_same_report(run, redacted, case):
    texts, rules = case
    rules = {"ignore_paths": ['$..["a"]']} | rules
    report = run(*texts, **rules)
    if report["status"] != "error":
        again = run(*redacted(*texts, **rules), **rules)
        # What a rule selected inside an ignored value is gone, which a replay does not count as drift.
        for each in (report, again):
            each["statistics"].pop("unused_rules", None)
        assert again == report


def test_the_size_of_an_error_gives_away_no_hidden_number(run):
    expected, actual = [{"id": 1, "pin": 0}, {"id": 2, "pin": 0}], [{"id": 2, "pin": 4711}, {"id": 1}]
    report = run(expected, actual, arrays=BY_ID, ignore_paths=["/0/pin"])
    assert found(report) == [("/1/pin", "value_mismatch")] and "4711" not in str(report)


def test_all_else_stays_as_written(redacted):
    text = ' {"a" : 1.50 ,\n"\\u0074":[\n1 ], "b": "\\"t\\":2", "c":[ {"t":1e2} ]}\n'
    assert redacted(text, text, ignore_paths=["$..t"]) == 2 * [
        ' {"a" : 1.50 ,\n"\\u0074":"<ignored 1>"\n, "b": "\\"t\\":2", "c":[ {"t":"<ignored 2>"} ]}\n'
    ]


@pytest.mark.parametrize(
    ("path", "wanted"),
    [
        ("$[*].t", '\n{"t":"<ignored>"} \n\n 1.0\n'),
        ("/1", '\n{"t":1} \n\n "<ignored>"\n'),
        ("", '\n"<ignored>" \n\n "<ignored>"\n'),
    ],
)
def test_records_stay_on_their_lines(redacted, path, wanted):
    assert redacted('\n{"t":1} \n\n 1.0\n', suffix=".jsonl", ignore_paths=[path]) == [wanted]


@pytest.mark.parametrize(
    ("text", "rules", "words"),
    [
        ('{"user": {"token": "SECRET"', TOKEN, "ends before"),
        ('{"user": {"token": "SECRET", "token": 1}}', TOKEN, "repeated"),
        ({"user": [{"token": "SECRET"}]}, TOKEN, "/user/0/token"),
        ({"user": {"auth": {"token": "SECRET"}}}, TOKEN, "/user/auth/token"),
        ([USER], TOKEN, "/0/user/token"),
        ([{"id": "SECRET"}], {"arrays": BY_ID, "ignore_paths": ["$..id"]}, "paired by it"),
    ],
)
def test_a_file_that_would_keep_its_secret_is_refused(redacted, text, rules, words):
    with pytest.raises(Failure) as refusal:
        redacted(text, **rules)
    assert words in refusal.value.message and "SECRET" not in refusal.value.message


def test_a_bundle_holds_no_moved_secret_and_replays(cli, tmp_path):
    (tmp_path / "e.json").write_text(json.dumps(USER))
    (tmp_path / "a.json").write_text(json.dumps({"user": [{"token": "SECRET-2"}]}))
    outputs = ["--repro", "b.json", "--html", "p.html"]
    result = cli("compare", "e.json", "a.json", "--rule", 'ignore_paths=["/user/token"]', *outputs)
    assert result.code == 1
    assert "SECRET" not in result.out + "".join((tmp_path / name).read_text() for name in outputs[1::2])
    assert cli("replay", "b.json").code == 1
