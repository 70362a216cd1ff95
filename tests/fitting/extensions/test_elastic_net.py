"""Elastic net optimality conditions, paths and cross-validation; bounds and priors."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special
from synthetic import build_design_matrix, make_responses, write_parts

import bigglm
from bigglm import ElasticNet


def assert_optimal(coef, X, residuals, alpha, l1_ratio=1.0, tolerance=1e-7):
    """Assert the Karush-Kuhn-Tucker conditions for a canonical link; X[:, 0] is the intercept."""
    column_sd, coef = X.std(axis=0), np.asarray(coef)
    gradient = residuals @ X / len(X) - alpha * (1 - l1_ratio) * column_sd**2 * coef
    l1_threshold = alpha * l1_ratio * column_sd
    expected = np.where(
        coef == 0, gradient.clip(-l1_threshold, l1_threshold), l1_threshold * np.sign(coef)
    )
    np.testing.assert_allclose(gradient, expected, atol=tolerance)


@pytest.mark.parametrize("alpha", [0.1, 1e-4])
@pytest.mark.parametrize("l1_ratio", [1, 0.5, 0])
@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_more_columns_than_rows_with_duplicates(family, l1_ratio, alpha):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(30, 60))[:, [0, 0, *range(60)]]
    y = 2 * X[:, 0] - X[:, 3] + rng.normal(size=30)
    y = y if family == "gaussian" else 1.0 * (y > 0)
    frame = pd.DataFrame(X).add_prefix("x").assign(y=y)
    model = bigglm.fit("y ~ .", frame, family=family, penalty=ElasticNet(alpha, l1_ratio))
    residuals = y - model.predict(frame).to_numpy()
    assert_optimal(model.coef, np.column_stack([np.ones(30), X]), residuals, alpha, l1_ratio, 1e-8)
    assert model.table().p_value.isna().all()


@pytest.mark.parametrize("separated", [False, True])
def test_multinomial_path(separated):
    frame = make_responses(200)
    frame["kind"] = np.digitize(frame.x, [-0.5, 0.5]) if separated else frame.kind
    X, penalty = build_design_matrix(frame), ElasticNet("path", alphas=12)
    path = bigglm.fit("kind ~ x + z + g", frame, family="multinomial", penalty=penalty).path
    for alpha, coef in zip(path.index, path.to_numpy().reshape(12, 2, -1), strict=True):
        probabilities = special.softmax(np.vstack([np.zeros(200), coef @ X.T]), axis=0)
        # Among coefficients with these differences, the least L1 norm has a median of zero.
        symmetric = np.vstack([0 * coef[0], coef])
        symmetric -= np.median(symmetric, axis=0)
        for k in range(3):
            assert_optimal(symmetric[k], X, (frame.kind == k) - probabilities[k], alpha)


@pytest.mark.parametrize("l1_ratio", [1, 0])
def test_path_with_a_large_factor(l1_ratio):
    frame, penalty = make_responses(3000, levels=220), ElasticNet("path", l1_ratio, alphas=12)
    X, path = (
        build_design_matrix(frame),
        bigglm.fit("hit ~ x + z + g", frame, family="binomial", penalty=penalty).path,
    )
    for alpha, coef in path.iterrows():
        assert_optimal(coef, X, frame.hit - special.expit(X @ coef), alpha, l1_ratio)


@pytest.mark.parametrize(
    ("response", "family"), [("y", "gaussian"), ("loss", "tweedie(1.5)"), ("grade", "ordinal")]
)
def test_cross_validation_equals_explicit_fits(response, family):
    frame = make_responses(600).assign(part=np.arange(600) % 3)
    formula, options = f"{response} ~ x + z + g + offset(o)", {"family": family, "weights": "w"}
    penalty = ElasticNet("cv", 0.8, alphas=[0.1, 0.03, 0.002], folds=3, fold_by="part")
    model = bigglm.fit(formula, frame, **options, penalty=penalty)
    fold_fractions = frame.groupby("part").w.sum().to_numpy() / frame.w.sum()
    for alpha, actual in model.cv.iterrows():
        options["penalty"], losses = ElasticNet(alpha, 0.8), []
        for fold in range(3):
            held_out = frame[frame.part == fold]
            fitted = bigglm.fit(formula, frame[frame.part != fold], **options)
            losses.append(fitted.evaluate(held_out)["deviance"] / held_out.w.sum())
        mean = fold_fractions @ losses
        assert actual.cv_deviance == pytest.approx(mean, rel=1e-6)
        std_error = np.sqrt(fold_fractions @ (losses - mean) ** 2 / 2)
        assert actual.cv_std_error == pytest.approx(std_error, abs=1e-6 * mean)
        full_fit = bigglm.fit(formula, frame, **options)
        np.testing.assert_allclose(model.path.loc[alpha], full_fit.coef, atol=1e-6)
    assert model.alpha == model.cv.cv_deviance.idxmin()


def test_fold_assignment_depends_only_on_row_values(tmp_path):
    frame, options = (
        make_responses(900),
        {"family": "poisson", "penalty": ElasticNet("cv", alphas=8)},
    )
    weighted = bigglm.fit("count ~ x + g", frame, freq_weights="f", **options)
    repeated = frame.loc[frame.index.repeat(frame.f)].sample(frac=1, random_state=0)
    expanded = bigglm.fit("count ~ x + g", str(write_parts(tmp_path, repeated, 7)), **options)
    np.testing.assert_allclose(weighted.cv, expanded.cv, rtol=1e-6)
    options["penalty"] = ElasticNet("cv", alphas=8, seed=1)
    reseeded = bigglm.fit("count ~ x + g", repeated, **options)
    assert not np.allclose(reseeded.cv.cv_deviance, weighted.cv.cv_deviance, rtol=1e-5)


@pytest.mark.parametrize("uses_frequencies", [False, True])
def test_identical_rows_are_distributed_evenly_across_folds(uses_frequencies):
    """Each fold is then one fifth of every cell, so its deviance equals the training deviance."""
    cells = pd.DataFrame({"g": list("aabbcc"), "hit": [0, 1] * 3, "n": [50, 10, 35, 35, 5, 20]})
    frame = cells if uses_frequencies else cells.loc[cells.index.repeat(cells.n)]
    options = {
        "penalty": ElasticNet("cv", alphas=5),
        "freq_weights": "n" if uses_frequencies else None,
    }
    table = bigglm.fit("hit ~ g", frame, family="binomial", **options).cv
    np.testing.assert_allclose(table.cv_deviance, table.mean_deviance, rtol=1e-6)


def test_folds_and_penalties_share_passes():
    penalty = ElasticNet("cv", rule="1se")
    model = bigglm.fit("count ~ x + z + g", make_responses(4000), family="poisson", penalty=penalty)
    assert len(model.cv) == 100
    assert model.passes < 35
    best = model.cv.loc[model.cv.cv_deviance.idxmin()]
    is_within_one_se = model.cv.cv_deviance <= best.cv_deviance + best.cv_std_error
    assert model.alpha == model.cv.index[is_within_one_se].max() > best.name


@pytest.mark.parametrize("seed", range(4))
def test_bounds_against_bounded_least_squares(seed):
    frame = make_responses(300, seed, levels=8)
    bounds = {"x": (None, 0.2), "z": (0.05, 0.05), "g": (0, 0.25), "g[g001]": (-1, None)}
    model, sqrt_weights = (
        bigglm.fit("y ~ x + z + g", frame, weights="w", bounds=bounds),
        np.sqrt(frame.w),
    )
    lower, upper = [-np.inf, -np.inf, -1, *[0] * 6], [np.inf, 0.2, np.inf, *[0.25] * 6]
    X = np.delete(build_design_matrix(frame), 2, axis=1) * sqrt_weights.to_numpy()[:, None]
    best = optimize.lsq_linear(X, (frame.y - 0.05 * frame.z) * sqrt_weights, (lower, upper), "bvls")
    np.testing.assert_allclose(model.coef.drop("z"), best.x, atol=1e-9)
    np.testing.assert_array_equal(model.std_error.drop("z").isna(), best.active_mask != 0)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_prior_with_an_estimated_dispersion(scale):
    frame = make_responses(30, levels=12)
    frame["y"] *= scale
    model, X = (
        bigglm.fit("y ~ x + z + g", frame, prior=f"normal({0.4 * scale})"),
        build_design_matrix(frame),
    )
    ridge = np.diag(np.arange(X.shape[1]) > 0) * model.dispersion / (0.4 * scale) ** 2
    inverse = np.linalg.inv(X.T @ X + ridge)
    np.testing.assert_allclose(model.coef, inverse @ X.T @ frame.y, rtol=1e-6)
    np.testing.assert_allclose(model.cov, inverse * model.dispersion, rtol=1e-5)
    residual_df = 30 - np.trace(inverse @ X.T @ X)
    assert model.dispersion == pytest.approx(model.deviance / residual_df, rel=1e-6)


def test_prior_with_an_estimated_power():
    frame = make_responses(300)
    model = bigglm.fit("loss ~ x + z + g", frame, family="tweedie", prior="normal(0.1)")
    mu = model.predict(frame)
    score = (
        (frame.loss - mu)
        * mu ** (1 - model.family.power)
        @ build_design_matrix(frame)
        / model.dispersion
    )
    np.testing.assert_allclose(score, [0, *model.coef.iloc[1:] / 0.1**2], atol=1e-4)


@pytest.mark.parametrize("events", ["none", "separated"])
@pytest.mark.parametrize("seed", range(3))
def test_firth_solves_its_adjusted_score(events, seed):
    frame = make_responses(150, seed)
    frame["hit"] = (frame.x > 0) * (events == "separated") * 1
    model = bigglm.fit("hit ~ x + z + g + I(2 * x)", frame, family="binomial", penalty="firth")
    X, p = build_design_matrix(frame), model.predict(frame).to_numpy()
    leverage = (np.linalg.qr(X * np.sqrt(p * (1 - p))[:, None])[0] ** 2).sum(axis=1)
    np.testing.assert_allclose((frame.hit - p + leverage * (0.5 - p)) @ X, 0, atol=1e-5)
    assert (model.aliased, model.separated) == (["I(2 * x)"], [])


def test_out_of_range_held_out_mean_is_rejected():
    frame = make_responses(200)
    frame["y"] = np.random.default_rng(0).gamma(20, 0.05 / (1 - frame.x / 4))
    frame.loc[0, ["x", "y"]] = 6.0, 50.0
    with pytest.raises(bigglm.DataError, match="held-out rows"):
        bigglm.fit("y ~ x", frame, family="gamma", penalty=ElasticNet("cv", alphas=8))
