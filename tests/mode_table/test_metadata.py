"""A table's metadata is compared, stored and kept secret like its cells."""

import collections
import datetime
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from json_regress import compare, compare_files
from tests.mode_table.test_commands import SECRET, assert_kept_secret
from tests.values.conftest import Baselines

CELLS = {"id": [1, 2], "distance": [1.5, 2.5]}


def with_attrs(**attrs):
    frame = pd.DataFrame(CELLS)
    frame.attrs = attrs
    return frame


def with_keys(**keys):
    return pa.table(CELLS).replace_schema_metadata(keys)


def with_column_keys(column="distance", **keys):
    schema = pa.schema([("id", pa.int64()), pa.field(column, pa.float64(), metadata=keys)])
    return pa.table(list(CELLS.values()), schema=schema)


def with_field_keys(**keys):
    point = pa.struct([pa.field("x", pa.float64(), metadata=keys)])
    return pa.table({"id": [1], "path": pa.array([[{"x": 1.5}]], pa.list_(point))})


def with_labels(*names, fingerprint="0"):
    features = {"id": {"_type": "ClassLabel", "names": names}, "distance": {"_type": "Value"}}
    return with_keys(huggingface=json.dumps({"info": {"features": features}, "fingerprint": fingerprint}))


WRITERS = {
    "pyarrow": ("unit", lambda unit, path: pq.write_table(with_keys(unit=unit), path)),
    "polars": ("unit", lambda unit, path: pl.DataFrame(CELLS).write_parquet(path, metadata={"unit": unit})),
    "feather": ("unit", lambda unit, path: pyarrow.feather.write_feather(with_keys(unit=unit), path)),
    "folder": ("unit", lambda unit, path: pq.write_to_dataset(with_keys(unit=unit), path, ["id"])),
    "column": ("distance.unit", lambda unit, path: pq.write_table(with_column_keys(unit=unit), path)),
    "field": ("path.x.unit", lambda unit, path: pq.write_table(with_field_keys(unit=unit), path)),
    "pandas": ("attrs.unit", lambda unit, path: with_attrs(unit=unit).to_parquet(path)),
    "labels": ("id.names", lambda unit, path: pq.write_table(with_labels(unit, "other"), path)),
}


def names(result):
    return [finding["location"]["metadata"] for finding in result["findings"]]


def write(tmp_path, writer, *units):
    paths = [tmp_path / f"{side}.{'feather' if writer == 'feather' else 'parquet'}" for side in "eas"]
    for unit, path in zip(units, paths, strict=False):
        WRITERS[writer][1](unit, path)
    return paths[: len(units)]


@pytest.mark.parametrize("writer", WRITERS)
def test_another_unit_is_a_mismatch(tmp_path, writer):
    name = f"__metadata__.{WRITERS[writer][0]}"
    metres, kilometres, same = write(tmp_path, writer, "m", "km", "m")
    assert names(compare_files(metres, kilometres)) == [name]
    assert compare_files(metres, same)
    for entry in (name, "__metadata__"):
        assert compare_files(metres, kilometres, ignore=[entry])


@pytest.mark.parametrize("writer", WRITERS)
def test_a_bundle_keeps_the_keys_that_are_compared(cli, tmp_path, writer):
    paths = write(tmp_path, writer, "m", "km")
    ignored = "distance" if writer in ("folder", "labels") else "id"
    assert_kept_secret(cli, tmp_path, *paths, f'--rule=ignore=["{ignored}"]')


@pytest.mark.parametrize("writer", WRITERS)
def test_an_ignored_key_reaches_no_output(cli, tmp_path, writer):
    (expected,) = write(tmp_path, writer, SECRET)
    pq.write_table(pa.table({"other": [1]}), tmp_path / "a.parquet")
    rule = f'--rule=ignore=["__metadata__.{WRITERS[writer][0]}"]'
    assert_kept_secret(cli, tmp_path, expected, "a.parquet", rule)


@pytest.mark.parametrize("rule", ['ignore_paths=["$..token"]', 'ignore=["token"]'])
@pytest.mark.parametrize(
    "table",
    [
        lambda secret: with_keys(token=secret, n=secret[-1]),
        lambda secret: with_keys(run=json.dumps({"hub": {"token": secret}, "n": secret[-1]})),
        lambda secret: with_keys(log=f"n={secret[-1]}\ntoken={secret}"),
        lambda secret: pa.table(with_attrs(run=[{"token": secret}], n=secret[-1])),
    ],
)
def test_nor_does_a_value_beside_an_ignored_name(cli, tmp_path, table, rule):
    pq.write_table(table(SECRET + "1"), tmp_path / "e.parquet")
    pq.write_table(table(SECRET + "2"), tmp_path / "a.parquet")
    assert_kept_secret(cli, tmp_path, "e.parquet", "a.parquet", f"--rule={rule}")


