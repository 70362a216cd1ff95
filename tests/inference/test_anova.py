"""Analysis of deviance equals the comparison of separately fitted models."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from synthetic import make_policies, write_parts

import bigglm

FRAME = make_policies(20_000, seed=5)
TERMS = ["region", "fuel", "bs(age, df=4)", "region:fuel"]


def fit_model(terms, response="claims", data=FRAME, **options):
    formula = f"{response} ~ {' + '.join(['1', *terms])}"
    return bigglm.fit(formula, data, **{"family": "poisson", "client": False, **options})


@pytest.mark.parametrize(
    "options",
    [
        {"offset": "log(exposure)"},
        {"response": "power", "family": "gaussian", "weights": "exposure"},
        {"response": "power", "family": "gamma"},
        {"response": "I(claims > 0)", "family": "binomial", "link": "cloglog", "where": "age > 30"},
    ],
)
def test_types_one_and_two_match_separate_fits(options):
    full = fit_model(TERMS, **options)
    main_effects = TERMS[:3]
    pairs = {
        1: [(TERMS[:i], TERMS[: i + 1]) for i in range(4)],
        2: [
            ([other for other in main_effects if other != term], main_effects) for term in TERMS[:2]
        ]
        + [([other for other in TERMS if other != term], TERMS) for term in TERMS[2:]],
    }
    for anova_type, models in pairs.items():
        table = full.anova(FRAME, type=anova_type)
        deviance_changes = np.array(
            [
                fit_model(smaller, **options).deviance - fit_model(larger, **options).deviance
                for smaller, larger in models
            ]
        )
        assert list(table.index) == TERMS and list(table.df) == [4, 1, 4, 4]
        assert_allclose(table.deviance, deviance_changes, rtol=1e-6, atol=1e-6 * full.dispersion)
        p_values = stats.chi2.sf(deviance_changes, table.df)
        if options.get("response") == "power":
            p_values = stats.f.sf(
                deviance_changes / table.df / full.dispersion, table.df, full.df_resid
            )
        assert_allclose(table.p_value, p_values, rtol=1e-4)


def test_type_three_drops_only_the_tested_columns():
    table = fit_model(["fuel * age"]).anova(FRAME, type=3)
    reduced_terms = ["age", "I(age * (fuel == 'gasoline'))"]
    assert table.deviance["fuel"] == pytest.approx(
        fit_model(reduced_terms).deviance - fit_model(["fuel * age"]).deviance
    )


@pytest.mark.filterwarnings("ignore::bigglm.SeparationWarning")
@pytest.mark.parametrize(
    ("terms", "expected_df"),
    [
        (["region", "I(region == 'west')", "age"], [3, 0, 1]),
        (["age", "I(2 * age)", "fuel"], [0, 0, 1]),
        (["I(claims == 0 & age == 40)", "fuel", "age"], [1, 1, 1]),
        (["poly(age + 500, 4, raw=TRUE)", "fuel"], [4, 1]),
    ],
)
def test_aliased_separated_and_ill_conditioned_models(terms, expected_df):
    full = fit_model(terms)
    table = full.anova(FRAME)
    deviance_changes = [
        fit_model([other for other in terms if other != term]).deviance - full.deviance
        for term in terms
    ]
    assert list(table.df) == expected_df
    assert_allclose(table.deviance, deviance_changes, rtol=0, atol=1e-5)
    assert list(table.p_value.isna()) == [df == 0 for df in expected_df]


def test_reduced_models_share_passes(parts, local_fit, cluster):
    stages = set()
    control = bigglm.Control(progress=lambda stage, *_: stages.add(stage))
    table = local_fit.anova(parts, client=False, control=control)
    assert len(stages) <= 8
    assert table.equals(local_fit.anova(parts, client=cluster))


def test_undefined_null_deviance_gives_nan():
    small, large = (
        bigglm.fit(f"power ~ 0 + {terms}", FRAME, family="gamma", client=False)
        for terms in ("age", "age + exposure")
    )
    assert np.isnan(large.null_deviance)
    assert_allclose(large.anova(FRAME, type=1).deviance, [np.nan, small.deviance - large.deviance])


def test_anova_rejects_different_rows():
    with pytest.raises(bigglm.DataError, match="not the rows"):
        fit_model(["age"]).anova(FRAME[1:])


def test_compare_tests_nested_models(tmp_path):
    small = fit_model(["age"])
    large = fit_model(["bs(age, df=4)", "fuel"], data=write_parts(tmp_path, FRAME, 3))
    table = bigglm.compare(small, large, small)
    deviance_change = small.deviance - large.deviance
    assert_allclose(table.df, [np.nan, 4, -4])
    assert_allclose(table.deviance, [np.nan, deviance_change, -deviance_change])
    assert_allclose(table.p_value[1:], stats.chi2.sf(deviance_change, 4))


def test_compare_rejects_incomparable_models():
    zeros = FRAME.index[FRAME.claims == 0]
    with_missing = FRAME.assign(a=FRAME.age.drop(zeros[:3]), b=FRAME.power.drop(zeros[3:6]))
    for other in (fit_model(["age"]), fit_model(["b", "fuel"], data=with_missing)):
        with pytest.raises(bigglm.UsageError, match="different rows"):
            bigglm.compare(fit_model(["a"], data=with_missing), other)
    with pytest.raises(bigglm.UsageError, match="family or link"):
        bigglm.compare(fit_model([]), fit_model(["age"], family="quasipoisson"))
    with pytest.raises(bigglm.UsageError, match="not nested"):
        bigglm.compare(fit_model(["poly(age, 2)"]), fit_model(["factor(fold(power, 6))"]))


def test_compare_rejects_different_rows_with_equal_totals():
    matched = FRAME[:800].assign(case=np.tile([0, 1], 400), site=np.repeat([1, 2], 400))
    matched["high"] = (matched.power.rank(method="first") > 400).astype(int)

    def fit_logit(terms, response="case", data=matched, **options):
        return fit_model(terms, response, data, family="binomial", **options)

    for pair in (
        (fit_logit([], where="site == 1"), fit_logit(["age"], where="site == 2")),
        (fit_logit([], "high"), fit_logit(["age"])),
        (fit_logit(["fuel"], data=matched[:400]), fit_logit(["fuel", "age"], data=matched[400:])),
    ):
        with pytest.raises(bigglm.UsageError, match="different rows"):
            bigglm.compare(*pair)
    assert (
        bigglm.compare(fit_logit(["fuel"]), fit_logit(["age", "fuel"], data=matched[::-1])).df.iloc[
            1
        ]
        == 1
    )


def test_compare_ranks_models_on_holdout_rows(client):
    holdout = make_policies(20_000, seed=6)
    holdout.loc[:9, "power"] = np.nan
    models = [
        fit_model(["fuel"]),
        fit_model([*TERMS, "power"]),
        fit_model(["fuel"], family="negative_binomial(0.1)"),
    ]
    table = bigglm.compare(*models, data=holdout, client=client)
    assert_allclose(table.deviance, [model.evaluate(holdout[10:]).deviance for model in models])
    assert table["rank"].iloc[1] == 1 and table.deviance.idxmin() == table.index[2]
    with pytest.raises(bigglm.UsageError, match="response or weights"):
        bigglm.compare(models[0], fit_model([], "age"), data=holdout)


def test_r_squared_is_the_squared_correlation():
    model = fit_model(["age"], "power", family="gaussian")
    r_squared = np.corrcoef(FRAME.age, FRAME.power)[0, 1] ** 2
    assert model.r_squared == model.deviance_explained == pytest.approx(r_squared, rel=1e-5)
    assert model.adj_r_squared == pytest.approx(1 - (1 - r_squared) * 19_999 / 19_998, rel=1e-5)
    assert np.isnan(fit_model(["age"]).r_squared)
