"""Measurements behind design choices and the projection in the docs. None has a target.

scheduler: the cost of a pass over 100,000 empty units, grouped into tasks as for 1,000 workers.
collapse:  the effect of aggregating identical rows first, on data with few distinct rows.
floor:     the time that Arrow alone takes to decode 10,000 small files.
"""

import pickle
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from fitters import fit_bigglm_model, read_once
from harness import (
    Benchmark,
    Timing,
    build_parser,
    iterate_benchmarks,
    run_in_subprocess,
    time_call,
)
from scale import NARROW, ensure_narrow_dataset
from scenarios import SCENARIOS
from workloads import make_table, rewrite_files

# Approximate size of the partial result of a model with a few hundred coefficients.
PARTIAL_BYTES = 250_000


def measure_scheduler(benchmark: Benchmark) -> None:
    from distributed import Client

    import bigglm
    from bigglm.execution.cluster import ClusterExecutor
    from bigglm.io.partitions import PartitionGroup, ScanPlan

    class CountReduction:
        stages = ()

        def map_unit(self, items: Iterator[Any], context: Any) -> int:
            return 1 + sum(1 for _ in items)

        def merge(self, left: int, right: int) -> int:
            return left + right

    units = [PartitionGroup((), {}, {})] * round(100_000 * benchmark.scale)
    loopback_options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=2, threads_per_worker=1, **loopback_options) as client:
        executor, task_counts = ClusterExecutor(client, bigglm.Control()), []
        executor.thread_count = 1000
        run_pass = partial(
            executor.reduce, CountReduction(), lambda completed, total: task_counts.append(total)
        )
        first, _ = time_call(lambda: (executor.open(ScanPlan(units, {}), 3), run_pass()))
        later, unit_count = time_call(run_pass)
        executor.close()
    assert unit_count == len(units)
    benchmark.log(f"{len(units):,} units in {task_counts[-1]:,} tasks")
    benchmark.log(f"first pass {first.seconds:.1f} s, later ones {later.seconds:.1f} s")
    partial_sum = np.ones(PARTIAL_BYTES // 8)
    merges, _ = time_call(lambda: [pickle.loads(pickle.dumps(partial_sum)) + 1 for _ in range(100)])
    benchmark.log(f"{merges.seconds * 10:.2f} ms to copy and add a sum of {PARTIAL_BYTES:,} bytes")


def time_collapse(method: str, directory: Path) -> Timing:
    workload = SCENARIOS["few-distinct"].workload
    fit_bigglm_model(workload, make_table(workload, 200_000, 1, 0))

    def fit_collapsed() -> Any:
        table = pq.read_table(directory, read_dictionary=workload.factor_names).unify_dictionaries()
        counts = table.group_by(table.column_names).aggregate([([], "count_all")])
        return fit_bigglm_model(workload, counts, freq_weights="count_all")

    return time_call(
        fit_collapsed
        if method == "collapsed first"
        else partial(fit_bigglm_model, workload, directory)
    )[0]


def measure_collapse(benchmark: Benchmark) -> None:
    directory, methods = (
        benchmark.ensure_dataset("few-distinct", SCENARIOS["few-distinct"].workload),
        ("uncollapsed", "collapsed first"),
    )
    benchmark.compare(
        {method: partial(run_in_subprocess, time_collapse, method, directory) for method in methods}
    )


def time_reading(directory: Path) -> Timing:
    return replace(time_call(partial(read_once, NARROW, directory))[0], peak_mb=0)


def measure_floor(benchmark: Benchmark) -> None:
    directory, file_count = (
        ensure_narrow_dataset(benchmark),
        max(1, round(10_000 * benchmark.scale)),
    )
    split_directory = benchmark.ensure_directory(
        f"{directory.name}-{file_count}files", rewrite_files, directory, file_count
    )
    layouts = {"default layout": directory, f"{file_count:,} files": split_directory}
    benchmark.compare(
        {name: partial(run_in_subprocess, time_reading, path) for name, path in layouts.items()}
    )


MEASUREMENTS = {
    measure.__name__.removeprefix("measure_"): measure
    for measure in (measure_scheduler, measure_collapse, measure_floor)
}

if __name__ == "__main__":
    for benchmark in iterate_benchmarks(build_parser(__doc__, MEASUREMENTS).parse_args()):
        MEASUREMENTS[benchmark.name](benchmark)