def test_a_member_of_a_key_can_be_ignored():
    def run(**members):
        return with_keys(run=json.dumps(members))

    rules = {"ignore": ["__metadata__.run.started"]}
    assert compare(run(started=1, seed=1), run(started=2, seed=1), **rules)
    assert not compare(run(started=1, seed=1), run(started=2, seed=2), **rules)


def test_a_key_on_one_side_is_a_mismatch_if_the_other_could_hold_it():
    assert 'missing from actual, "m"' in compare(with_keys(unit="m"), with_keys()).summary()
    assert 'only in actual, "m"' in compare(with_keys(), with_attrs(unit="m")).summary()
    assert compare(with_keys(unit="m"), with_attrs())
    assert compare(with_attrs(unit="m"), pl.DataFrame(CELLS))
    assert names(compare(with_labels("cat", "dog"), with_keys())) == ["__metadata__.id.names"]


def test_the_settings_of_any_feature():
    def audio(rate, **more):
        feature = {"_type": "List", "feature": {"_type": "Audio", "sampling_rate": rate, **more}}
        return with_keys(huggingface=json.dumps({"info": {"features": {"id": feature}}}))

    assert names(compare(audio(16000), audio(8000))) == ["__metadata__.id.sampling_rate"]
    assert compare(audio(16000), audio(16000, decode=True, stream_index=None))


def with_sizes(*order):
    return pd.DataFrame(
        {"id": [1, 1, 2], "size": pd.Categorical(["mid", "low", "high"], order, ordered=True)}
    )


def with_enum(*order):
    return pl.DataFrame({"id": [1, 1, 2], "size": pl.Series(["mid", "low", "high"], dtype=pl.Enum(order))})


SORTED = {
    "pandas.parquet": lambda order, path: with_sizes(*order).to_parquet(path),
    "pandas.feather": lambda order, path: with_sizes(*order).to_feather(path),
    "folder.parquet": lambda order, path: with_sizes(*order).to_parquet(path, partition_cols=["id"]),
    "polars.parquet": lambda order, path: with_enum(*order).write_parquet(path),
    "polars.arrow": lambda order, path: with_enum(*order).write_ipc(path),
}


@pytest.mark.parametrize("name", SORTED)
def test_the_order_of_categories_that_sort_by_it(cli, tmp_path, name):
    with_sizes("low", "mid", "unused", "high").to_parquet(tmp_path / "e.parquet")
    SORTED[name](["low", "mid", "high"], tmp_path / f"same-{name}")
    SORTED[name](["high", "low", "mid"], tmp_path / name)
    assert compare_files(tmp_path / "e.parquet", tmp_path / f"same-{name}")
    assert names(compare_files(tmp_path / "e.parquet", tmp_path / name)) == ["__metadata__.size.categories"]
    if "folder" not in name:
        assert_kept_secret(cli, tmp_path, "e.parquet", name, '--rule=ignore=["id"]')


def test_the_order_of_a_later_part_counts_and_that_of_plain_values_does_not(tmp_path):
    frame = with_sizes("low", "mid", "high")
    for side, last in (("e", frame), ("a", with_sizes("high", "mid", "low")), ("plain", frame)):
        (tmp_path / side).mkdir()
        frame.to_parquet(tmp_path / side / "part-0.parquet")
        last.to_parquet(tmp_path / side / "part-1.parquet", use_dictionary=side != "plain")
    assert names(compare_files(tmp_path / "e", tmp_path / "a")) == ["__metadata__.size.categories"]
    assert compare_files(tmp_path / "e", tmp_path / "plain")


def test_a_frame_and_its_baseline_keep_that_order(tmp_path):
    frame, baselines = with_sizes("low", "mid", "high"), Baselines(tmp_path)
    baselines.write(frame)
    for other in (with_sizes("high", "low", "mid"), with_enum("high", "low", "mid")):
        assert (
            names(compare(frame, other)) == names(baselines.check(other)) == ["__metadata__.size.categories"]
        )
    assert compare(frame, frame.astype({"size": str}))


