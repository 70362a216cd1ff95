"""Residuals, influence and intervals: output modes and edge cases."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from synthetic import make_policies

import bigglm

ROWS = make_policies(2_000, seed=9).set_axis(np.arange(2_000) * 3)
CALLS = {
    "residuals": lambda model, data, **options: model.residuals(data, **options),
    "influence": lambda model, data, **options: model.influence(data, **options),
    "interval": lambda model, data, **options: model.predict(
        data, interval="confidence", **options
    ),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_all_output_modes_agree(local_fit, call, client, tmp_path):
    rows = ROWS.assign(power=ROWS["power"].mask(ROWS["age"] == 40))
    expected = pd.DataFrame(call(local_fit, rows, client=False))
    assert expected.index.equals(rows.index)
    assert expected.isna().all(axis=1).equals(rows["power"].isna())
    lazy = call(local_fit, dd.from_pandas(rows, npartitions=3))
    pd.testing.assert_frame_equal(pd.DataFrame(lazy.compute(scheduler="sync")), expected)
    call(local_fit, rows, output=tmp_path / "out", keep="age", client=client)
    written = pd.read_parquet(tmp_path / "out")
    assert list(written) == ["age", *expected]
    assert_allclose(written[list(expected)], expected)
    filtered = pd.DataFrame(call(local_fit, bigglm.dataset(rows, where="age > 60"), client=client))
    pd.testing.assert_frame_equal(filtered, expected[rows["age"] > 60])


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_no_rows_and_unseen_levels(local_fit, call, tmp_path):
    assert call(local_fit, ROWS[:0]).empty
    call(local_fit, bigglm.dataset(ROWS, where="age > 200"), output=tmp_path / "none")
    assert list(pd.read_parquet(tmp_path / "none")) == list(pd.DataFrame(call(local_fit, ROWS)))
    with_unseen_level = ROWS[:3].assign(region=["east", "moon", "west"])
    with pytest.raises(bigglm.DataError, match="moon"):
        call(local_fit, with_unseen_level)
    for row_count in (3, 1):
        actual = pd.DataFrame(
            call(local_fit, with_unseen_level.iloc[[1, 0, 2][:row_count]], unseen="nan")
        )
        assert actual.isna().all(axis=1).tolist() == [True, False, False][:row_count]


def test_passthrough_column_cannot_shadow_an_output(local_fit, tmp_path):
    with pytest.raises(bigglm.UsageError, match="'leverage'"):
        local_fit.influence(ROWS.assign(leverage=1), output=tmp_path / "out", keep="leverage")


def test_zero_weight_rows_may_contain_invalid_values():
    rows = ROWS.assign(w=1.0, outcome=np.where(ROWS["claims"] > 0, "yes", "no"))
    first = rows.index[:5]
    rows.loc[first, "w"] = 0
    rows.loc[first[1], "power"], rows.loc[first[2], "region"] = 0, "moon"
    rows.loc[first[3], "outcome"], rows.loc[first[4], "power"] = "maybe", np.nan
    model = bigglm.fit("outcome ~ region + log(power)", rows, family="binomial", weights="w")
    assert_allclose(model.residuals(rows)[first], [0, 0, 0, 0, np.nan])
    assert_allclose(model.influence(rows).loc[first, "leverage"], [0, 0, 0, 0, np.nan])
    residual = (rows["claims"].iloc[0] > 0) - model.predict(rows[:1]).iloc[0]
    assert_allclose(model.residuals(rows, "response")[first], [residual, *[np.nan] * 4])


def test_rows_without_trials():
    rows = pd.DataFrame({"wins": [0, 1, 2, 1], "losses": [0, 2, 1, 1]})
    model = bigglm.fit("cbind(wins, losses) ~ 1", rows, family="binomial")
    assert model.residuals(rows, "pearson")[0] == 0
    assert_allclose(model.residuals(rows, "response"), [np.nan, -1 / 6, 1 / 6, 0], atol=1e-9)


def test_separated_baseline_preserves_other_rows():
    rows = ROWS.assign(claims=ROWS["claims"].where(ROWS["region"] != "centre", 0))
    unseparated = rows[rows["region"] != "centre"]
    with pytest.warns(bigglm.SeparationWarning):
        model = bigglm.fit("claims ~ region + age", rows, family="poisson")
    reduced = bigglm.fit("claims ~ region + age", unseparated, family="poisson")
    leverage = model.influence(rows)["leverage"]
    assert_allclose(
        leverage[unseparated.index], reduced.influence(unseparated)["leverage"], rtol=1e-5
    )
    assert not leverage.drop(unseparated.index).any()
    assert_allclose(
        *(CALLS["interval"](fitted, unseparated) for fitted in (model, reduced)), rtol=1e-5
    )


def test_leverage_is_accurate_for_nearly_collinear_columns():
    rows = ROWS.assign(year=1900 + ROWS["age"])
    raw = bigglm.fit("power ~ fuel + poly(year, 4, raw=TRUE)", rows)
    orthogonal = bigglm.fit("power ~ fuel + poly(year, 4)", rows)
    assert_allclose(raw.influence(rows), orthogonal.influence(rows), rtol=1e-4, atol=1e-10)


def test_cooks_distance_is_nan_at_leverage_one():
    rows = ROWS.assign(region=["alone", *ROWS["region"][1:]])
    actual = bigglm.fit("power ~ region + age", rows).influence(rows)
    assert_allclose(actual.iloc[0], [1, np.nan])
    assert_allclose(actual["leverage"].sum(), 7)


@pytest.mark.parametrize(
    ("link", "side", "expected"),
    [
        ("inverse", "conf_high", np.inf),
        ("negative_inverse", "conf_high", np.inf),
        ("inverse_squared", "conf_high", np.inf),
        ("sqrt", "conf_low", 0),
    ],
)
def test_interval_is_clipped_to_the_link_domain(link, side, expected):
    rows = pd.DataFrame({"y": [1.0, 2.0, 30.0]})
    model = bigglm.fit("y ~ 1", rows, family="gamma", link=link)
    actual = model.predict(rows, interval="confidence", level=0.99).iloc[0]
    assert actual["conf_low"] < actual["prediction"] < actual["conf_high"]
    assert actual[side] == expected


def test_intervals_on_the_link_scale_and_per_unit(local_fit):
    mean = local_fit.predict(ROWS, interval="confidence")
    per_unit = local_fit.predict(
        ROWS.drop(columns="exposure"), "link", "error", False, "confidence"
    )
    assert_allclose(np.exp(per_unit).mul(ROWS["exposure"], axis=0), mean)


def test_prediction_intervals_cover_under_a_log_link():
    rng = np.random.default_rng(0)
    x, w = rng.random(20_000), rng.uniform(0.2, 5, 20_000)
    rows = pd.DataFrame({"x": x, "w": w, "y": rng.normal(np.exp(2 + x), w**-0.5)})
    model = bigglm.fit("y ~ x", rows, link="log", weights="w")
    intervals = model.predict(rows, interval="prediction", level=0.8)
    assert_allclose(
        rows["y"].between(intervals["conf_low"], intervals["conf_high"]).mean(), 0.8, atol=0.01
    )


def test_invalid_arguments_are_rejected(local_fit):
    for call, message in [
        (lambda: local_fit.predict(ROWS, interval="prediction"), "gaussian family"),
        (lambda: local_fit.predict(ROWS, interval="conf"), "Unknown interval type"),
        (lambda: local_fit.predict(ROWS, interval="confidence", level=95), "between 0 and 1"),
        (lambda: local_fit.residuals(ROWS, "pearsons"), "Did you mean 'pearson'"),
    ]:
        with pytest.raises(bigglm.UsageError, match=message):
            call()
