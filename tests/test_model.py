"""A fitted model's attributes, summary, predictions and evaluation, compared with NumPy."""

import dataclasses
import datetime as dt
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from synthetic import REGIONS, assert_same_bits, assert_same_fit, make_policies, write_parts

import bigglm

FORMULA = "claims ~ region + age + offset(log(exposure))"
DATA = make_policies(2_000)


def build_design(data):
    dummies = [data.region == region for region in list(REGIONS)[1:]]
    return np.column_stack([np.ones(len(data)), *dummies, data.age])


def compute_poisson_deviance(y, mu):
    return 2 * (stats.poisson.logpmf(y, y) - stats.poisson.logpmf(y, mu))


@pytest.fixture(scope="module")
def model():
    return bigglm.fit(FORMULA, DATA, family="poisson", client=False)


@pytest.fixture(scope="module")
def beta():
    x, beta = build_design(DATA), np.zeros(6)
    for _ in range(30):
        mu = DATA.exposure.to_numpy() * np.exp(x @ beta)
        beta += np.linalg.solve(x.T * mu @ x, x.T @ (DATA.claims - mu))
    return beta


def compute_means(data, beta):
    return data.exposure.to_numpy() * np.exp(build_design(data) @ beta)


def test_attributes_match_numpy(model, beta):
    x, y, mu = build_design(DATA), DATA.claims, compute_means(DATA, beta)
    null = DATA.exposure * y.sum() / DATA.exposure.sum()
    loglik = stats.poisson.logpmf(y, mu).sum()
    assert_allclose(model.coef, beta, atol=1e-7)
    assert_allclose(model.cov, np.linalg.inv(x.T * mu @ x), rtol=1e-4)
    assert_allclose(model.std_error**2, np.diag(model.cov))
    assert_allclose(
        [model.deviance, model.null_deviance, model.loglik, model.aic, model.bic],
        [
            *(compute_poisson_deviance(y, fitted).sum() for fitted in (mu, null)),
            loglik,
            12 - 2 * loglik,
            6 * np.log(2_000) - 2 * loglik,
        ],
    )
    assert (model.nobs, model.n_dropped, model.df_resid, model.rank) == (2_000, 0, 1_994, 6)
    assert (model.dispersion, model.aliased, model.separated) == (1, [], [])
    assert (model.formula, model.family, str(model.link)) == (FORMULA, bigglm.Poisson(), "log")
    assert model.history.deviance.iloc[-1] == pytest.approx(model.deviance)
    assert model.passes > 1
    assert "6 coefficients, 2,000 rows" in repr(model)


@pytest.mark.parametrize(
    ("family", "distribution"), [("poisson", stats.norm), ("gaussian", stats.t(26))]
)
def test_table_matches_scipy(family, distribution):
    model = bigglm.fit("claims ~ age + power + fuel", DATA[:30], family=family)
    coef, error = model.coef, model.std_error
    low, high = (coef + distribution.ppf(probability) * error for probability in (0.05, 0.95))
    expected = {"estimate": coef, "std_error": error, "statistic": coef / error}
    expected |= {
        "p_value": 2 * distribution.sf(abs(coef / error)),
        "conf_low": low,
        "conf_high": high,
    }
    pd.testing.assert_frame_equal(model.table(level=0.9), pd.DataFrame(expected))


def test_estimated_dispersion_counts_as_a_parameter():
    model = bigglm.fit("power ~ age", DATA)
    residuals = DATA.power - np.polyval(np.polyfit(DATA.age, DATA.power, 1), DATA.age)
    assert_allclose(model.dispersion, residuals @ residuals / 1_998)
    assert_allclose(model.aic, 6 - 2 * stats.norm.logpdf(residuals, 0, residuals.std(ddof=0)).sum())
    for family in ("quasipoisson", "tweedie(1.5)"):
        assert np.isnan(bigglm.fit("claims ~ age", DATA, family=family).aic)


def test_cov_of_returns_a_block(model):
    names = ["age", "region[east]"]
    pd.testing.assert_frame_equal(model.cov_of(names), model.cov.loc[names, names])
    assert model.cov_of("age").shape == (1, 1)


def test_aliased_column_is_nan():
    model, reduced = (
        bigglm.fit(f"power ~ age{extra_term}", DATA) for extra_term in (" + I(2 * age)", "")
    )
    assert (model.aliased, model.rank) == (["I(2 * age)"], 2)
    assert model.table().loc["I(2 * age)"].isna().all()
    assert model.cov["I(2 * age)"].isna().all()
    assert "aliased" in str(model.summary())
    assert_allclose(model.predict(DATA), reduced.predict(DATA))


def test_separation_warns_and_appears_in_summary():
    data = DATA.assign(claims=DATA.claims * (DATA.region != "west"))
    with pytest.warns(bigglm.SeparationWarning, match=r"region\[west\]") as caught:
        model = bigglm.fit(FORMULA, data, family="poisson")
    assert caught[0].filename == __file__
    assert model.separated == ["region[west]"]
    assert "separated" in str(model.summary())


