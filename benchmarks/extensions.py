"""Compare smooths, GEE and mixed models with mgcv, statsmodels and lme4; time them on 50M rows.

The R peers need Rscript with mgcv and lme4. Their times exclude reading the data; bigglm's times
include it.
"""

import subprocess
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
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
from workloads import ROWS_PER_FILE, ROWS_PER_GROUP, get_file_path

ROW_COUNT, LARGE_ROW_COUNT = 1_000_000, 50_000_000
SMOOTH_COLUMNS = ("x0", "x1", "x2")


@dataclass(frozen=True)
class Case:
    formula: str
    arguments: dict[str, str]
    # Rows per group, at ROW_COUNT and at LARGE_ROW_COUNT rows.
    group_sizes: tuple[int, int]
    min_speedup: float
    # R code that fits `m` to `d`, and the expression for the coefficient of z.
    r_code: tuple[str, str] | None = None


CASES = {
    "gam": Case(
        f"count ~ {' + '.join(f's({x}, k=15)' for x in SMOOTH_COLUMNS)} + z + c0",
        {"family": "poisson"},
        (100, 50),
        2,
        (
            "mgcv::bam(count ~ "
            + " + ".join(f"s({x}, k=15, bs='ps')" for x in SMOOTH_COLUMNS)
            + " + z + c0, poisson, d, discrete = TRUE, nthreads = 2)",
            "coef(m)",
        ),
    ),
    "gee": Case(
        "count ~ x0 + x1 + x2 + z + c0",
        {"family": "poisson", "cluster": "group", "correlation": "exchangeable"},
        (10, 10),
        10,
    ),
    "glmm": Case(
        "event ~ x0 + z + (1 | group)",
        {"family": "binomial"},
        (100, 50),
        10,
        (
            "lme4::glmer(event ~ x0 + z + (1 | group), d, binomial,"
            " control = lme4::glmerControl('nloptwrap', calc.derivs = FALSE))",
            "lme4::fixef(m)",
        ),
    ),
}


def write_grouped_data(directory: Path, row_count: int, group_count: int, seed: int) -> None:
    """Write grouped data, with each group's rows distributed over all files."""
    effects = np.random.default_rng(seed).normal(scale=0.5, size=group_count)
    for file_index, start in enumerate(range(0, row_count, ROWS_PER_FILE)):
        rng, file_row_count = (
            np.random.default_rng([seed, file_index]),
            min(ROWS_PER_FILE, row_count - start),
        )
        columns = {name: rng.uniform(-1, 1, file_row_count) for name in (*SMOOTH_COLUMNS, "z")}
        group, level = (
            rng.integers(0, group_count, file_row_count),
            rng.integers(0, 5, file_row_count),
        )
        eta = 0.5 * np.sin(3 * columns["x0"]) + 0.4 * columns["x1"] ** 2 + 0.2 * abs(columns["x2"])
        eta += 0.3 * columns["z"] + 0.1 * level + effects[group] - 1
        columns |= {"group": group, "c0": pa.array(list("abcde")).take(level)}
        columns |= {
            "count": rng.poisson(np.exp(eta)),
            "event": 1 * (rng.logistic(size=file_row_count) < eta),
        }
        pq.write_table(
            pa.table(columns), get_file_path(directory, file_index), row_group_size=ROWS_PER_GROUP
        )


def time_bigglm(case: Case, directory: Path, **control: Any) -> Timing:
    import bigglm

    fit = partial(bigglm.fit, case.formula, control=bigglm.Control(**control), **case.arguments)
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_grouped_data(Path(temporary_directory), 20_000, 500, 1)
        fit(temporary_directory)
    timing, model = time_call(partial(fit, directory))
    return replace(timing, coef=model.coef["z"], passes=model.passes)


def time_peer(case: Case, directory: Path) -> Timing:
    table = pq.read_table(directory)
    if case.r_code is None:
        import statsmodels.api as sm

        settings = {"family": sm.families.Poisson(), "cov_struct": sm.cov_struct.Exchangeable()}
        frame = table.to_pandas()
        timing, result = time_call(
            lambda: sm.GEE.from_formula(case.formula, "group", frame, **settings).fit()
        )
        return replace(timing, coef=result.params["z"])
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        pyarrow.csv.write_csv(table, file.name)
        script = (
            "library(mgcv); library(lme4); d <- read.csv(commandArgs(TRUE), as.is = FALSE);"
            f"t <- system.time(m <- {case.r_code[0]});"
            f"cat(t[['elapsed']], sprintf('%.12g', {case.r_code[1]}[['z']]))"
        )
        process = subprocess.run(
            ["Rscript", "-e", script, file.name], capture_output=True, check=True
        )
    seconds, coef = map(float, process.stdout.split())
    return Timing(seconds, coef=coef)


def measure_case(benchmark: Benchmark) -> None:
    name, _, size_suffix = benchmark.name.partition("-")
    case, row_count = (
        CASES[name],
        round(benchmark.scale * (LARGE_ROW_COUNT if size_suffix else ROW_COUNT)),
    )
    group_count = row_count // case.group_sizes[bool(size_suffix)]
    directory = benchmark.ensure_directory(
        f"grouped-{row_count}-{group_count}-seed{benchmark.seed}",
        write_grouped_data,
        row_count,
        group_count,
        benchmark.seed,
    )
    benchmark.log(f"{row_count:,} rows in {group_count:,} groups")
    if size_suffix:
        benchmark.compare(
            {
                "bigglm, 1 GB budget": partial(
                    run_in_subprocess, time_bigglm, case, directory, memory="1GB"
                )
            }
        )
        return
    bigglm_timing, peer_timing = benchmark.compare(
        {
            "bigglm": partial(run_in_subprocess, time_bigglm, case, directory),
            "peer": partial(
                run_fitter, "R" if case.r_code else "statsmodels", time_peer, case, directory
            ),
        }
    ).values()
    benchmark.log(f"the slopes of z differ by {abs(bigglm_timing.coef - peer_timing.coef):.0e}")
    report_target(
        benchmark,
        "times faster",
        peer_timing.seconds / bigglm_timing.seconds,
        case.min_speedup,
        is_minimum=True,
    )


if __name__ == "__main__":
    for benchmark in iterate_benchmarks(
        build_parser(__doc__, [*CASES, *(f"{name}-50m" for name in CASES)]).parse_args()
    ):
        measure_case(benchmark)
