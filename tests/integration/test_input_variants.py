"""Unit conversions, stored indexes, categoricals of numbers and summary rows in ordinary input."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import bigglm
from bigglm.errors import DataError
from bigglm.io.redaction import redact_message, redact_url

ROW_INDEX = np.arange(120)
GENERATOR = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "g": np.array(["east", "north", "west"])[ROW_INDEX % 3],
        "x": GENERATOR.normal(5, 1, len(ROW_INDEX)).round(2),
        "y": GENERATOR.poisson(2, len(ROW_INDEX)),
    }
)


@pytest.mark.parametrize(
    "where",
    [
        "end - start > term / 86400",
        "end - start > term / (24 * 60 * 60)",
        "end - start > term / 3600 / 24",
        "86400 * (end - start) > term",
        "(end - start) * 24 > term / 3600",
        "end > start + term / 86400",
    ],
)
def test_constants_convert_between_days_and_seconds(where):
    start = pd.Series(pd.date_range("2024-01-01", periods=len(FRAME)))
    term = pd.to_timedelta(ROW_INDEX % 23 + 0.5, "D")
    end = start + pd.to_timedelta(ROW_INDEX % 40, "D")
    frame = FRAME.assign(start=start.dt.date, end=end.dt.date, term=term)
    assert bigglm.fit("y ~ 1", frame, where=where).nobs == (end - start > term).sum()


def test_dot_excludes_a_stored_index_that_polars_read(tmp_path):
    FRAME[["x", "y"]].set_index(ROW_INDEX**2).to_parquet(tmp_path / "rows.parquet")
    model = bigglm.fit("y ~ .", pl.read_parquet(tmp_path / "rows.parquet"))
    assert list(model.coef.index) == ["Intercept", "x"]


def test_model_of_numbers_refits_on_a_categorical_of_numbers(tmp_path):
    frame = FRAME.assign(doors=ROW_INDEX % 4 * 3 + 2)
    frame.astype({"doors": "category"}).to_parquet(tmp_path / "rows.parquet")
    model = bigglm.fit("y ~ doors", frame[:60]).refit(tmp_path / "rows.parquet")
    assert_allclose(model.coef, np.polyfit(frame["doors"], frame["y"], 1)[::-1])
    assert_allclose(model.refit(frame).coef, model.coef)


@pytest.mark.parametrize("labels", [["Average"], ["Total", "Mean"], ["AVG:", "Total"]])
def test_csv_row_of_averages_is_skipped(tmp_path, labels):
    text = FRAME.to_csv(index=False)
    for label in labels:
        x, y = FRAME[["x", "y"]].agg("sum" if label == "Total" else "mean")
        text += f"{label},{x:.2f},{y:.2f}\n"
    (tmp_path / "rows.csv").write_text(text)
    model = bigglm.fit("y ~ x", tmp_path / "rows.csv")
    assert model.nobs == len(FRAME)
    assert_allclose(model.coef, np.polyfit(FRAME["x"], FRAME["y"], 1)[::-1])


def write_group_summaries(path, frame, template, statistics, is_above=False):
    """Write `frame` by group, with a row for each statistic, and then the overall means."""

    def format_summary(label, rows, statistic):
        x, y = rows[["x", "y"]].agg(statistic)
        return f"{label},{x:.3f},{y:.3f}\n"

    text = "g,x,y\n"
    for name, rows in frame.groupby("g"):
        summaries = "".join(
            format_summary(template.format(name, word), rows, statistic)
            for word, statistic in statistics
        )
        body = rows.to_csv(index=False, header=False, columns=["g", "x", "y"], float_format="%.3f")
        text += summaries + body if is_above else body + summaries
    path.write_text(text + format_summary("Grand Average", frame, "mean"))


def make_groups(seed):
    rng = np.random.default_rng(seed)
    groups = np.repeat(list("abcd"), [12, *rng.integers(2, 40, 3)])
    return pd.DataFrame({"g": groups, "x": rng.normal(5, 1, len(groups))}).assign(
        y=rng.poisson(4, len(groups))
    )


@pytest.mark.parametrize("template", ["{0} {1}", "{1}"])
@pytest.mark.parametrize(
    "statistics", [[("Average", "mean")], [("Total", "sum"), ("Mean", "mean")]], ids=["one", "two"]
)
def test_csv_group_averages_are_skipped(tmp_path, template, statistics):
    for seed in range(5):
        frame = make_groups(seed)
        write_group_summaries(tmp_path / "rows.csv", frame, template, statistics)
        model, expected = (
            bigglm.fit("y ~ g + x", data) for data in (tmp_path / "rows.csv", frame.round(3))
        )
        assert model.nobs == len(frame)
        assert_allclose(model.coef, expected.coef)


def test_csv_average_above_its_group_is_rejected(tmp_path):
    statistics = [("Average", "mean")]
    write_group_summaries(tmp_path / "rows.csv", make_groups(0), "{0} {1}", statistics, True)
    with pytest.raises(bigglm.DataError, match=r"Average.*summarizes the rows below it"):
        bigglm.fit("y ~ x", tmp_path / "rows.csv")


@pytest.mark.parametrize("values", [[0, 1], [1, 2, 3], [0.0] * 9 + [7.25], [0.5] * 9 + [1.0]])
def test_csv_ratings_with_few_distinct_values_are_data(tmp_path, values):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        ratings = rng.choice(["Good", "Average", "Below average"], 200)
        frame = pd.DataFrame({"rating": ratings, "y": rng.choice(values, 200)})
        (tmp_path / "rows.csv").write_text(frame.to_csv(index=False) + f"Total,{frame.y.sum()}\n")
        assert bigglm.fit("y ~ rating", tmp_path / "rows.csv").nobs == 200


@pytest.mark.parametrize("is_constant", [False, True])
def test_csv_level_named_average_is_data(tmp_path, is_constant):
    frame = FRAME.assign(x=1.5, y=2.5) if is_constant else FRAME
    for is_average in (ROW_INDEX % 3 == 0, ROW_INDEX[-1] == ROW_INDEX):
        rows = frame.assign(g=frame["g"].mask(is_average, "Average"))
        rows.to_csv(tmp_path / "rows.csv", index=False)
        assert bigglm.fit("y ~ 1", tmp_path / "rows.csv").nobs == len(FRAME)


@pytest.mark.parametrize("name", ["Unnamed: 0", "Unnamed: 0.1", "...1", ""])
def test_dot_excludes_a_saved_csv_index(tmp_path, name):
    path = tmp_path / "rows.csv"
    FRAME[["x", "y"]].to_csv(path, index_label=name)
    for data in (path, pd.read_csv(path), pl.read_csv(path), bigglm.dataset(path).persist()):
        assert list(bigglm.fit("y ~ .", data).coef.index) == ["Intercept", "x"]


def test_saved_csv_index_is_usable_by_name(tmp_path):
    path = tmp_path / "rows.csv"
    FRAME[["x", "y"]].to_csv(path, index_label="Unnamed: 0")
    for data in (path, bigglm.dataset(path).persist()):
        model = bigglm.fit("y ~ `Unnamed: 0`", data)
        assert_allclose(model.coef, np.polyfit(ROW_INDEX, FRAME["y"], 1)[::-1])
        assert list(bigglm.fit("y ~ . - `Unnamed: 0`", data).coef.index) == ["Intercept", "x"]


def build_total_row(rows, label):
    return rows[["x", "y"]].sum().round(2).to_frame().T.assign(g=label)


def fit_csv_sections(directory, sections):
    pd.concat(sections)[FRAME.columns].to_csv(directory / "rows.csv", index=False)
    return bigglm.fit("y ~ x", directory / "rows.csv")


def test_csv_row_with_a_sum_in_one_column_is_rejected(tmp_path):
    row = build_total_row(FRAME[:10], "Total loss").assign(x=5.5)
    with pytest.raises(DataError, match=r"row 11 .*'Total loss'.*only one"):
        fit_csv_sections(tmp_path, [FRAME[:10], row, FRAME[10:]])


@pytest.mark.parametrize("label", ["Subtotal", "Total", "{} total", "Total {}"])
def test_csv_subtotal_above_its_group_is_rejected(tmp_path, label):
    sections = []
    for name, rows in FRAME.groupby("g"):
        sections += [build_total_row(rows, label.format(name)), rows]
    with pytest.raises(DataError, match="subtotal above its group"):
        fit_csv_sections(tmp_path, sections)


@pytest.mark.parametrize("label", ["Total", "Grand total"])
def test_csv_outdated_total_is_rejected(tmp_path, label):
    with pytest.raises(DataError, match=r"row 121 .*outdated total"):
        fit_csv_sections(tmp_path, [FRAME, build_total_row(FRAME[:100], label)])


@pytest.mark.parametrize("label", ["Total", "Total loss"])
@pytest.mark.parametrize("row_indices", [[50], [119], [0, 7, 8, 119]])
def test_csv_rare_level_named_total_is_data(tmp_path, label, row_indices):
    rows = FRAME.assign(g=FRAME["g"].mask(np.isin(ROW_INDEX, row_indices), label))
    assert fit_csv_sections(tmp_path, [rows]).nobs == len(FRAME)


@pytest.mark.parametrize("suffix", ["", ";v=1", "?page=2", "/part.csv"])
def test_url_path_parameters_are_redacted(suffix):
    url = f"https://localhost/rows.csv;jsessionid=A1B2C3{suffix}"
    assert redact_url(url) == "https://localhost/rows.csv;***"
    assert "A1B2C3" not in redact_message(f"Session A1B2C3 expired: {url}", url, {})
    assert redact_url("s3://bucket/a;b=1/rows.csv") == "s3://bucket/a;b=1/rows.csv"
