"""What users stored with a release opens whole in every later one."""

import base64
import json
from pathlib import Path

import pytest

FROZEN = Path(__file__).parent / "frozen"
BUNDLES = sorted(FROZEN.glob("*/*.bundle.json"))
RULES = sorted(FROZEN.glob("*/*.rules.json"))


def name(path):
    return str(path.relative_to(FROZEN))


def test_every_mode_is_there(cli):
    modes = {line.split()[1] for line in cli("plugins").out.splitlines()}
    assert {json.loads(path.read_text())["mode"] for path in RULES} == modes
    assert {json.loads(path.read_text())["recorded_report"]["mode"] for path in BUNDLES} == {*modes, "mixed"}


@pytest.mark.parametrize("bundle", BUNDLES, ids=name)
def test_a_bundle_replays_without_drift(cli, bundle):
    recorded = json.loads(bundle.read_text())["recorded_report"]
    run = cli("replay", bundle, "--format", "json")
    assert run.code == recorded["exit_code"]
    assert run.json["first_difference"]["code"] == recorded["first_difference"]["code"]


@pytest.mark.parametrize("rules", RULES, ids=name)
def test_rules_still_give_the_stored_report(cli, tmp_path, rules):
    bundle, report = (
        json.loads(Path(str(rules).replace(".rules.", kind)).read_text()) for kind in (".bundle.", ".report.")
    )
    names = []
    for side in ("expected", "actual"):
        names.append(side + Path(bundle["source_manifest"][f"{side}_file"]).suffix)
        text = bundle.get(f"{side}_text")
        content = base64.b64decode(bundle[f"{side}_base64"]) if text is None else text.encode()
        (tmp_path / names[-1]).write_bytes(content)
    now = cli("compare", *names, rules, "--format", "json").json
    for field in ("schema_version", "mode", "status", "rules", "findings_total"):
        assert now[field] == report[field]
    assert [(f["code"], f["location"]) for f in now["findings"]] == [
        (f["code"], f["location"]) for f in report["findings"]
    ]


@pytest.mark.parametrize("release", sorted(FROZEN.glob("*/")), ids=name)
def test_the_fixture_finds_and_reads_its_baselines(pytester, release):
    result = pytester.runpytest_subprocess(release / "baselines.py", "-p", "no:cacheprovider")
    result.assert_outcomes(passed=(release / "baselines.py").read_text().count("def test_"))
