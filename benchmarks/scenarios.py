"""Time models and data that race.py does not cover, against the fastest peer that supports them.

A peer's time includes building its input columns. The exit status is 1 if the deviances disagree or
a speedup is below --each.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from fitters import PEERS, FitOutput, fit_bigglm, read_frame, warm_up_and_time
from harness import Benchmark, Timing, build_parser, iterate_benchmarks, run_fitter
from workloads import ROWS_PER_FILE, Workload, rewrite_files

BASE = Workload(4_000_000, "poisson", "log", 6, (6, 12, 40), -1.0, {"offset": "log_exposure"})


@dataclass(frozen=True)
class Scenario:
    workload: Workload = BASE
    arguments: dict[str, str] = field(default_factory=dict)  # for bigglm
    build_peer_frame: Callable[[Workload, Any], pd.DataFrame] = read_frame  # builds a peer's input
    open_data: Callable[[Path], Any] = Path  # opens the data, outside the timed interval
    sort_columns: tuple[str, ...] = ()
    peers: tuple[str, ...] = ("glum", "sklearn")


def replace_column(table: pa.Table, name: str, values: Any) -> pa.Table:
    return table.set_column(table.column_names.index(name), name, values)


def cast_to_float32(table: pa.Table) -> pa.Table:
    for name in BASE.numeric_names:
        table = replace_column(table, name, table[name].cast(pa.float32()))
    return table


def cast_to_integers(table: pa.Table) -> pa.Table:
    for name, dtype in zip(BASE.numeric_names, ["int16", "int32", "int64"] * 2, strict=True):
        table = replace_column(table, name, pc.round(table[name]).cast(dtype))
    return table


def discretize_x0(table: pa.Table) -> pa.Table:
    return replace_column(table, "x0", pc.round(pc.divide(table["x0"], 5)))


def insert_nulls(table: pa.Table) -> pa.Table:
    rng = np.random.default_rng(0)
    for name in ("x0", "x3", "c1"):
        table = replace_column(
            table, name, pc.if_else(rng.random(len(table)) < 0.03, None, table[name])
        )
    return table


def add_year_column(table: pa.Table) -> pa.Table:
    years = np.random.default_rng(0).integers(2016, 2026, len(table))
    return table.append_column("year", pa.array(years))


def read_splines(workload: Workload, directory: Path) -> pd.DataFrame:
    """Read with cubic splines (knots at the quartiles), which span the space of `bs(x, df=6)`."""
    from sklearn.preprocessing import SplineTransformer

    frame, spline_columns = read_frame(workload, directory), ["x0", "x1", "x2"]
    splines = SplineTransformer(n_knots=5, knots="quantile", include_bias=False)
    basis = splines.set_output(transform="pandas").fit_transform(frame[spline_columns])
    return pd.concat([basis, frame.drop(columns=spline_columns)], axis=1)


def read_cells(workload: Workload, directory: Path) -> pd.DataFrame:
    """Read with `c1` and `c2` combined: it spans `c1 * c2` and is a peer's cheapest encoding."""
    frame = read_frame(workload, directory)
    first, second = frame.pop("c1").cat, frame.pop("c2").cat
    cells = first.codes.astype("int32") * len(second.categories) + second.codes
    return frame.assign(cell=cells.astype("category"))


def read_recent(workload: Workload, directory: Path) -> pd.DataFrame:
    return read_frame(workload, directory, filters=[("year", ">=", 2020)]).drop(columns="year")


def open_dask(directory: Path) -> Any:
    import dask.dataframe as dd

    return dd.read_parquet(directory)


def open_polars(directory: Path) -> Any:
    import polars as pl

    return pl.read_parquet(directory / "*.parquet")


def cast_to_categories(workload: Workload, frame: pd.DataFrame) -> pd.DataFrame:
    return frame.astype(dict.fromkeys(workload.factor_names, "category"))


