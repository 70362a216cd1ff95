"""The metric of each gate, and the runs that it blocks."""

import datetime
import os

import numpy as np
import pandas as pd
import pytest
from nightly import Lake, get_date, get_failed_gates, get_gate_result, make_daily_rows
from scipy.special import xlogy

import bigglm

HOLDOUT = {
    "where": "id %% 4 == 0",
    "max_deviance_increase": 0.01,
    "max_ae_error": 0.3,
    "max_ae_change": 0.1,
}


@pytest.fixture
def lake(tmp_path):
    return Lake(tmp_path)


@pytest.mark.parametrize(
    "format_date",
    [lambda date: date, str, lambda date: pd.Timestamp(f"{date} 23:30", tz="America/Chicago")],
    ids=["date", "text", "timestamp"],
)
def test_stale_rows(lake, format_date):
    for day in (1, 2, 3):
        lake.add_day(day, make_daily_rows(day).assign(written=format_date(get_date(day))))
    lake.add_day(9, make_daily_rows(9).assign(written=format_date(get_date(900))))
    lake.update_job(gates={"max_age_days": 2, "date_column": "written"})
    assert get_gate_result(lake.run_job(4), "max_age_days").value == 1
    assert get_gate_result(lake.run_job(5, "unchanged"), "max_age_days").value == 2
    assert get_failed_gates(lake.run_job(6, "gated")) == ["max_age_days"]
    assert lake.get_statuses() == ["live"]


def test_age_is_counted_from_the_end_of_the_window(lake):
    lake.update_job(
        gates={"max_age_days": 1}, data={"window": {"column": "written", "days": 9, "lag": 30}}
    )
    assert get_gate_result(lake.run_job(34), "max_age_days").value == 1
    assert get_failed_gates(lake.run_job(35, "gated")) == ["max_age_days"]


def test_stale_date_partitions(lake, client):
    for day in (1, 2, 3):
        (directory := lake.data / f"loaded={get_date(day)}").mkdir()
        (lake.data / f"day-{day}.parquet").rename(directory / "part.parquet")
    lake.update_job(gates={"max_age_days": 1}, data={"window": {"column": "loaded", "days": 4}})
    lake.update_job(cluster={"scheduler": client.scheduler.address} if client else {})
    assert get_gate_result(lake.run_job(4), "max_age_days").value == 1
    outcome = lake.run_job(5, "gated")
    assert get_failed_gates(outcome) == ["max_age_days"]
    assert len(lake.read_record(outcome.version)["inputs"]) == 2


def test_stale_files(lake):
    for day, file in enumerate(sorted(lake.data.iterdir()), 1):
        noon = datetime.datetime.combine(get_date(day), datetime.time(12), datetime.UTC).timestamp()
        os.utime(file, (noon, noon))
    lake.update_job(gates={"max_age_days": 1})
    assert get_gate_result(lake.run_job(4), "max_age_days").value == 1
    assert get_gate_result(lake.run_job(5, "gated"), "max_age_days").value == 2


def test_rows_are_counted_before_frequency_weights(lake):
    lake.update_job(
        model={"freq_weights": "id * 0 + 100"}, gates={"min_rows": 8000, "max_dropped": 0.1}
    )
    lake.add_day(
        3, make_daily_rows(3).assign(power=lambda frame: frame.power.mask(frame.index < 1800))
    )
    outcome = lake.run_job(3, "gated")
    assert get_failed_gates(outcome) == ["min_rows", "max_dropped"]
    assert (
        get_gate_result(outcome, "min_rows").value,
        get_gate_result(outcome, "max_dropped").value,
    ) == (7200, 0.2)


def test_increase_in_dropped_rows_is_gated_by_default(lake):
    def add_day_with_missing_fuel(day, row_count):
        lake.add_day(
            day,
            make_daily_rows(day).assign(
                fuel=lambda frame: frame.fuel.mask(frame.index < row_count)
            ),
        )

    add_day_with_missing_fuel(3, 900)
    lake.run_job(3)
    add_day_with_missing_fuel(4, 300)
    lake.run_job(4)
    add_day_with_missing_fuel(5, 600)
    assert get_gate_result(lake.run_job(5, "gated"), "max_dropped_increase").value == pytest.approx(
        0.02
    )
    assert lake.load_live_model().nobs == 10_800


@pytest.mark.filterwarnings("ignore::bigglm.SeparationWarning")
def test_separation_is_gated_by_default_until_promoted(lake):
    lake.run_job(3)
    lake.add_day(4, make_daily_rows(4, 20).assign(region="isles", claims=0))
    outcome = lake.run_job(4, "gated")
    assert "region[isles]" in get_gate_result(outcome, "separation").message
    lake.promote_version(outcome.version)
    lake.add_day(5)
    lake.update_job(gates={"max_drift": 1})
    lake.run_job(5)
    lake.add_day(6, make_daily_rows(6, 20).assign(region="moors", claims=0))
    assert get_failed_gates(lake.run_job(6, "gated")) == ["separation"]
    lake.update_job(gates={"separation": False})
    lake.run_job(6)


