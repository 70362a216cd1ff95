"""Expansion of paths to ordered files, and the columns that hive directories add."""

import os

import duckdb
import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from synthetic import assert_same_fit, make_policies, write_parts

import bigglm
from bigglm.errors import DataError, FormulaError, UsageError
from bigglm.io.listing import list_files, overlaps_directory
from bigglm.io.storage import Location

ROWS = make_policies(900)


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("x")


def list_paths(directory, *paths, require=None):
    files = list_files([Location.from_path(directory / path) for path in paths or [""]], require)
    return [file.location.address.removeprefix(f"{directory}/") for file in files]


def fit_model(data, formula="claims ~ age + key", **options):
    return bigglm.fit(formula, data, family="poisson", client=False, **options)


def write_partitions(directory, *key_texts):
    """Split the rows equally over one directory `key=TEXT` for each of `key_texts`."""
    row_count = len(ROWS) // len(key_texts)
    for index, key_text in enumerate(key_texts):
        write_parts(
            directory / f"key={key_text}", ROWS[index * row_count : (index + 1) * row_count]
        )
    return directory


def add_key_column(*values):
    return ROWS.assign(key=[value for value in values for _ in range(len(ROWS) // len(values))])


def test_files_are_listed_in_natural_order(tmp_path):
    names = ["2/p1", "2/p02", "2/p2", "2/p10", "10/p1", "a", "a1"]
    create_files(tmp_path, *reversed(names))
    assert list_paths(tmp_path) == names


def test_path_list_preserves_order_and_removes_duplicates(tmp_path):
    create_files(tmp_path, "a/1", "a/2", "b/1")
    assert list_paths(tmp_path, "b", "a/2", "a", "*/1") == ["b/1", "a/2", "a/1"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.pq", ["top.pq"]),
        ("*/*.pq", ["a/1.pq", "b/2.pq"]),
        ("**/*.pq", ["a/1.pq", "b/2.pq", "b/c/3.pq", "top.pq"]),
        ("[b-z]", ["b/2.pq", "b/c/3.pq"]),
        ("a/?.*", ["a/1.pq", "a/1.txt"]),
        ("_temporary/*.pq", ["_temporary/4.pq"]),
    ],
)
def test_glob_matches_expected_files(tmp_path, pattern, expected):
    create_files(tmp_path, "top.pq", "a/1.pq", "a/1.txt", "b/2.pq", "b/c/3.pq", "_temporary/4.pq")
    assert list_paths(tmp_path, pattern) == expected


@pytest.mark.parametrize(
    "name", ["run [1]", "a*b?", "50%20 #1", "données 数据", "it's {x}", "a::b"]
)
def test_special_characters_in_paths_are_literal(tmp_path, name):
    write_parts(tmp_path / "run 1", ROWS[:10])
    directory = write_parts(tmp_path / name, ROWS)
    ROWS.to_csv(tmp_path / f"{name}.csv", index=False)
    for data in (
        directory,
        directory / "*.parquet",
        f"file://{directory}/",
        tmp_path / f"{name}.csv",
    ):
        assert fit_model(data, "claims ~ age").nobs == len(ROWS)


def test_markers_and_temporary_files_are_skipped(tmp_path):
    create_files(
        tmp_path, "_SUCCESS", ".p.crc", "_temporary/0/p", "a/_metadata", "a_$folder$", "a/p"
    )
    assert list_paths(tmp_path) == list_paths(tmp_path, "*") == ["a/p"]


@pytest.mark.parametrize("path", ["absent", "empty", "*.parquet"])
def test_path_without_files_is_an_error_even_in_a_list(tmp_path, path):
    create_files(tmp_path, "empty/_SUCCESS", "full/p")
    with pytest.raises(UsageError, match="No data files found"):
        list_paths(tmp_path, "full", path)


def test_links_are_followed(tmp_path):
    create_files(tmp_path, "store/a/p", "store/q", "in/r")
    (tmp_path / "in/a").symlink_to(tmp_path / "store/a")
    (tmp_path / "in/q").symlink_to(tmp_path / "store/q")
    assert list_paths(tmp_path, "in") == ["in/a/p", "in/q", "in/r"]


def test_links_do_not_duplicate_files(tmp_path):
    create_files(tmp_path, "v2/p")
    (tmp_path / "latest").symlink_to("v2")
    (tmp_path / "newest").symlink_to("v2/p")
    (tmp_path / "v2/up").symlink_to("..")
    assert list_paths(tmp_path) == ["v2/p"]


def test_a_broken_link_is_named(tmp_path):
    create_files(tmp_path, "p")
    (tmp_path / "lost").symlink_to("nowhere")
    with pytest.raises(UsageError, match="lost"):
        list_paths(tmp_path)


@pytest.mark.parametrize("paths", [[""], ["*/*/p"], ["d=1", "d=2"], ["d=1/h=0/p", "d=2/h=0/p"]])
def test_require_skips_unmarked_directories(tmp_path, paths):
    create_files(tmp_path, "d=1/_SUCCESS", "d=1/h=0/p", "d=2/h=0/p")
    assert list_paths(tmp_path, *paths, require="_SUCCESS") == ["d=1/h=0/p"]


def test_marker_covers_subdirectories(tmp_path):
    create_files(tmp_path, "a/p", "b/p")
    with pytest.raises(UsageError, match="marked DONE"):
        list_paths(tmp_path, require="DONE")
    create_files(tmp_path, "DONE")
    assert list_paths(tmp_path, require="DONE") == ["a/p", "b/p"]


@pytest.mark.parametrize("path", ["", "*", "*/p"])
def test_root_marker_covers_only_older_partitions_after_a_backfill(tmp_path, path):
    for seconds, name in enumerate(["a/p", "b/p", "_SUCCESS", "b/p", "b/_SUCCESS"]):
        create_files(tmp_path, name)
        os.utime(tmp_path / name, (seconds, seconds))
    assert list_paths(tmp_path, path, require="_SUCCESS") == ["a/p", "b/p"]
    create_files(tmp_path, "c/p")
    with pytest.warns(bigglm.BigGLMWarning, match="'c'.*newer than the _SUCCESS"):
        assert list_paths(tmp_path, path, require="_SUCCESS") == ["a/p", "b/p"]


def test_root_marker_covers_a_partition_that_is_requested_by_name(tmp_path):
    create_files(tmp_path, "d=1/p", "_SUCCESS", "d=2/p", "d=2/_SUCCESS")
    assert list_paths(tmp_path, "d=1", "d=2", require="_SUCCESS") == ["d=1/p", "d=2/p"]


@pytest.mark.parametrize("path", ["", "t", "t/data", "t/data/k=1", "t/**/*.parquet", "*/data/*/*"])
@pytest.mark.parametrize(
    ("log_path", "name"),
    [
        ("_delta_log/0.json", "Delta"),
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/x", "Hudi"),
    ],
)
def test_table_formats_are_rejected(tmp_path, path, log_path, name):
    create_files(tmp_path, f"t/{log_path}", "t/data/k=1/p.parquet")
    with pytest.raises(DataError, match=name):
        list_paths(tmp_path, path)
    # Explicitly named files, as the table's library lists them, can still be read.
    assert list_paths(tmp_path, "t/data/k=1/p.parquet")


@pytest.mark.parametrize(
    ("root", "directory", "expected"),
    [
        ("in", "in/out", True),
        ("in", "", True),
        ("in/p.parquet", "in", True),
        ("in/*.parquet", "in", True),
        ("*/*.parquet", "out", True),
        ("in/*.parquet", "in/out", False),
        ("in/p.parquet", "in/out", False),
        ("in", "in2", False),
    ],
)
def test_overlap_of_input_and_output_is_detected(tmp_path, root, directory, expected):
    create_files(tmp_path, "in/p.parquet")
    assert (
        overlaps_directory(
            Location.from_path(tmp_path / root), Location.from_path(tmp_path / directory)
        )
        == expected
    )


@pytest.mark.parametrize(
    ("key_texts", "values"),
    [
        (["9", "10", "-1"], [9, 10, -1]),
        (["0.5", "2", "1e-05"], [0.5, 2, 1e-5]),
        (["01", "1", "20"], ["01", "1", "20"]),
        (["1", "1.0", "2"], ["1", "1.0", "2"]),
        (["true", "false"], [True, False]),
        (["a%2Fb", "c%3Dd e", "é"], ["a/b", "c=d e", "é"]),
        (["a", "b", "__HIVE_DEFAULT_PARTITION__"], ["a", "b", None]),
        (["1", "3", "__HIVE_DEFAULT_PARTITION__"], [1, 3, None]),
        (["1", "3", "NULL"], [1, 3, None]),
        (["0.5", "3.0", "nan"], [0.5, 3, None]),
        (["Full", "None", "Part"], ["Full", "None", "Part"]),
    ],
)
def test_hive_key_types_are_inferred(tmp_path, key_texts, values):
    assert_same_fit(
        fit_model(write_partitions(tmp_path, *key_texts)), fit_model(add_key_column(*values))
    )


def write_with_duckdb(rows, directory):
    duckdb.from_df(rows).write_parquet(str(directory), partition_by=["key", "fuel"])


def write_with_polars(rows, directory):
    pl.from_pandas(rows).write_parquet(directory, partition_by=["key", "fuel"])


def write_with_pandas(rows, directory):
    rows.to_parquet(directory, partition_cols=["key", "fuel"])


@pytest.mark.parametrize("writer", [write_with_duckdb, write_with_polars, write_with_pandas])
def test_partitions_from_each_writer_are_read(tmp_path, writer):
    rows = add_key_column(8, 9, 10, 12, None).astype({"key": "Int64"})
    writer(rows, tmp_path / "lake")
    for where in (None, "key > 8"):
        options = {"formula": "claims ~ key + fuel", "where": where}
        assert_same_fit(fit_model(tmp_path / "lake", **options), fit_model(rows, **options))


@pytest.mark.parametrize(
    ("key_texts", "dtype", "values"),
    [(["01", "02", "10"], "integer", [1, 2, 10]), (["1", "2", "10"], "text", ["1", "2", "10"])],
)
def test_types_override_inferred_key_type(tmp_path, key_texts, dtype, values):
    data = bigglm.dataset(write_partitions(tmp_path, *key_texts), types={"key": dtype})
    assert_same_fit(fit_model(data), fit_model(add_key_column(*values)))


def test_date_keys_can_be_filtered_and_converted(tmp_path):
    write_partitions(tmp_path, "2023-12-31", "2024-01-01", "2024-02-01")
    assert fit_model(tmp_path, where='key >= "2024-01-01"').nobs == 600
    date_dataset = bigglm.dataset(tmp_path, types={"key": "date"})
    assert fit_model(date_dataset, where="year(key) == 2024").nobs == 600
    with pytest.raises(DataError, match=r"key=2023-12-31|key=2024"):
        fit_model(bigglm.dataset(tmp_path, types={"key": "number"}))


def test_date_key_is_text_that_calendar_functions_accept(tmp_path):
    days = ["2023-12-31", "2024-01-01", "2024-02-01"]
    write_partitions(tmp_path, *days)
    assert_same_fit(fit_model(tmp_path), fit_model(add_key_column(*days)))
    by_month = fit_model(tmp_path, "claims ~ month(key)")
    np.testing.assert_allclose(
        by_month.coef, fit_model(add_key_column(12, 1, 2), "claims ~ key").coef
    )
    window = bigglm.Window("key", "2024-01-01", "2024-12-31")
    assert fit_model(bigglm.dataset(tmp_path, window=window)).nobs == 600
    create_files(tmp_path, "key=2022-01-01/unfinished.parquet")
    assert fit_model(tmp_path, where="year(key) == 2024").nobs == 600


def test_pruned_directories_are_not_opened(tmp_path):
    write_partitions(tmp_path, 1, 2, 3)
    create_files(tmp_path, "key=4/unfinished.parquet")
    assert_same_fit(
        fit_model(tmp_path, where="key < 4 & age > 0"), fit_model(add_key_column(1, 2, 3))
    )
    with pytest.raises(DataError, match="No rows"):
        fit_model(tmp_path, where="key > 9")


@pytest.mark.parametrize("where", ["key", "key > 1"])
def test_invalid_filter_on_a_key_is_reported(tmp_path, where):
    with pytest.raises(FormulaError, match="text"):
        fit_model(write_partitions(tmp_path, "a", "b"), where=where)


@pytest.mark.parametrize("template", ["{}", "0{}"])
def test_stored_column_takes_precedence_over_partition_key(tmp_path, template):
    for decade, rows in ROWS.groupby(ROWS["age"] // 10 * 10):
        write_parts(tmp_path / f"age={template.format(decade)}", rows)
    for min_age in (45, 82):
        model = fit_model(tmp_path, "power ~ age", where=f"age > {min_age}")
        assert model.nobs == (ROWS["age"] > min_age).sum()


def test_a_file_outside_the_partitions_is_named(tmp_path):
    write_parts(write_partitions(tmp_path, 1, 2) / "unpartitioned", ROWS)
    with pytest.raises(DataError, match=r"'key' is absent from .*unpartitioned"):
        fit_model(tmp_path)


def test_dot_formula_excludes_constant_keys(tmp_path):
    model = fit_model(write_partitions(tmp_path / "run=7", 1, 2), "claims ~ .")
    assert_same_fit(model, fit_model(add_key_column(1, 2), "claims ~ ."))


def test_prediction_uses_the_fitted_key_types(tmp_path):
    rows = add_key_column("01", "10", "20")
    model = fit_model(rows)
    data = write_partitions(tmp_path / "in", "01", "10", "20") / "key=10"
    model.predict(data, output=tmp_path / "out", keep=["key"], client=False)
    scores = pq.read_table(tmp_path / "out")
    np.testing.assert_allclose(scores["prediction"], model.predict(rows[300:600], client=False))
    assert set(scores["key"].to_pylist()) == {"10"}
