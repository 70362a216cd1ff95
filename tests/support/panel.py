"""Grouped rows and R's answers for them, shared by the tests of smooths, GEE and mixed models."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
from paths import R_DIRECTORY

import bigglm
from bigglm.errors import BigGLMWarning

PANEL = pd.read_csv(R_DIRECTORY / "panel.csv")
PREDICTION_ROWS = PANEL.iloc[1::34]
ANSWERS = json.loads((R_DIRECTORY / "panel_answers.json").read_text())


def select_cases(model_type):
    names = [" ".join(case["asked"].values()) for case in ANSWERS[model_type]]
    return pytest.mark.parametrize("case", ANSWERS[model_type], ids=names)


def fit_panel(formula, data=PANEL, client=False, **options):
    return bigglm.fit(formula, data, client=client, **options)


def fit_without_warnings(*arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", BigGLMWarning)
        return fit_panel(*arguments, **options)


def write_shuffled_files(frame, directory, file_count=3):
    """Write `frame` as Parquet files with its rows in random order; return the directory."""
    directory.mkdir(exist_ok=True)
    order = np.random.default_rng(file_count).permutation(len(frame))
    for index, row_indices in enumerate(np.array_split(order, file_count)):
        frame.iloc[row_indices].to_parquet(directory / f"part-{index}.parquet", index=False)
    return str(directory)


def assert_same_fit(actual, expected, tolerance=1e-4):
    assert ((actual.coef - expected.coef) / expected.std_error).abs().max() < tolerance
    np.testing.assert_allclose(actual.std_error, expected.std_error, rtol=tolerance)


def make_grouped_data(row_count, group_count, seed=0):
    rng = np.random.default_rng(seed)
    g, h, x = (
        rng.integers(0, group_count, row_count),
        rng.integers(0, 6, row_count),
        rng.uniform(-1, 1, row_count),
    )
    eta = np.sin(2 * x) + rng.normal(0, 0.7, group_count)[g] + rng.normal(0, 0.4, 6)[h] - 0.5
    frame = pd.DataFrame({"g": g, "h": h, "x": x, "f": rng.choice(list("abc"), row_count)})
    events = 1 * (rng.logistic(size=row_count) < eta)
    return frame.assign(
        y=eta + rng.normal(size=row_count), event=events, t=frame.groupby("g").cumcount()
    )


def make_hard_problem(seed, family):
    """Return a small frame with skewed or discrete x, strong effects and small groups."""
    rng = np.random.default_rng(seed)
    row_count = rng.choice([20, 40, 100])
    g, z = rng.integers(0, row_count // rng.choice([2, 4]), row_count), rng.normal(size=row_count)
    x = [rng.random(row_count), rng.lognormal(size=row_count), rng.integers(0, 6, row_count)][
        seed % 3
    ]
    eta = rng.choice([0, 2]) * np.sin(2 * (x - x.mean()) / x.std()) + rng.choice([0, 1.5]) * z
    eta += rng.choice([0, 1, 2]) * rng.normal(size=row_count)[g] - 0.5
    y = {
        "gaussian": eta + rng.normal(size=row_count),
        "binomial": 1 * (rng.logistic(size=row_count) < eta),
        "poisson": rng.poisson(np.exp(eta.clip(max=6))),
    }[family]
    frame = pd.DataFrame({"y": y, "x": x, "z": z, "g": g, "f": rng.choice(list("abc"), row_count)})
    return frame.assign(h=rng.integers(0, 4, row_count), t=frame.groupby("g").cumcount())
