"""Marginal effects equal finite differences of predictions, for any method or partitioning."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from synthetic import make_policies

import bigglm
from bigglm.inference import marginal_effects
from bigglm.spec.model_spec import build_spec


@pytest.fixture(scope="module")
def rows():
    frame, rng = make_policies(3_000, seed=3), np.random.default_rng(3)
    zone = rng.integers(30, size=len(frame))
    probability = 1 / (
        1 + np.exp(0.3 - np.linspace(-0.5, 0.5, 30)[zone] - (frame["age"] - 50) / 60)
    )
    return frame.assign(
        zone=[f"z{code:02d}" for code in zone],
        doors=rng.integers(2, 6, len(frame)),
        tiny=rng.lognormal(-12, 3, len(frame)),
        start=pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(1500, size=3_000), "D"),
        sold=(rng.random(len(frame)) < probability).astype(int),
        cost=rng.gamma(8, probability + 1),
    )


def replace_coefficients(model, centred):
    coefficients = dataclasses.replace(model.result.coefficients, centred=centred)
    return bigglm.Model(dataclasses.replace(model.result, coefficients=coefficients))


def estimate_by_differences(model, compute_effect):
    """Return an effect computed from predictions, and its finite-difference standard error."""
    centred, matrix = model.result.coefficients.centred, model.result.matrix
    variance = 0
    for step in 1e-3 * np.linalg.cholesky(model.cov).T:
        step[0] += matrix.coefficient_centres @ step
        up, down = (
            compute_effect(replace_coefficients(model, centred + delta)) for delta in (step, -step)
        )
        variance += ((up - down) / 2e-3) ** 2
    return [compute_effect(model), np.sqrt(variance)]


def get_marginal_effect(model, rows, name, **options):
    return model.marginal_effects(rows, **options).loc[name, ["estimate", "std_error"]]


@pytest.mark.parametrize(
    ("terms", "name"),
    [
        ("log(tiny)", "tiny"),
        ("log10(power) + sin(power / 30) + cos(power / 40):fuel + expm1(-power / 90)", "power"),
        ("log2(power):log1p(power):C(region, contrast='sum')", "power"),
        ("I(1.01^power) + I(age / power) + I(power %% 1000 * age) + abs(power - 80)", "power"),
        ("sqrt(pmax(power - 80, 0) * (power > 82)) + center(power)", "power"),
        ("ifelse(power > 80, log(power - 80 + 1), 0) + poly(power / 90, 3, raw=TRUE)", "power"),
        ("ns(log(power), df=3):poly(age, 2) + scale(age)", "age"),
        ("bs(age, knots=c(30, 50), degree=1) + pmin(age, 70)", "age"),
        ("bs(age, df=5, degree=2) + offset(age / 100)", "age"),
    ],
)
def test_derivatives_match_differences(rows, terms, name):
    model = bigglm.fit(f"claims ~ {terms}", rows, family="poisson", offset="log(exposure)")
    step = 1e-6 * rows[name]

    def compute_effect(model):
        up, down = (
            model.predict(rows.assign(**{name: rows[name] + delta})) for delta in (step, -step)
        )
        return ((up - down) / (2 * step)).mean()

    assert_allclose(
        get_marginal_effect(model, rows, name),
        estimate_by_differences(model, compute_effect),
        rtol=2e-5,
    )


@pytest.mark.parametrize(
    ("response", "family", "link"),
    [
        ("sold", "binomial", "logit"),
        ("sold", "binomial", "cloglog"),
        ("sold", "binomial", "cauchit"),
        ("cost", "gamma", "log"),
        ("cost", "gamma", "inverse"),
        ("cost", "gaussian", "identity"),
    ],
)
@pytest.mark.parametrize(
    "terms",
    ["zone + fuel * age", "C(zone, contrast='sum') * fuel", "0 + fuel:zone + age", "zone * age"],
)
def test_optimized_level_effects_equal_per_level_predictions(rows, response, family, link, terms):
    model = bigglm.fit(f"{response} ~ {terms}", rows, family=family, link=link)
    # A zero offset that reads the column forces a prediction at every level.
    spec = build_spec(
        dataclasses.replace(model.result.spec.arguments, offset="0 * (zone == 'z01')")
    )
    reference = bigglm.Model(dataclasses.replace(model.result, spec=spec)).marginal_effects(rows)
    columns = ["estimate", "std_error"]
    assert_allclose(
        model.marginal_effects(rows)[columns], reference[columns], rtol=1e-7, atol=1e-10
    )


@pytest.mark.parametrize("terms", ["zone + age", "zone * fuel"])
def test_eliminated_factor_matches_per_level_predictions(rows, terms):
    frame = rows.assign(zone=rows.index % 220, fuel=rows.index // 220 % 2 > 0)
    formula = "cost ~ " + terms.replace("zone", "factor(zone)")
    model = bigglm.fit(formula, frame, family="gamma", link="log")
    assert model.result.matrix.layout.eliminated_term
    spec = build_spec(dataclasses.replace(model.result.spec.arguments, offset="0 * zone"))
    reference = bigglm.Model(dataclasses.replace(model.result, spec=spec))
    assert_allclose(model.marginal_effects(frame), reference.marginal_effects(frame), rtol=1e-7)


def test_column_used_as_factor_and_number_changes_jointly(rows):
    model = bigglm.fit("cost ~ factor(doors) + doors:age", rows, family="gamma", link="log")

    def compute_effect(model):
        return (model.predict(rows.assign(doors=4)) - model.predict(rows.assign(doors=2))).mean()

    assert "doors" not in model.marginal_effects(rows).index
    assert_allclose(
        get_marginal_effect(model, rows, "factor(doors)[4]"),
        estimate_by_differences(model, compute_effect),
        1e-5,
    )


def test_bands_and_step_functions_have_separate_effects(rows):
    model = bigglm.fit("cost ~ cut(age, c(17, 40, 90)) + year(start) + I(power > 90)", rows)
    for at in ("average", "means"):
        table = model.marginal_effects(rows, at=at)
        assert list(table.index) == list(model.coef.index[1:])
        assert_allclose(table, model.table()[1:], rtol=1e-7)


def test_dates_as_factors_and_as_numbers(rows):
    days = rows.assign(day=(rows["start"] - pd.to_timedelta(rows["start"].dt.day - 1, "D")))
    days = days[days["start"] < "2020-04-01"].assign(date=lambda frame: frame["day"].dt.date)
    for name in ("day", "date"):
        model = bigglm.fit(f"cost ~ factor({name}) + month({name}):age", days)
        late = days.assign(**{name: days[name].max()})
        early = days.assign(**{name: days[name].min()})
        expected = (model.predict(late) - model.predict(early)).mean()
        for at in ("average", "means"):
            assert_allclose(model.marginal_effects(days, at=at)["estimate"].iloc[1], expected)


def test_reference_row_is_recorded(rows):
    model = bigglm.fit("cost ~ region + factor(doors) + age", rows)
    at = model.marginal_effects(rows, at="means").attrs["at"]
    assert at == pytest.approx(
        {"region": "centre", "doors": rows["doors"].mode()[0], "age": rows["age"].mean()}
    )


def test_pooled_missing_and_dictionary_levels(rows):
    with_missing = rows.assign(
        region=rows["region"].mask(rows.index % 9 == 0).astype("category"),
        power=rows["power"].mask(rows.index % 7 == 0),
    )
    region = "C(region, missing='level', min_count=200)"
    model = bigglm.fit(
        f"cost ~ {region} + is.na(power) + ifelse(is.na(power), 0, power)", with_missing
    )
    average, means = (model.marginal_effects(with_missing, at=at) for at in ("average", "means"))
    assert_allclose(average[:-1], model.table()[1:-1], rtol=1e-7)
    assert_allclose(means, model.table()[1:], rtol=1e-7)
    complete_fraction = with_missing["power"].notna().mean()
    assert_allclose(average.loc["power", "estimate"], complete_fraction * model.coef.iloc[-1])


def test_separated_baseline_preserves_other_effects(rows):
    separated = rows.assign(claims=rows["claims"].where(rows["region"] != "centre", 0))
    with pytest.warns(bigglm.SeparationWarning):
        model = bigglm.fit("claims ~ region + age", separated, family="poisson")
    unseparated = separated[separated["region"] != "centre"]
    expected = get_marginal_effect(
        bigglm.fit("claims ~ region + age", unseparated, family="poisson"), unseparated, "age"
    )
    assert_allclose(get_marginal_effect(model, unseparated, "age"), expected, rtol=1e-5)


@pytest.mark.parametrize("at", ["average", "means"])
def test_model_filter_applies_and_response_is_optional(rows, at):
    formula, young = "claims ~ fuel * age", rows[rows["age"] < 50]
    model = bigglm.fit(formula, rows, family="poisson", where="age < 50")
    expected = bigglm.fit(formula, young, family="poisson").marginal_effects(young, at=at)
    assert_allclose(model.marginal_effects(rows.drop(columns="claims"), at=at), expected, 1e-6)
    with pytest.raises(bigglm.DataError, match=r"filter where='age < 50'"):
        model.marginal_effects(rows[rows["age"] > 60], at=at)


@pytest.mark.parametrize("at", ["average", "means"])
def test_effects_are_independent_of_partitioning_and_executor(
    local_fit, parts, portfolio, client, at
):
    stages = set()
    control = bigglm.Control(progress=lambda stage, *_: stages.add(stage))
    table = local_fit.marginal_effects(str(parts), at=at, client=client, control=control)
    assert len(stages) == 1
    assert_allclose(table, local_fit.marginal_effects(portfolio, at=at, client=False), rtol=1e-8)


def test_model_without_variables_has_no_effects(rows):
    for at in ("average", "means"):
        assert bigglm.fit("cost ~ 1", rows).marginal_effects(rows, at=at).empty


def test_size_limit_is_enforced_and_avoided_by_selecting_variables(rows, monkeypatch):
    monkeypatch.setattr(marginal_effects, "MAX_SUMS", 500)
    model = bigglm.fit("cost ~ zone * age + log(power)", rows, link="log")
    with pytest.raises(bigglm.UsageError, match="mostly for zone"):
        model.marginal_effects(rows)
    assert list(model.marginal_effects(rows, variables=["power", "age"]).index) == ["power", "age"]
    with pytest.raises(bigglm.UsageError, match="Did you mean 'power'"):
        model.marginal_effects(rows, variables="powr")