def test_the_bookkeeping_of_writers_does_not_count():
    spark = {"org.apache.spark.version": "4.0.0", "writer.model.name": "avro", "iceberg.schema": "{}"}
    assert compare(with_keys(**spark), pa.table(with_attrs()))
    assert compare(with_column_keys(**{"PARQUET:field_id": "2"}), with_keys())
    assert compare(with_labels("cat", "dog"), with_labels("cat", "dog", fingerprint="1"))
    assert not compare(with_keys(pandas="[1]"), with_keys(pandas="[2]"))


def test_the_keys_of_a_column_follow_its_new_name():
    expected, rename = with_column_keys(unit="m"), {"length": "distance"}
    assert compare(expected, with_column_keys("length", unit="m"), rename=rename)
    actual = with_column_keys("length", unit="km")
    assert names(compare(expected, actual, rename=rename)) == ["__metadata__.distance.unit"]
    for entry in ("distance", "length", "__metadata__.distance.unit", "__metadata__.length.unit"):
        assert compare(expected, actual, rename=rename, ignore=[entry])


def test_parts_that_disagree_keep_their_rows(tmp_path):
    for side, units in (("e", ["m", "km"]), ("a", ["km", "m"])):
        (tmp_path / side).mkdir()
        for number, unit in enumerate(units):
            pq.write_table(with_keys(unit=unit), tmp_path / side / f"part-{number}.parquet")
    (finding,) = compare_files(tmp_path / "e", tmp_path / "a")["findings"]
    assert json.loads(finding["details"]["expected"]) == {"row 1": "m", "row 3": "km"}
    assert "its parts disagree" in compare_files(tmp_path / "e", tmp_path / "e", unordered=True).summary()


def test_parts_may_disagree_on_what_is_ignored_or_follows_from_their_rows(tmp_path):
    for side, crs in (("e", "EPSG:4326"), ("a", "EPSG:4326"), ("other", "EPSG:3857")):
        (tmp_path / side).mkdir()
        for number in range(2):
            geo = {"creator": side, "columns": {"distance": {"crs": crs, "bbox": [number, side]}}}
            table = with_keys(run=json.dumps({"started": [side, number], "seed": 1}), geo=json.dumps(geo))
            pq.write_table(table, tmp_path / side / f"part-{number}.parquet")
    rules = {"ignore": ["__metadata__.run.started"], "unordered": True}
    assert compare_files(tmp_path / "e", tmp_path / "a", **rules)
    assert names(compare_files(tmp_path / "e", tmp_path / "other", **rules)) == [
        "__metadata__.distance.geometry"
    ]


@pytest.mark.parametrize("glob", ["_*", "*data*", "*_at"])
@pytest.mark.parametrize("key", ["trained_at", "r"])
def test_a_glob_for_columns_leaves_no_key_out(glob, key):
    assert names(compare(with_keys(**{key: "8"}), with_keys(**{key: "16"}), ignore=[glob]))


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        (1, True),
        (1, "1"),
        (float("nan"), None),
        (np.int64(1), np.int64(2)),
        (np.array([1, 2]), np.array([[1, 2]])),
        (datetime.date(2026, 1, 1), datetime.date(2026, 1, 2)),
        (collections.namedtuple("Size", "w h")(1, 2), collections.namedtuple("Size", "h w")(1, 2)),
        ("\udc80", "\udc81"),
    ],
)
def test_attrs_of_any_kind(expected, actual):
    assert compare(with_attrs(value=expected), with_attrs(value=expected))
    assert names(compare(with_attrs(value=expected), with_attrs(value=actual))) == [
        "__metadata__.attrs.value"
    ]


def test_attrs_that_cannot_be_compared_are_refused_by_name():
    frame = with_attrs(client=object())
    assert "__metadata__.attrs.client: a value of type object" in compare(frame, frame).summary()
    assert compare(frame, frame, ignore=["__metadata__.attrs.client"])


@pytest.mark.parametrize("maker", ["with_attrs", "with_keys", "with_column_keys", "with_field_keys"])
def test_a_baseline_keeps_them(pytester, monkeypatch, maker):
    pytester.makepyfile(
        f"""
        import os
        from tests.mode_table.test_metadata import SECRET, {maker}

        def test_it(regress):
            regress({maker}(unit=os.environ["UNIT"], token=SECRET), ignore_paths=["$..token"])
        """
    )
    monkeypatch.setenv("UNIT", "m")
    pytester.runpytest("--regress-update").assert_outcomes(passed=1)
    (baseline,) = pytester.path.rglob("*.parquet")
    assert SECRET not in pq.read_schema(baseline).to_string(truncate_metadata=False)
    pytester.runpytest().assert_outcomes(passed=1)
    monkeypatch.setenv("UNIT", "km")
    pytester.runpytest().assert_outcomes(failed=1)