def test_summary_contains_the_table(model):
    lines = {line.split()[0]: line.split()[1:] for line in str(model.summary()).split("\n") if line}
    for term, row in model.table().iterrows():
        printed = [float(cell.lstrip("<")) for cell in lines[term]]
        assert_allclose(np.delete(printed, 2), np.delete(row, 2), atol=6e-5)
        assert printed[2] == round(row.statistic, 2)
    assert lines["Observations"] == ["2,000", "Deviance", f"{model.deviance:,.2f}"]
    assert repr(model.summary()) == str(model.summary())


def test_summary_escapes_level_names():
    data = DATA.assign(g=np.where(DATA.age > 40, "z<script>\x1b[2J\n", "a"))
    summary = bigglm.fit("power ~ g + I(age<30)", data).summary()
    page = summary._repr_html_()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page and "age<30" not in page
    assert "\x1b" not in str(summary)


def test_summary_abbreviates_a_large_term():
    model = bigglm.fit(
        "power ~ C(id) + age", make_policies(9_000).assign(id=np.arange(9_000) % 2_999)
    )
    text = str(model.summary())
    assert len(model.coef) == 3_000
    assert "2,988 more of C(id)" in text and "\nage " in text
    assert text.count("\n") < 40 and model.summary()._repr_html_().count("<tr>") < 40
    assert str(model.summary(full=True)).count("C(id)[") == 2_998


def test_summary_truncates_many_terms():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 260))).add_prefix("x")
    assert "60 more coefficients" in str(bigglm.fit("x0 ~ .", data).summary())


def test_model_is_immutable(model):
    for name in ("coef", "deviance", "anything"):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(model, name, 0)
    for name in ("coef", "std_error", "cov"):
        value = getattr(model, name)
        before = value.copy()
        value.iloc[0] = 99.0
        assert getattr(model, name).equals(before)


def test_pickled_model_predicts_and_contains_no_rows():
    model = bigglm.fit("claims ~ region + bs(power, df=5)", make_policies(50_000), family="poisson")
    expected = model.predict(DATA)
    pickled = pickle.dumps(model)
    assert len(pickled) < 20_000
    assert_same_bits(pickle.loads(pickled), model)
    assert_array_equal(pickle.loads(pickled).predict(DATA), expected)


def test_predict_types_and_offset(model, beta):
    new = make_policies(50, seed=5).drop(columns="claims")
    mu = compute_means(new, beta)
    assert_allclose(model.predict(new), mu, rtol=1e-6)
    assert_allclose(model.predict(new, type="link"), np.log(mu), rtol=1e-6)
    rates = model.predict(new.drop(columns="exposure"), offset=False)
    assert_allclose(rates, mu / new.exposure, rtol=1e-6)


def test_predict_keeps_the_index_and_marks_missing_rows(model, beta):
    new = DATA[:6].set_axis(list("fedcba")).astype({"age": float})
    new.loc["e", "age"] = new.loc["d", "exposure"] = new.loc["c", "region"] = np.nan
    expected = pd.Series(compute_means(new, beta), new.index, name="prediction").mask(
        new.region.isna()
    )
    pd.testing.assert_series_equal(model.predict(new), expected)
    filtered = model.predict(bigglm.dataset(new, where="power > 80"))
    pd.testing.assert_series_equal(filtered, expected[new.power > 80])
    assert model.predict(new[:0]).empty


def test_predict_unseen(model):
    new = DATA[:3].assign(region=["east", "moon", "west"])
    expected = model.predict(new.replace("moon", "centre"))
    assert_array_equal(model.predict(new, unseen="baseline"), expected)
    assert_array_equal(model.predict(new, unseen="nan"), expected * [1, np.nan, 1])
    with pytest.raises(bigglm.DataError, match=r"region .*'moon'.*unseen="):
        model.predict(new)


def test_predict_accepts_every_frame_type(model):
    import dask.dataframe as dd
    import polars

    expected = model.predict(DATA)
    for frame in (pa.table(DATA), polars.from_pandas(DATA)):
        assert_array_equal(model.predict(frame), expected)
    lazy = model.predict(dd.from_pandas(DATA, npartitions=3))
    pd.testing.assert_series_equal(lazy.compute(scheduler="sync"), expected)


def test_predict_files_in_natural_order(model, tmp_path):
    data, output = DATA.assign(id=np.arange(2_000)), tmp_path / "out"
    (tmp_path / "in").mkdir()
    for part, number in enumerate((1, 2, 10, 100)):
        data[500 * part : 500 * (part + 1)].to_parquet(tmp_path / "in" / f"p{number}.parquet")
    expected = model.predict(data)
    assert_array_equal(model.predict(tmp_path / "in"), expected)
    model.predict(tmp_path / "in", output=output, keep="id")
    pd.testing.assert_frame_equal(pd.read_parquet(output), data[["id"]].join(expected))
    with pytest.raises(bigglm.UsageError, match="overwrite=True"):
        model.predict(tmp_path / "in", output=output)
    model.predict(data[:5], output=output, overwrite=True)
    assert pd.read_parquet(output).shape == (5, 1)


