"""Relativities, and rating tables whose product is the prediction."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from synthetic import make_policies

import bigglm

ROWS = make_policies(6_000, seed=7).assign(weight=lambda rows: (rows["power"] * 1.2).round() * 10)
BANDS = "cut(age, c(17, 30, 60, Inf), labels=c('young', 'middle', 'old'))"
# The lookup keys of variables that are not columns.
KEYS = {
    BANDS: pd.cut(ROWS["age"], [17, 30, 60, np.inf], labels=["young", "middle", "old"]).astype(str),
    "C(region, contrast='sum')": ROWS["region"],
    "C(region, min_count=400)": ROWS["region"].replace("west", "(other)"),
    "I(age > 50)": (ROWS["age"] > 50).astype(str),
    "ifelse(fuel == 'diesel', age, 0)": ROWS["age"].where(ROWS["fuel"] == "diesel", 0),
    "age + weight": ROWS["age"] + ROWS["weight"],
}


def fit_model(terms, rows=ROWS, **options):
    return bigglm.fit(
        f"claims ~ {terms}", rows, family="poisson", offset="log(exposure)", **options
    )


def look_up_cells(table):
    keys = [KEYS[name] if name in KEYS else ROWS[name] for name in table.index.names]
    return table.loc[pd.MultiIndex.from_arrays(keys) if len(keys) > 1 else keys[0]]


@pytest.mark.parametrize(
    "terms",
    [
        "1",
        f"region + fuel * {BANDS} + log(weight)",
        "0 + C(region, contrast='sum') * fuel + bs(age, df=5):fuel + weight",
        "C(region, min_count=400) + I(age > 50) + age * I(age^2) + poly(age, 2):ns(weight, df=2)",
        "ifelse(fuel == 'diesel', age, 0) + region:fuel + age + I(2 * age)",
    ],
)
def test_product_of_tables_equals_prediction(terms):
    model = fit_model(terms)
    tariff = model.rating_tables(ROWS)
    product = np.full(len(ROWS), tariff.base)
    for table in tariff.values():
        cells = look_up_cells(table)
        product *= cells["relativity"].to_numpy()
        exposure = ROWS["exposure"].groupby(table.index.get_indexer(cells.index)).transform("sum")
        assert_allclose(cells["weight"], exposure)
    assert_allclose(product, model.predict(ROWS, offset=False), rtol=1e-9)
    assert not tariff.notes
    assert len(tariff.to_frame()) == 1 + sum(map(len, tariff.values()))


@pytest.mark.parametrize("data", [ROWS, None], ids=["data", "knots"])
@pytest.mark.parametrize("term", ["bs(power, df=5)", "ns(power, df=3)", "poly(power, 2)"])
def test_bands_are_exact_at_their_keys(term, data):
    model = fit_model(term)
    tariff = model.rating_tables(data)
    expected = model.predict(tariff[term].reset_index(), offset=False)
    assert_allclose(tariff.base * tariff[term]["relativity"], expected, rtol=1e-9)
    assert "power is in bands" in tariff.notes[term]
    assert "power is in bands" in repr(tariff)
    assert ("weight" in tariff[term]) == (data is not None)


def make_continuous_rows(seed, row_count=3_000):
    rng = np.random.default_rng(seed)
    age, value = rng.uniform(18, 90, row_count), rng.lognormal(9, 1.5, row_count)
    rows = pd.DataFrame({"age": age, "value": value, "mileage": rng.integers(1, 10**5, row_count)})
    rows["tenure"] = np.maximum(age - 18 - rng.exponential(2, row_count), 0)
    rows["fuel"], rows["exposure"] = rng.choice(["diesel", "petrol"], row_count), 1.0
    eta = 0.3 * np.log(value) - 2 + np.exp((18 - age) / 10) + 0.4 * (age > 50)
    return rows.assign(claims=rng.poisson(np.exp(eta)), balance=rng.normal(size=row_count))


def look_up_rates(tariff, rows):
    """Apply the documented rule: for a banded variable, the first row with value <= high."""
    rates = np.full(len(rows), tariff.base)
    for table in tariff.values():
        keys = []
        for name in table.index.names:
            column = "high" if table.index.nlevels == 1 else f"{name} high"
            if column in table:
                edges = table[column].groupby(level=name).first()
                keys.append(edges.index[np.searchsorted(edges, rows[name])])
            else:
                keys.append(rows[name])
        index = pd.MultiIndex.from_arrays(keys) if len(keys) > 1 else keys[0]
        rates *= table["relativity"].reindex(index).to_numpy()
    return rates


def measure_error(model, tariff, rows):
    return np.abs(look_up_rates(tariff, rows) / model.predict(rows, offset=False) - 1).max(
        skipna=False
    )


@pytest.mark.parametrize(
    ("seed", "terms"),
    list(
        enumerate(
            [
                "log(value)",
                "bs(age, df=7) + log(value) + sqrt(mileage) + tenure",
                "fuel * ns(age, df=4) + fuel:log(value)",
                "age + I(age^2) + I(age^3) + log(mileage)",
                "ifelse(age > 50, 1, 0) + ifelse(age >= 30, age, 0) + log(value)",
                "s(age) + log(value)",
                "log(abs(balance))",
                "I(age - mean(age)) + pmin(value, quantile(value, 0.9))",
            ]
        )
    ),
)
def test_lookup_error_is_below_the_tolerance(seed, terms):
    rows = make_continuous_rows(seed)
    model = fit_model(terms, rows)
    tariff = model.rating_tables(rows)
    assert measure_error(model, tariff, rows) == pytest.approx(tariff.max_error, abs=1e-9)
    assert tariff.max_error < 1e-3


def test_band_count_is_near_the_minimum():
    rows = make_continuous_rows(0)
    model = fit_model("log(value)", rows)
    table = model.rating_tables(rows)["log(value)"]
    minimum = np.ptp(np.log(model.predict(rows))) / (2 * np.log(1.001))
    assert minimum <= len(table) < 1.3 * minimum
    assert [table["low"].min(), table["high"].max()] == [rows["value"].min(), rows["value"].max()]


def test_discontinuity_is_a_band_edge():
    rows = make_continuous_rows(0)
    (table,) = fit_model("ifelse(age > 50, 1, 0)", rows).rating_tables(rows).values()
    assert list(table["high"]) == [50, rows["age"].max()]


def test_size_limit_warns_with_the_measured_error(monkeypatch):
    monkeypatch.setattr("bigglm.inference.rating_axes.MAX_TABLE_ROWS", 2_000)
    rows = make_continuous_rows(0)
    model = fit_model("age * log(value)", rows)
    with pytest.warns(bigglm.BigGLMWarning, match="limited") as caught:
        tariff = model.rating_tables(rows)
    error = measure_error(model, tariff, rows)
    assert error == pytest.approx(tariff.max_error)
    assert f"{100 * error:.3g}%" in str(caught[0].message)
    assert max(map(len, tariff.values())) <= 2_000
    assert {"age high", "value low"} <= set(tariff.to_frame())


@pytest.mark.parametrize("terms", ["bs(age, df=6) * bs(tenure, df=6)", "fuel * I(age + 1e6)"])
@pytest.mark.filterwarnings("ignore::bigglm.InferenceWarning")
def test_cancelling_terms_do_not_overflow(terms):
    rows = make_continuous_rows(1).round()
    model = fit_model(terms, rows)
    assert measure_error(model, model.rating_tables(rows), rows) < 1e-5


@pytest.mark.parametrize("data", [True, False])
@pytest.mark.parametrize("cell", [("centre", "diesel"), ("west", "diesel")])
def test_empty_cell_is_nan(cell, data):
    rows = ROWS[(ROWS["region"] != cell[0]) | (ROWS["fuel"] != cell[1])]
    model = fit_model("region * fuel", rows)
    with pytest.warns(bigglm.InferenceWarning, match="1 non-estimable cell"):
        tariff = model.rating_tables(ROWS if data else None)
    relativities = tariff["region:fuel"]["relativity"]
    assert list(relativities.index[relativities.isna()]) == [cell]
    assert measure_error(model, tariff, rows) < 1e-9


def test_band_of_a_level_with_one_row_has_a_rate():
    rows = make_continuous_rows(0)
    rows.loc[0, ["fuel", "claims"]] = "hybrid", 2
    model = fit_model("fuel * age", rows)
    with pytest.warns(bigglm.InferenceWarning, match="non-estimable"):
        tariff = model.rating_tables(rows)
    assert measure_error(model, tariff, rows) < 1e-3


def test_fitted_breaks_are_the_band_edges():
    rows = make_continuous_rows(0)
    model = fit_model("cut(age, quantile(age, c(0, 0.5, 1)), include.lowest=TRUE)", rows)
    (table,) = model.rating_tables(rows).values()
    assert_allclose(table["high"], rows["age"].quantile([0.5, 1]))
    assert list(table["weight"]) == [1500, 1500]


def test_multi_column_curve_is_indexed_by_its_argument():
    term = "ns(age + weight, df=3)"
    rows = ROWS[:500]
    model = fit_model(term, rows)
    tariff = model.rating_tables(rows)
    rates = tariff.base * tariff[term].loc[KEYS["age + weight"][:500], "relativity"]
    assert_allclose(rates, model.predict(rows, offset=False))


def test_numeric_term_is_per_unit_without_data():
    model = fit_model("fuel + fuel:age + log(power)")
    tariff = model.rating_tables()
    rates = tariff.base * tariff["fuel"]["relativity"][ROWS["fuel"]].to_numpy()
    rates *= tariff["log(power)"].loc["per unit", "relativity"] ** np.log(ROWS["power"])
    per_year = tariff["fuel:age"]["relativity"].xs("per unit", level="age")
    rates *= per_year[ROWS["fuel"]].to_numpy() ** ROWS["age"]
    assert_allclose(rates, model.predict(ROWS, offset=False))


def test_bands_keep_their_order_and_edges():
    rows = ROWS.assign(age=ROWS["age"].mask(ROWS.index % 20 == 0))
    term = f"C({BANDS}, ref='middle', missing='level')"
    table = fit_model(term, rows).rating_tables(rows)[term]
    assert list(table.index) == ["young", "middle", "old", "(missing)"]
    assert_allclose(table[["low", "high"]], [[17, 30], [30, 60], [60, np.inf], [np.nan] * 2])
    assert table.loc["middle", "relativity"] == 1
    assert_allclose(table.loc["(missing)", "weight"], ROWS["exposure"][::20].sum())


def test_tables_are_independent_of_partitioning_and_executor(local_fit, parts, portfolio, client):
    actual = local_fit.rating_tables(str(parts), client=client).to_frame()
    pd.testing.assert_frame_equal(
        actual, local_fit.rating_tables(portfolio, client=False).to_frame()
    )


def test_level_names_are_escaped():
    rows = ROWS.assign(fuel=ROWS["fuel"].replace("diesel", "<b>\x1b[2J"))
    tariff = fit_model("fuel", rows).rating_tables()
    assert "\x1b" not in repr(tariff)
    assert "&lt;b&gt;" in tariff._repr_html_()


def test_relativities_have_every_level():
    model = fit_model("region + age")
    table = model.relativities(0.9)
    assert list(table.loc["region[centre]", ["estimate", "conf_low", "conf_high"]]) == [1, 1, 1]
    columns = ["estimate", "conf_low", "conf_high"]
    assert_allclose(table.drop("region[centre]")[columns], np.exp(model.table(0.9)[columns]))
    last = fit_model("C(region, contrast='sum')").relativities().iloc[-1]
    reordered = "C(region, contrast='sum', ref='west')"
    assert_allclose(last, fit_model(reordered).relativities().loc[f"{reordered}[west]"], rtol=1e-6)
    assert fit_model("age + I(2 * age)").relativities()["estimate"].isna().tolist() == [0, 0, 1]


def test_unsupported_link_is_rejected():
    model = bigglm.fit("power ~ age", ROWS)
    for method in (model.relativities, model.rating_tables):
        with pytest.raises(bigglm.UsageError, match="not identity"):
            method()
