"""The printed summary of a model."""

import pandas as pd

import bigglm

DATA = pd.DataFrame(
    {"y": [1.0, 3, 2, 5, 4, 7], "x": range(6), "w": [1, 2, 1, 2, 1, 2], "n": [2, 1, 1, 3, 1, 1]}
)


def test_summary_lists_row_arguments_as_passed():
    model = bigglm.fit("y ~ x", DATA, weights="w", freq_weights="n", offset="log(w)", where="x > 0")
    assert "; weights: w; freq_weights: n; offset: log(w); where: x > 0" in str(model.summary())


def test_summary_omits_row_arguments_that_were_not_passed():
    summary = str(bigglm.fit("y ~ x", DATA).summary())
    assert not any(f"{name}:" in summary for name in ("weights", "offset", "where"))
