"""Diagnostics and the report for every model type."""

import re

import numpy as np
import pandas as pd
import pytest
from model_kinds import (
    HOLDOUT_DATA,
    MODEL_TYPES,
    TRAINING_DATA,
    fit_visits,
    get_fitted_model,
    make_visits,
)
from scipy import stats
from synthetic import write_parts
from test_report import NAMES, ReportParser

import bigglm
from bigglm.diagnostics.alerts import build_alerts

pytestmark = pytest.mark.filterwarnings("error", "ignore::bigglm.BigGLMWarning")


def render_page(model, data, directory):
    model.report(data, directory / "report.html")
    page = ReportParser(directory / "report.html")
    assert page.images and not re.search(r"\b(nan|inf|None)\b", page.text)
    ids = {f"#{attrs['id']}" for _, attrs in page.tags if "id" in attrs}
    assert {attrs["href"] for _, attrs in page.tags if "href" in attrs} <= ids
    return page


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_statistics_on_fitted_rows_match_the_fit(model_type):
    model = get_fitted_model(model_type)
    diagnostics = model.diagnose(TRAINING_DATA)
    assert diagnostics.on_fitted_rows and diagnostics.passes <= 2
    assert diagnostics.statistics["deviance_explained"] == pytest.approx(model.deviance_explained)


@pytest.mark.parametrize(
    ("model_type", "expected_text"),
    [
        ("multinomial", "against the first class"),
        ("ordinal", "higher classes are more probable"),
        ("cv", "Penalty path"),
        ("random", "Random intercepts"),
        ("gee", "A single row has no Cook's distance"),
    ],
)
def test_report_describes_the_model_type(model_type, expected_text, tmp_path):
    assert expected_text in render_page(get_fitted_model(model_type), HOLDOUT_DATA, tmp_path).text


@pytest.mark.parametrize("terms", ["1", "z"])
def test_many_classes_with_special_characters_and_absent_classes(terms, tmp_path):
    data = TRAINING_DATA.assign(y=np.array([*NAMES, *"abcd"], object)[TRAINING_DATA.id % 10])
    model = fit_visits(data, formula=f"y ~ {terms}", family="multinomial")
    page = render_page(model, data[data.y != "a"], tmp_path)
    assert NAMES[0] in page.text and "script" not in {tag for tag, _ in page.tags}
    assert "8 most common" in page.text


def test_deviance_explained_uses_the_null_model_of_the_fit():
    model, rate = get_fitted_model("robust"), TRAINING_DATA.n.sum() / TRAINING_DATA.time.sum()
    means = model.predict(HOLDOUT_DATA), rate * HOLDOUT_DATA.time
    saturated = stats.poisson.logpmf(HOLDOUT_DATA.n, HOLDOUT_DATA.n).sum()
    fitted, null = (saturated - stats.poisson.logpmf(HOLDOUT_DATA.n, mean).sum() for mean in means)
    assert model.diagnose(HOLDOUT_DATA).statistics["deviance_explained"] == pytest.approx(
        1 - fitted / null
    )


@pytest.mark.parametrize(
    ("model_type", "response"), [("multinomial", "mode"), ("ordinal", "grade")]
)
def test_tables_of_classes(model_type, response, tmp_path):
    model, actual = get_fitted_model(model_type), HOLDOUT_DATA[response].astype(str)
    diagnostics = model.diagnose(write_parts(tmp_path, HOLDOUT_DATA, 3))
    probabilities = model.predict(HOLDOUT_DATA).set_axis(model.classes, axis=1)
    confusion = pd.crosstab(actual, probabilities.idxmax(axis=1))
    np.testing.assert_array_equal(
        diagnostics.confusion, confusion.reindex_like(diagnostics.confusion).fillna(0)
    )
    assert diagnostics.statistics["accuracy"] == pytest.approx(
        (actual == probabilities.idxmax(axis=1)).mean()
    )
    for label, p in probabilities.items():
        is_class = actual == label
        area = (
            stats.mannwhitneyu(p[is_class], p[~is_class]).statistic
            / is_class.sum()
            / (~is_class).sum()
        )
        assert diagnostics.classes.auc[label] == pytest.approx(area)
        assert diagnostics.classes.deviance[label] == pytest.approx(-2 * np.log(p[is_class]).sum())
        proportions = diagnostics.actual_vs_expected.loc["g"].loc[label]
        np.testing.assert_allclose(proportions.actual_rate, is_class.groupby(HOLDOUT_DATA.g).mean())
        np.testing.assert_allclose(proportions.expected_rate, p.groupby(HOLDOUT_DATA.g).mean())
    with pytest.raises(bigglm.UsageError, match="qq has no rows"):
        diagnostics.plot("qq")


