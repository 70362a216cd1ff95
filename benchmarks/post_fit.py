"""Time refits, robust covariances, analysis of deviance and reports, relative to one fit."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from fitters import (
    FitOutput,
    fit_bigglm_model,
    get_role_column,
    read_frame,
    select_predictors,
    warm_up_and_time,
)
from harness import (
    Benchmark,
    Timing,
    build_parser,
    iterate_benchmarks,
    report_target,
    run_fitter,
    run_in_subprocess,
    time_call,
)
from workloads import WORKLOADS, Workload, get_file_path, link_files, make_table, write_workload


def add_cluster_columns(table: pa.Table) -> pa.Table:
    """Add two cluster columns, whose clusters are distributed over all files."""
    rng = np.random.default_rng(int(abs(table["x0"][0].as_py()) * 1e6))
    table = table.append_column("broker", pa.array(rng.integers(0, 1000, len(table))))
    return table.append_column("holder", pa.array(rng.integers(0, 1_000_000, len(table))))


CLAIMS = replace(WORKLOADS["claims"], transform=add_cluster_columns)


def time_after_fit(action: Callable[..., Any], workload: Workload, directory: Path) -> Timing:
    """Time the callable that `action(workload, directory, model)` returns, after a warm-up."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        warmup_directory, linked_directory = (
            Path(temporary_directory, "tiny"),
            Path(temporary_directory, "copy"),
        )
        warmup_directory.mkdir(), linked_directory.mkdir()
        write_workload(warmup_directory, workload.shrink_for_warmup(), seed=1)
        action(
            workload.shrink_for_warmup(),
            warmup_directory,
            fit_bigglm_model(workload.shrink_for_warmup(), warmup_directory),
        )()
        link_files(linked_directory, directory, 1)
        timing, result = time_call(
            action(workload, linked_directory, fit_bigglm_model(workload, linked_directory))
        )
    return replace(timing, peak_mb=0, passes=getattr(result, "passes", None))


