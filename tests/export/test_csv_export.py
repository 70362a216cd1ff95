"""Tables as CSV, and `bigglm export`."""

import csv
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from synthetic import FORMULA, make_policies, write_parts

import bigglm
from bigglm import cli
from bigglm.export.csv import format_coefficients_csv, format_csv

DATA = make_policies(1_500).replace({"region": {"east": "=1+1", "west": "007", "north": "é\r\n漢"}})


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = bigglm.fit(FORMULA, write_parts("data", DATA), family="poisson", client=False)
    model.save("m.bigglm")
    return model


@pytest.fixture
def run_export(model, capsys):
    def run_export(arguments, expected_code=0):
        exit_code, output = cli.run(["export", *arguments.split()]), capsys.readouterr()
        assert exit_code == expected_code, output.err
        return output.err if expected_code else output.out

    return run_export


def parse_cells(text):
    """Parse CSV: quoted cells as text, and the others as numbers."""
    return list(csv.reader(io.StringIO(text, newline=""), quoting=csv.QUOTE_NONNUMERIC))


def test_csv_preserves_types_and_escapes_formulas():
    harmless = ["007", "1e5", "a,b", 'say "x"', "two\nlines", "é漢", "a=b", "NA"]
    formulas = ["=1+1", "+1", "-1", "@A1", "\tx", "\rx", " =1", "'=1"]
    numbers = -np.random.default_rng(0).lognormal(0, 100, 16)
    actual = parse_cells(format_csv(pd.DataFrame({"level": harmless + formulas, "value": numbers})))
    expected = harmless + [f"'{text}" for text in formulas]
    assert actual == [["level", "value"], *map(list, zip(expected, numbers, strict=True))]


def test_coefficient_table_has_full_precision_and_status():
    frame = DATA.assign(twice=2 * DATA.age, claims=DATA.claims * (DATA.fuel == "diesel"))
    frame = frame.rename(columns={"power": "=power"})
    with pytest.warns(bigglm.SeparationWarning):
        model = bigglm.fit("claims ~ fuel + age + twice + `=power`", frame, family="poisson")
    header, *rows = parse_cells(format_coefficients_csv(model.result))
    actual = pd.DataFrame(
        [[np.nan if cell == "" else cell for cell in row] for row in rows], columns=header
    )
    assert list(actual.term) == ["Intercept", "fuel[gasoline]", "age", "twice", "'=power"]
    assert list(actual.status) == ["estimated", "separated", "estimated", "aliased", "estimated"]
    np.testing.assert_array_equal(actual[model.table().columns], model.table())


def test_each_format_is_written_to_stdout(run_export, model):
    assert run_export("m.bigglm --to sql") == model.to_sql("duckdb") + "\n"
    expected = model.to_sql("spark", offset=False, type="link") + "\n"
    assert run_export("m.bigglm --to sql --dialect spark --no-offset --type link") == expected
    assert [row[0] for row in parse_cells(run_export("m.bigglm --to csv"))[1:]] == list(
        model.coef.index
    )


@pytest.mark.parametrize("data", ["", "data"])
def test_rating_tables(run_export, model, data):
    header, *rows = parse_cells(run_export(f"m.bigglm {data} --to tables"))
    actual = pd.DataFrame(rows, columns=header)
    assert {"'=1+1", "007", "é\r\n漢"} < set(actual.level[actual.term == "region"])
    expected = model.rating_tables(data or None, client=False).to_frame()
    assert list(actual.relativity) == list(expected.relativity)
    assert [weight or 0 for weight in actual.weight] == list(expected.weight.fillna(0))


def test_stdout_is_utf8_in_any_locale(model):
    command = [sys.executable, "-m", "bigglm", "export", "m.bigglm", "--to", "csv"]
    process = subprocess.run(
        command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True
    )
    assert process.stdout.decode() == format_coefficients_csv(model.result)


def test_output_overwrites_a_previous_export(run_export, model, s3):
    for target in ("new/score.sql", f"{s3.url}/score.sql"):
        for dialect in ("duckdb", "postgres"):
            assert run_export(f"m.bigglm --to sql --dialect {dialect} -o {target}") == ""
    expected = f"{model.to_sql('postgres')}\n".encode()
    assert Path("new/score.sql").read_bytes() == s3.fs.cat(f"{s3.url}/score.sql") == expected
    model.save(f"{s3.url}/m.bigglm")
    run_export(f"{s3.url}/m.bigglm --to csv -o {s3.url}/m.bigglm", expected_code=2)
    assert bigglm.load(f"{s3.url}/m.bigglm").nobs == model.nobs


@pytest.mark.parametrize(
    "target",
    [
        "m.bigglm",
        "./data/../m.bigglm",
        "link",
        "other.bigglm",
        "data",
        "data/part-000.parquet",
        "rows.csv",
    ],
)
def test_output_never_overwrites_a_model_or_data(run_export, model, target):
    os.symlink("m.bigglm", "link")
    model.save("other.bigglm")
    DATA.to_csv("rows.csv")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert "Choose another name" in run_export(
        f"m.bigglm rows.csv --to tables -o {target}", expected_code=2
    )
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_output_stream_is_not_overwritten(run_export):
    Path("log").write_text("earlier")
    with open("log", "a") as log:
        assert "a stream" in run_export(
            f"m.bigglm --to csv -o /dev/fd/{log.fileno()}", expected_code=2
        )
    assert Path("log").read_text() == "earlier"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--to table", "Did you mean 'tables'"),
        ("--to sql --dialect sparc", "Did you mean 'spark'"),
        ("--to sql out.sql", "put -o before it"),
        ("--to csv --no-offset", "only with --to sql"),
        ("--to sql --type links", "Did you mean 'link'"),
        ("", "--to"),
    ],
)
def test_invalid_arguments_exit_with_usage_error(run_export, arguments, message):
    assert message in run_export(f"m.bigglm {arguments}", expected_code=2)


def test_outcome_selects_the_class(run_export):
    bigglm.fit("fuel ~ age", DATA, family="multinomial", client=False).save("fuel.bigglm")
    assert "--outcome" in run_export("fuel.bigglm --to sql", expected_code=2)
    assert "only with --to sql" in run_export(
        "fuel.bigglm --to csv --outcome diesel", expected_code=2
    )
    expressions = [
        run_export(f"fuel.bigglm --to sql --outcome {fuel}") for fuel in ("diesel", "gasoline")
    ]
    assert expressions[0] != expressions[1] and '"age"' in expressions[0]
