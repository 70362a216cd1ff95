"""Non-estimable results are NaN, with a warning, in every interface."""

import contextlib

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bigglm
from bigglm.core import serialization
from bigglm.prediction.estimability import find_non_estimable_cells


def make_frame(row_count=360, seed=0):
    rng, index = np.random.default_rng(seed), np.arange(row_count)
    return pd.DataFrame({
        "g": np.array(["east", "north", "west"])[index % 3],
        "h": np.array(["a", "b"])[index % 2],
        "x": rng.normal(size=row_count),
        "y": rng.poisson(3, row_count),
        "label": rng.integers(3, size=row_count),
    })  # fmt: skip


FRAME = make_frame()
IS_EMPTY = (FRAME["g"] == "west") & (FRAME["h"] == "b")


def expect_warning(pattern="60 non-estimable rows"):
    return pytest.warns(bigglm.InferenceWarning, match=pattern)


@pytest.fixture(scope="module")
def model():
    return bigglm.fit("y ~ g * h + x", FRAME[~IS_EMPTY], family="poisson")


@pytest.mark.parametrize("cell", [("west", "b"), ("east", "a"), ("north", "a")])
@pytest.mark.parametrize("terms", ["g * h", "0 + g:h", "C(g, contrast='sum') * h"])
def test_only_the_empty_cell_is_nan(terms, cell):
    is_empty = (FRAME[["g", "h"]] == list(cell)).all(axis=1)
    model = bigglm.fit(f"y ~ {terms}", FRAME[~is_empty], family="poisson")
    with expect_warning():
        predictions = model.predict(FRAME)
    assert_allclose(predictions, FRAME.groupby(["g", "h"])["y"].transform("mean").mask(is_empty))
    levels = dict(enumerate(np.indices((3, 2)).reshape(2, -1)))
    mask = find_non_estimable_cells(model.result, model.result.design.terms[-1], levels)
    cells = [(g, h) for g in ("east", "north", "west") for h in "ab"]
    assert list(mask) == [other == cell for other in cells]


@pytest.mark.parametrize("family", ["multinomial", "ordinal"])
def test_class_probabilities_are_nan_in_an_empty_cell(family):
    model = bigglm.fit("label ~ g * h + x", FRAME[~IS_EMPTY], family=family)
    with expect_warning():
        predictions = model.predict(FRAME, interval="confidence")
    assert predictions.isna().eq(IS_EMPTY, axis=0).all(axis=None)


@pytest.mark.parametrize(
    ("method", "options"),
    [("predict", {"interval": "confidence"}), ("residuals", {}), ("influence", {})],
)
def test_row_results_are_nan_in_an_empty_cell(model, method, options):
    with expect_warning():
        result = pd.DataFrame(getattr(model, method)(FRAME, **options))
    assert result.isna().eq(IS_EMPTY, axis=0).all(axis=None)


def test_warning_counts_rows_that_workers_write(model, cluster, tmp_path):
    (tmp_path / "input").mkdir()
    for index, part in enumerate([FRAME[:100], FRAME[100:]]):
        part.to_parquet(tmp_path / "input" / f"{index}.parquet", index=False)
    with expect_warning():
        model.predict(tmp_path / "input", output=tmp_path / "output", client=cluster)
    assert pd.read_parquet(tmp_path / "output")["prediction"].isna().sum() == 60


def test_rows_with_missing_values_are_not_counted(model):
    assert model.predict(FRAME[IS_EMPTY].assign(x=np.nan)).isna().all()


def test_evaluation_excludes_non_estimable_rows(model):
    with expect_warning():
        assert model.evaluate(FRAME)["deviance"] == pytest.approx(model.deviance)
    with expect_warning():
        assert list(bigglm.compare(model, model, data=FRAME)["nobs"]) == [300, 300]
    with expect_warning():
        assert model.diagnose(FRAME).statistics["n_unused"] == 60


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("contrast", ["treatment", "sum"])
def test_effects_that_need_the_empty_cell_are_nan(family, contrast):
    frame = FRAME[~IS_EMPTY]
    model = bigglm.fit(f"y ~ C(g, contrast='{contrast}') * h", frame, family=family)
    with expect_warning("2 non-estimable effects"):
        effects = model.marginal_effects(frame)
    means = frame.groupby(["g", "h"])["y"].mean()
    expected = frame["h"].map(means["north"] - means["east"]).mean()
    assert_allclose(effects["estimate"], [expected, np.nan, np.nan], atol=1e-7)
    assert list(effects["p_value"].isna()) == [False, True, True]