def write_increment(workload: Workload, directory: Path, seed: int, file_index: int) -> None:
    """Write 5% of the workload's row count to a file, replacing it if it exists."""
    get_file_path(directory, file_index).unlink(missing_ok=True)
    pq.write_table(
        make_table(workload, workload.row_count // 20, seed, 9999),
        get_file_path(directory, file_index),
    )


def prepare_refit(
    change: str, seed: int, workload: Workload, directory: Path, model: Any
) -> Callable[[], Any]:
    if change != "nothing changed":
        write_increment(workload, directory, seed, 0 if change == "a file rewritten" else 9999)
    return partial(fit_bigglm_model, workload, directory) if change == "cold fit" else model.refit


def measure_refit(benchmark: Benchmark) -> None:
    for name in ("claims", "linear"):
        workload, directory = (
            WORKLOADS[name].scale_rows(benchmark.scale),
            benchmark.ensure_dataset(name, WORKLOADS[name]),
        )
        changes = ("cold fit", "5% appended", "a file rewritten", "nothing changed")
        timings = benchmark.compare(
            {
                f"{name}, {change}": partial(
                    run_in_subprocess,
                    time_after_fit,
                    partial(prepare_refit, change, benchmark.seed),
                    workload,
                    directory,
                )
                for change in changes
            }
        )
        cold, *refits = timings.values()
        fractions = [round(timing.seconds / cold.seconds, 3) for timing in refits]
        benchmark.log(f"fraction of a cold fit: {fractions}")


def fit_bigglm_errors(workload: Workload, directory: Path, **arguments: Any) -> FitOutput:
    model = fit_bigglm_model(workload, directory, **arguments)
    return FitOutput(
        model.std_error.to_numpy()[1 : workload.numeric_count + 1], passes=model.passes
    )


def fit_glum_clustered(workload: Workload, directory: Path, cluster: str) -> FitOutput:
    from glum import GeneralizedLinearRegressor

    frame = read_frame(workload, directory)
    x = select_predictors(workload, frame).drop(columns=["broker", "holder"])
    model = GeneralizedLinearRegressor(
        family=workload.family, alpha=0, drop_first=True, solver="irls-ls", gradient_tol=1e-6
    )
    model.fit(
        x,
        frame["y"].to_numpy(dtype=float),
        offset=get_role_column(workload, frame, "offset"),
        store_covariance_matrix=True,
        clusters=frame[cluster].to_numpy(),
    )
    return FitOutput(np.sqrt(np.diag(model.covariance_matrix_))[1 : workload.numeric_count + 1])


def fit_fereg_clustered(workload: Workload, directory: Path, cluster: str) -> FitOutput:
    import fereg

    formula = f"y ~ {' + '.join(workload.numeric_names)} | {' + '.join(workload.factor_names)}"
    model = fereg.feglm(
        formula,
        read_frame(workload, directory),
        "poisson",
        offset=workload.options["offset"],
        vcov={"CRV1": cluster},
        copy_data=False,
        store_data=False,
        lean=True,
    )
    return FitOutput(model.se()[workload.numeric_names].to_numpy())


def make_timer(
    fit: Callable[..., FitOutput], directory: Path, **arguments: Any
) -> Callable[[], Timing]:
    return partial(
        run_fitter, fit.__name__, warm_up_and_time, partial(fit, **arguments), CLAIMS, directory
    )


def measure_robust(benchmark: Benchmark) -> None:
    directory = benchmark.ensure_dataset("claims-clustered", CLAIMS)
    covariance_types = ("model", "HC1", "HC3")
    baseline, *others = benchmark.compare(
        {cov: make_timer(fit_bigglm_errors, directory, cov=cov) for cov in covariance_types}
    ).values()
    for cov, timing in zip(covariance_types[1:], others, strict=True):
        report_target(benchmark, f"time, {cov} / base fit", timing.seconds / baseline.seconds, 1.5)


def measure_clustered(benchmark: Benchmark) -> None:
    directory = benchmark.ensure_dataset("claims-clustered", CLAIMS)
    for cluster, peers in (
        ("broker", [fit_glum_clustered, fit_fereg_clustered]),
        ("holder", [fit_fereg_clustered]),
    ):
        entries = {"base fit": make_timer(fit_bigglm_errors, directory)}
        entries |= {
            f"{fit.__name__}, {cluster}": make_timer(fit, directory, cluster=cluster)
            for fit in (fit_bigglm_errors, *peers)
        }
        baseline, bigglm_timing, *peer_timings = benchmark.compare(entries).values()
        relative_difference = max(
            np.abs(other.coef / bigglm_timing.coef - 1).max() for other in peer_timings
        )
        ratios = [round(other.seconds / bigglm_timing.seconds, 1) for other in peer_timings]
        benchmark.log(
            f"{bigglm_timing.seconds / baseline.seconds:.2f} base fits; {ratios} times as fast"
        )
        benchmark.log(f"the standard errors agree within {relative_difference:.0e}")


def prepare_operation(
    operation: str, workload: Workload, directory: Path, model: Any
) -> Callable[[], Any]:
    return {
        "fit": partial(fit_bigglm_model, workload, directory),
        "anova": partial(model.anova, directory),
        "diagnose": partial(model.diagnose, directory),
        "report": partial(model.report, directory, directory.with_suffix(".html")),
    }[operation]


def compute_ratios_to_fit(benchmark: Benchmark, *operations: str) -> list[float]:
    workload, directory = (
        WORKLOADS["claims"].scale_rows(benchmark.scale),
        benchmark.ensure_dataset("claims", WORKLOADS["claims"]),
    )
    baseline, *others = benchmark.compare(
        {
            operation: partial(
                run_in_subprocess,
                time_after_fit,
                partial(prepare_operation, operation),
                workload,
                directory,
            )
            for operation in ("fit", *operations)
        }
    ).values()
    return [timing.seconds / baseline.seconds for timing in others]


def measure_anova(benchmark: Benchmark) -> None:
    report_target(
        benchmark,
        "fits for a type 2 table of 14 terms",
        *compute_ratios_to_fit(benchmark, "anova"),
        5,
    )


def measure_report(benchmark: Benchmark) -> None:
    diagnose_ratio, report_ratio = compute_ratios_to_fit(benchmark, "diagnose", "report")
    benchmark.log(
        f"diagnose costs {diagnose_ratio:.1f} fits; the report (same passes) {report_ratio:.1f}"
    )


MEASUREMENTS = {
    measure.__name__.removeprefix("measure_"): measure
    for measure in (measure_refit, measure_robust, measure_clustered, measure_anova, measure_report)
}

if __name__ == "__main__":
    for benchmark in iterate_benchmarks(build_parser(__doc__, MEASUREMENTS).parse_args()):
        MEASUREMENTS[benchmark.name](benchmark)