def test_drift_is_absolute_and_may_differ_by_term(lake):
    lake.update_job(model={"formula": "claims ~ region + fuel"}, gates={"max_drift": 0.3})
    assert get_gate_result(lake.run_job(3), "max_drift").result == "skipped"
    old = lake.load_live_model()
    inflated = make_daily_rows(4).assign(
        claims=lambda frame: frame.claims * np.where(frame.fuel == "diesel", 1, 5)
    )
    lake.add_day(4, pd.concat([inflated, make_daily_rows(5, 200).assign(region="isles", claims=9)]))
    outcome = lake.run_job(4, "gated")
    change = bigglm.load(lake.output / "versions" / outcome.version).coef - old.coef
    assert get_gate_result(outcome, "max_drift").value == pytest.approx(change["fuel[gasoline]"])
    lake.update_job(gates={"max_drift_by_term": {"fuel": 2, "regio": 1}})
    outcome = lake.run_job(4, "gated")
    assert get_failed_gates(outcome) == ["max_drift_by_term.regio"]
    assert "Did you mean 'region'?" in get_gate_result(outcome, "max_drift_by_term.regio").message
    lake.update_job(gates={"max_drift_by_term": {"fuel": 2}})
    max_other_change = change.drop("fuel[gasoline]").abs().max()
    assert get_gate_result(lake.run_job(4), "max_drift").value == pytest.approx(max_other_change)


@pytest.mark.parametrize(
    ("corrupt_rows", "message"),
    [
        (lambda rows: rows.assign(power=90.0), "log(power) (aliased)"),
        (lambda rows: rows.assign(region=rows.region.str.upper()), "Intercept (not_comparable)"),
    ],
)
def test_drift_that_cannot_be_measured_fails(lake, corrupt_rows, message):
    lake.update_job(gates={"max_drift": 1e9})
    lake.run_job(3)
    for day in (1, 2, 3):
        lake.add_day(day, corrupt_rows(make_daily_rows(day)))
    assert message in get_gate_result(lake.run_job(4, "gated"), "max_drift").message


def test_drift_fails_when_every_coefficient_is_new(lake):
    lake.update_job(model={"formula": "claims ~ 0 + region"}, gates={"max_drift": 1e9})
    lake.run_job(3)
    for day in (1, 2, 3):
        lake.add_day(day, make_daily_rows(day).assign(region=lambda rows: rows.region.str.upper()))
    assert get_failed_gates(lake.run_job(4, "gated")) == ["max_drift"]


def test_the_holdout_compares_both_models_on_the_same_unfitted_rows(lake, client):
    lake.update_job(gates={"holdout": HOLDOUT}, model={"where": "age > 20", "weights": "exposure"})
    lake.update_job(cluster={"scheduler": client.scheduler.address} if client else {})
    lake.run_job(3)
    old = lake.load_live_model()
    new_rows = make_daily_rows(4).astype({"id": float})
    new_rows.loc[:599, "region"], new_rows.loc[2900:, "id"] = "isles", np.nan
    lake.add_day(4, new_rows)
    outcome, new = lake.run_job(4), lake.load_live_model()
    rows = pd.read_parquet(sorted(lake.data.iterdir())[:3])
    rows = pd.concat([rows, new_rows], ignore_index=True).query("age > 20")
    holdout = rows[rows.id % 4 == 0]
    assert new.nobs == len(rows) - len(holdout)
    common = holdout[holdout.region != "isles"]
    y, weight = common.claims.to_numpy(), common.exposure.to_numpy()
    means = [model.predict(common).to_numpy() for model in (new, old)]
    deviances = [weight @ (xlogy(y, y / mean) - y + mean) for mean in means]
    ratios = [weight @ y / (weight @ mean) for mean in means]
    expected = {
        "max_deviance_increase": deviances[0] / deviances[1] - 1,
        "max_ae_error": abs(ratios[0] - 1),
        "max_ae_change": abs(ratios[0] - ratios[1]),
    }
    for name, value in expected.items():
        gate = get_gate_result(outcome, f"holdout.{name}")
        assert gate.value == pytest.approx(value, abs=1e-10)
        assert f"{len(common):,} rows, leaving out {len(holdout) - len(common)}" in gate.message


def test_holdout_gates_corrupt_data_and_a_worse_model(lake):
    lake.update_job(gates={"holdout": HOLDOUT})
    lake.run_job(3)
    # The new model fits the corrupt rows better than the live one, so only this gate fails.
    lake.add_day(4, make_daily_rows(4).assign(claims=lambda frame: 3 * frame.claims))
    assert get_failed_gates(lake.run_job(4, "gated")) == ["holdout.max_ae_change"]
    lake.add_day(4)
    lake.update_job(model={"formula": "claims ~ fuel"})
    assert get_failed_gates(lake.run_job(4, "gated")) == ["holdout.max_deviance_increase"]


def test_empty_holdout_fails_every_holdout_gate(lake):
    lake.update_job(gates={"holdout": HOLDOUT | {"where": "id < 0"}})
    outcome = lake.run_job(3, "gated")
    lake.promote_version(outcome.version)
    lake.add_day(4)
    assert len(get_failed_gates(lake.run_job(4, "gated"))) == 3


def test_holdout_with_an_incomparable_live_model(lake):
    lake.run_job(3)
    lake.update_job(gates={"holdout": HOLDOUT})
    assert "may have seen" in get_gate_result(lake.run_job(3), "holdout.max_ae_change").message
    lake.update_job(model={"family": "negative_binomial(5)"})
    outcome = lake.run_job(3)
    assert get_gate_result(outcome, "holdout.max_deviance_increase").result == "skipped"
    assert get_gate_result(outcome, "holdout.max_ae_change").result == "passed"
    for day in (1, 2, 3):
        lake.add_day(day, make_daily_rows(day).drop(columns="fuel"))
    lake.update_job(model={"formula": "claims ~ region + offset(log(exposure))"})
    assert (
        "no column 'fuel'"
        in get_gate_result(lake.run_job(4, "gated"), "holdout.max_ae_change").message
    )
