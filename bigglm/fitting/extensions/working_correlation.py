"""Working correlation matrices R within clusters, with geepack's moment estimators."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from bigglm.core.arrays import Floats, Ints
from bigglm.core.serialization import Record
from bigglm.design.blocks import Block
from bigglm.design.group_sums import GroupSummer
from bigglm.errors import DataError
from bigglm.optimize.bounded_newton import compute_bounded_step
lazy from bigglm.kernels.autocorrelation import add_pair_sums

# The minimum distance of a correlation from the values at which R is singular.
_MARGIN = 1e-6
# A smaller change in the correlation does not move an estimate.
_TOLERANCE = 1e-9
_TILE_VALUE_COUNT = 200_000


@dataclass(frozen=True)
class ClusterRows:
    """A block in cluster order, with each row's cluster index, √(IRLS weight) and residual r."""

    block: Block
    clusters: Ints
    root_weights: Floats
    residuals: Floats


class WorkingCorrelation(Protocol):
    """The correlation matrix of the rows of one cluster, in generalized estimating equations."""

    @property
    def value(self) -> float:
        """The correlation that `Model.working_correlation` reports."""

    @property
    def parameter(self) -> float:
        """The number that the iteration updates."""

    @property
    def is_initialized(self) -> bool:
        """Whether a first pass has measured the clusters' sizes or time gaps."""

    def move_to(self, parameter: float) -> WorkingCorrelation:
        """Return the correlation with the nearest valid `parameter`."""

    def is_close_to(self, other: Any) -> bool: ...

    def solve_residuals(self, rows: ClusterRows) -> Floats:
        """Return R⁻¹ r."""

    def create_sums(self) -> Any:
        """Return the empty `Record` that `accumulate_sums` fills and `estimate_update` reads."""

    def accumulate_sums(
        self, rows: ClusterRows, group_summer: GroupSummer, sums: Any, information: Floats
    ) -> Floats:
        """Add `rows` to `sums`, and X'W^½ R⁻¹ W^½ X - X' diag(v) X to `information`. Return v."""

    def estimate_update(self, sums: Any, dispersion: float) -> WorkingCorrelation: ...


@dataclass
class ExchangeableSums(Record):
    """The sum of r_i r_j over ordered pairs within clusters, and the number of such pairs."""

    pair_products: float = 0.0
    pair_count: float = 0.0
    max_cluster_size: int = 0

    def __add__(self, other: ExchangeableSums) -> ExchangeableSums:
        return ExchangeableSums(
            self.pair_products + other.pair_products,
            self.pair_count + other.pair_count,
            max(self.max_cluster_size, other.max_cluster_size),
        )


@dataclass(frozen=True)
class Exchangeable:
    """R_ij = parameter. Below `minimum`, the largest cluster's R would be nearly singular."""

    parameter: float = 0.0
    minimum: float | None = None

    @property
    def value(self) -> float:
        return self.parameter

    @property
    def is_initialized(self) -> bool:
        return self.minimum is not None

    def move_to(self, parameter: float) -> WorkingCorrelation:
        return replace(self, parameter=float(np.clip(parameter, self.minimum, 1 - _MARGIN)))

    def is_close_to(self, other: Exchangeable) -> bool:
        return abs(self.parameter - other.parameter) <= _TOLERANCE

    def _compute_shrinkage(self, clusters: Ints) -> Floats:
        """Return c for each cluster, in R⁻¹ = (I - c 11') / (1 - parameter)."""
        return self.value / (1 + (np.bincount(clusters) - 1) * self.value)

    def solve_residuals(self, rows: ClusterRows) -> Floats:
        common = self._compute_shrinkage(rows.clusters) * np.bincount(rows.clusters, rows.residuals)
        return np.asarray((rows.residuals - common[rows.clusters]) / (1 - self.value))

    def create_sums(self) -> ExchangeableSums:
        return ExchangeableSums()

    def accumulate_sums(
        self, rows: ClusterRows, group_summer: GroupSummer, sums: Any, information: Floats
    ) -> Floats:
        clusters, residuals = rows.clusters, rows.residuals
        sizes, totals = np.bincount(clusters), np.bincount(clusters, residuals)
        sums.pair_products += totals @ totals - residuals @ residuals
        sums.pair_count += sizes @ (sizes - 1.0)
        sums.max_cluster_size = max(sums.max_cluster_size, int(sizes.max()))
        if self.value:
            scales = np.sqrt(np.abs(self._compute_shrinkage(clusters)) / (1 - self.value))
            multipliers = rows.root_weights * scales[clusters]
            products = group_summer.sum_sorted_groups(rows.block.columns, clusters, [multipliers])
            information -= math.copysign(1, self.value) * products.core
        return rows.root_weights**2 / (1 - self.value)

    def estimate_update(self, sums: ExchangeableSums, dispersion: float) -> WorkingCorrelation:
        if not sums.pair_count:
            return self
        correlation = Exchangeable(minimum=0.999 / (1 - sums.max_cluster_size))
        return correlation.move_to(sums.pair_products / sums.pair_count / dispersion)


