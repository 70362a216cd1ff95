"""Measure scaling: very large and very small data, unusual file layouts, clusters and S3.

Each measurement prints its timings, then its ratios with their targets, which assume --scale 1.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fitters import PEERS, check_agreement, fit_bigglm, fit_bigglm_model, read_once, time_fit
from harness import (
    Benchmark,
    Timing,
    aggregate_timings,
    build_parser,
    get_python,
    iterate_benchmarks,
    read_process_counter,
    report_target,
    run_fitter,
    run_in_subprocess,
    time_call,
)
from workloads import WORKLOADS, Workload, link_files, make_table, rewrite_files

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
NARROW = replace(WORKLOADS["narrow"], row_count=10_000_000)


def make_fit_timer(
    directory: Path, workload: Workload = NARROW, **arguments: Any
) -> Callable[[], Timing]:
    return partial(run_in_subprocess, time_fit, "bigglm", workload, directory, **arguments)


def ensure_narrow_dataset(benchmark: Benchmark, copy_count: int = 1) -> Path:
    directory = benchmark.ensure_dataset("narrow", NARROW)
    if copy_count == 1:
        return directory
    row_count = NARROW.scale_rows(benchmark.scale).row_count
    benchmark.log(
        f"{row_count * copy_count:,} rows: {copy_count} hard links per file (in page cache)"
    )
    return benchmark.ensure_directory(
        f"{directory.name}-x{copy_count}", link_files, directory, copy_count
    )


def compare_time_ratio(
    benchmark: Benchmark, max_ratio: float, entries: dict[str, Callable[[], Timing]]
) -> list[Timing]:
    """Check that the second entry takes at most `max_ratio` times as long as the first."""
    (baseline_name, first), (second_name, second) = benchmark.compare(entries).items()
    report_target(
        benchmark,
        f"time, {second_name} / {baseline_name}",
        second.seconds / first.seconds,
        max_ratio,
    )
    if first.coef is not None:
        check_agreement(first, second)
    return [first, second]


def measure_flat_memory(benchmark: Benchmark) -> None:
    fit = partial(make_fit_timer, control={"memory": "256MB"})
    entries = {
        "1x rows": fit(ensure_narrow_dataset(benchmark)),
        "10x rows": fit(ensure_narrow_dataset(benchmark, 10)),
    }
    min_peak_mb, max_peak_mb = sorted(
        timing.peak_mb for timing in compare_time_ratio(benchmark, 11, entries)
    )
    report_target(benchmark, "peak MB", max_peak_mb, 700)
    report_target(benchmark, "ratio of peaks", max_peak_mb / min_peak_mb, 1.2)


def measure_billion(benchmark: Benchmark) -> None:
    # The memory budget covers only the data; the target for the process is 2 GB.
    fit = make_fit_timer(
        ensure_narrow_dataset(benchmark, 100), control={"memory": "1GB", "threads": 2}
    )
    timing = replace(benchmark, run_count=1).compare({"bigglm": fit})["bigglm"]
    benchmark.log(
        f"{100 * NARROW.row_count * benchmark.scale / timing.seconds / 1e6:.1f}M rows a second"
    )
    report_target(benchmark, "peak MB", timing.peak_mb, 2048)


def measure_levels(benchmark: Benchmark) -> None:
    level_count = max(2, round(200_000 * benchmark.scale))
    workload = Workload(
        10_000_000, "poisson", "log", 4, (level_count,), 1.5, {"offset": "log_exposure"}
    )
    directory = benchmark.ensure_dataset("levels", workload)
    entries = {
        fitter_name: partial(run_fitter, fitter_name, time_fit, fitter_name, workload, directory)
        for fitter_name in ("bigglm", "fereg")
    }
    bigglm_timing, peer_timing = benchmark.compare(entries).values()
    check_agreement(bigglm_timing, peer_timing)
    report_target(benchmark, "peak MB", bigglm_timing.peak_mb, 1536)
    report_target(
        benchmark,
        "times faster than fereg",
        peer_timing.seconds / bigglm_timing.seconds,
        2,
        is_minimum=True,
    )


def make_process_timer(*arguments: str, python: str = sys.executable) -> Callable[[], Timing]:
    def time_process() -> Timing:
        command = [python, *arguments]
        timing, process = time_call(
            lambda: subprocess.run(command, cwd=BENCHMARK_DIRECTORY, capture_output=True)
        )
        if process.returncode:
            raise RuntimeError(process.stderr.decode())
        return Timing(timing.seconds)

    time_process()  # populate the bytecode and numba caches
    return time_process


def measure_cli(benchmark: Benchmark) -> None:
    workload = replace(WORKLOADS["claims"], row_count=500_000)
    directory = str(benchmark.ensure_dataset("claims", workload))
    script = (
        "import sys, fitters, workloads;"
        "print(fitters.fit_files('glum', workloads.WORKLOADS['claims'], sys.argv[1]).coef)"
    )
    command = [
        "fit",
        workload.formula,
        directory,
        "--family",
        "poisson",
        "--offset",
        "log_exposure",
    ]
    entries = {
        "bigglm fit": make_process_timer("-m", "bigglm", *command),
        "glum script": make_process_timer("-c", script, directory, python=get_python("glum")),
    }
    bigglm_timing, peer_timing = benchmark.compare(entries).values()
    report_target(
        benchmark,
        "times faster than glum",
        peer_timing.seconds / bigglm_timing.seconds,
        1.5,
        is_minimum=True,
    )


def measure_startup(benchmark: Benchmark) -> None:
    entries = {
        "bigglm --help": make_process_timer("-m", "bigglm", "--help"),
        "import bigglm": make_process_timer("-c", "import bigglm"),
    }
    for label, timing in benchmark.compare(entries).items():
        report_target(benchmark, f"seconds for {label}", timing.seconds, 0.3)


def time_small_frame(fitter_name: str, seed: int) -> Timing:
    workload = Workload(10_000, "poisson", "log", 4, (3, 12), -1.0, {"offset": "log_exposure"})
    frame = make_table(workload, workload.row_count, seed, 0).to_pandas()
    fit = partial((PEERS | {"bigglm": fit_bigglm})[fitter_name], workload, frame)
    coef = fit().coef
    return replace(aggregate_timings([time_call(fit)[0] for _ in range(21)]), coef=coef)


def measure_small_frame(benchmark: Benchmark) -> None:
    fitter_names = ("statsmodels", "bigglm")
    compare_time_ratio(
        benchmark,
        1,
        {
            fitter_name: partial(
                run_fitter, fitter_name, time_small_frame, fitter_name, benchmark.seed
            )
            for fitter_name in fitter_names
        },
    )


def time_on_workers(directory: Path) -> Timing:
    from distributed import Client, LocalCluster

    loopback_options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **loopback_options) as cluster,
        Client(cluster) as client,
    ):
        client.run(warm_up)  # the small warm-up fit is one task, so it reaches only one worker
        return replace(time_fit("bigglm", NARROW, directory, client=client), peak_mb=0)


def warm_up() -> None:
    fit_bigglm_model(NARROW, make_table(NARROW, 200_000, 1, 0), client=False)


def measure_workers(benchmark: Benchmark) -> None:
    directory = ensure_narrow_dataset(benchmark, 3)
    threads = make_fit_timer(directory, client=False, control={"threads": 2})
    compare_time_ratio(
        benchmark,
        1.3,
        {"threads": threads, "workers": partial(run_in_subprocess, time_on_workers, directory)},
    )


def import_servers() -> Any:
    sys.path.append(str(BENCHMARK_DIRECTORY.parent / "tests" / "support"))
    import servers

    return servers


def time_from_s3(url: str) -> Timing:
    import s3fs

    s3fs.S3FileSystem().connect()  # load botocore's API models, a one-time import cost
    return time_fit("bigglm", NARROW, url)


def run_proxy(upstream: str, url: str, directory: Path) -> tuple[Timing, int, float]:
    """Run the proxy here and the fit in a subprocess, so that they do not share the GIL."""
    servers = import_servers()
    with servers.Proxy(upstream, delay=0.030) as proxy:
        servers.use_fake_aws(proxy.endpoint)
        timing = run_in_subprocess(time_from_s3, url)
    fetched_bytes = sum(len(request.span) for request in proxy.requests)
    return timing, len(proxy.requests), fetched_bytes / get_total_bytes(directory)


def get_total_bytes(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.glob("*.parquet"))


def measure_s3(benchmark: Benchmark) -> None:
    servers, directory, traffic = import_servers(), ensure_narrow_dataset(benchmark), []
    (port,) = servers.find_free_ports(1)
    endpoint, url = f"http://{servers.HOST}:{port}", f"s3://{servers.BUCKET}/narrow/"
    servers.use_fake_aws(endpoint)

    def time_remote_fit() -> Timing:
        timing, *traffic[:] = run_in_subprocess(run_proxy, endpoint, url, directory)
        return timing

    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        servers.run_s3_server(Path(temporary_directory), port) as fs,
    ):
        for path in directory.glob("*.parquet"):
            fs.pipe_file(url + path.name, path.read_bytes())
        server = "SeaweedFS" if servers.has_seaweedfs() else "moto (slow: install SeaweedFS)"
        benchmark.log(f"{server} and the proxy share the cores with the fit")
        compare_time_ratio(
            benchmark, 2, {"local": make_fit_timer(directory), "S3 + 30 ms": time_remote_fit}
        )
    report_target(
        benchmark, f"bytes fetched / bytes needed, in {traffic[0]} requests", traffic[1], 1.02
    )


def measure_small_files(benchmark: Benchmark) -> None:
    directory, file_count = (
        ensure_narrow_dataset(benchmark),
        max(1, round(10_000 * benchmark.scale)),
    )
    split_directory = benchmark.ensure_directory(
        f"{directory.name}-{file_count}files", rewrite_files, directory, file_count
    )
    compare_time_ratio(
        benchmark,
        2,
        {
            "default layout": make_fit_timer(directory),
            f"{file_count:,} files": make_fit_timer(split_directory),
        },
    )


def measure_giant_group(benchmark: Benchmark) -> None:
    workload = WORKLOADS["narrow"].scale_rows(benchmark.scale)
    directory = benchmark.ensure_dataset("narrow", WORKLOADS["narrow"])
    single_group_directory = benchmark.ensure_directory(
        f"{directory.name}-giant", rewrite_files, directory, 1, workload.row_count
    )
    compare_time_ratio(
        benchmark,
        2,
        {
            "default layout": make_fit_timer(directory),
            "one row group": make_fit_timer(single_group_directory),
        },
    )


def time_persisted(directory: Path) -> list[tuple[str, Timing, int]]:
    import bigglm

    def time_step(label: str, function: Callable[[], Any]) -> Any:
        initial_bytes_read = read_process_counter("io", "rchar")
        timing, result = time_call(function)
        steps.append((label, timing, read_process_counter("io", "rchar") - initial_bytes_read))
        return result

    steps: list[tuple[str, Timing, int]] = []
    fit_second_formula = partial(fit_bigglm_model, NARROW, formula="y ~ x0 + x1 + x2 + x3 + c0")
    warm_up()
    time_step("second, from files", partial(fit_second_formula, directory))
    data = time_step("persist", bigglm.dataset(str(directory)).persist)
    time_step("first formula", partial(fit_bigglm_model, NARROW, data))
    time_step("second formula", partial(fit_second_formula, data))
    return steps


def measure_persist(benchmark: Benchmark) -> None:
    directory = ensure_narrow_dataset(benchmark)
    steps = run_in_subprocess(time_persisted, directory)
    for label, timing, bytes_read in steps:
        benchmark.log(f"{label:24} {timing}, read {bytes_read / 1e6:.1f} MB")
    benchmark.log(f"time, persisted / from files: {steps[-1][1].seconds / steps[0][1].seconds:.2f}")
    # The limit is not zero, because reading the counter also increments it.
    report_target(benchmark, "MB read by the second formula", steps[-1][2] / 1e6, 0.05)


def time_predict(method: str, directory: Path) -> Timing:
    first_file = min(directory.glob("*.parquet"))
    model = fit_bigglm_model(NARROW, first_file)
    with tempfile.TemporaryDirectory() as temporary_directory:
        model.predict(str(first_file), output=f"{temporary_directory}/warm")
        if method == "predict":
            return time_call(
                partial(model.predict, str(directory), output=f"{temporary_directory}/scores")
            )[0]
        columns = NARROW.numeric_names + NARROW.factor_names
        return time_call(partial(read_once, NARROW, directory, columns, Path(temporary_directory)))[
            0
        ]


def measure_predict(benchmark: Benchmark) -> None:
    directory, methods = ensure_narrow_dataset(benchmark), ("read and write", "predict")
    compare_time_ratio(
        benchmark,
        1.5,
        {method: partial(run_in_subprocess, time_predict, method, directory) for method in methods},
    )


MEASUREMENTS = {
    measure.__name__.removeprefix("measure_").replace("_", "-"): measure
    for measure in (
        measure_flat_memory,
        measure_billion,
        measure_levels,
        measure_cli,
        measure_startup,
        measure_small_frame,
        measure_workers,
        measure_s3,
        measure_small_files,
        measure_giant_group,
        measure_persist,
        measure_predict,
    )
}

if __name__ == "__main__":
    for benchmark in iterate_benchmarks(build_parser(__doc__, MEASUREMENTS).parse_args()):
        MEASUREMENTS[benchmark.name](benchmark)
