"""The tables of `diagnose`, compared with the same sums computed on in-memory frames."""

import dataclasses
import pickle

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from synthetic import make_policies, write_parts

import bigglm
from bigglm.io.partitions import PartitionGroup
from bigglm.linalg.covariance import Covariance

TABLES = [
    "deviance",
    "residuals",
    "qq",
    "actual_vs_expected",
    "calibration",
    "lift",
    "lorenz",
    "roc",
    "effects",
]
DATA = make_policies(8000, seed=2).assign(w=lambda frame: 1.0 + frame.age % 2, id=range(8000))
FORMULA = "claims ~ region * fuel + age + I(age^2) + log(power) + offset(log(exposure))"


@pytest.fixture(scope="module")
def model():
    return bigglm.fit(FORMULA, DATA, family="quasipoisson", weights="w", where="id < 5000")


@pytest.fixture(scope="module")
def diagnostics(model):
    return model.diagnose(DATA)


def assert_same_tables(first, second, rtol):
    assert_allclose(first.statistics, second.statistics, rtol)
    for name in TABLES:
        pd.testing.assert_frame_equal(
            getattr(first, name), getattr(second, name), rtol=rtol, atol=rtol
        )


def test_statistics_match_evaluate_and_fitted_rows_are_detected(model, diagnostics):
    scores = model.evaluate(DATA)
    assert_allclose(diagnostics.statistics[scores.index], scores)
    assert diagnostics.statistics.nobs == 8000 and not diagnostics.on_fitted_rows
    assert "not just the rows" in diagnostics.influence.attrs["approximate"]
    assert model.diagnose(bigglm.dataset(DATA, where="id < 5000")).on_fitted_rows
    assert "gini" in repr(pickle.loads(pickle.dumps(diagnostics)))


def test_band_sums_are_exact(model, diagnostics):
    mean = model.predict(DATA)
    rate, cell = mean / DATA.exposure, DATA.region + ":" + DATA.fuel
    rows = DATA.assign(**{"(fitted)": mean, "region:fuel": cell})
    for (name, label), band in diagnostics.residuals.iterrows():
        tolerance = 1e-12 * abs(band.low)
        is_in_band = (
            rows[name] == label
            if np.isnan(band.low)
            else rows[name].between(band.low - tolerance, band.high + tolerance)
        )
        w, y, mu = DATA.w[is_in_band], DATA.claims[is_in_band], mean[is_in_band]
        exposure, error = w @ DATA.exposure[is_in_band], np.sqrt(model.dispersion * (w @ mu))
        expected = [is_in_band.sum(), exposure, w @ (y - mu) / exposure, w @ (y - mu) / error]
        assert_allclose(band[["rows", "exposure", "residual", "z"]], expected, atol=1e-9)
        if name == "(fitted)":
            pearson = (w * (y - mu) ** 2 / mu).mean()
            assert_allclose(diagnostics.deviance.dispersion[label], pearson)
        else:
            totals = diagnostics.actual_vs_expected.loc[name].loc[label, ["actual", "expected"]]
            assert_allclose(totals, [w @ y, w @ mu])
    assert set(diagnostics.residuals.rows.groupby("predictor").sum()) == {8000}
    for band in diagnostics.calibration.itertuples():
        is_in_band = rate.between(band.low * (1 - 1e-12), band.high * (1 + 1e-12))
        assert_allclose(band.actual, DATA.w[is_in_band] @ DATA.claims[is_in_band])


def test_lift_is_weighted_by_exposure_and_splits_ties():
    data = pd.DataFrame({"g": list("aabb"), "y": [1, 0, 3, 5], "e": [2.0, 0.5, 3.0, 4.5]})
    diagnostics = bigglm.fit("y ~ g + offset(log(e))", data, family="poisson").diagnose(data)
    low, high = 1 / 2.5, 8 / 7.5
    assert_allclose(diagnostics.lift.actual_rate, [low, low, (low + high) / 2, *[high] * 7])
    assert_allclose(diagnostics.lift.lift, diagnostics.lift.actual_rate / 0.9)
    assert_allclose(np.interp(0.25, diagnostics.lorenz.exposure, diagnostics.lorenz.actual), 1 / 9)
    assert not diagnostics.lift.attrs["approximate"] and diagnostics.roc.empty


