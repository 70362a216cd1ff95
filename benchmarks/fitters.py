"""Fit one workload with bigglm or a peer, from Parquet files to coefficients.

The timed interval runs from opening the files to obtaining the coefficients, and the standard
errors if the library computes them. For every library, imports and a small warm-up fit precede it.
Each peer uses the fastest input format and solver found for it.
"""

import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from harness import Timing, time_call
from workloads import Workload, write_workload


@dataclass(frozen=True)
class FitOutput:
    coef: np.ndarray | None = None  # of the leading numeric columns
    deviance: Callable[[], float] | None = None  # evaluated outside the timed interval
    passes: int | None = None


def read_frame(workload: Workload, directory: Path, **options: Any) -> pd.DataFrame:
    return pq.read_table(directory, read_dictionary=workload.factor_names, **options).to_pandas()


def read_once(
    workload: Workload,
    directory: Path,
    columns: list[str] | None = None,
    output: Path | None = None,
) -> FitOutput:
    """Decode each row group on all cores and discard it: a lower bound on the time of a fit.

    With `output`, also write one float column: a lower bound on the time of `predict`.
    """

    def decode_file(path: Path) -> None:
        file = pq.ParquetFile(path, read_dictionary=workload.factor_names, pre_buffer=False)
        for row_group in range(file.num_row_groups):
            table = file.read_row_group(row_group, columns, use_threads=False)
            if output:
                target = output / f"{row_group}-{path.name}"
                pq.write_table(table.select([0]), target, use_dictionary=False)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(decode_file, sorted(directory.glob("*.parquet"))))
    return FitOutput()


def get_role_column(workload: Workload, frame: pd.DataFrame, role: str) -> np.ndarray | None:
    return frame[workload.options[role]].to_numpy() if role in workload.options else None


def select_predictors(workload: Workload, frame: pd.DataFrame) -> pd.DataFrame:
    non_predictors = ("y", workload.options.get("offset"), workload.options.get("weights"))
    return frame[[name for name in frame if name not in non_predictors]]


def encode_one_hot(workload: Workload, frame: pd.DataFrame) -> np.ndarray:
    return pd.get_dummies(select_predictors(workload, frame), drop_first=True).to_numpy(dtype=float)


def get_variance_power(workload: Workload) -> float:
    return (
        workload.options.get("power") or {"gaussian": 0, "poisson": 1, "gamma": 2}[workload.family]
    )


def compute_deviance(workload: Workload, frame: pd.DataFrame, mean: np.ndarray) -> float:
    from sklearn.metrics import log_loss, mean_tweedie_deviance

    y, weights = frame["y"].to_numpy(dtype=float), get_role_column(workload, frame, "weights")
    if workload.family == "binomial":
        return 2 * log_loss(y, mean, sample_weight=weights, normalize=False)
    average = mean_tweedie_deviance(
        y, mean, sample_weight=weights, power=get_variance_power(workload)
    )
    return average * (len(y) if weights is None else weights.sum())


def fit_bigglm_model(
    workload: Workload, data: Any, formula: str = "", control: dict | None = None, **options: Any
) -> Any:
    import bigglm

    family = (
        f"tweedie({workload.options['power']})" if "power" in workload.options else workload.family
    )
    return bigglm.fit(
        formula or workload.formula,
        str(data) if isinstance(data, Path) else data,
        family=family,
        link=workload.link,
        offset=workload.options.get("offset"),
        weights=workload.options.get("weights"),
        control=bigglm.Control(progress=False, **(control or {})),
        **options,
    )


def fit_bigglm(workload: Workload, data: Any, **options: Any) -> FitOutput:
    model = fit_bigglm_model(workload, data, **options)
    assert np.isfinite(model.std_error).all() and np.isfinite(model.null_deviance)
    return FitOutput(
        model.coef.to_numpy()[1 : workload.numeric_count + 1], lambda: model.deviance, model.passes
    )


def fit_glum(workload: Workload, frame: pd.DataFrame) -> FitOutput:
    from glum import GeneralizedLinearRegressor, TweedieDistribution

    x, offset = select_predictors(workload, frame), get_role_column(workload, frame, "offset")
    slopes = [f"c0:{name}" for name in workload.options.get("slopes", ())]
    model = GeneralizedLinearRegressor(
        family=TweedieDistribution(workload.options["power"])
        if "power" in workload.options
        else workload.family,
        link=workload.link,
        alpha=0,
        drop_first=True,
        solver="irls-ls",
        gradient_tol=1e-6,
        robust=False,
        formula=" + ".join([*x, *slopes]) if slopes else None,
    )
    model.fit(
        x,
        frame["y"].to_numpy(dtype=float),
        sample_weight=get_role_column(workload, frame, "weights"),
        offset=offset,
        store_covariance_matrix=True,
    )
    return FitOutput(
        model.coef_[: workload.numeric_count],
        lambda: compute_deviance(workload, frame, model.predict(x, offset=offset)),
    )


