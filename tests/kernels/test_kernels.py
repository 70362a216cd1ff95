"""The kernels' own exp and log, against NumPy's."""

import numpy as np

from bigglm.kernels import likelihood


def compute_max_ulp_error(actual, expected):
    return np.max(np.abs(np.array(actual) - expected) / np.spacing(np.abs(expected)))


def test_exp_and_log_are_accurate_to_two_ulp():
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(-700, 700, 5000), rng.normal(size=5000), [0, 700, -700]])
    assert compute_max_ulp_error([likelihood.exp(value) for value in x], np.exp(x)) <= 2
    positive = np.concatenate([np.exp(x), 1 + rng.normal(size=1000) * 1e-9])
    assert (
        compute_max_ulp_error([likelihood.log(value) for value in positive], np.log(positive)) <= 2
    )