def test_effects_of_classes_are_their_coefficients():
    for model_type, names in (
        ("ordinal", ["g[b]"]),
        ("sparse classes", ["car:g[b]", "rail:g[b]", "walk:g[b]"]),
    ):
        model = get_fitted_model(model_type)
        effects = model.diagnose(HOLDOUT_DATA).effects.query("term == 'g' and point == 'b'")
        np.testing.assert_allclose(effects.effect, model.coef[names])
        np.testing.assert_allclose(effects.std_error, model.std_error[names])


def test_smooth_curves_match_predictions_up_to_a_constant():
    model = get_fitted_model("smooth")
    table = model.diagnose(TRAINING_DATA).smooths.reset_index()
    assert list(table.drop_duplicates(["term", "by"]).edf) == list(model.edf)
    for (along, by), curve in table.groupby(["along", "by"]):
        rows = TRAINING_DATA.iloc[[0] * len(curve)].assign(
            g=by[2:-1] or "a", **{along: curve.value.values}
        )
        difference = model.predict(rows, "link").to_numpy() - curve.effect.to_numpy()
        assert np.ptp(difference) < 1e-10 and (curve.std_error > 0).all()


def test_random_effects_table_size_is_bounded():
    data = make_visits(6000, 3, group_count=1500)
    model = fit_visits(data, formula="n ~ z + (1 | site)", family="poisson")
    diagnostics, effects = model.diagnose(data), model.random_effects["site"]
    table = diagnostics.random_effects.loc["site"]
    assert len(table) <= 210 and list(diagnostics.actual_vs_expected.index.unique(0)) == ["z"]
    np.testing.assert_array_equal(table.effect, np.sort(effects)[table["rank"] - 1])
    np.testing.assert_array_equal(table.effect, effects[table.index.astype(int)])


@pytest.mark.parametrize("model_type", ["multinomial", "random", "cv"])
def test_model_specific_tables_are_plotted(model_type):
    diagnostics = get_fitted_model(model_type).diagnose(HOLDOUT_DATA)
    for name in set(diagnostics.tables) - set(
        get_fitted_model("robust").diagnose(HOLDOUT_DATA).tables
    ) | {"effects"}:
        assert diagnostics.plot(name).axes


def test_classes_on_a_cluster_with_frequency_weights(cluster, tmp_path):
    data = HOLDOUT_DATA.assign(count=HOLDOUT_DATA.id % 3)
    model = fit_visits(data, formula="mode ~ x + g", family="multinomial", freq_weights="count")
    weighted = model.diagnose(write_parts(tmp_path, data, 4), client=cluster)
    repeated = model.diagnose(
        data.loc[data.index.repeat(data["count"])].assign(count=1), client=False
    )
    assert weighted.on_fitted_rows and weighted.passes == 1
    for name in weighted.tables:
        pd.testing.assert_frame_equal(getattr(weighted, name), getattr(repeated, name), atol=1e-8)


def test_correct_model_with_small_groups_raises_no_alert():
    rng, pairs = np.random.default_rng(0), np.arange(6000) // 2
    data = pd.DataFrame({"g": pairs, "y": rng.normal(rng.normal(size=3000)[pairs])})
    model = fit_visits(data, formula="y ~ (1 | g)")
    assert build_alerts(model.result, model.diagnose(data)) == []
