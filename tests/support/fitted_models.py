"""A cached model of every type, fitted to the data of the R comparisons."""

import functools
import warnings

import pandas as pd
from paths import R_DIRECTORY

import bigglm


@functools.cache
def load_kinds_data():
    return pd.read_csv(R_DIRECTORY / "kinds.csv")


COUNT_FORMULA = "count ~ x + z + f + offset(log(exposure))"


MODEL_CASES = {
    "theta": (COUNT_FORMULA, {"family": "negative_binomial"}),
    "infinite theta": ("even ~ x + z + f", {"family": "negative_binomial"}),
    "power": ("amount ~ x + z + f", {"family": "tweedie"}),
    "quasi": (COUNT_FORMULA, {"family": "quasi(1.3)", "link": "log"}),
    "multinomial": ("choice ~ x + z + f", {"family": "multinomial"}),
    "probit": ("choice ~ x + z + f", {"family": "multinomial", "link": "probit"}),
    "two classes": ("flag ~ x + z + f", {"family": "multinomial"}),
    "ordinal": ("grade ~ x + z + f + offset(log(exposure))", {"family": "ordinal"}),
    "lasso": (COUNT_FORMULA, {"family": "poisson", "penalty": bigglm.ElasticNet(0.15)}),
    "ridge": (COUNT_FORMULA, {"family": "poisson", "penalty": bigglm.ElasticNet(0.5, l1_ratio=0)}),
    "lasso of classes": (
        "choice ~ x + z + f",
        {"family": "multinomial", "penalty": bigglm.ElasticNet(0.02)},
    ),
    "bounds": (COUNT_FORMULA, {"family": "poisson", "bounds": {"x": (None, 0.2)}}),
    "firth": ("flag ~ x + z + f", {"family": "binomial", "penalty": "firth"}),
    "prior": (COUNT_FORMULA, {"family": "poisson", "prior": bigglm.NormalPrior(0.1)}),
    "smooth": ("count ~ x + s(z) + f + offset(log(exposure))", {"family": "poisson"}),
    "smooths": (
        "count ~ x + f + s(z, k=6, by=f) + s(hour, k=6, cyclic=TRUE)",
        {"family": "poisson"},
    ),
    "random": (COUNT_FORMULA + " + (1 | g)", {"family": "poisson"}),
    "nested": ("size ~ x + z + f + (1 | g/h)", {}),
    "gee": (COUNT_FORMULA, {"family": "poisson", "cluster": "g", "correlation": "exchangeable"}),
}


@functools.cache
def get_fitted_model(model_name):
    formula, options = MODEL_CASES[model_name]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", bigglm.BoundaryWarning)
        return bigglm.fit(formula, load_kinds_data(), **options)
