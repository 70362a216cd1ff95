"""CSV variants give the same fit as the reference data, or an error that names the cause."""

import bz2
import csv
import gzip
import itertools

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from synthetic import assert_same_fit, make_policies, write_parts

import bigglm
from bigglm.errors import DataError, UsageError
from bigglm.io import csv as csv_module

FORMULA = "claims ~ region + age + power"
ROWS = make_policies(300)[["claims", "region", "age", "power"]]
ROWS = ROWS.assign(power=(ROWS["power"] * 15).round(2)).replace({"north": "Zürich #1, 'Nord'"})


def format_csv(rows=ROWS, **options):
    return rows.to_csv(**{"index": False, "lineterminator": "\n"} | options)


def fit_model(data, formula=FORMULA, **options):
    data = bigglm.dataset(data, **options)
    return bigglm.fit(formula, data, family="poisson", client=False)


def format_with_cell(name, value, row=7, rows=ROWS):
    rows = rows.astype({name: object})
    rows.loc[row, name] = value
    return format_csv(rows)


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="rows.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_file


@pytest.fixture(scope="module")
def reference_model():
    return fit_model(ROWS)


@pytest.fixture(scope="module")
def long_rows():
    """More rows than the samples for type inference and DuckDB's dialect detection."""
    return pd.concat([ROWS] * 120, ignore_index=True)


CSV_VARIANTS = {
    "plain": format_csv(),
    "semicolons": format_csv(sep=";"),
    "tabs": format_csv(sep="\t"),
    "bars": format_csv(sep="|"),
    "bom": "\ufeff" + format_csv(),
    "crlf": format_csv(lineterminator="\r\n"),
    "cr": format_csv(lineterminator="\r"),
    "mixed line ends": format_csv().replace("\n", "\r\n", 9),
    "no last line end": format_csv().rstrip(),
    "all quoted": format_csv(quoting=csv.QUOTE_ALL),
    "blank rows": "\n" + format_csv().replace("\n", "\n\n,,,\n  \n", 5) + "\n\n",
    "title": "Motor policies\nExported 2024-01-31, by Ann\n\n" + format_csv(),
    "padded title": "Motor policies,,,\n,,,\n" + format_csv(),
    "excel hint": "sep=;\n" + format_csv(sep=";"),
    "spaces": format_csv(sep=";").replace(";", " ; "),
    "trailing delimiter": format_csv().replace("\n", ",\n"),
    "row names": format_csv(index=True),
    "short header": format_csv(index=True, index_label=False),
    "trailing delimiters on some rows": format_csv().replace("\n", ",,\n", 50),
    "trailing delimiter on the header": format_csv().replace("\n", ",\n", 1),
    "declared delimiter": "sep=~\n" + format_csv(sep="~"),
    "upper-case header": format_csv(ROWS.rename(columns=str.upper)),
    "metadata": "Year,2024\nregion,all\n\n" + format_csv(),
    "repeated header": format_csv(ROWS[:20])
    + "\ufeff"
    + format_csv(ROWS[20:], quoting=csv.QUOTE_ALL),
    "exponents": format_csv(float_format="%+.8E"),
    "quoted notes": format_csv(ROWS.assign(note='two\nlines, "quoted"')),
    "inches": format_csv(ROWS.assign(note='5" wheel'), sep="\t", quoting=csv.QUOTE_NONE),
}


@pytest.mark.parametrize("name", CSV_VARIANTS)
def test_csv_variant_gives_the_reference_fit(write_file, reference_model, name):
    assert_same_fit(fit_model(write_file(CSV_VARIANTS[name])), reference_model)


@pytest.mark.parametrize("name", ["title", "padded title", "row names", "trailing delimiter"])
def test_dot_formula_detects_the_header(write_file, reference_model, name):
    assert_same_fit(fit_model(write_file(CSV_VARIANTS[name]), "claims ~ ."), reference_model)


