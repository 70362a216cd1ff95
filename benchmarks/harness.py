"""Shared benchmark code: arguments, data generation, subprocesses and timing."""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from subprocesses import call_in_subprocess
from workloads import Workload, write_workload

PEER_NAMES = ("fereg", "glum", "sklearn", "statsmodels")
DEFAULT_PEER_PYTHON = Path(__file__).resolve().parents[1] / ".venv-peers" / "bin" / "python"


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_mb: int = 0
    coef: Any = None
    passes: int | None = None
    deviance: float | None = None

    def __str__(self) -> str:
        memory = f" {self.peak_mb:6} MB" if self.peak_mb else ""
        return f"{self.seconds:8.3f} s{memory}" + (f" {self.passes} passes" if self.passes else "")


def time_call(function: Callable[[], Any]) -> tuple[Timing, Any]:
    start = time.perf_counter()
    result = function()
    seconds = time.perf_counter() - start
    # VmHWM is this process's peak; `ru_maxrss` would include that of its parent.
    return Timing(seconds, read_process_counter("status", "VmHWM") // 1024), result


def read_process_counter(file: str, name: str) -> int:
    return int(Path("/proc/self", file).read_text().split(f"{name}:")[1].split()[0])


def run_in_subprocess(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Call a module-level function in a new interpreter."""
    return call_in_subprocess(sys.executable, partial(function, *args, **options))


def run_fitter(name: str, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Like `run_in_subprocess`, but use the peers' interpreter if `name` contains a peer's name."""
    return call_in_subprocess(get_python(name), partial(function, *args, **options))


def get_python(name: str) -> str:
    """Return the interpreter for fitter `name`. fereg has no build for the project's Python."""
    if not any(peer_name in name for peer_name in PEER_NAMES):
        return sys.executable
    python = Path(os.environ.get("PEER_PYTHON", DEFAULT_PEER_PYTHON))
    if not python.exists():
        sys.exit(f"{python} does not exist. Run `make peers`, or set PEER_PYTHON.")
    return str(python)


def aggregate_timings(timings: list[Timing]) -> Timing:
    """Return the timing with the highest peak memory, with `seconds` set to the median."""
    seconds = statistics.median(timing.seconds for timing in timings)
    return replace(max(timings, key=lambda timing: timing.peak_mb), seconds=seconds)


@dataclass(frozen=True)
class Benchmark:
    """The settings of one measurement."""

    name: str
    root: Path
    scale: float
    seed: int
    run_count: int

    def log(self, text: str) -> None:
        print(f"{self.name:16} {text}", flush=True)

    def ensure_directory(self, label: str, writer: Callable[..., None], *args: Any) -> Path:
        """Return directory `label`, calling `writer(directory, *args)` unless it is complete."""
        directory = self.root / label
        if not (directory / "_SUCCESS").exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir(parents=True)
            run_in_subprocess(writer, directory, *args)
            (directory / "_SUCCESS").touch()
        return directory

    def ensure_dataset(self, label: str, workload: Workload) -> Path:
        workload = workload.scale_rows(self.scale)
        return self.ensure_directory(
            f"{label}-{workload.row_count}-seed{self.seed}", write_workload, workload, self.seed
        )

    def compare(self, entries: dict[str, Callable[[], Timing]]) -> dict[str, Timing]:
        """Time the entries in interleaved rounds, so that machine noise affects all equally."""
        rounds = [
            {label: entry() for label, entry in entries.items()} for _ in range(self.run_count)
        ]
        timings = {
            label: aggregate_timings([timings_by_name[label] for timings_by_name in rounds])
            for label in entries
        }
        for label, timing in timings.items():
            self.log(f"{label:24} {timing}")
        return timings


def report_target(
    benchmark: Benchmark, label: str, value: float, limit: float, is_minimum: bool = False
) -> None:
    is_met = value >= limit if is_minimum else value <= limit
    target = f"at {'least' if is_minimum else 'most'} {limit:g}"
    benchmark.log(f"{label}: {value:.2f} ({target}: {'met' if is_met else 'MISSED'})")


def build_parser(description: str | None, names: Iterable[str]) -> argparse.ArgumentParser:
    choices = list(names)

    def parse_name(text: str) -> str:
        if text not in choices:
            raise argparse.ArgumentTypeError(f"choose from {', '.join(choices)}")
        return text

    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "names", nargs="*", type=parse_name, default=choices, help=", ".join(choices)
    )
    parser.add_argument("--scale", type=float, default=1.0, help="multiplier of the row count")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--data", type=Path, help="directory in which to cache generated data")
    return parser


def iterate_benchmarks(args: argparse.Namespace) -> Iterator[Benchmark]:
    # Let OpenBLAS select the kernels of this processor for every library.
    for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(variable, None)
    for name in args.names:
        with tempfile.TemporaryDirectory() as temporary_directory:
            root = Path(args.data or temporary_directory).resolve()
            yield Benchmark(name, root, args.scale, args.seed, args.runs)