def build_sklearn_matrix(workload: Workload, frame: pd.DataFrame) -> Any:
    from scipy import sparse
    from sklearn.preprocessing import OneHotEncoder

    x = select_predictors(workload, frame)
    factors = [x[name].cat for name in x.select_dtypes("category")]
    if not factors:
        return x.to_numpy(dtype=float)
    if sum(len(factor.categories) for factor in factors) <= 50 and "slopes" not in workload.options:
        return encode_one_hot(workload, frame)
    codes = np.column_stack([factor.codes for factor in factors])
    blocks = [x.select_dtypes("number").to_numpy(dtype=float)]
    blocks.append(OneHotEncoder(drop="first").fit_transform(codes))
    for name in workload.options.get("slopes", ()):
        first_factor_dummies = blocks[1][:, : len(factors[0].categories) - 1]
        blocks.append(first_factor_dummies.multiply(x[[name]].to_numpy()))
    return sparse.hstack(blocks, format="csr")


def fit_sklearn(workload: Workload, frame: pd.DataFrame) -> FitOutput:
    """Fit without standard errors. A Poisson offset becomes a rate with exposure weights."""
    from sklearn.linear_model import LogisticRegression, Ridge, TweedieRegressor

    x, exposure = build_sklearn_matrix(workload, frame), 1.0
    y, weights = frame["y"].to_numpy(dtype=float), get_role_column(workload, frame, "weights")
    if "offset" in workload.options:
        weights = exposure = np.exp(get_role_column(workload, frame, "offset"))
        y = y / exposure
    solver_options = {"solver": "newton-cholesky", "tol": 1e-6}
    if workload.family == "gaussian":
        model = Ridge(alpha=0, solver="cholesky", copy_X=False)
    elif workload.family == "binomial":
        model = LogisticRegression(alpha=0, **solver_options)
    else:
        model = TweedieRegressor(
            power=get_variance_power(workload), link="log", alpha=0, **solver_options
        )
    model.fit(x, y, sample_weight=weights)

    def predict_mean() -> np.ndarray:
        is_binomial = workload.family == "binomial"
        return model.predict_proba(x)[:, 1] if is_binomial else model.predict(x) * exposure

    return FitOutput(
        model.coef_.ravel()[: workload.numeric_count],
        lambda: compute_deviance(workload, frame, predict_mean()),
    )


def fit_fereg(workload: Workload, frame: pd.DataFrame) -> FitOutput:
    """Fit with absorbed factors, which get no standard errors; Gaussian, binomial or Poisson."""
    import fereg

    formula = "y ~ " + " + ".join(workload.numeric_names)
    if workload.level_counts:
        formula += " | " + " + ".join(workload.factor_names)
    fit_options = {"vcov": "iid", "copy_data": False, "store_data": False, "lean": True}
    if workload.family == "gaussian":
        model = fereg.feols(formula, frame, **fit_options)
    else:
        family = {"binomial": "logit", "poisson": "poisson"}[workload.family]
        model = fereg.feglm(
            formula, frame, family, offset=workload.options.get("offset"), **fit_options
        )
    return FitOutput(model.coef()[workload.numeric_names].to_numpy())


def fit_statsmodels(workload: Workload, frame: pd.DataFrame) -> FitOutput:
    import statsmodels.api as sm

    links = sm.families.links
    link = {
        "identity": links.Identity,
        "log": links.Log,
        "logit": links.Logit,
        "probit": links.Probit,
    }[workload.link]()
    power = {"var_power": workload.options["power"]} if "power" in workload.options else {}
    result = sm.GLM(
        frame["y"].to_numpy(dtype=float),
        sm.add_constant(encode_one_hot(workload, frame)),
        getattr(sm.families, workload.family.title())(link, **power),
        offset=get_role_column(workload, frame, "offset"),
        var_weights=get_role_column(workload, frame, "weights"),
    ).fit()
    assert np.isfinite(result.bse).all()
    return FitOutput(result.params[1 : workload.numeric_count + 1], lambda: result.deviance)


PEERS = {
    "glum": fit_glum,
    "sklearn": fit_sklearn,
    "fereg": fit_fereg,
    "statsmodels": fit_statsmodels,
}


def fit_files(fitter_name: str, workload: Workload, directory: Any, **options: Any) -> FitOutput:
    if fitter_name in PEERS:
        return PEERS[fitter_name](workload, read_frame(workload, directory))
    return {"bigglm": fit_bigglm, "read": read_once}[fitter_name](workload, directory, **options)


def warm_up_and_time(
    fit: Callable[[Workload, Any], FitOutput],
    workload: Workload,
    directory: Any,
    prepare: Callable[[Any], Any] = lambda directory: directory,
    with_deviance: bool = False,
) -> Timing:
    """Warm up, then time `fit(workload, prepare(directory))`, excluding `prepare`.

    Call it in a new process, since peak memory is measured per process.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_workload(Path(temporary_directory), workload.shrink_for_warmup(), seed=1)
        fit(workload.shrink_for_warmup(), prepare(Path(temporary_directory)))
    timing, output = time_call(partial(fit, workload, prepare(directory)))
    deviance = output.deviance() if with_deviance else None
    return replace(timing, coef=output.coef, passes=output.passes, deviance=deviance)


def time_fit(fitter_name: str, workload: Workload, directory: Any, **options: Any) -> Timing:
    return warm_up_and_time(partial(fit_files, fitter_name, **options), workload, directory)


def check_agreement(*timings: Timing) -> None:
    for other in timings[1:]:
        np.testing.assert_allclose(timings[0].coef, other.coef, rtol=0, atol=1e-7)