@pytest.mark.parametrize(
    ("name", "compress"),
    [
        ("rows.csv.gz", gzip.compress),
        ("ROWS.TSV.BZ2", bz2.compress),
        ("rows.txt.zst", lambda content: pa.compress(content, "zstd", asbytes=True)),
    ],
)
def test_compressed_file_is_read_and_truncation_is_detected(
    write_file, reference_model, name, compress
):
    compressed = compress(format_csv().encode())
    assert_same_fit(fit_model(write_file(compressed, name)), reference_model)
    with pytest.raises(DataError, match="corrupt or truncated"):
        fit_model(write_file(compressed[:-200], name))


def test_unsupported_compression_is_reported(write_file):
    with pytest.raises(DataError, match=r"\.gz, \.bz2"):
        fit_model(write_file(b"PK\x03\x04" * 9, "rows.csv.zip"))


def test_directory_may_mix_file_layouts(tmp_path, write_file, reference_model):
    write_file(format_csv(ROWS[:100]), "1.csv")
    write_file(format_csv(ROWS[100:200].iloc[:, ::-1], sep=";"), "2.csv")
    write_file(format_csv(ROWS[:0]), "3.csv")
    write_file("", "4.csv")
    assert_same_fit(fit_model(write_parts(tmp_path, ROWS[200:])), reference_model)


def test_rows_are_parsed_once_for_all_passes(write_file, monkeypatch):
    open_calls, original_open = [], csv_module.CsvPartition.open
    monkeypatch.setattr(
        csv_module.CsvPartition,
        "open",
        lambda *arguments: open_calls.append(arguments) or original_open(*arguments),
    )
    assert fit_model(write_file(format_csv())).passes > 1
    assert len(open_calls) == 1


def format_with_power(formatter, sep=","):
    return format_csv(ROWS.assign(power=ROWS["power"].map(formatter)), sep=sep)


NUMBER_FORMATS = {
    "decimal commas": format_csv(sep=";", decimal=","),
    "thousands": format_with_power("{:,}".format),
    "both": format_with_power(lambda x: f"{x:,}".translate(str.maketrans(",.", ".,")), ";"),
    "no-break spaces": format_with_power(lambda x: f"{x:,}".replace(",", "\xa0")),
    "full width": format_with_power(lambda x: "".join(chr(ord(char) + 0xFEE0) for char in str(x))),
}


@pytest.mark.parametrize("name", NUMBER_FORMATS)
def test_unambiguous_separators_are_inferred(write_file, reference_model, name):
    assert_same_fit(fit_model(write_file(NUMBER_FORMATS[name])), reference_model)


@pytest.mark.parametrize("template", ["−{}", "({})", "{}-"])
def test_negative_number_notations_are_parsed(write_file, template):
    rows = ROWS.assign(power=(ROWS["power"] - 1500).round(2))
    cells = rows["power"].map(lambda x: template.format(-x) if x < 0 else x)
    assert (rows["power"] < 0).any()
    assert_same_fit(fit_model(write_file(format_csv(rows.assign(power=cells)))), fit_model(rows))


def test_points_beside_a_file_with_decimal_commas_are_ambiguous(write_file, tmp_path):
    write_file(format_csv(sep=";", decimal=","), "1.csv")
    write_file(format_csv(ROWS.assign(power="1.234"), sep=";"), "2.csv")
    with pytest.raises(DataError, match=r"1\.csv has decimal commas.*2\.csv"):
        fit_model(tmp_path)


def test_points_beside_an_unused_column_with_decimal_commas_are_ambiguous(write_file):
    with pytest.raises(DataError, match=r"'rate' .* has decimal commas"):
        fit_model(write_file(format_csv(ROWS.assign(power="1.234", rate="0,5"), sep=";")))


def test_comma_before_three_digits_is_ambiguous(write_file):
    rows = ROWS.assign(power=ROWS["age"] * 101 % 900 + 1000)
    path = write_file(format_csv(rows.assign(power=rows["power"].map("{:,}".format)), sep=";"))
    with pytest.raises(DataError, match=r"'power'.*decimal=','.*thousands=','"):
        fit_model(path)
    assert_same_fit(fit_model(path, thousands=","), fit_model(rows))


