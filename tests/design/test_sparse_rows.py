"""Row variances computed from sparse rows agree with dense linear algebra."""

import numpy as np
import pandas as pd
import pytest

import bigglm
from bigglm.design.row_variance import RowVariance
from bigglm.execution.dataset import to_dataset
from bigglm.execution.scan import open_scan
from bigglm.prediction.labeled_rows import LabeledRowBuilder


@pytest.mark.parametrize("level_count", [5, 300])
def test_leverage_is_the_hat_matrix_diagonal(level_count):
    rng, row_count = np.random.default_rng(level_count), 3000
    frame = pd.DataFrame({name: rng.normal(50, size=row_count) for name in "xzy"})
    frame["g"], frame["h"] = np.arange(row_count) % level_count, rng.choice(list("abc"), row_count)
    model = bigglm.fit("y ~ factor(g) + h * x + z", frame)
    result = model.result
    compute_variances = RowVariance.from_covariance(result.matrix, result.coefficients.covariance)
    with open_scan(to_dataset(frame), list(frame), client=False, control=bigglm.Control()) as scan:
        (batch,) = scan.reduce(BatchCollector(), "read")
    leverage = (
        compute_variances(LabeledRowBuilder.from_result(result)(batch).columns, row_count)
        / model.dispersion
    )

    g, h = (pd.get_dummies(frame[name]).to_numpy(float) for name in "gh")
    q = np.linalg.qr(np.column_stack([g, h[:, 1:], h * frame[["x"]].to_numpy(), frame.z])).Q
    np.testing.assert_allclose(leverage, (q * q).sum(axis=1), rtol=1e-7)


class BatchCollector:
    stages = ()

    def map_unit(self, items, context):
        return list(items)

    def merge(self, left, right):
        return left + right
