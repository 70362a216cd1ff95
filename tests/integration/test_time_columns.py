"""Dates, timestamps and durations keep their unit and time zone in every interface."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import bigglm

ZONE = "America/Los_Angeles"
ROW_COUNT = 400
INSTANTS = pd.Series(pd.date_range("2024-01-01", periods=ROW_COUNT, freq="17h", tz=ZONE))
FRAME = pd.DataFrame({"y": np.random.default_rng(0).normal(size=ROW_COUNT), "time": INSTANTS})
WEEKDAY_MEANS = FRAME.groupby(INSTANTS.dt.day_of_week)["y"].transform("mean")
FORMULA = "y ~ factor(weekday(time))"
DAY_COUNTS = np.arange(ROW_COUNT) % 60
MIDNIGHTS = INSTANTS.dt.tz_localize(None).dt.normalize()
SPANS = pd.DataFrame(
    {
        "y": FRAME["y"],
        "start": MIDNIGHTS.dt.date,
        "end": (MIDNIGHTS + pd.to_timedelta(DAY_COUNTS, "D")).dt.date,
        "time": INSTANTS,
        "naive": MIDNIGHTS,
        "term": pd.to_timedelta(np.arange(ROW_COUNT) % 23 + 10, "D"),
    }
)


def convert_zone(zone, frame=FRAME):
    return frame.assign(time=frame["time"].dt.tz_convert(zone))


def write_frames(directory, *frames, **options):
    for index, frame in enumerate(frames):
        frame.to_parquet(directory / f"part-{index}.parquet", **options)
    return str(directory)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "weekday.bigglm"
    bigglm.fit(FORMULA, FRAME).save(path)
    return bigglm.load(path)


@pytest.mark.parametrize("zone", ["UTC", "Asia/Tokyo", "+05:30"])
def test_new_data_is_read_in_the_fitted_zone(model, zone, tmp_path):
    frame = convert_zone(zone)
    for data in (frame, write_frames(tmp_path, frame), bigglm.dataset(frame).persist()):
        assert_allclose(model.predict(data), WEEKDAY_MEANS)
        assert_allclose(model.residuals(data), FRAME["y"] - WEEKDAY_MEANS)
        refitted = model.refit(data)
        assert_allclose(refitted.coef, model.coef)
        assert_allclose(refitted.predict(convert_zone("Europe/Paris")), WEEKDAY_MEANS)


def test_naive_timestamps_are_wall_clock_times_in_the_fitted_zone(model):
    assert_allclose(model.predict(FRAME.assign(time=INSTANTS.dt.tz_localize(None))), WEEKDAY_MEANS)


def test_model_of_naive_timestamps_rejects_a_time_zone():
    model = bigglm.fit(FORMULA, FRAME.assign(time=INSTANTS.dt.tz_localize(None)))
    with pytest.raises(bigglm.DataError, match=f"'time'.*time zone {ZONE}"):
        model.predict(FRAME)


def test_refit_filters_and_prunes_in_the_fitted_zone(tmp_path):
    model = bigglm.fit("y ~ 1", FRAME, where="time < '2024-03-01'")
    directory = write_frames(tmp_path, convert_zone("Pacific/Auckland"), row_group_size=1)
    assert model.refit(directory).nobs == (INSTANTS < "2024-03-01").sum()


def test_files_in_different_zones_need_one_where_it_matters(tmp_path):
    directory = write_frames(tmp_path, FRAME[:200], convert_zone("UTC")[200:])
    assert_allclose(bigglm.fit("y ~ time", directory).coef, bigglm.fit("y ~ time", FRAME).coef)
    for formula, where in ((FORMULA, None), ("y ~ 1", "time > '2024-05-01'")):
        with pytest.raises(bigglm.DataError, match="time zone of column 'time'"):
            bigglm.fit(formula, directory, where=where)
    model = bigglm.fit(FORMULA, bigglm.dataset(directory, types={"time": f"timestamp[{ZONE}]"}))
    assert_allclose(model.predict(directory), WEEKDAY_MEANS)
    assert_allclose(model.refit().predict(directory), WEEKDAY_MEANS)


def test_unknown_zone_is_rejected():
    with pytest.raises(bigglm.UsageError, match="Europe/Paris"):
        bigglm.dataset(FRAME, types={"time": "timestamp[Europe/Pariss]"})


def test_timestamps_read_as_dates_keep_their_zone():
    model = bigglm.fit(FORMULA, bigglm.dataset(FRAME, types={"time": "date"}))
    assert_allclose(model.predict(convert_zone("Asia/Tokyo")), WEEKDAY_MEANS)


def test_model_of_dates_takes_midnights_and_rejects_instants():
    model = bigglm.fit(FORMULA, FRAME.assign(time=SPANS["start"]))
    for midnights in (MIDNIGHTS, MIDNIGHTS.dt.tz_localize("Asia/Tokyo")):
        assert_allclose(model.predict(FRAME.assign(time=midnights)), WEEKDAY_MEANS)
    with pytest.raises(bigglm.DataError, match="fitted to dates"):
        model.predict(convert_zone("UTC"))


def test_date_compares_with_a_timestamp_at_local_midnight():
    assert bigglm.fit("y ~ 1", SPANS, where="time >= end").nobs == (DAY_COUNTS == 0).sum()


def test_dates_in_one_file_and_timestamps_in_another_have_no_unit(tmp_path):
    timestamps = SPANS[300:].astype({"start": "datetime64[us]", "end": "datetime64[us]"})
    directory = write_frames(tmp_path, SPANS[:300], timestamps)
    for formula in ("y ~ I(end - start)", "y ~ start"):
        with pytest.raises(bigglm.DataError, match="date in some files and a timestamp in others"):
            bigglm.fit(formula, directory)
    assert (
        bigglm.fit("y ~ month(end)", directory, where="end > start").nobs
        == DAY_COUNTS.astype(bool).sum()
    )
    dates = bigglm.dataset(directory, types={"start": "date", "end": "date"})
    slope = np.polyfit(DAY_COUNTS, FRAME["y"], 1)[0]
    assert_allclose(bigglm.fit("y ~ I(end - start)", dates).coef.iloc[1], slope)


@pytest.mark.parametrize(
    "expression",
    [
        "end - start > term",
        "end - start > term / 2",
        "start + term > end",
        "naive - start > 5",
        "(end - start) / term > 1",
        "pmin(end, naive) > 0",
        "start + 30 > naive",
    ],
)
def test_days_and_seconds_never_mix(expression):
    for formula, where in ((f"y ~ I({expression})", None), ("y ~ 1", expression)):
        with pytest.raises(bigglm.FormulaError, match="mixes days and seconds"):
            bigglm.fit(formula, SPANS, where=where)


def test_naive_and_zoned_columns_are_not_subtracted():
    with pytest.raises(bigglm.FormulaError, match="naive, which has no time zone"):
        bigglm.fit("y ~ I(time - naive)", SPANS)


@pytest.mark.parametrize("where", ["start >= 2024-06-01", "start > 20240601", "time < 2025"])
def test_unquoted_date_is_rejected(where):
    with pytest.raises(bigglm.FormulaError, match="Quote a date"):
        bigglm.fit("y ~ 1", SPANS, where=where)


def test_durations_and_plain_numbers_are_not_interchanged():
    days = SPANS.assign(term=SPANS["term"].dt.days)
    for fitted, new in ((SPANS, days), (days, SPANS)):
        with pytest.raises(bigglm.DataError, match="duration counts seconds"):
            bigglm.fit("y ~ term", fitted).predict(new)
    model, seconds = bigglm.fit("y ~ term", SPANS), days.assign(term=days["term"] * 86400)
    assert_allclose(
        model.predict(bigglm.dataset(seconds, types={"term": "number"})), model.predict(SPANS)
    )


@pytest.mark.parametrize("date_format", ["%Y%m%d", "%d/%m/%Y", "%Y-%m", "%Y-%-m-%-d"])
def test_window_rejects_text_that_is_not_an_iso_date(tmp_path, date_format):
    table = pa.table({"y": FRAME["y"], "day": MIDNIGHTS.dt.strftime(date_format)})
    pq.write_table(table, tmp_path / "rows.parquet", row_group_size=50)
    window = bigglm.Window("day", "2024-06-01", "2025-05-31")
    with pytest.raises(bigglm.BigGLMError, match="not a date"):
        bigglm.fit("y ~ 1", bigglm.dataset(tmp_path, window=window))