AMBIGUOUS_FILES = {
    "decimal commas or lists": (format_csv(decimal=","), "'power'.*decimal=','", {"decimal": ","}),
    "cp1252": (format_csv().encode("cp1252"), "encoding=", {"encoding": "cp1252"}),
    "utf-16": (format_csv(sep="\t").encode("utf-16"), "encoding=", {"encoding": "utf-16"}),
    "padded": (
        format_csv(ROWS.assign(age=ROWS["age"].map("{:03}".format))),
        "'age'.*code or a number",
        {"types": {"age": "number"}},
    ),
}


@pytest.mark.parametrize("name", AMBIGUOUS_FILES)
def test_ambiguity_error_names_the_option_that_resolves_it(write_file, reference_model, name):
    content, pattern, options = AMBIGUOUS_FILES[name]
    with pytest.raises(DataError, match=pattern):
        fit_model(write_file(content))
    assert_same_fit(fit_model(write_file(content), **options), reference_model)


def test_decimal_commas_detected_as_delimiters_are_reported(write_file):
    rows = ROWS[["claims", "power"]].astype(float).assign(x=ROWS["age"] / 7)
    path = write_file(format_csv(rows, sep=";", decimal=","))
    with pytest.raises(DataError, match="delimiter="):
        fit_model(path, "claims ~ power + x", decimal=",")
    model = fit_model(path, "claims ~ power + x", decimal=",", delimiter=";")
    assert_same_fit(model, fit_model(rows, "claims ~ power + x"))


def test_explicit_delimiter_is_used(write_file, reference_model):
    assert_same_fit(fit_model(write_file(format_csv(sep="~")), delimiter="~"), reference_model)


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        ("1,5", {"thousands": ","}),
        ("0,125", {"thousands": ","}),
        ("1.5", {"decimal": ",", "thousands": "."}),
    ],
)
def test_misplaced_separator_is_rejected(write_file, cell, options):
    with pytest.raises(DataError, match=f"'age'.*'{cell}'"):
        fit_model(write_file(format_with_cell("age", cell)), "claims ~ age", **options)


@pytest.mark.parametrize("template", ["${}", "{}%", "({})", "{} kW", "{}kg", "CHF {}", "'{}"])
def test_numbers_with_units_are_not_read_as_a_factor(write_file, template):
    with pytest.raises(DataError, match=r"'power'.*types="):
        fit_model(write_file(format_with_power(template.format)))


