"""Benchmark bigglm against its peers on five workloads: medians of interleaved subprocess runs.

The exit status is 1 if the coefficients disagree, a speedup is below --each, or the geometric mean
speedup is below --mean. A run of all five workloads at full scale regenerates the README's chart.
"""

import statistics
import sys
from functools import partial
from pathlib import Path

from fitters import check_agreement, time_fit
from harness import Benchmark, Timing, build_parser, iterate_benchmarks, run_fitter
from workloads import WORKLOADS

CHART_PATH = Path(__file__).resolve().parents[1] / "docs" / "race.svg"
PEERS_BY_WORKLOAD = {
    "claims": ("fereg", "glum"),
    "dense": ("sklearn", "glum"),
    "narrow": ("sklearn",),
    "postcode": ("sklearn", "glum"),
    "linear": ("fereg", "sklearn"),
}


def compute_speedup(name: str, timings: dict[str, Timing]) -> float:
    return (
        min(timings[fitter_name].seconds for fitter_name in PEERS_BY_WORKLOAD[name])
        / timings["bigglm"].seconds
    )


def measure_workload(benchmark: Benchmark) -> dict[str, Timing]:
    workload, fitter_names = (
        WORKLOADS[benchmark.name],
        ("bigglm", *PEERS_BY_WORKLOAD[benchmark.name]),
    )
    directory = benchmark.ensure_dataset(benchmark.name, workload)
    timings = benchmark.compare(
        {
            fitter_name: partial(
                run_fitter, fitter_name, time_fit, fitter_name, workload, directory
            )
            for fitter_name in (*fitter_names, "read")
        }
    )
    check_agreement(*(timings[fitter_name] for fitter_name in fitter_names))
    benchmark.log(
        f"{compute_speedup(benchmark.name, timings):.1f}x faster than the fastest peer; "
        f"{timings['bigglm'].seconds / timings['read'].seconds:.1f}x the time of one read"
    )
    return {fitter_name: timings[fitter_name] for fitter_name in fitter_names}


def draw_chart(results: dict[str, dict[str, Timing]], scale: float, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.6 + 1.05 * len(results)), layout="constrained")
    heights = [len(timings) for timings in results.values()]
    panels = figure.subplots(len(results), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for panel, (name, timings) in zip(panels, results.items(), strict=True):
        workload = WORKLOADS[name].scale_rows(scale)
        bars = panel.barh(
            [fitter_name.replace("sklearn", "scikit-learn") for fitter_name in timings],
            [timing.seconds for timing in timings.values()],
            color=["#1f6feb" if fitter_name == "bigglm" else "#afb8c1" for fitter_name in timings],
        )
        labels = [
            f"{timing.seconds:.2f} s, {timing.peak_mb / 1024:.1f} GB" for timing in timings.values()
        ]
        labels[0] += f"  ({compute_speedup(name, timings):.1f}x faster)"
        panel.bar_label(bars, labels, padding=4, fontsize=9)
        coefficient_count = (
            1
            + workload.numeric_count
            + sum(level_count - 1 for level_count in workload.level_counts)
        )
        size = f"{workload.row_count:,} rows, {coefficient_count:,} coefficients"
        title = f"{name}: {workload.family}, {size}"
        panel.set_title(title, loc="left", fontsize=10, fontweight="bold")
        panel.invert_yaxis()
        panel.margins(x=0.25)
        panel.tick_params(length=0)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[-1].set_xlabel("seconds from Parquet files to coefficients, with peak memory")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"Wrote {path}")


def main() -> int:
    parser = build_parser(__doc__, WORKLOADS)
    parser.add_argument("--each", type=float, default=0.0)
    parser.add_argument("--mean", type=float, default=0.0)
    parser.add_argument(
        "--chart", type=Path, help="write the chart here (.svg or .png), for any run"
    )
    args = parser.parse_args()
    results = {
        benchmark.name: measure_workload(benchmark) for benchmark in iterate_benchmarks(args)
    }
    speedups = {name: compute_speedup(name, timings) for name, timings in results.items()}
    mean = statistics.geometric_mean(speedups.values())
    print(*(f"{name} {ratio:.1f}x," for name, ratio in speedups.items()), f"mean {mean:.1f}x")
    if args.chart or (args.scale == 1 and results.keys() == WORKLOADS.keys()):
        draw_chart(results, args.scale, args.chart or CHART_PATH)
    return int(min(speedups.values()) < args.each or mean < args.mean)


if __name__ == "__main__":
    sys.exit(main())