def test_predict_converts_dates_and_timestamps():
    days = [dt.date(2020, 1, 1) + dt.timedelta(int(age)) for age in DATA.age]
    dated = DATA.assign(day=days)
    stamped = dated.assign(day=pd.to_datetime(dated.day))
    late = stamped.assign(day=(stamped.day + pd.Timedelta("23h")).dt.tz_localize("America/Lima"))
    by_date, by_stamp = (bigglm.fit("power ~ day", data) for data in (dated, stamped))
    with pytest.raises(bigglm.DataError, match="depends on the time zone"):
        by_date.predict(late)
    as_dates = bigglm.dataset(late, types={"day": "date"})
    assert_array_equal(by_date.predict(as_dates), by_date.predict(dated))
    assert_array_equal(by_stamp.predict(dated), by_stamp.predict(stamped))
    with pytest.raises(bigglm.DataError, match="day holds numbers"):
        by_date.predict(DATA.assign(day=20200101))


def test_evaluate_applies_weights_and_ignores_the_model_filter(tmp_path):
    data = make_policies(600, seed=2).assign(w=np.arange(600) % 3 / 2, n=np.arange(600) % 4)
    options = {"weights": "w", "freq_weights": "n", "where": "age < 60"}
    model = bigglm.fit(FORMULA, data, family="poisson", **options)
    data.loc[::7, "exposure"] = np.nan
    data.loc[::11, "region"] = "moon"
    used = data[data.exposure.notna() & (data.region != "moon") & (data.w > 0)]
    mu, weight = compute_means(used, model.coef.to_numpy()), used.w * used.n
    deviance = weight @ compute_poisson_deviance(used.claims, mu)
    expected = {"nobs": used.n.sum(), "deviance": deviance}
    expected |= {"mean_deviance": deviance / used.n.sum()}
    expected |= {"actual": weight @ used.claims, "expected": weight @ mu}
    actual = model.evaluate(write_parts(tmp_path, data, 3), unseen="nan")
    pd.testing.assert_series_equal(actual.drop("gini"), pd.Series(expected), rtol=1e-10)


def test_evaluate_counts_binomial_trials():
    data = DATA.assign(misses=DATA.age % 3)
    model = bigglm.fit("cbind(claims, misses) ~ fuel", data, family="binomial")
    actual, total = model.evaluate(data), data.claims.sum()
    assert_allclose(actual[["nobs", "deviance"]], [model.nobs, model.deviance])
    assert_allclose(actual[["actual", "expected"]], total, rtol=1e-7)


class Counts(bigglm.Family):
    support = bigglm.Support(0)
    default_link = "log"
    fixed_dispersion = 1.0

    def variance(self, mu):
        return mu

    def unit_deviance(self, y, mu):
        return compute_poisson_deviance(y, mu)


class Log2Link(bigglm.Link):
    def link(self, mu):
        return np.log2(mu)

    def inverse(self, eta):
        return 2.0**eta

    def derivative(self, eta):
        return np.log(2) * 2.0**eta


def test_user_defined_family(model):
    custom = bigglm.fit(FORMULA, DATA, family=Counts())
    assert_same_fit(custom, model)
    assert_allclose(custom.evaluate(DATA), model.evaluate(DATA), rtol=1e-6)
    assert "counts family" in str(custom.summary())


def test_user_defined_link(model, tmp_path):
    formula = FORMULA.replace("log(", "log2(")
    custom = bigglm.fit(formula, DATA, family=Counts(), link=Log2Link())
    assert_allclose(custom.coef * np.log(2), model.coef, atol=1e-7)
    assert_allclose(custom.std_error * np.log(2), model.std_error, rtol=1e-5)
    custom.save(path := tmp_path / "own.bigglm")
    loaded = bigglm.load(path, family=Counts(), link=Log2Link())
    assert_array_equal(loaded.predict(DATA), custom.predict(DATA))
    with pytest.raises(bigglm.UsageError, match="link="):
        bigglm.load(path, family=Counts())
    with pytest.raises(bigglm.UsageError, match="'counts', not gamma"):
        bigglm.load(path, family=bigglm.Gamma(), link=Log2Link())


def test_progress_callback_reports_each_pass():
    calls = []
    control = bigglm.Control(progress=lambda *call: calls.append(call))
    model = bigglm.fit(FORMULA, DATA, family="poisson", control=control)
    assert sum(done == total for _, done, total in calls) == model.passes


def test_every_public_name_exists():
    assert all(getattr(bigglm, name) for name in dir(bigglm))


def test_import_defers_heavy_dependencies():
    code = "import sys, bigglm; print({'numpy', 'pandas', 'pyarrow', 'sklearn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