def nested_sizes(*order):
    """The first rows hold no category, so that a reader's first batch need not show their order."""
    size = pl.Series([None] * 300 + ["low", "high"], dtype=pl.Enum(order))
    frame = pl.DataFrame({"id": range(302), "size": size})
    return frame.select("id", box=pl.struct("id", "size"), sizes=pl.concat_list("size").list.drop_nulls())


@pytest.mark.parametrize(
    "write",
    [
        lambda frame, path: frame.write_parquet(path, row_group_size=100),
        lambda frame, path: pq.write_table(frame.to_arrow(), path, row_group_size=100),
        lambda frame, path: pq.write_table(
            frame.to_arrow(), path, use_dictionary=["box.size", "sizes.list.element"]
        ),
        lambda frame, path: frame.write_ipc(path),
    ],
)
def test_the_order_of_categories_in_a_struct_or_a_list(tmp_path, write):
    frame, other = nested_sizes("low", "high"), nested_sizes("high", "low")
    wanted = ["__metadata__.box.size.categories", "__metadata__.sizes.categories"]
    write(frame, path := tmp_path / "table")
    assert compare(frame, path)
    assert names(compare(frame, other)) == names(compare(other, path)) == wanted
    assert names(compare(other, path, ignore=["box.size"])) == wanted[1:]
    (baselines := Baselines(tmp_path / "baselines")).write(frame)
    assert names(baselines.check(other)) == wanted


def test_a_field_that_is_stored_without_its_dictionary_has_no_order(tmp_path):
    frame = nested_sizes("high", "low")
    pq.write_table(frame.to_arrow(), tmp_path / "a.parquet", use_dictionary=["box.id"])
    assert compare(frame, tmp_path / "a.parquet")


@pytest.mark.parametrize("is_nested", [False, True])
def test_the_labels_that_spark_notes_on_a_column(tmp_path, is_nested):
    def indexed(*labels, comment=""):
        notes = {"ml_attr": {"type": "nominal", "vals": labels}, "comment": comment}
        field = {"name": "id", "type": "long", "metadata": notes}
        if is_nested:
            kind = {"type": "array", "elementType": {"type": "struct", "fields": [field]}}
            field = {"name": "rows", "type": kind, "metadata": {}}
        table = pa.table({"rows": [[{"id": 1}]]} if is_nested else CELLS)
        schema = json.dumps({"type": "struct", "fields": [field]})
        return table.replace_schema_metadata({"org.apache.spark.sql.parquet.row.metadata": schema})

    wanted = ["__metadata__.rows.id.ml_attr" if is_nested else "__metadata__.id.ml_attr"]
    assert compare(indexed("cat", "dog"), indexed("cat", "dog", comment="new"))
    assert names(compare(indexed("cat", "dog"), indexed("dog", "cat"))) == wanted
    (baselines := Baselines(tmp_path)).write(indexed("cat", "dog"))
    assert names(baselines.check(indexed("dog", "cat"))) == wanted
    hidden = compare(indexed(SECRET, "dog"), indexed("dog", SECRET), ignore=["token"])
    assert names(hidden) == wanted and SECRET not in hidden.to_json()
    path = Baselines(tmp_path / "hidden").write(indexed(SECRET), ignore=["token"])
    assert SECRET not in pq.read_schema(path).to_string(truncate_metadata=False)


def test_a_copy_of_a_geopandas_file_is_compared_by_its_geo_key():
    def points(key_crs, type_crs=None):
        extension = {
            "ARROW:extension:name": "geoarrow.wkb",
            "ARROW:extension:metadata": f'{{"crs": "{type_crs}"}}',
        }
        field = pa.field("at", pa.binary(), metadata=extension if type_crs else None)
        keys = {"geo": json.dumps({"columns": {"at": {"crs": key_crs}}})} if key_crs else None
        return pa.table([[b"point"]], schema=pa.schema([field], keys))

    original = points("EPSG:4326", "EPSG:4326")
    assert compare(original, points("EPSG:4326")) and compare(points("EPSG:4326"), original)
    assert names(compare(original, points("EPSG:3857"))) == ["__metadata__.at.geometry"]
    for other in (points(None), points("EPSG:4326", "EPSG:3857")):
        assert compare(original, other)["first_difference"]["code"] == "dtype_mismatch"