SCENARIOS = {
    "splines": Scenario(
        replace(BASE, row_count=1_500_000),
        {"formula": "y ~ bs(x0, df=6) + bs(x1, df=6) + bs(x2, df=6) + x3 + x4 + x5 + c0 + c1 + c2"},
        read_splines,
    ),
    "factor-factor": Scenario(BASE, {"formula": BASE.formula + " + c1:c2"}, read_cells),
    "factor-number": Scenario(
        replace(
            BASE,
            row_count=2_000_000,
            level_counts=(40, 12),
            options=BASE.options | {"slopes": ("x0", "x1")},
        ),
        {"formula": "y ~ x0 + x1 + x2 + x3 + x4 + x5 + c0 + c1 + c0:x0 + c0:x1"},
    ),
    "wide": Scenario(Workload(50_000, "binomial", "logit", 1000, (), -1.0)),
    "wide-long": Scenario(
        Workload(250_000, "binomial", "logit", 1000, (), -1.0), peers=("sklearn",)
    ),
    "probit": Scenario(
        Workload(700_000, "binomial", "probit", 10, (5, 8), -1.0), peers=("statsmodels",)
    ),
    "many-factors": Scenario(
        replace(BASE, row_count=500_000, numeric_count=2, level_counts=(3, 5, 8, 12, 20) * 8)
    ),
    "float32": Scenario(replace(BASE, transform=cast_to_float32)),
    "integers": Scenario(replace(BASE, transform=cast_to_integers)),
    "sorted": Scenario(sort_columns=("c2", "y")),
    "missing": Scenario(
        replace(BASE, transform=insert_nulls),
        build_peer_frame=lambda workload, directory: read_frame(workload, directory).dropna(),
    ),
    "where": Scenario(
        replace(BASE, row_count=6_000_000, transform=add_year_column),
        {"where": "year >= 2020"},
        read_recent,
    ),
    "dask": Scenario(
        open_data=open_dask,
        build_peer_frame=lambda workload, frame: cast_to_categories(workload, frame.compute()),
    ),
    "polars": Scenario(
        open_data=open_polars,
        build_peer_frame=lambda workload, frame: cast_to_categories(workload, frame.to_pandas()),
    ),
    "few-distinct": Scenario(
        Workload(6_000_000, "binomial", "logit", 1, (3, 6, 12), -1.0, transform=discretize_x0)
    ),
}


def time_scenario(fitter_name: str, name: str, directory: Path) -> Timing:
    scenario = SCENARIOS[name]

    def fit(workload: Workload, data: Any) -> FitOutput:
        if fitter_name == "bigglm":
            return fit_bigglm(workload, data, **scenario.arguments)
        return PEERS[fitter_name](workload, scenario.build_peer_frame(workload, data))

    return warm_up_and_time(
        fit, scenario.workload, directory, scenario.open_data, with_deviance=True
    )


def measure_scenario(benchmark: Benchmark) -> tuple[float, bool]:
    """Return the speedup over the fastest peer, and whether all deviances agree."""
    scenario = SCENARIOS[benchmark.name]
    directory = benchmark.ensure_dataset(
        "base" if scenario.workload == BASE else benchmark.name, scenario.workload
    )
    if scenario.sort_columns:
        file_count = math.ceil(scenario.workload.row_count * benchmark.scale / ROWS_PER_FILE)
        writer = partial(
            rewrite_files,
            source=directory,
            file_count=file_count,
            sort_columns=scenario.sort_columns,
        )
        directory = benchmark.ensure_directory(f"{directory.name}-sorted", writer)
    fitter_names = ("bigglm", *scenario.peers)
    timings = benchmark.compare(
        {
            fitter_name: partial(
                run_fitter, fitter_name, time_scenario, fitter_name, benchmark.name, directory
            )
            for fitter_name in fitter_names
        }
    )
    bigglm_timing = timings.pop("bigglm")
    fastest = min(timings, key=lambda fitter_name: timings[fitter_name].seconds)
    speedup = timings[fastest].seconds / bigglm_timing.seconds
    relative_difference = max(
        abs(timing.deviance / bigglm_timing.deviance - 1) for timing in timings.values()
    )
    do_deviances_agree = relative_difference < 1e-7
    agreement = "agree" if do_deviances_agree else "DISAGREE"
    benchmark.log(
        f"{speedup:.1f}x faster than {fastest}; deviances {agreement} ({relative_difference:.0e})"
    )
    return speedup, do_deviances_agree


def main() -> int:
    parser = build_parser(__doc__, SCENARIOS)
    parser.add_argument("--each", type=float, default=0.0)
    args = parser.parse_args()
    results = {
        benchmark.name: measure_scenario(benchmark) for benchmark in iterate_benchmarks(args)
    }
    worst_first = sorted(results, key=results.__getitem__)
    print(", ".join(f"{name} {results[name][0]:.1f}x" for name in worst_first))
    return int(
        any(
            speedup < args.each or not do_deviances_agree
            for speedup, do_deviances_agree in results.values()
        )
    )


if __name__ == "__main__":
    sys.exit(main())
