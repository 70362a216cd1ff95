"""The five benchmark workloads: seeded Parquet datasets and the model fitted to each.

Files are written one at a time, so a dataset may be far larger than memory.
The seed fixes both the true coefficients and the rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

ROWS_PER_FILE = 500_000
ROWS_PER_GROUP = 125_000


@dataclass(frozen=True)
class Workload:
    """The dimensions of a synthetic dataset, and the GLM to fit to it."""

    row_count: int
    family: str
    link: str
    numeric_count: int
    level_counts: tuple[int, ...] = ()
    intercept: float = 0.0
    options: dict[str, Any] = field(default_factory=dict)
    transform: Callable[[pa.Table], pa.Table] | None = None  # applied to each file's table

    def scale_rows(self, scale: float) -> Workload:
        return replace(self, row_count=max(1, round(self.row_count * scale)))

    def shrink_for_warmup(self) -> Workload:
        """Return the same model with few rows and levels, for warming up a process."""
        return replace(
            self,
            row_count=20_000,
            level_counts=tuple(min(level_count, 12) for level_count in self.level_counts),
        )

    @property
    def numeric_names(self) -> list[str]:
        return [f"x{i}" for i in range(self.numeric_count)]

    @property
    def factor_names(self) -> list[str]:
        return [f"c{i}" for i in range(len(self.level_counts))]

    @property
    def formula(self) -> str:
        return "y ~ " + " + ".join(self.numeric_names + self.factor_names)


WORKLOADS = {
    "claims": Workload(
        5_000_000, "poisson", "log", 6, (2, 6, 11, 12, 22, 40, 60, 100), -1.8,
        {"offset": "log_exposure"},
    ),
    "dense": Workload(2_000_000, "binomial", "logit", 100, (), -1.0),
    "narrow": Workload(20_000_000, "gamma", "log", 6, (5,), 7.0),
    "postcode": Workload(
        3_000_000, "tweedie", "log", 4, (3, 12, 50, 3000), 3.0,
        {"power": 1.5, "weights": "exposure"},
    ),
    "linear": Workload(8_000_000, "gaussian", "identity", 24, (7, 24), 10.0),
}  # fmt: skip


def _draw_response(
    workload: Workload, eta: np.ndarray, exposure: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    if workload.family == "gaussian":
        return eta + rng.normal(size=eta.size)
    if workload.family == "binomial":
        return (rng.random(eta.size) < 1 / (1 + np.exp(-eta))).astype(np.int8)
    mu = np.exp(eta)
    if workload.family == "poisson":
        return rng.poisson(mu * exposure).astype(np.int32)
    if workload.family == "gamma":
        return rng.gamma(2.0, mu / 2.0)
    phi = 15.0 / exposure  # compound Poisson-gamma with power 1.5
    return rng.gamma(rng.poisson(2 * np.sqrt(mu) / phi), phi * np.sqrt(mu) / 2)


def make_table(workload: Workload, row_count: int, seed: int, file_index: int) -> pa.Table:
    """Return the rows of one file: correlated numeric columns, and skewed string factors."""
    parameter_rng, rng = (
        np.random.default_rng([seed, 0]),
        np.random.default_rng([seed, 1, file_index]),
    )
    latent_factor = rng.normal(size=row_count)
    eta = np.full(row_count, workload.intercept)
    columns: dict[str, object] = {}
    for name in workload.numeric_names:
        x = 0.5 * latent_factor + rng.normal(size=row_count)
        eta += parameter_rng.normal(scale=0.6 / np.sqrt(workload.numeric_count)) * x
        columns[name] = parameter_rng.uniform(-20, 20) + parameter_rng.uniform(0.5, 10) * x
    for name, level_count in zip(workload.factor_names, workload.level_counts, strict=True):
        level_weights = 1 / (np.arange(level_count) + 1 + level_count / 20)
        codes = rng.choice(
            level_count,
            size=row_count,
            p=parameter_rng.permutation(level_weights / level_weights.sum()),
        )
        eta += parameter_rng.normal(scale=0.2, size=level_count)[codes]
        columns[name] = pa.array([f"L{i:04d}" for i in range(level_count)]).take(codes)
    exposure = rng.uniform(0.1, 1.0, size=row_count)
    if "offset" in workload.options:
        columns["log_exposure"] = np.log(exposure)
    if "weights" in workload.options:
        columns["exposure"] = exposure
    columns["y"] = _draw_response(workload, eta, exposure, rng)
    table = pa.table(columns)
    return workload.transform(table) if workload.transform else table


def get_file_path(directory: Path, file_index: int) -> Path:
    return directory / f"part-{file_index:05d}.parquet"


def write_workload(directory: Path, workload: Workload, seed: int) -> None:
    for file_index, start in enumerate(range(0, workload.row_count, ROWS_PER_FILE)):
        table = make_table(
            workload, min(ROWS_PER_FILE, workload.row_count - start), seed, file_index
        )
        pq.write_table(table, get_file_path(directory, file_index), row_group_size=ROWS_PER_GROUP)


def link_files(directory: Path, source: Path, copy_count: int) -> None:
    """Hard-link each file of `source` `copy_count` times, which uses no additional disk space."""
    for file_index, path in enumerate(sorted(source.glob("*.parquet")) * copy_count):
        get_file_path(directory, file_index).hardlink_to(path)


def rewrite_files(
    directory: Path,
    source: Path,
    file_count: int,
    row_group_size: int = ROWS_PER_GROUP,
    sort_columns: tuple[str, ...] = (),
) -> None:
    """Write the rows of `source` in another file layout. All rows are loaded into memory."""
    table = pq.read_table(source)
    if sort_columns:
        table = table.sort_by([(name, "ascending") for name in sort_columns])
    boundaries = np.linspace(0, len(table), file_count + 1).astype(int)
    for file_index in range(file_count):
        file_table = table[boundaries[file_index] : boundaries[file_index + 1]]
        pq.write_table(
            file_table, get_file_path(directory, file_index), row_group_size=row_group_size
        )