def test_auc_matches_mann_whitney_within_its_bound_and_counts_trials():
    data = make_policies(40_000, seed=3).assign(
        hit=lambda frame: np.where(frame.claims > 0, "yes", "no")
    )
    model = bigglm.fit("hit ~ region + age + power", data, family="binomial")
    diagnostics, hit, probability = model.diagnose(data), data.claims > 0, model.predict(data)
    exact = (
        stats.mannwhitneyu(probability[hit], probability[~hit]).statistic / hit.sum() / (~hit).sum()
    )
    assert (
        abs(diagnostics.statistics.auc - exact)
        <= diagnostics.statistics.attrs["errors"]["auc"]
        < 1e-3
    )
    assert "AUC is within" in diagnostics.statistics.attrs["approximate"]
    assert_allclose(np.trapezoid(*diagnostics.roc.to_numpy().T[::-1]), exact, atol=1e-4)
    cells = data.assign(s=hit, f=~hit).groupby("region")[["s", "f"]].sum().reset_index()
    grouped = bigglm.fit("cbind(s, f) ~ region", cells, family="binomial").diagnose(cells)
    single = bigglm.fit("hit ~ region", data, family="binomial").diagnose(data)
    assert_allclose(grouped.statistics[["auc", "gini"]], single.statistics[["auc", "gini"]])


def test_effects_are_differences_of_predictions(model, diagnostics):
    reference = diagnostics.effects.attrs["reference"]
    base = {
        name: float(value) if name in ("age", "power") else value
        for name, value in reference.items()
    }

    def predict_link(**overrides):
        return model.predict(pd.DataFrame(base | overrides), "link", offset=False).to_numpy()

    origin = predict_link(age=[base["age"]])
    for name in ("age", "power"):
        curve = diagnostics.effects.loc[name]
        assert_allclose(
            curve.effect, predict_link(**{name: curve.value.to_numpy()}) - origin, atol=1e-6
        )
    cells = diagnostics.effects.loc["region:fuel"]
    changed = predict_link(region=cells.index, fuel=cells.by.str.removeprefix("fuel = ").to_numpy())
    assert_allclose(cells.relativity, np.exp(changed - origin))
    ages = diagnostics.effects.loc["age"]
    rows = np.stack([ages.value - base["age"], ages.value**2 - base["age"] ** 2], axis=1)
    cov = model.cov_of(["age", "I(age^2)"]).to_numpy()
    assert_allclose(ages.std_error, np.sqrt((rows @ cov * rows).sum(axis=1)))
    north = diagnostics.effects.loc["region"].loc["north", ["conf_low", "conf_high"]].astype(float)
    assert_allclose(north, model.table().loc["region[north]", ["conf_low", "conf_high"]])
    assert "fuel = diesel" in diagnostics.effects.attrs["notes"]["region"]


