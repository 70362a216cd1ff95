"""Time penalties, multinomial fits and family parameter estimation against peers or a fixed fit."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from fitters import (
    FitOutput,
    build_sklearn_matrix,
    fit_bigglm_model,
    get_role_column,
    read_frame,
    select_predictors,
    warm_up_and_time,
)
from harness import Benchmark, Timing, build_parser, iterate_benchmarks, report_target, run_fitter
from workloads import WORKLOADS, Workload

ROW_COUNT = 2_000_000
CLAIMS = replace(WORKLOADS["claims"], row_count=ROW_COUNT)
SMALL_CLAIMS = replace(CLAIMS, level_counts=(6, 12, 40))
ALPHA, ALPHAS = 3e-4, np.geomspace(0.1, 1e-5, 100)


def make_timer(
    fit: Callable[..., FitOutput], workload: Workload, directory: Path, **arguments: Any
) -> Callable[[], Timing]:
    return partial(
        run_fitter, fit.__name__, warm_up_and_time, partial(fit, **arguments), workload, directory
    )


def compare_with_peer(
    benchmark: Benchmark, workload: Workload, label: str, *fits: Callable[..., FitOutput]
) -> None:
    directory = benchmark.ensure_dataset(label, workload)
    bigglm_timing, peer_timing = benchmark.compare(
        {fit.__name__: make_timer(fit, workload, directory) for fit in fits}
    ).values()
    benchmark.log(
        f"coefficients agree within {np.abs(bigglm_timing.coef - peer_timing.coef).max():.0e}"
    )
    report_target(
        benchmark, "times faster", peer_timing.seconds / bigglm_timing.seconds, 5, is_minimum=True
    )


def fit_bigglm_lasso(workload: Workload, directory: Path) -> FitOutput:
    model = fit_bigglm_model(workload, directory, penalty=f"lasso({ALPHA})")
    return FitOutput(model.coef.to_numpy()[1 : workload.numeric_count + 1], passes=model.passes)


def fit_glum_estimator(
    estimator_class: Any, workload: Workload, directory: Path, **settings: Any
) -> Any:
    frame = read_frame(workload, directory)
    for name in workload.factor_names:  # use bigglm's baselines, since the penalty depends on them
        frame[name] = frame[name].cat.reorder_categories(sorted(frame[name].cat.categories))
    model = estimator_class(
        family=workload.family,
        l1_ratio=1,
        scale_predictors=True,
        drop_first=True,
        gradient_tol=1e-6,
        **settings,
    )
    y, offset = frame["y"].to_numpy(dtype=float), get_role_column(workload, frame, "offset")
    return model.fit(select_predictors(workload, frame), y, offset=offset)


def fit_glum_lasso(workload: Workload, directory: Path) -> FitOutput:
    from glum import GeneralizedLinearRegressor

    return FitOutput(
        fit_glum_estimator(GeneralizedLinearRegressor, workload, directory, alpha=ALPHA).coef_[
            : workload.numeric_count
        ]
    )


def fit_bigglm_path(workload: Workload, directory: Path) -> FitOutput:
    import bigglm

    model = fit_bigglm_model(
        workload, directory, penalty=bigglm.ElasticNet("cv", alphas=ALPHAS, folds=5)
    )
    return FitOutput(model.path.to_numpy()[50, 1 : workload.numeric_count + 1], passes=model.passes)


def fit_glum_path(workload: Workload, directory: Path) -> FitOutput:
    """glum stores only each fold's path, so their mean approximates the full-data path."""
    from glum import GeneralizedLinearRegressorCV

    model = fit_glum_estimator(
        GeneralizedLinearRegressorCV, workload, directory, alphas=ALPHAS, cv=5
    )
    return FitOutput(
        np.mean(model.coef_path_, axis=0).reshape(len(ALPHAS), -1)[50, : workload.numeric_count]
    )


def make_categorical_response(table: pa.Table) -> pa.Table:
    """Replace y by four classes whose log-odds are linear in the Gaussian response."""
    signal = table["y"].to_numpy()
    noise = np.random.default_rng(int(abs(signal[0]) * 1e6)).gumbel(size=(4, len(signal)))
    utilities = np.outer([0, 0.6, -0.5, 0.2], signal) + noise
    return table.set_column(table.column_names.index("y"), "y", pa.array(utilities.argmax(axis=0)))


def fit_bigglm_multinomial(workload: Workload, directory: Path) -> FitOutput:
    model = fit_bigglm_model(replace(workload, family="multinomial", link="logit"), directory)
    return FitOutput(
        model.coef.to_numpy().reshape(3, -1)[:, 1 : workload.numeric_count + 1], passes=model.passes
    )


def fit_sklearn_multinomial(workload: Workload, directory: Path) -> FitOutput:
    from sklearn.linear_model import LogisticRegression

    frame = read_frame(workload, directory)
    model = LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-6)
    slopes = model.fit(build_sklearn_matrix(workload, frame), frame["y"]).coef_[
        :, : workload.numeric_count
    ]
    return FitOutput(slopes[1:] - slopes[0])


def add_overdispersion(table: pa.Table) -> pa.Table:
    counts = table["y"].to_numpy()
    rng = np.random.default_rng(int(counts.sum()))
    mixed = rng.poisson(counts * rng.gamma(4, 1 / 4, len(counts)))
    return table.set_column(table.column_names.index("y"), "y", pa.array(mixed))


def fit_with_family(workload: Workload, directory: Path, family: str) -> FitOutput:
    options = {name: value for name, value in workload.options.items() if name != "power"}
    return FitOutput(
        passes=fit_bigglm_model(replace(workload, family=family, options=options), directory).passes
    )


def measure_parameter_estimation(
    benchmark: Benchmark, workload: Workload, fixed_family: str, limit: float
) -> None:
    directory, names = (
        benchmark.ensure_dataset(benchmark.name, workload),
        (fixed_family, fixed_family.partition("(")[0]),
    )
    fixed, estimated = benchmark.compare(
        {name: make_timer(fit_with_family, workload, directory, family=name) for name in names}
    ).values()
    report_target(
        benchmark, "time, estimated / fixed parameter", estimated.seconds / fixed.seconds, limit
    )


MULTINOMIAL = Workload(
    ROW_COUNT, "gaussian", "identity", 10, (6, 12, 22), transform=make_categorical_response
)
MEASUREMENTS: dict[str, Callable[[Benchmark], None]] = {
    "lasso": lambda benchmark: compare_with_peer(
        benchmark, CLAIMS, "claims", fit_bigglm_lasso, fit_glum_lasso
    ),
    "path": lambda benchmark: compare_with_peer(
        benchmark, SMALL_CLAIMS, "smaller", fit_bigglm_path, fit_glum_path
    ),
    "multinomial": lambda benchmark: compare_with_peer(
        benchmark, MULTINOMIAL, "classes", fit_bigglm_multinomial, fit_sklearn_multinomial
    ),
    "theta": lambda benchmark: measure_parameter_estimation(
        benchmark, replace(CLAIMS, transform=add_overdispersion), "negative_binomial(0.2)", 2
    ),
    "power": lambda benchmark: measure_parameter_estimation(
        benchmark, WORKLOADS["postcode"], "tweedie(1.5)", 5
    ),
}

if __name__ == "__main__":
    for benchmark in iterate_benchmarks(build_parser(__doc__, MEASUREMENTS).parse_args()):
        MEASUREMENTS[benchmark.name](benchmark)
