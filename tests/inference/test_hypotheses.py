"""Contrasts and Wald tests from every form of input; variance inflation; overdispersion."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from synthetic import make_policies

import bigglm
from bigglm.inference import hypotheses

ROWS = make_policies(4_000, seed=5)
ROWS["odd"] = np.array(["a = b", "c, d", "e] - f", "-1"])[ROWS.index % 4]
BANDS = "cut(power, c(0,70,100,Inf))"


@pytest.fixture(scope="module")
def model():
    formula = f"claims ~ region * fuel + odd + bs(age, df=4) + {BANDS} + exposure"
    return bigglm.fit(formula, ROWS, family="poisson")


def build_contrast_vector(model, weights):
    return pd.Series(weights).reindex(model.coef.index, fill_value=0).to_numpy(float)


@pytest.mark.parametrize(
    ("text", "weights", "constant"),
    [
        ("region[north] = region[west]", {"region[north]": 1, "region[west]": -1}, 0),
        ("region[north]-region[centre]", {"region[north]": 1}, 0),
        ("2*exposure - Intercept == 1", {"exposure": 2, "Intercept": -1}, 1),
        ("(odd[a = b] + odd[c, d])/2 = odd[-1]", {"odd[a = b]": 0.5, "odd[c, d]": 0.5}, 0),
        ("-odd[e] - f]*1e-1 + 3 = .5", {"odd[e] - f]": -0.1}, -2.5),
        ("bs(age, df=4)[1]=`exposure`", {"bs(age, df=4)[1]": 1, "exposure": -1}, 0),
        (f"{BANDS}[(70,100]] - {BANDS}[(0,70]]", {f"{BANDS}[(70,100]]": 1}, 0),
        (
            "region[east]:fuel[gasoline] + region[east] - region[east]:fuel[diesel]",
            {"region[east]:fuel[gasoline]": 1, "region[east]": 1},
            0,
        ),
    ],
)
def test_text_hypothesis_matches_contrast_vector(model, text, weights, constant):
    contrast = build_contrast_vector(model, weights)
    expected = [contrast @ model.coef - constant, np.sqrt(contrast @ model.cov @ contrast)]
    assert_allclose(model.contrast(text)[["estimate", "std_error"]], [expected])
    assert_allclose(model.wald_test(text)["statistic"], (expected[0] / expected[1]) ** 2)


def test_all_input_forms_are_equivalent(model):
    mappings = [{"region[north]": 1, "region[east]": -1}, {"exposure": 2.0}]
    matrix = np.array([build_contrast_vector(model, weights) for weights in mappings])
    text = ["region[north] - region[east]", "2*exposure"]
    forms = [mappings, matrix.tolist(), text, np.array(text), ", ".join(text), "; ".join(text)]
    forms += [
        list(map(pd.Series, mappings)),
        pd.DataFrame(mappings).fillna(0),
        [text[0], matrix[1]],
    ]
    for form in forms:
        assert_allclose(model.contrast(form), model.contrast(matrix))
        assert_allclose(model.wald_test(form), model.wald_test(matrix))
    assert list(model.contrast(mappings).index) == text


def test_term_label_equals_redundant_equations(model):
    names = [f"region[{level}]" for level in ("east", "north", "south", "west")]
    coef = model.coef[names]
    statistic = coef @ np.linalg.solve(model.cov_of(names), coef)
    expected = [statistic, 4, stats.chi2.sf(statistic, 4)]
    chain = " = ".join([*names, "region[centre]"])
    for form in ("region", names, chain, [*names, chain, "region", "region[centre] = 0"]):
        assert_allclose(model.wald_test(form), expected)
    assert model.wald_test(f"region:fuel, bs(age, df=4), {BANDS}")["df"] == 10
    assert model.wald_test("exposure = 1, 2*exposure = 2")["df"] == 1


def test_redundancy_is_scale_invariant():
    model = bigglm.fit("power ~ age + small", ROWS.assign(small=ROWS["exposure"] * 1e-9))
    assert_allclose(model.wald_test("age, age + 1e-9*small"), model.wald_test("age, small"))


@pytest.mark.parametrize(
    ("hypothesis", "message"),
    [
        ("region[nort] = 0", r"Did you mean 'region\[north\]'"),
        ("bs(age,df=4)[1]", r"Did you mean 'bs\(age, df=4\)\[1\]'"),
        ("exposures", "Did you mean 'exposure'"),
        ("region = 1", "region is a term"),
        ("exposure * Intercept", "Cannot parse"),
        ("exposure / 0", "Cannot parse"),
        ("2 exposure", "Cannot parse"),
        ("(" * 500 + "exposure" + ")" * 500, "Cannot parse"),
        ("exposure =", "nothing on one side"),
        ("__import__('os')", "no coefficient"),
        ("1e999 * exposure", "finite"),
        ("exposure = 1, 2*exposure = 1", "inconsistent"),
        ("exposure, region[centre] = 1", "inconsistent"),
        ("region[centre]", "contains no coefficient"),
        ("1 = 1", "contains no coefficient"),
        ("", "nothing to test"),
        ({}, "contains no coefficient"),
        ([1, -1], "each of the 20 coefficients"),
        ([[1], [1, 2]], "each of the 20 coefficients"),
        (None, "each of the 20 coefficients"),
        ({"exposure": "1"}, "must be a number"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_hypothesis_is_rejected(model, hypothesis, message):
    with pytest.raises(bigglm.UsageError, match=message):
        model.wald_test(hypothesis)


def test_robust_covariance_applies_to_tests_but_not_vif_or_influence():
    formula = "power ~ region + age"
    model_based, robust = (bigglm.fit(formula, ROWS, cluster=cluster) for cluster in (None, "odd"))
    row = robust.table().loc[["age"]]
    assert_allclose(robust.contrast("age"), row)
    assert_allclose(robust.marginal_effects(ROWS, variables="age"), row)
    assert_allclose(robust.wald_test("age")["p_value"], row["p_value"])
    origin = pd.DataFrame({"region": ["centre"], "age": 0})
    expected = robust.table().loc[["Intercept"], ["estimate", "conf_low", "conf_high"]]
    assert_allclose(robust.predict(origin, interval="confidence"), expected)
    assert_allclose(robust.vif(), model_based.vif())
    assert_allclose(robust.influence(ROWS), model_based.influence(ROWS))
    with pytest.raises(bigglm.UsageError, match="too few clusters"):
        robust.wald_test("region")


def test_last_level_under_sum_contrasts():
    treatment_coded, sum_coded = (
        bigglm.fit(f"power ~ {term}", ROWS) for term in ("odd", "C(odd, contrast='sum')")
    )
    text = "{0}[e] - f] - {0}[c, d]"
    expected = treatment_coded.contrast(text.format("odd"))
    assert_allclose(sum_coded.contrast(text.format("C(odd, contrast='sum')")), expected)


def test_aliased_coefficients():
    model = bigglm.fit("power ~ I(region == 'west') + region + age", ROWS)
    with pytest.raises(bigglm.UsageError, match=r"region\[west\] is aliased"):
        model.contrast("region[west] - region[east]")
    assert model.wald_test("region")["df"] == 3
    reduced = bigglm.fit("power ~ region + age", ROWS)
    assert_allclose(model.vif().loc["age"], reduced.vif().loc["age"])
    assert model.vif().loc["region", "df"] == 3
    assert bigglm.fit("power ~ age + I(2 * age)", ROWS).vif()["gvif"].isna().tolist() == [0, 1]


ZONED = ROWS.assign(zone=(ROWS["age"] * 3 + ROWS.index % 50).astype(str))
ZONED["area"] = ZONED["zone"].str[-1]


@pytest.mark.filterwarnings("ignore::bigglm.SeparationWarning")
@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("power ~ zone + fuel + poly(age, 2) + exposure", "gaussian"),
        ("power ~ 0 + zone + fuel + age", "gaussian"),
        ("power ~ 0 + zone", "gaussian"),
        ("power ~ area + zone + age", "gaussian"),
        ("power ~ zone + area + age", "gaussian"),
        ("claims ~ C(zone, ref='150') + fuel + age", "poisson"),
        ("claims ~ C(zone, ref='150') + I(age * (claims == 0 & age == 50)) + age", "poisson"),
    ],
)
def test_vif_with_a_large_factor(formula, family):
    model = bigglm.fit(formula, ZONED, family=family)
    assert model.result.matrix.layout.eliminated_term
    unused = ["Intercept", *model.aliased]
    cov = model.cov.drop(index=unused, columns=unused, errors="ignore")
    log_det = lambda mask: np.linalg.slogdet(cov.loc[mask, mask])[1]  # noqa: E731
    for term, gvif in model.vif()["gvif"].dropna().items():
        is_in_term = cov.index.str.startswith(term)
        assert_allclose(
            np.log(gvif),
            log_det(is_in_term) + log_det(~is_in_term) - log_det(is_in_term | ~is_in_term),
            atol=1e-7,
        )


@pytest.mark.parametrize("max_covariance", [100, 10_000], ids=["iterated", "factored"])
def test_wald_test_of_large_term_equals_f_test(max_covariance, monkeypatch):
    monkeypatch.setattr(hypotheses, "MAX_COVARIANCE", max_covariance)
    model, smaller = (bigglm.fit(f"power ~ {term} + poly(age, 2)", ZONED) for term in ("zone", "1"))
    df = model.rank - smaller.rank
    expected = (smaller.deviance - model.deviance) / df / model.dispersion
    assert_allclose(model.wald_test("zone")[["statistic", "df"]], [expected, df])


@pytest.mark.filterwarnings("ignore::bigglm.SeparationWarning")
@pytest.mark.parametrize("max_covariance", [100, 10_000], ids=["iterated", "factored"])
def test_separated_levels_do_not_contribute_to_wald_test(max_covariance, monkeypatch):
    monkeypatch.setattr(hypotheses, "MAX_COVARIANCE", max_covariance)
    has_claims = ZONED.groupby("zone")["claims"].transform("sum") > 0
    term = f"C(zone, ref='{ZONED['zone'][~has_claims].iloc[0]}')"
    model = bigglm.fit(f"claims ~ {term} + age", ZONED, family="poisson")
    unseparated = bigglm.fit("claims ~ zone + age", ZONED[has_claims], family="poisson")
    assert_allclose(
        model.wald_test(term)["statistic"], unseparated.wald_test("zone")["statistic"], 1e-5
    )


def test_vif_with_zero_or_one_term():
    assert bigglm.fit("power ~ 1", ROWS).vif().empty
    assert bigglm.fit("power ~ 0", ROWS).vif().empty
    assert_allclose(bigglm.fit("power ~ region", ROWS).vif(), [[1, 4, 1]])


@pytest.mark.parametrize("family", ["binomial", "negative_binomial(2)", "exponential", "poisson"])
def test_overdispersion_is_detected_only_if_present(family):
    rng, size = np.random.default_rng(1), 20_000
    x, weight = rng.random(size), rng.integers(2, 9, size)
    draw_response = {
        "binomial": lambda mean: rng.binomial(weight, mean),
        "negative_binomial(2)": lambda mean: rng.negative_binomial(2 * weight, 2 / (2 + mean)),
        "exponential": lambda mean: rng.gamma(weight, mean),
        "poisson": lambda mean: rng.poisson(weight * mean),
    }[family]
    results = []
    for noise in (1, rng.uniform(0.3, 1.7, size)):
        rows = pd.DataFrame(
            {"x": x, "w": weight, "y": draw_response(0.3 * np.exp(x / 2) * noise) / weight}
        )
        model = bigglm.fit("y ~ x", rows, family=family, link="log", weights="w")
        results.append(model.overdispersion_test(rows))
    assert abs(results[0]["statistic"]) < 3
    assert results[1]["p_value"] < 1e-10
    assert_allclose(results[1]["dispersion"], results[1]["pearson_dispersion"], rtol=0.02)


def test_overdispersion_on_any_executor(local_fit, parts, portfolio, client):
    actual = local_fit.overdispersion_test(str(parts), client=client)
    assert_allclose(actual, local_fit.overdispersion_test(portfolio, client=False), rtol=1e-9)
    assert_allclose(actual["pearson_chi2"], (local_fit.residuals(portfolio, "pearson") ** 2).sum())


def test_overdispersion_needs_a_fixed_dispersion_and_several_trials():
    with pytest.raises(bigglm.UsageError, match="estimates its dispersion"):
        bigglm.fit("power ~ age", ROWS).overdispersion_test(ROWS)
    with pytest.raises(bigglm.DataError, match="several trials"):
        bigglm.fit("I(claims > 0) ~ age", ROWS, family="binomial").overdispersion_test(ROWS)
