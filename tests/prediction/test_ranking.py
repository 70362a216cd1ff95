"""The Gini coefficient of `evaluate`, compared with an exact sort, and its histogram."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from synthetic import make_policies, write_parts

import bigglm
from bigglm.prediction.histogram import BinSketch
from bigglm.prediction.ranking import compute_gini

DATA = make_policies(6000, seed=4)


def compute_exact_gini(rate, exposure, actual):
    """Integrate the Lorenz curve by the trapezoidal rule, with one step per distinct rate."""
    steps = pd.DataFrame({"x": exposure, "y": actual}).groupby(np.asarray(rate)).sum()
    x, y = (np.append(0, steps[side].cumsum() / steps[side].sum()) for side in "xy")
    return 1 - 2 * np.trapezoid(y, x)


@pytest.mark.parametrize("terms", ["region + log(power)", "region * fuel", "poly(age, 2)", "1"])
def test_gini_is_exact_for_few_distinct_rates(terms):
    data = DATA.assign(w=DATA.age % 3 + 0.5)
    model = bigglm.fit(
        f"claims ~ {terms} + offset(log(exposure))", data, family="poisson", weights="w"
    )
    rate = model.predict(data, offset=False).round(12)
    expected = compute_exact_gini(rate, data.w * data.exposure, data.w * data.claims)
    assert_allclose(model.evaluate(data).gini, expected, atol=1e-12)


def test_gini_is_accurate_for_many_rates_in_any_order(local_fit, portfolio, parts):
    rate = local_fit.predict(portfolio, offset=False)
    actual_gini = local_fit.evaluate(str(parts), client=False).gini
    assert_allclose(
        actual_gini, compute_exact_gini(rate, portfolio.exposure, portfolio.claims), atol=1e-5
    )
    assert_allclose(local_fit.evaluate(portfolio[::-1], client=False).gini, actual_gini, rtol=1e-10)


def test_error_bound_is_tight_in_the_worst_case():
    rate = 1 + np.arange(4096) / 4096
    exposure, actual = np.ones(4096), (np.arange(4096) % 256 == 255).astype(float)
    sketch = BinSketch.create_empty(16, 2).add_rows(rate, np.stack([exposure, actual], axis=1))
    value, error = compute_gini(sketch, *sketch.sums.T, 0)
    assert 0.99 * error < abs(value - compute_exact_gini(rate, exposure, actual)) <= error


def test_frequency_weights_equal_repeated_rows(tmp_path):
    data = DATA.assign(n=DATA.age % 4)
    formula = "I(claims / exposure) ~ region + age"
    options = {"family": "quasipoisson", "weights": "exposure"}
    weighted = bigglm.fit(formula, data, freq_weights="n", **options).evaluate(data)
    repeated = write_parts(tmp_path, data.loc[data.index.repeat(data.n)], 3)
    assert_allclose(weighted, bigglm.fit(formula, repeated, **options).evaluate(repeated), 1e-7)


def test_negative_responses_and_no_events_have_no_gini():
    assert np.isnan(bigglm.fit("I(age - 30) ~ power", DATA).evaluate(DATA).gini)
    model = bigglm.fit("claims ~ age", DATA, family="poisson")
    assert np.isnan(model.evaluate(DATA[DATA.claims == 0]).gini)


@pytest.mark.parametrize("seed", range(5))
def test_bins_are_independent_of_partitioning(seed):
    rng = np.random.default_rng(seed)
    special_values = [0.0, -0.0, np.nan, -np.nan, np.inf, -1e300]
    values = rng.permutation(np.append(rng.normal(seed, 10.0**-seed, 5000), special_values))
    addends = rng.integers(0, 9, (len(values), 2)).astype(float)
    empty = BinSketch.create_empty(64, 2)
    unsplit, merged = empty.add_rows(values, addends), empty
    for indices in np.split(rng.permutation(len(values)), np.sort(rng.integers(0, 5000, 6))):
        merged = merged.merge(empty.add_rows(values[indices], addends[indices]))
    assert_array_equal(merged.table, unsplit.table)
    assert 32 < len(unsplit.table) <= 64
    for low, high, *sums in unsplit.table[:-1]:
        assert_array_equal(addends[(values >= low) & (values <= high)].sum(axis=0), sums)
    assert_array_equal(addends[np.isnan(values)].sum(axis=0), unsplit.sums[-1])
