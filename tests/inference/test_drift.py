"""Coefficient drift between models whose baselines, levels or encodings differ."""

import numpy as np
import pandas as pd
import pytest

import bigglm


def make_rows(seed, levels="abcd", row_count=600):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "g": rng.choice(list(levels), row_count),
            "h": rng.choice(list("uvw"), row_count),
            "x": rng.normal(3, 1, row_count),
            "z": rng.normal(size=row_count),
        }
    )
    return frame.assign(y=rng.normal(frame.x + frame.g.map(ord) % 3))


def fit_model(formula, frame, **options):
    return bigglm.fit(formula, frame, client=False, **options)


def reorder_levels(frame, **orders):
    return frame.assign(
        **{name: pd.Categorical(frame[name], list(order)) for name, order in orders.items()}
    )


def select_by_status(table, status):
    return list(table.index[table.status == status])


def test_equal_encodings_compare_raw_coefficients():
    old = fit_model("y ~ g + x", make_rows(1, "abcd"))
    new = fit_model("y ~ g + x", make_rows(2, "abce"))
    table = bigglm.drift(old, new)
    assert list(table.columns) == ["old", "new", "change", "std_errors", "status"]
    assert table.index.name == "term"
    assert list(table.index) == [*new.coef.index, "g[d]"]
    assert (select_by_status(table, "new"), select_by_status(table, "gone")) == (["g[e]"], ["g[d]"])
    change = (new.coef - old.coef)[table.index]
    np.testing.assert_allclose(table.change, change)
    np.testing.assert_allclose(table.std_errors, (change / new.std_error)[table.index])


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ g",
        "y ~ g * h * x",
        "y ~ 0 + g * h",
        "y ~ 0 + x + h + g",
        "y ~ g / h",
        "y ~ g / h / x",
        "y ~ h * g + g * bs(x, df=4)",
        'y ~ C(g, contrast="sum") * h',
    ],
)
def test_changed_baselines_on_equal_rows_have_no_drift(formula):
    frame = make_rows(3)
    table = bigglm.drift(
        fit_model(formula, frame), fit_model(formula, reorder_levels(frame, g="cdab", h="wuv"))
    )
    assert set(table.status) <= {"kept", "baseline"}
    np.testing.assert_allclose(table.change, 0, atol=1e-7)


@pytest.mark.parametrize(
    ("old_levels", "new_levels"), [("abcd", "bcd"), ("bcd", "abcd"), ("acd", "bcd")]
)
def test_added_or_removed_baseline(old_levels, new_levels):
    frames = make_rows(4, old_levels), make_rows(5, new_levels)
    table = bigglm.drift(*(fit_model("y ~ g * x", frame) for frame in frames))
    baseline = min(set(old_levels) & set(new_levels))
    old, new = (
        fit_model("y ~ g * x", reorder_levels(frame, g=baseline + levels.replace(baseline, "")))
        for frame, levels in zip(frames, (old_levels, new_levels), strict=True)
    )
    assert select_by_status(table, "baseline") == [f"g[{baseline}]", f"g[{baseline}]:x"]
    assert set(select_by_status(table, "new")) == set(new.coef.index) - set(old.coef.index)
    assert set(select_by_status(table, "gone")) == set(old.coef.index) - set(new.coef.index)
    np.testing.assert_allclose(table.old[old.coef.index], old.coef)
    np.testing.assert_allclose(table.new[new.coef.index], new.coef)
    comparable_names = select_by_status(table, "kept")
    expected = (new.coef - old.coef) / new.std_error
    np.testing.assert_allclose(
        table.std_errors[comparable_names], expected[comparable_names], rtol=1e-6
    )


def test_new_level_leaves_sum_contrasts_unchanged():
    frame, formula = make_rows(6), 'y ~ C(g, contrast="sum")'
    table = bigglm.drift(fit_model(formula, frame[frame.g != "b"]), fit_model(formula, frame))
    assert list(table.status) == ["kept", "kept", "new", "kept", "kept"]
    np.testing.assert_allclose(table.change.dropna(), 0, atol=1e-9)