@pytest.mark.parametrize("source_format", ["parquet", "csv", "frame"])
def test_influential_row_locations_account_for_filters_and_missing_values(tmp_path, source_format):
    data = DATA.assign(block=DATA.id // 500 % 2, age=DATA.age.where(DATA.id % 9 > 0))
    data.loc[6601, "claims"] = 30
    source = data
    if source_format == "parquet":
        source = write_parts(tmp_path, data, 2, 500)
    elif source_format == "csv":
        data.to_csv(source := tmp_path / "all.csv", index=False)
    rows = bigglm.dataset(source, where="block == 1")
    model = bigglm.fit("claims ~ age + power", rows, family="poisson")
    table = model.diagnose(rows).influence
    used = data[(data.block == 1) & data.age.notna()]
    x, mu = np.c_[np.ones(len(used)), used.age, used.power], model.predict(used).to_numpy()
    leverage = (np.linalg.qr(x * np.sqrt(mu)[:, None])[0] ** 2).sum(axis=1)
    cook = ((used.claims - mu) ** 2 / mu * leverage / (1 - leverage) ** 2 / 3).nlargest(20)
    assert_allclose(table.cooks_distance, cook, rtol=1e-5)
    assert table.claims.iloc[0] == 30
    ids = [
        pq.read_table(file)["id"][row].as_py() if source_format == "parquet" else row
        for file, row in table.index
    ]
    assert ids == list(cook.index)


def test_cooks_distance_of_a_new_row_is_the_effect_of_adding_it():
    new = DATA[100:200].assign(power=lambda frame: frame.power.where(frame.id != 150, 5000))
    model = bigglm.fit("age ~ power", DATA[:100])
    first = model.diagnose(new).influence.iloc[0]
    changed = bigglm.fit("age ~ power", pd.concat([DATA[:100], new.loc[[150]]])).coef - model.coef
    assert first.name == ("the frame", 50) and first.leverage > 1
    assert_allclose(first.cooks_distance, changed @ np.linalg.solve(model.cov, changed) / 2)


def test_two_passes_read_once_and_agree_across_executors(
    local_fit, parts, portfolio, cluster, monkeypatch
):
    remote = local_fit.diagnose(str(parts), client=cluster)
    row_counts, iterate_batches = [], PartitionGroup.iterate_batches
    monkeypatch.setattr(
        PartitionGroup,
        "iterate_batches",
        lambda unit: row_counts.append(unit.row_count) or iterate_batches(unit),
    )
    # Where memory allocation is slow, local files are reread rather than cached.
    monkeypatch.setattr(PartitionGroup, "is_expensive_to_reread", True)
    diagnostics = local_fit.diagnose(str(parts), client=False)
    assert diagnostics.passes == 2 and sum(row_counts) == len(portfolio)
    assert_same_tables(diagnostics, remote, 0)
    assert diagnostics.influence.equals(remote.influence)
    assert_same_tables(diagnostics, local_fit.diagnose(portfolio, client=False), 1e-8)
    assert "sample of 50,000" in diagnostics.qq.attrs["approximate"]
    assert (diagnostics.qq.residual - diagnostics.qq.theoretical)[
        diagnostics.qq.theoretical.abs() < 3
    ].abs().max() < 0.15


def test_frequency_weights_are_repeated_rows():
    data = DATA.assign(n=DATA.id % 17)
    repeated = data.loc[data.index.repeat(data.n)]
    weighted = bigglm.fit(FORMULA, data, family="poisson", freq_weights="n").diagnose(data)
    weighted.statistics["n_unused"] = 0
    unweighted = bigglm.fit(FORMULA, repeated, family="poisson").diagnose(repeated)
    for name in ("qq", "lift", "actual_vs_expected"):
        assert_allclose(getattr(weighted, name), getattr(unweighted, name), rtol=1e-5, atol=1e-7)
    assert_allclose(weighted.statistics, unweighted.statistics, rtol=1e-6)


def test_qq_table_detects_a_wrong_family_and_reports_its_fallback(diagnostics):
    rng = np.random.default_rng(0)
    data = DATA.assign(y=rng.negative_binomial(1, 1 / (1 + DATA.age / 20)))

    def compute_max_deviation(family):
        qq = bigglm.fit("y ~ log(age)", data, family=family).diagnose(data).qq
        assert qq.attrs["residuals"] == "quantile"
        return (qq.residual - qq.theoretical)[qq.theoretical.abs() < 2.5].abs().max()

    assert (
        compute_max_deviation("negative_binomial(1)") < 0.15
        and compute_max_deviation("poisson") > 1
    )
    assert diagnostics.qq.attrs["residuals"] == "deviance"
    assert "no quantile residuals" in diagnostics.qq.attrs["approximate"]


def test_unseen_levels(model):
    data = DATA.assign(region=DATA.region.where(DATA.id >= 100, "moon"))
    with pytest.raises(bigglm.DataError, match="moon"):
        model.diagnose(data)
    assert model.diagnose(data, unseen="nan").statistics.n_unused == 100
    table = model.diagnose(data, unseen="baseline").actual_vs_expected
    assert list(table.rows.xs("(unseen)", level="band")) == [100, 100]
    with pytest.raises(bigglm.DataError, match="No rows"):
        model.diagnose(DATA[:0])


def test_model_without_variances_has_effects_but_no_intervals(model, diagnostics, tmp_path):
    coefficients = model.result.coefficients
    size = len(coefficients.centred)
    unknown = Covariance(np.full(size, np.nan), np.empty((size, 0)))
    coefficients = dataclasses.replace(coefficients, covariance=unknown)
    without_variances = bigglm.Model(dataclasses.replace(model.result, coefficients=coefficients))
    effects = without_variances.diagnose(DATA).effects
    assert_allclose(effects.effect, diagnostics.effects.effect)
    assert effects.conf_low[effects.effect != 0].isna().all()
    without_variances.report(DATA, tmp_path / "report.html")
    assert "No row has a Cook" in (tmp_path / "report.html").read_text()