def test_contrast_against_an_empty_cell_is_nan():
    frame = FRAME[(FRAME["g"] != "west") | (FRAME["h"] != "a")]
    model, means = bigglm.fit("y ~ g * h", frame), frame.groupby(["g", "h"])["y"].mean()
    with expect_warning("1 non-estimable contrast"):
        table = model.contrast("g[north], g[west] - g[north]")
    assert_allclose(table["estimate"], [means["north", "a"] - means["east", "a"], np.nan])
    with expect_warning("1 non-estimable equation"):
        assert np.isnan(model.wald_test("g[west] = g[north]")["p_value"])
    assert model.wald_test("g:h")["df"] == 1


@pytest.mark.parametrize("seed", range(12))
def test_predictions_match_a_rank_test_at_any_scale(seed):
    """A row is estimable if and only if appending it leaves the design's rank unchanged."""
    rng, frame = np.random.default_rng(seed), make_frame(seed=seed)
    frame["copy"], frame["constant"] = 0.3 * frame["x"] + 1, 0.7
    is_fitted = frame.groupby(["g", "h"]).ngroup() != rng.integers(-1, 6)
    fitted, new = frame[is_fitted], frame[:30].copy()
    for name in ("copy", "constant"):
        new[name] += rng.choice([0, 0.05], len(new), p=[0.8, 0.2])

    def build_design(rows):
        cells = pd.get_dummies(frame["g"] + frame["h"], dtype=float).loc[rows.index]
        return np.hstack([cells, rows[["x", "copy", "constant"]]])

    design = build_design(fitted)
    ranks = [np.linalg.matrix_rank(np.vstack([design, row])) for row in build_design(new)]
    is_estimable = np.equal(ranks, np.linalg.matrix_rank(design))
    expected = build_design(new) @ np.linalg.lstsq(design, fitted["y"])[0]
    scales = dict(zip(("x", "copy", "constant"), 10 ** rng.uniform(-9, 9, 3), strict=True))
    fitted, new = (
        rows.assign(**{name: rows[name] * scale for name, scale in scales.items()})
        for rows in (fitted, new)
    )
    fitted["w"] = 10 ** rng.uniform(-9, 9)
    model = bigglm.fit("y ~ g * h + x + copy + constant", fitted, weights="w")
    assert model.predict(fitted).notna().all()
    with contextlib.nullcontext() if is_estimable.all() else expect_warning("non-estimable"):
        assert_allclose(model.predict(new), np.where(is_estimable, expected, np.nan))


def test_large_factor_nested_in_another():
    index = np.arange(900)
    frame = make_frame(900).assign(postcode=index % 300, region=index % 300 // 100)
    model = bigglm.fit("y ~ factor(region) + factor(postcode)", frame)
    assert_allclose(
        model.predict(frame), frame.groupby("postcode")["y"].transform("mean"), 1e-7, 1e-9
    )
    with expect_warning("600 non-estimable rows"):
        assert_array_equal(model.predict(frame.assign(region=0)).isna(), frame["region"] != 0)


@pytest.mark.parametrize("cell", [("west", "b"), ("east", "a")])
@pytest.mark.parametrize("format_version", [2, 3])
def test_loaded_model_finds_the_empty_cell(format_version, cell, tmp_path):
    is_empty, path = (FRAME[["g", "h"]] == list(cell)).all(axis=1), tmp_path / "model.bigglm"
    model = bigglm.fit("y ~ g * h + x", FRAME[~is_empty], family="poisson")
    model.save(path)
    if format_version == 2:
        with path.open("rb") as file:
            document, arrays = serialization.unpack_archive("model.json", file)
        del document["findings"]["likelihood_dispersion"]
        arrays = {
            name: array for name, array in arrays.items() if not name.startswith("null-basis")
        }
        path.write_bytes(
            serialization.pack_archive("model.json", document | {"format_version": 2}, arrays)
        )
    with expect_warning():
        predictions = bigglm.load(path).predict(FRAME)
    assert_array_equal(predictions, model.predict(FRAME[~is_empty]).reindex(FRAME.index))