@pytest.mark.parametrize(
    ("old_formula", "new_formula", "comparable_names"),
    [
        ("y ~ h + ns(x, df=3) + z", None, ["h[v]", "h[w]", "z"]),
        ("y ~ h * scale(x) + I(x^2) + z", None, ["z"]),
        ("y ~ z + offset(scale(x))", None, ["z"]),
        ("y ~ h + z", "y ~ 0 + h + z", ["z"]),
        ("y ~ x + z", "y ~ x * h + z", ["Intercept", "z"]),
    ],
)
def test_incomparable_coefficients_have_no_change(old_formula, new_formula, comparable_names):
    table = bigglm.drift(
        fit_model(old_formula, make_rows(7)), fit_model(new_formula or old_formula, make_rows(8))
    )
    assert select_by_status(table, "kept") == list(table.change.dropna().index) == comparable_names
    assert select_by_status(table, "not_comparable")


def test_factor_without_common_levels():
    table = bigglm.drift(
        fit_model("y ~ g + x", make_rows(1, "ab")), fit_model("y ~ g + x", make_rows(2, "cd"))
    )
    assert list(table.status) == ["not_comparable", "new", "new", "kept", "gone", "gone"]


def test_aliased_and_separated_coefficients_have_no_change():
    frame = make_rows(9).assign(y=lambda frame: (frame.z > 0) * 1, w=lambda frame: frame.x**2)
    old = fit_model("y ~ g + x + w", frame, family="binomial")
    degenerate = frame.assign(y=frame.y * (frame.g != "c"), w=2 * frame.x)
    with pytest.warns(bigglm.SeparationWarning):
        table = bigglm.drift(old, fit_model("y ~ g + x + w", degenerate, family="binomial"))
    assert (select_by_status(table, "aliased"), select_by_status(table, "separated")) == (
        ["w"],
        ["g[c]"],
    )
    assert list(table.index[table.change.isna()]) == ["g[c]", "w"]


def test_different_links_and_responses_are_rejected():
    frame = make_rows(1)
    with pytest.raises(bigglm.UsageError, match="different links, identity and log"):
        bigglm.drift(fit_model("y ~ x", frame), fit_model("y ~ x", frame, link="log"))
    with pytest.raises(bigglm.UsageError, match="different responses, y and z"):
        bigglm.drift(fit_model("y ~ x", frame), fit_model("z ~ x", frame))


def test_large_factor_with_removed_baseline():
    levels = np.arange(200_000).repeat(2)
    frame = pd.DataFrame({"g": levels, "y": np.random.default_rng(0).normal(size=len(levels))})
    table = bigglm.drift(fit_model("y ~ factor(g)", frame), fit_model("y ~ factor(g)", frame[2:]))
    assert (select_by_status(table, "gone"), select_by_status(table, "baseline")) == (
        ["factor(g)[0]"],
        ["factor(g)[1]"],
    )
    np.testing.assert_allclose(table.change.dropna(), 0, atol=1e-6)


@pytest.mark.parametrize("family", ["multinomial", "ordinal"])
def test_categorical_families_use_a_common_baseline(family):
    frame = make_rows(1).assign(y=lambda frame: frame.y.round().clip(3, 5))
    old = fit_model("y ~ g * x", frame, family=family)
    new = fit_model("y ~ g * x", reorder_levels(frame, g="cabd"), family=family)
    table = bigglm.drift(old, new)
    assert set(table.status) == {"kept", "baseline"}
    np.testing.assert_allclose(table.change, 0, atol=1e-5)
    np.testing.assert_allclose(table.new[new.coef.index], new.coef, atol=1e-12)
    with pytest.raises(bigglm.UsageError, match="different families"):
        bigglm.drift(old, fit_model("y ~ g * x", frame))


def test_random_intercepts_report_sd_and_added_or_removed_groups():
    old, new = (fit_model("y ~ x + (1 | g)", make_rows(1, levels)) for levels in ("abcd", "bcde"))
    table = bigglm.drift(old, new)
    assert list(table.index) == ["Intercept", "x", "sd(1 | g)", "(1 | g)[e]", "(1 | g)[a]"]
    assert list(table.status) == ["kept"] * 3 + ["new", "gone"]
    assert table.change["sd(1 | g)"] == new.random_sd["g"] - old.random_sd["g"]
    assert table.old["(1 | g)[a]"] == old.random_effects["g"]["a"]


def test_penalized_coefficients_have_no_standardized_change():
    old, new = (fit_model("y ~ g + x", make_rows(seed), penalty="lasso(0.05)") for seed in (1, 2))
    table = bigglm.drift(old, new)
    np.testing.assert_allclose(table.change, new.coef - old.coef)
    assert table.std_errors.isna().all()