@dataclass
class AutoregressiveSums(Record):
    """The first pass sums the gaps between consecutive rows, and later passes `derivatives`.

    `derivatives` has two derivatives of the sum of r_i r_j R_ij, then two of the sum of R_ij².
    """

    gap_count: int = 0
    fractional_gap_count: int = 0
    min_gap: float = math.inf
    log_gap_sum: float = 0.0
    lag_products: float = 0.0
    derivatives: Floats = field(default_factory=lambda: np.zeros(4))

    def __add__(self, other: AutoregressiveSums) -> AutoregressiveSums:
        return AutoregressiveSums(
            self.gap_count + other.gap_count,
            self.fractional_gap_count + other.fractional_gap_count,
            min(self.min_gap, other.min_gap),
            self.log_gap_sum + other.log_gap_sum,
            self.lag_products + other.lag_products,
            self.derivatives + other.derivatives,
        )


@dataclass(frozen=True)
class Autoregressive:
    """R_ij = parameter ** (|t_i - t_j| / time_unit). The first pass determines `time_unit`."""

    time_name: str
    parameter: float = 0.0
    time_unit: float | None = None
    # A negative correlation is defined only for integer gaps.
    minimum: float = _MARGIN

    @property
    def value(self) -> float:
        return math.copysign(abs(self.parameter) ** (1 / (self.time_unit or 1)), self.parameter)

    @property
    def is_initialized(self) -> bool:
        return self.time_unit is not None

    def move_to(self, parameter: float) -> WorkingCorrelation:
        return replace(self, parameter=float(np.clip(parameter, self.minimum, 1 - _MARGIN)))

    def is_close_to(self, other: Autoregressive) -> bool:
        is_close = abs(self.parameter - other.parameter) <= _TOLERANCE
        return self.time_unit == other.time_unit and is_close

    def _find_gaps(self, rows: ClusterRows) -> tuple[Ints, Floats]:
        """Return the rows that follow another in their cluster, and the gap in `time_unit`s."""
        time = rows.block.time
        assert time is not None
        successors = np.flatnonzero(rows.clusters[1:] == rows.clusters[:-1]) + 1
        gaps = time[successors] - time[successors - 1]
        if not gaps.all():
            raise DataError(
                f"Two rows of one cluster have the same {self.time_name} "
                f"({time[successors[gaps.argmin()]]:.15g}), so AR(1) would make them identical. "
                "Remove the duplicates, use a finer time, or use correlation='exchangeable'."
            )
        return successors, gaps / (self.time_unit or 1)

    def solve_residuals(self, rows: ClusterRows) -> Floats:
        lag_correlations, (successors, gaps) = np.zeros(len(rows.clusters)), self._find_gaps(rows)
        lag_correlations[successors] = self.parameter**gaps
        innovations = rows.residuals - lag_correlations * np.roll(rows.residuals, 1)
        innovations /= 1 - lag_correlations**2
        return innovations - np.roll(lag_correlations * innovations, -1)

    def create_sums(self) -> AutoregressiveSums:
        return AutoregressiveSums()

    def accumulate_sums(
        self, rows: ClusterRows, group_summer: GroupSummer, sums: Any, information: Floats
    ) -> Floats:
        residuals, (successors, gaps) = rows.residuals, self._find_gaps(rows)
        if self.time_unit is None:
            sums.gap_count += len(gaps)
            sums.fractional_gap_count += int(np.sum(gaps % 1 > 0))
            sums.min_gap = gaps.min(initial=sums.min_gap)
            sums.log_gap_sum += np.log(gaps).sum()
            sums.lag_products += residuals[successors] @ residuals[successors - 1]
            return rows.root_weights**2
        # Each row's correlation with its predecessor, and that correlation's two derivatives.
        derivatives = np.zeros((3, len(residuals)))
        # Zero has no negative powers, but those are multiplied by zero.
        parameter = self.parameter or 1e-150
        lowest_power = parameter ** (gaps - 2)
        for order, multiplier in enumerate((np.ones(len(gaps)), gaps, gaps * (gaps - 1))):
            derivatives[order, successors] = multiplier * lowest_power * parameter ** (2 - order)
        add_pair_sums(residuals, derivatives[0], derivatives[1], derivatives[2], sums.derivatives)
        _add_whitened_products(rows, derivatives[0], group_summer, information)
        return 0 * rows.root_weights

    def estimate_update(self, sums: AutoregressiveSums, dispersion: float) -> WorkingCorrelation:
        if self.time_unit is None:
            return self._initialize(sums, dispersion) if sums.gap_count else self
        cross_derivatives, square_derivatives = sums.derivatives.reshape(2, 2)
        gradient, hessian = square_derivatives - 2 * cross_derivatives / dispersion
        target, _ = compute_bounded_step(
            np.array([self.parameter]),
            np.array([gradient]),
            np.array([[hessian]]),
            (np.array([self.minimum]), np.array([1 - _MARGIN])),
            (1 - abs(self.parameter)) / 2,
        )
        return replace(self, parameter=float(target[0]))

    def _initialize(self, sums: AutoregressiveSums, dispersion: float) -> WorkingCorrelation:
        """Start from the correlation of consecutive rows, at their geometric mean gap."""
        mean_gap = math.exp(sums.log_gap_sum / sums.gap_count)
        correlation = float(np.clip(sums.lag_products / sums.gap_count / dispersion, -0.95, 0.95))
        if sums.min_gap != 1 or sums.fractional_gap_count:
            return replace(self, parameter=max(correlation, 0.05), time_unit=mean_gap)
        parameter = math.copysign(abs(correlation) ** (1 / mean_gap), correlation)
        return replace(self, parameter=parameter, time_unit=1.0, minimum=_MARGIN - 1)


def _add_whitened_products(
    rows: ClusterRows, lag_correlations: Floats, group_summer: GroupSummer, information: Floats
) -> None:
    """Add Z'Z, where each row of Z is a row of W^½ X minus its prediction from the previous one."""
    scale, columns = (1 - lag_correlations**2) ** -0.5, rows.block.columns
    current_multipliers = rows.root_weights * scale
    previous_multipliers = -lag_correlations * scale * np.roll(rows.root_weights, 1)
    row_count, tile_size = len(scale), max(_TILE_VALUE_COUNT // len(information), 256)
    for start in range(0, row_count, tile_size):
        count, first = min(tile_size, row_count - start), int(not start)
        whitened = np.zeros((count, len(information)))
        current, previous = slice(start, start + count), slice(start - 1 + first, start + count - 1)
        group_summer.add_rows(
            columns.take(current), np.arange(count), [current_multipliers[current]], whitened
        )
        group_summer.add_rows(
            columns.take(previous),
            np.arange(first, count),
            [previous_multipliers[current][first:]],
            whitened,
        )
        information += whitened.T @ whitened
