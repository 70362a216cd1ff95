"""A small data set, and the fit options of every model type."""

import functools
import warnings

import numpy as np
import pandas as pd

import bigglm


def make_visits(row_count, seed, group_count=30):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "id": seed * 10**6 + np.arange(row_count),
            "x": rng.uniform(0, 10, row_count),
            "z": rng.normal(size=row_count),
            "noise": rng.normal(size=row_count),
            "hour": rng.uniform(0, 24, row_count),
            "g": rng.choice(list("abc"), row_count),
            "site": rng.integers(0, group_count, row_count),
            "time": rng.uniform(0.5, 2, row_count),
        }
    )
    eta = 0.5 * np.sin(frame.x) + 0.4 * frame.z + 0.3 * (frame.g == "b") + 0.05 * frame.x
    eta += 0.4 * np.cos(frame.hour * np.pi / 12) + 0.5 * np.sin(frame.site * 7.0)
    counts = rng.poisson(frame.time * np.exp(eta))
    grade = np.digitize(2 * eta + rng.logistic(size=row_count), [-0.5, 0.7, 2])
    return frame.assign(
        n=counts,
        even=rng.binomial(4, 0.5, row_count),
        amount=rng.gamma(2 * counts, 1.0),
        yes=counts > 1,
        grade=grade,
        mode=np.array(["bus", "car", "rail", "walk"])[grade],
    )


COUNT_FORMULA = "n ~ x + z + g + offset(log(time))"
SPARSE_FORMULA = "n ~ x + z + g * noise + bs(hour, df=4)"
MODEL_TYPES = {
    "theta": {"formula": COUNT_FORMULA, "family": "negative_binomial"},
    "no overdispersion": {"formula": "even ~ x + g", "family": "negative_binomial"},
    "power": {"formula": "amount ~ z + g", "family": "tweedie"},
    "quasi": {"formula": "amount ~ z + g", "family": "quasi(1.3)", "link": "log"},
    "multinomial": {"formula": "mode ~ x + z * g", "family": "multinomial"},
    "probit": {"formula": "mode ~ z", "family": "multinomial", "link": "probit"},
    "ordinal": {"formula": "grade ~ x + z + g + offset(log(time))", "family": "ordinal"},
    "sparse classes": {
        "formula": "mode ~ z + g",
        "family": "multinomial",
        "penalty": "lasso(0.02)",
    },
    "lasso": {"formula": SPARSE_FORMULA, "family": "poisson", "penalty": "lasso(0.2)"},
    "cv": {
        "formula": SPARSE_FORMULA,
        "family": "poisson",
        "penalty": {"alpha": "cv", "alphas": 12},
    },
    "bounds": {"formula": COUNT_FORMULA, "family": "poisson", "bounds": {"z": [-np.inf, 0.1]}},
    "firth": {"formula": "yes ~ z + g", "family": "binomial", "penalty": "firth"},
    "prior": {"formula": "yes ~ z + g", "family": "binomial", "prior": "normal(0.5)"},
    "smooth": {
        "formula": "n ~ g + s(x, by=g) + s(hour, cyclic=TRUE, knots=c(0, 24)) + s(log(time), k=5)",
        "family": "poisson",
    },
    "random": {"formula": "n ~ z + s(x) + (1 | site/g)", "family": "poisson"},
    "gee": {
        "formula": COUNT_FORMULA,
        "family": "poisson",
        "cluster": "site",
        "correlation": "exchangeable",
    },
    "robust": {"formula": COUNT_FORMULA, "family": "poisson", "cov": "HC3"},
}
TRAINING_DATA, HOLDOUT_DATA = make_visits(1500, 1), make_visits(1200, 2, group_count=33)


def fit_visits(data=TRAINING_DATA, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", bigglm.BigGLMWarning)
        return bigglm.fit(data=data, client=False, **options)


@functools.cache
def get_fitted_model(model_type):
    return fit_visits(**MODEL_TYPES[model_type])
