"""Invariants of every fit, on data large enough for a pilot sample and several work units."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import linalg
from synthetic import assert_same_bits, assert_same_fit, make_policies, write_parts

import bigglm


def encode_dummies(column):
    return pd.get_dummies(column, drop_first=True).to_numpy(float)


def compute_poisson_mle(x, y, offset=0.0):
    coef = np.linalg.lstsq(x, np.log(y + 0.5) - offset)[0]
    for _ in range(25):
        mu = np.exp(x @ coef + offset)
        information = x.T @ (x * mu[:, None])
        coef += np.linalg.solve(information, x.T @ (y - mu))
    return coef, np.sqrt(np.diag(np.linalg.inv(information)))


def assert_exact(model, coef, std_errors, indices=slice(None)):
    np.testing.assert_array_less(np.abs(model.coef.to_numpy()[indices] - coef) / std_errors, 1e-6)
    np.testing.assert_allclose(model.std_error.to_numpy()[indices], std_errors, rtol=1e-5)


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(5)
    frame = make_policies(200_000, seed=5)
    return frame.assign(
        cost=rng.gamma(2, frame["power"] / 2),
        amount=rng.gamma(2 * frame["claims"], 50),
        zone=rng.integers(0, 30, len(frame)),
        count=rng.integers(0, 4, len(frame)),
    )


MODELS = [
    ("claims ~ region * fuel + region:age + ns(power, df=3)", "poisson", "log"),
    ("I(claims > 0) ~ factor(zone) + poly(age, 2) + fuel", "binomial", "probit"),
    ("cost ~ region + scale(power)", "gamma", "identity"),
    ("amount ~ 0 + region + age + offset(log(exposure))", "tweedie(1.5)", "log"),
    ("cost ~ C(zone, contrast='sum') + power:age", "gaussian", "identity"),
]


@pytest.mark.parametrize(("formula", "family", "link"), MODELS)
def test_fit_is_invariant_to_row_order_and_partitioning(frame, tmp_path, formula, family, link):
    rng = np.random.default_rng(len(formula))
    ordered = frame.sort_values(list(rng.permutation(["region", "claims", "age", "zone"])))
    directory = write_parts(tmp_path, ordered, rng.integers(2, 12), rng.integers(3_000, 60_000))
    model = bigglm.fit(formula, directory, family=family, link=link)
    assert_same_fit(model, bigglm.fit(formula, frame, family=family, link=link))
    for control in (bigglm.Control(threads=1), bigglm.Control(threads=3, memory="20MB")):
        assert_same_bits(
            bigglm.fit(formula, directory, family=family, link=link, control=control), model
        )


@pytest.mark.parametrize(("formula", "family", "link"), MODELS)
def test_frequency_weights_equal_repeated_rows(frame, formula, family, link):
    subset = frame[:20_000]
    model = bigglm.fit(formula, subset, family=family, link=link, freq_weights="count")
    repeated = bigglm.fit(
        formula, subset.loc[subset.index.repeat(subset["count"])], family=family, link=link
    )
    assert_same_fit(model, repeated)
    np.testing.assert_allclose(model.bic, repeated.bic, rtol=1e-9)


@pytest.mark.parametrize("seed", range(8))
def test_cross_products_match_dense_matrix(seed):
    """Cover dense columns of any dtype, combined factors, slopes and an eliminated factor."""
    rng = np.random.default_rng(seed)
    row_count, dense_count = rng.integers(3000, 4000), rng.choice([1, 3, 8, 9, 31, 110])
    dtypes = rng.choice(["f8", "f4", "i8", "i2", "i1", "u1"], dense_count)
    frame = pd.DataFrame(
        {f"x{j}": rng.uniform(0, 100, row_count).astype(dtype) for j, dtype in enumerate(dtypes)}
    )
    blocks = [np.ones((row_count, 1)), frame.to_numpy(float)]
    terms = list(frame.columns)
    for j, level_count in enumerate([*rng.integers(2, 14, 3), rng.choice([70, 300])]):
        frame[f"g{j}"] = rng.integers(0, level_count, row_count)
        blocks.append(encode_dummies(frame[f"g{j}"]))
        terms.append(f"factor(g{j})")
    blocks += [blocks[2] * blocks[1][:, :1], blocks[3] * blocks[1][:, :1]]
    frame["y"], frame["w"] = rng.normal(size=row_count), rng.lognormal(size=row_count)
    formula = f"y ~ {' + '.join(terms)} + x0:factor(g0) + x0:factor(g1)"
    model = bigglm.fit(formula, frame, weights="w")

    sqrt_weights = np.sqrt(frame["w"].to_numpy())
    x = np.hstack(blocks) * sqrt_weights[:, None]
    coef, residual_sum_of_squares = np.linalg.lstsq(x, frame["y"] * sqrt_weights)[:2]
    covariance = np.linalg.inv(x.T @ x) * residual_sum_of_squares / (row_count - len(coef))
    std_errors = np.sqrt(np.diag(covariance))
    assert_exact(model, coef, std_errors)
    np.testing.assert_allclose(
        (model.cov - covariance) / np.outer(std_errors, std_errors), 0, atol=1e-6
    )


@pytest.mark.parametrize(
    ("formula", "sort_column", "pass_count"),
    [
        ("cost ~ region * age + offset(power)", None, 1),
        ("cost ~ 0 + age + power", None, 1),
        ("cost ~ C(region, ref='west') + age", "region", 2),
        ("cost ~ region + age", "region", 2),
        ("cost ~ region + late", None, 2),
    ],
)
def test_linear_model_needs_one_pass_unless_partial_scan_misses_levels(
    formula, sort_column, pass_count
):
    rng = np.random.default_rng(4)
    frame = make_policies(2_100_000, seed=4)
    frame = frame.assign(cost=rng.normal(frame["power"] + frame["age"]), late=frame.index > 2e6)
    frame = frame.sort_values(sort_column) if sort_column else frame
    model = bigglm.fit(formula, frame, weights="exposure")
    assert model.passes == pass_count
    # At the optimum the weighted residuals are orthogonal to every column.
    residual = (frame["cost"] - model.predict(frame)) * frame["exposure"]
    assert model.deviance == pytest.approx((residual**2 / frame["exposure"]).sum(), rel=1e-9)
    column = frame["late" if "late" in formula else "age"].to_numpy(float)
    assert abs(residual @ column) < 1e-6 * np.sqrt(model.dispersion * column @ column)


def test_pass_count_is_bounded(frame):
    assert bigglm.fit("cost ~ region + power", frame, weights="exposure").passes == 2
    assert bigglm.fit("cost ~ region + log(power)", frame, family="gamma", link="log").passes <= 5
    formula = "claims ~ factor(zone) + region + age + offset(log(exposure))"
    assert bigglm.fit(formula, frame, family="poisson").passes <= 5


@pytest.mark.parametrize("level", ["centre", "north"])
def test_level_without_claims_adds_few_passes_and_leaves_other_estimates_exact(frame, level):
    formula = "claims ~ age + region + offset(log(exposure))"
    baseline = bigglm.fit(formula, frame, family="poisson")
    is_zero_claim_level = (frame["region"] == level) & (frame.index % 100 == 0)
    name = "a" if level == "centre" else "z"
    changed = frame.assign(
        region=frame["region"].mask(is_zero_claim_level, name),
        claims=frame["claims"] * ~is_zero_claim_level,
    )
    with pytest.warns(bigglm.SeparationWarning):
        model = bigglm.fit(formula, changed, family="poisson")

    levels = [coefficient for coefficient in model.coef.index if coefficient.startswith("region")]
    assert model.separated == (["Intercept", *levels] if name == "a" else ["region[z]"])
    assert model.passes <= baseline.passes + 2
    unseparated = changed[~is_zero_claim_level]
    x = np.column_stack(
        [np.ones(len(unseparated)), unseparated["age"], encode_dummies(unseparated["region"])]
    )
    offset = np.log(unseparated["exposure"].to_numpy())
    coef, std_errors = compute_poisson_mle(x, unseparated["claims"].to_numpy(), offset)
    assert_exact(model, coef[1], std_errors[1], 1)
    np.testing.assert_allclose(model.predict(unseparated), np.exp(x @ coef + offset), rtol=1e-7)
    assert model.predict(changed[is_zero_claim_level]).max() < 1e-9


def test_all_zero_count_levels_are_reported_as_separated(frame):
    rng = np.random.default_rng(0)
    cells = frame.assign(code=np.minimum(rng.geometric(0.001, len(frame)), 6000))
    with pytest.warns(bigglm.SeparationWarning):
        model = bigglm.fit("claims ~ factor(code) + age", cells, family="poisson")
    totals = cells.groupby("code")["claims"].sum()
    assert model.separated == [f"factor(code)[{code}]" for code in totals.index[totals == 0]]
    assert model.passes <= 9
    fitted = model.predict(cells).groupby(cells["code"]).sum()
    np.testing.assert_allclose(fitted, totals, atol=1e-7)


def test_event_absent_from_pilot_is_not_separation(frame):
    rare = frame.assign(flag=(frame.index % 400 == 0) * 1.0)
    rare.loc[rare["flag"] == 1, "claims"] = 0
    rare.loc[400, "claims"] = 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = bigglm.fit("claims ~ flag + age", rare, family="poisson")
    x = np.column_stack([np.ones(len(rare)), rare["flag"], rare["age"]])
    assert_exact(model, *compute_poisson_mle(x, rare["claims"].to_numpy()))


def test_fit_converges_with_outlier_absent_from_pilot(frame):
    with_outlier = frame.assign(power=frame["power"].mask(frame.index == 77, 999_999))
    model = bigglm.fit("claims ~ power + age", with_outlier, family="poisson")
    x = np.column_stack([np.ones(len(with_outlier)), with_outlier["power"], with_outlier["age"]])
    mu = np.exp(x @ model.coef.to_numpy())
    step = np.linalg.solve(x.T @ (x * mu[:, None]), x.T @ (with_outlier["claims"] - mu))
    np.testing.assert_array_less(np.abs(step) / model.std_error, 1e-6)


def test_optimum_on_the_boundary_is_reported(frame):
    rng = np.random.default_rng(1)
    x = rng.integers(0, 5, len(frame))
    counts = pd.DataFrame({"x": x, "y": rng.poisson(0.2 * x**2)})
    with pytest.warns(bigglm.BoundaryWarning):
        model = bigglm.fit("y ~ x", counts, family="poisson", link="identity")
    assert model.on_boundary
    # With the intercept constrained to zero, the slope has a closed form.
    np.testing.assert_allclose(model.coef, [0, counts["y"].sum() / x.sum()], atol=1e-9)


@pytest.mark.parametrize("formula", ["y ~ g + t", "y ~ g * t", "y ~ 0 + g + t"])
def test_timestamps_nearly_collinear_with_factor(formula):
    """Each site was measured within ten seconds, and the sites are years apart."""
    rng = np.random.default_rng(2)
    site, seconds = rng.integers(0, 4, 80_000), rng.integers(0, 10_240, 80_000) / 1024
    y = site + 0.3 * seconds + rng.normal(size=len(site))
    frame = pd.DataFrame({"g": site.astype(str), "t": 1.7e9 + 3e7 * site + seconds, "y": y})
    model = bigglm.fit(formula, frame)

    columns = [np.ones((len(y), 1)), encode_dummies(site), seconds[:, None]]
    x = np.hstack(columns + [encode_dummies(site) * seconds[:, None]] * ("*" in formula))
    coef, residual_sum_of_squares = linalg.lstsq(x, y)[:2]
    std_errors = np.sqrt(
        np.diag(np.linalg.inv(x.T @ x)) * residual_sum_of_squares / (len(y) - len(coef))
    )
    assert_exact(model, coef[4:], std_errors[4:], slice(4, None))
    assert model.deviance == pytest.approx(residual_sum_of_squares, rel=1e-9)


def test_polynomial_of_high_degree_has_the_accuracy_of_qr():
    rng = np.random.default_rng(3)
    frame = pd.DataFrame({"x": rng.uniform(3, 9, 70_000)})
    frame["y"] = np.sin(frame["x"]) + 0.01 * rng.normal(size=len(frame))
    model = bigglm.fit("y ~ poly(x, 9, raw=TRUE)", frame)
    fitted = np.polynomial.Chebyshev.fit(frame["x"], frame["y"], 9)
    expected = fitted.convert(kind=np.polynomial.Polynomial).coef
    np.testing.assert_array_less(np.abs(model.coef - expected) / model.std_error, 1e-4)
    assert model.deviance == pytest.approx(((fitted(frame["x"]) - frame["y"]) ** 2).sum(), rel=1e-9)


def test_aliasing_on_many_rows(frame):
    nested = frame.assign(half=frame["zone"] // 15, rate=np.sqrt(frame["zone"] + 0.1), fixed=0.1)
    formula = "claims ~ fixed + age + I(age / 3) + factor(zone) + factor(half) + rate"
    model = bigglm.fit(formula, nested, family="poisson")
    assert model.aliased == ["fixed", "I(age / 3)", "factor(half)[1]", "rate"]
    x = np.column_stack([np.ones(len(frame)), frame["age"], encode_dummies(frame["zone"])])
    assert_exact(
        model, *compute_poisson_mle(x, frame["claims"].to_numpy()), model.coef.notna().to_numpy()
    )


@pytest.mark.parametrize("extra", ["", " + offset(age / 1e4 - 0.004)"])
def test_out_of_range_null_model_adds_no_passes(frame, extra):
    model = bigglm.fit("cost ~ 0 + region" + extra, frame, family="gamma")
    assert np.isnan(model.null_deviance)
    assert model.passes <= 8


def test_aliasing_keeps_low_weight_levels_exact(frame):
    rng = np.random.default_rng(6)
    code = rng.integers(0, 300, len(frame))
    nested = frame.assign(g=code, v=rng.normal(size=300)[code], w=np.where(code % 50 == 7, 1e-9, 1))
    options = {"family": "gamma", "link": "log", "weights": "w"}
    model = bigglm.fit("cost ~ v + factor(g)", nested, **options)
    means = nested.groupby("g")["cost"].transform("mean")
    np.testing.assert_allclose(model.predict(nested), means, rtol=1e-7)


def test_iteration_limit_error_carries_last_iterate(frame):
    with pytest.raises(bigglm.ConvergenceError, match="limit of 1 ") as raised:
        bigglm.fit(
            "claims ~ age", frame, family="poisson", control=bigglm.Control(max_iterations=1)
        )
    assert list(raised.value.coef.index) == ["Intercept", "age"]
    assert np.isfinite(raised.value.coef).all()


@pytest.mark.parametrize("has_rare_indicator", [False, True])
def test_quasi_newton_reaches_optimum_of_high_dimensional_model(has_rare_indicator):
    rng, row_count, column_count = np.random.default_rng(3), 45_000, 300
    x = rng.normal(size=(row_count, column_count)).astype(np.float32)
    if has_rare_indicator:  # an indicator that is almost absent from the pilot sample
        x[:, 0] = np.arange(row_count) % 4000 == 0
    y = rng.poisson(
        np.exp(x @ rng.normal(scale=0.04, size=column_count) + 3 * has_rare_indicator * x[:, 0])
    )
    frame = pd.DataFrame(x).add_prefix("x").assign(y=y)
    fits = [
        bigglm.fit("y ~ .", frame, family="poisson", control=bigglm.Control(threads=thread_count))
        for thread_count in (1, 3)
    ]
    assert_same_bits(*fits)
    design = np.column_stack([np.ones(row_count), x])
    mean = np.exp(design @ fits[0].coef.to_numpy())
    covariance = np.linalg.inv(design.T * mean @ design)
    std_errors = np.sqrt(np.diag(covariance))
    assert np.abs(covariance @ design.T @ (y - mean) / std_errors).max() < 1e-6
    np.testing.assert_allclose(fits[0].std_error, std_errors, rtol=1e-5)


@pytest.mark.parametrize("sort_column", [None, "claims", "age", "region"])
def test_speculative_start_in_profiling_pass_gives_same_fit(sort_column, tmp_path, monkeypatch):
    frame = make_policies(2_200_000, seed=8)
    frame = frame.sort_values(sort_column) if sort_column else frame
    data, formula = write_parts(tmp_path, frame, 33), "claims ~ region + age + log(power)"
    expected = bigglm.fit(formula, data, family="poisson")
    monkeypatch.setattr("bigglm.fitting.speculative_start._MIN_NONLINEAR_UNIT_COUNT", 16)
    monkeypatch.setattr("bigglm.fitting.speculative_start._MIN_LINEAR_UNIT_COUNT", 4)
    model = bigglm.fit(formula, data, family="poisson")
    assert_same_fit(model, expected)
    assert model.passes <= expected.passes - (sort_column is None)