@pytest.mark.parametrize("template", ["{} months", "R{}", "{0}-{0}9", "zone {}"])
def test_labels_with_digits_are_a_factor(write_file, template):
    rows = ROWS.assign(region=(ROWS["age"] // 20).map(template.format))
    assert_same_fit(fit_model(write_file(format_csv(rows))), fit_model(rows))


@pytest.mark.parametrize("word", ["unknown", "?", "#DIV/0!"])
def test_text_in_a_numeric_column_is_reported(write_file, word):
    path = write_file(format_with_cell("power", word))
    with pytest.raises(DataError, match=r"'power' of .*rows.csv.*null_values") as error:
        fit_model(path)
    assert repr(word) in str(error.value)
    assert_same_fit(fit_model(path, null_values=[word]), fit_model(ROWS.drop(7)))


@pytest.mark.parametrize("row_slice", [slice(0, 250), slice(35_990, None), slice(0, 35_000)])
def test_text_anywhere_in_a_long_numeric_column_is_reported(write_file, long_rows, row_slice):
    with pytest.raises(DataError, match=r"'power'.*'unknown'"):
        fit_model(write_file(format_with_cell("power", "unknown", row_slice, long_rows)))


def test_long_file_with_quoted_line_breaks_and_leading_nulls_is_read(write_file, long_rows):
    rows = long_rows.assign(note="a\n" * 9, power=long_rows["power"].mask(long_rows.index < 30_000))
    assert_same_fit(fit_model(write_file(format_csv(rows))), fit_model(rows))


@pytest.mark.parametrize("is_long", [False, True])
@pytest.mark.parametrize("line", ["1,east", "1,east,30,900.5,extra", "300 rows exported"])
def test_row_with_wrong_field_count_is_rejected(write_file, long_rows, is_long, line):
    with pytest.raises(DataError, match="do not all have the same fields") as error:
        fit_model(write_file(format_csv(long_rows if is_long else ROWS) + line + "\n"))
    assert line in str(error.value)


def test_unclosed_quote_is_rejected(write_file):
    with pytest.raises(DataError, match="open quote"):
        fit_model(
            write_file(format_csv(ROWS[ROWS["region"].str.isalpha()]).replace(",east", ',"east', 1))
        )


@pytest.mark.parametrize("null_value", ["", " ", "NA", "n/a", "NULL", "NaN", "\\N"])
@pytest.mark.parametrize("name", ["power", "region"])
def test_null_values_are_missing(write_file, name, null_value):
    assert_same_fit(
        fit_model(write_file(format_with_cell(name, null_value))), fit_model(ROWS.drop(7))
    )


def test_na_among_codes_is_ambiguous(write_file):
    rows = ROWS.assign(region=np.resize(["EU", "NA", "APAC"], 300))
    path, model = write_file(format_csv(rows)), fit_model(rows)
    for read_data in (fit_model, model.predict):
        with pytest.raises(DataError, match=r"'region'.*null_values=\[\]"):
            read_data(path)
    assert_same_fit(fit_model(path, null_values=[]), model)


def test_booleans_dates_and_long_integers_are_inferred(write_file):
    days = pd.Timestamp("2023-01-01") + pd.to_timedelta(np.arange(300), "D")
    rows = ROWS.assign(
        old=ROWS["age"] > 50,
        day=days.date,
        time=(days + pd.Timedelta("90min")).tz_localize("UTC"),
        end=np.resize(np.array(["2020-01-01T10:00", "9999-12-31T23:59"], "datetime64[s]"), 300),
        id=2**60 + ROWS["age"] % 3,
    )
    formula = "claims ~ old + month(day) + weekday(time) + year(end) + factor(id)"
    assert_same_fit(
        fit_model(write_file(format_csv(rows).replace("True", "TRUE")), formula),
        fit_model(rows, formula),
    )


def test_integers_give_the_same_levels_as_in_a_frame(write_file):
    formula = "claims ~ factor(doors)"
    rows = ROWS.assign(doors=ROWS["age"] % 3 + 9)
    assert_same_fit(fit_model(write_file(format_csv(rows)), formula), fit_model(rows, formula))


@pytest.mark.parametrize("day", ["01/02/2024", "1.2.2024"])
def test_dates_in_an_unknown_order_are_rejected(write_file, day):
    with pytest.raises(DataError, match=r"'day'.*2024-12-31"):
        fit_model(write_file(format_csv(ROWS.assign(day=day))), "claims ~ day")


def test_invalid_headers_are_reported(write_file):
    with pytest.raises(DataError, match="two columns named 'age'"):
        fit_model(write_file(format_csv(ROWS.assign(x=1)).replace(",x", ",age", 1)))
    with pytest.raises(UsageError, match="no column 'claims'"):
        fit_model(write_file(format_csv(header=False)))
    with pytest.raises(DataError, match="is empty"):
        fit_model(write_file(""))


def test_prediction_uses_the_fitted_types(write_file):
    rows = ROWS.assign(region=np.resize(["01", "1", "2A"], 300))
    model = fit_model(rows)
    new_rows = rows[rows["region"] != "2A"].assign(age=30.5)
    predictions = model.predict(write_file(format_csv(new_rows)), client=False)
    np.testing.assert_allclose(predictions, model.predict(new_rows, client=False))


def test_passthrough_columns_are_copied_verbatim(tmp_path, write_file, reference_model):
    ids = ["007", "NA", " 1.50"] * 100
    reference_model.predict(
        write_file(format_csv(ROWS.assign(id=ids))),
        output=tmp_path / "out",
        keep=["id"],
        client=False,
    )
    assert pq.read_table(tmp_path / "out")["id"].to_pylist() == ids


def test_quoted_line_breaks_are_copied_verbatim(tmp_path, write_file, reference_model):
    notes = ["a\n \nb", "a\r\nb", 'a\r"b"'] * 100
    content = format_csv(ROWS.assign(note=notes), lineterminator="\r\n")
    reference_model.predict(
        write_file(content), output=tmp_path / "out", keep=["note"], client=False
    )
    assert pq.read_table(tmp_path / "out")["note"].to_pylist() == notes


@pytest.mark.parametrize("row_count", [2, 100])
@pytest.mark.parametrize(
    "sections",
    [
        (ROWS, ROWS.assign(agent=1)),
        (ROWS.assign(agent=1), ROWS),
        (ROWS.drop(columns="age"), ROWS),
        (ROWS, ROWS[["claims", "region", "power", "age"]]),
    ],
    ids=["wider", "narrower", "new model column", "reordered"],
)
def test_sections_with_different_headers_are_rejected(write_file, sections, row_count):
    content = format_csv(sections[0][:row_count]) + format_csv(sections[1][row_count:])
    with pytest.raises(DataError, match="header"):
        fit_model(write_file(content))


def test_unnamed_last_field_does_not_shift_the_columns(write_file):
    for rows in (ROWS, ROWS.iloc[:40, ::-1]):
        with pytest.raises(DataError, match="not a row name"):
            fit_model(
                write_file(format_csv(rows[:0]) + format_csv(rows.assign(flag=0), header=False))
            )


def test_column_name_variants_match_unless_they_conflict(tmp_path, write_file, reference_model):
    write_file(format_csv(ROWS[:100].rename(columns={"age": " AGE"})), "1.csv")
    write_file(format_csv(ROWS[100:]), "2.csv")
    assert_same_fit(fit_model(tmp_path), reference_model)
    write_file(format_csv(ROWS[100:].assign(AGE=1)), "2.csv")
    with pytest.raises(DataError, match="'AGE' is another column"):
        fit_model(tmp_path)
    write_parts(tmp_path, ROWS.rename(columns={"age": "age "}))
    with pytest.raises(DataError, match="has 'age ', which differs by case or spaces"):
        fit_model([tmp_path / "2.csv", tmp_path / "*.parquet"])


@pytest.mark.parametrize("variant", ["EAST", "east.", "ｅａｓｔ"])
def test_two_spellings_of_a_level_are_ambiguous(write_file, reference_model, variant):
    path = write_file(format_with_cell("region", variant, ROWS["claims"].idxmax()))
    with pytest.raises(DataError, match=r"'region'.*differ only by case"):
        fit_model(path)
    assert len(fit_model(path, types={"region": "text"}).coef) == len(reference_model.coef) + 1


def test_units_row_is_named(write_file):
    with pytest.raises(DataError, match="row of units"):
        fit_model(write_file(format_csv().replace("\n", "\n,,years,kW\n", 1)))


DAYS = pd.Series(pd.date_range("2024-01-01", periods=len(ROWS)))


@pytest.mark.parametrize(
    "date_format",
    ["%d/%m/%Y", "%-m/%-d/%Y", "%Y.%m.%d", "%d-%b-%Y", "%B %-d, %Y", "%m/%d/%Y %I:%M %p"],
)
def test_unambiguous_date_formats_are_parsed(write_file, date_format):
    path = write_file(format_csv(ROWS.assign(day=DAYS.dt.strftime(date_format))))
    formula = "claims ~ month(day) + weekday(day)"
    assert_same_fit(fit_model(path, formula), fit_model(ROWS.assign(day=DAYS), formula))


@pytest.mark.parametrize("date_format", ["%d/%m/%y", "%d-%b-%y"])
def test_two_digit_years_are_rejected(write_file, date_format):
    with pytest.raises(DataError, match="year of two digits"):
        fit_model(
            write_file(format_csv(ROWS.assign(day=DAYS.dt.strftime(date_format)))), "claims ~ day"
        )


def test_date_order_comes_from_later_rows_or_other_files(tmp_path, write_file, monkeypatch):
    rows, formula = ROWS.assign(day=DAYS.dt.strftime("%d/%m/%Y")), "claims ~ month(day)"
    expected = fit_model(ROWS.assign(day=DAYS), formula)
    with pytest.raises(DataError, match="ambiguous dates"):
        fit_model(write_file(format_csv(rows[:12]), "1.csv"), formula)
    write_file(format_csv(rows[12:]), "2.csv")
    assert_same_fit(fit_model(tmp_path, formula), expected)
    monkeypatch.setattr(csv_module, "_SAMPLE_CHARACTERS", 200)
    assert_same_fit(fit_model(write_file(format_csv(rows)), formula), expected)


def test_model_of_dates_predicts_on_timestamps(write_file):
    rows = ROWS.assign(day=DAYS.dt.date)
    model = fit_model(rows, "claims ~ day")
    path = write_file(format_csv(ROWS.assign(day=DAYS + pd.Timedelta("5h"))))
    np.testing.assert_allclose(model.predict(path, client=False), model.predict(rows, client=False))


def build_total(rows, label):
    return rows[["claims", "power"]].sum().round(2).to_frame().T.assign(region=label)


@pytest.mark.parametrize("label", ["Total", "GRAND TOTAL:", "Summe", "All", None])
def test_last_total_row_is_skipped(write_file, reference_model, label):
    assert_same_fit(
        model := fit_model(write_file(format_csv(pd.concat([ROWS, build_total(ROWS, label)])))),
        reference_model,
    )
    assert model.n_dropped == 0


def test_total_row_above_the_data_or_labelled_in_a_numeric_column(write_file, reference_model):
    total = build_total(ROWS, "Total").assign(age=ROWS["age"].mean())
    assert_same_fit(
        fit_model(write_file(format_csv(pd.concat([total, ROWS])[ROWS.columns]))), reference_model
    )
    assert_same_fit(
        fit_model(write_file(format_csv() + f"Total,,,{ROWS['power'].sum():.2f}\n")),
        reference_model,
    )


@pytest.mark.parametrize("seed", range(12))
def test_totals_are_skipped_and_levels_named_total_are_kept(write_file, monkeypatch, seed):
    generator = np.random.default_rng(seed)
    rows = ROWS.sample(120, random_state=seed).replace({"east": ["Total loss", "All"][seed % 2]})
    rows["claims"] += 1
    boundaries = [0, *sorted(generator.choice(np.arange(1, 120), 8, replace=False)), 120]
    sections = []
    for start, stop in itertools.pairwise(boundaries):
        label = "Subtotal" if seed % 3 else f"{start} Total"
        sections += [rows[start:stop], build_total(rows[start:stop], label).assign(age=40)]
    with_totals = pd.concat([*sections, build_total(rows, "Grand Total").assign(age=40)])
    monkeypatch.setattr("bigglm.io.partitions.BATCH_ROWS", 32)
    expected = fit_model(rows)
    for content in (rows, with_totals):
        assert_same_fit(fit_model(write_file(format_csv(content))), expected)


def test_subtotal_that_is_not_a_sum_is_rejected(write_file):
    sections = [ROWS[start : start + 100] for start in (0, 100, 200)]
    totals = [build_total(section, "Subtotal") for section in (*sections[:2], ROWS[:50])]
    content = pd.concat(itertools.chain(*zip(sections, totals, strict=True)))
    with pytest.raises(DataError, match=r"row 303 .*'Subtotal'"):
        fit_model(write_file(format_csv(content)))


def test_last_row_named_total_without_sums_is_data(write_file):
    assert fit_model(write_file(format_csv() + "1,Total,40,900.5\n")).nobs == len(ROWS) + 1


def test_one_column_with_decimal_commas_is_not_split_into_row_names(write_file):
    path = write_file("claims\n1,5\n2,5\n5,0\n")
    with pytest.raises(DataError, match="delimiter="):
        fit_model(path, "claims ~ 1")


def test_model_with_a_categorical_of_numbers_predicts_on_text_sources(tmp_path, write_file):
    rows = ROWS.assign(doors=pd.Categorical(np.repeat([9, 10, 11], 100)))
    model = fit_model(rows, "claims ~ age + doors")
    rows.to_parquet(tmp_path / "lake", partition_cols=["doors"])
    for data in (write_file(format_csv(rows)), tmp_path / "lake"):
        predictions = model.predict(data, client=False)
        np.testing.assert_allclose(predictions, model.predict(rows, client=False))
