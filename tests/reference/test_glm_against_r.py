"""Fits agree with the answers that r/make_answers.R recorded, so R need not be installed."""

import itertools
import json
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose
from paths import R_DIRECTORY

import bigglm

ANSWERS = json.loads((R_DIRECTORY / "answers.json").read_text())
CASES = ANSWERS["cases"]

# Relative tolerances, except that of the coefficients, which is in standard errors.
TOLERANCES = {
    "coef": 1e-6,
    "std_error": 1e-5,
    "prediction": 1e-6,
    "deviance": 1e-9,
    "null_deviance": 1e-9,
    # Unlike the deviance, the Pearson statistic is not stationary at the optimum.
    "dispersion": 1e-6,
    "loglik": 1e-9,
    "aic": 1e-9,
    "bic": 1e-9,
    "nobs": 0,
    "n_dropped": 0,
    "rank": 0,
    "df_resid": 0,
}
STATISTICS = [name for name in TOLERANCES if name not in ("coef", "std_error", "prediction")]


def to_float_array(values):
    """Convert to floats; R's NA is null in the JSON file and becomes NaN."""
    return np.array(values, dtype=float)


def read_rows(case):
    frame = pd.read_csv(R_DIRECTORY / f"{case['data']}.csv")
    return frame[case["columns"]] if case["columns"] else frame


def write_uneven_files(frame, directory):
    """Write files of very unequal size (one is empty), so that small files lack some levels."""
    table = pa.Table.from_pandas(frame, preserve_index=False)
    boundaries = [0, 1, 1, 38, len(frame) - 90, len(frame)]
    for index, (start, stop) in enumerate(itertools.pairwise(boundaries)):
        pq.write_table(table[start:stop], directory / f"part-{index}.parquet", row_group_size=113)
    return str(directory)


def to_r_name(name):
    name = name.replace("Intercept", "(Intercept)").replace("[True]", "[TRUE]")
    return name.replace("[False]", "[FALSE]").replace("[", "").replace("]", "")


def check_coefficients(model, case):
    expected = case["expected"]
    coef, std_error = to_float_array(expected["coef"]), to_float_array(expected["std_error"])
    # R and bigglm format calls differently, so such terms are matched by position only.
    if not any("(" in name for name in expected["names"] if name != "(Intercept)"):
        assert [to_r_name(name) for name in model.coef.index] == expected["names"]
    assert len(model.coef) == len(coef)
    assert list(model.aliased) == list(model.coef.index[np.isnan(coef)])
    assert_allclose(model.std_error.to_numpy(), std_error, rtol=TOLERANCES["std_error"])
    scale = np.nan_to_num(std_error, nan=1.0)
    assert_allclose(model.coef.to_numpy() / scale, coef / scale, rtol=0, atol=TOLERANCES["coef"])


def check_statistics(model, case):
    for name in STATISTICS:
        expected = to_float_array(case["expected"][name])
        assert_allclose(getattr(model, name), expected, rtol=TOLERANCES[name], err_msg=name)


def check_predictions(model, case):
    new_rows = pd.DataFrame(ANSWERS["new_rows"][case["data"]])
    for scale in ("link", "response"):
        expected = to_float_array(case["expected"][scale])
        # Relative to the largest value, because a linear predictor can cross zero.
        atol = TOLERANCES["prediction"] * np.nanmax(np.abs(expected))
        with warnings.catch_warnings():
            if model.aliased:
                warnings.filterwarnings("ignore", ".*non-estimable", bigglm.InferenceWarning)
            predicted = model.predict(new_rows, type=scale, unseen="nan")
        assert_allclose(predicted.to_numpy(), expected, rtol=0, atol=atol, err_msg=scale)


@pytest.mark.parametrize("source", ["pandas", "parquet"])
@pytest.mark.parametrize("name", CASES, ids=lambda name: name.replace(" ", "_"))
def test_fit_matches_r(name, source, tmp_path):
    case = CASES[name]
    frame = read_rows(case)
    data = frame if source == "pandas" else write_uneven_files(frame, tmp_path)

    model = bigglm.fit(data=data, **case["arguments"])

    assert not model.separated
    assert not model.on_boundary
    check_coefficients(model, case)
    check_statistics(model, case)
    check_predictions(model, case)
