"""A fitting pass: one reduction over all rows, which computes the sums for several requests."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields
from typing import Any, Protocol

import numpy as np

from bigglm.core.arrays import Floats
from bigglm.core.serialization import Record
from bigglm.design.blocks import Block
from bigglm.design.data_profile import DataProfile
from bigglm.design.matrix import CrossProducts
from bigglm.execution.reduction import Stage, UnitContext
from bigglm.families.base import RowTerms
from bigglm.fitting.tiles import Tile, is_high_dimensional, iterate_tiles
from bigglm.optimize.requests import EvaluationRequest, EvaluationResponse, Problem

# A large high-dimensional work unit is summed in this many interleaved parts, which threads share.
_LANE_COUNT = 4


@dataclass
class PassResult(Record):
    """The sums and minima that a pass computes for one request. `+` merges two sets of rows.

    Attributes
    ----------
    row_penalty : float
        The part of `deviance` that a `RowAdjustment` added.
    clipped_tile_count : int
        The number of tiles in which `clips_weights` changed a weight.
    boundary_distance, reachable_boundary_distance, feasible_fraction : float
        As in `EvaluationResult` and `DomainViolation`. The first is in the link's own units, and
        is zero if some mean is out of range.
    products : dict
        X'WX and X'score for each set of weights, such as "observed" and "expected".
    scores : dict
        The expanded score of each linear predictor, where `products` does not hold it.
    statistics : dict
        The value of each `Statistic`, by the name of its class.
    """

    deviance: float = 0.0
    pearson: float = 0.0
    row_penalty: float = 0.0
    barrier_penalty: float = 0.0
    previous_barrier_penalty: float = 0.0
    clipped_tile_count: int = 0
    boundary_distance: float = math.inf
    reachable_boundary_distance: float = math.inf
    feasible_fraction: float = math.inf
    products: dict[Any, CrossProducts] = field(default_factory=dict)
    scores: dict[int, Floats] = field(default_factory=dict)
    statistics: dict[str, Any] = field(default_factory=dict)

    def __add__(self, other: PassResult) -> PassResult:
        return PassResult(
            self.deviance + other.deviance,
            self.pearson + other.pearson,
            self.row_penalty + other.row_penalty,
            self.barrier_penalty + other.barrier_penalty,
            self.previous_barrier_penalty + other.previous_barrier_penalty,
            self.clipped_tile_count + other.clipped_tile_count,
            min(self.boundary_distance, other.boundary_distance),
            min(self.reachable_boundary_distance, other.reachable_boundary_distance),
            min(self.feasible_fraction, other.feasible_fraction),
            _add_by_key(self.products, other.products),
            _add_by_key(self.scores, other.scores),
            _add_by_key(self.statistics, other.statistics),
        )

    def get_score(self, predictor_index: int, size: int) -> Floats:
        """Return the expanded score of a linear predictor, which starts as `size` zeros."""
        if predictor_index not in self.scores:
            self.scores[predictor_index] = np.zeros(size)
        return self.scores[predictor_index]

    def add_statistic[V](self, value: V) -> V:
        self.statistics[type(value).__name__] = value
        return value

    def get_statistic[V](self, value_type: type[V]) -> V:
        value: V = self.statistics[value_type.__name__]
        return value

    def find_statistic[V](self, value_type: type[V]) -> V | None:
        """Return the statistic, or None if the request did not include it."""
        value: V | None = self.statistics.get(value_type.__name__)
        return value


def _add_by_key[K](left: Mapping[K, Any], right: Mapping[K, Any]) -> dict[K, Any]:
    return {**left, **right, **{key: left[key] + right[key] for key in left if key in right}}


class Statistic[V](Protocol):
    """An additional sum over the rows. Its value is a `Record` that `+` merges."""

    def create_value(self) -> V:
        """Return the value for no rows."""

    def accumulate_tile(self, value: V, tile: Tile, eta: Floats, terms: RowTerms) -> None:
        """Add the rows of `tile`, with their linear predictors and likelihood terms, to `value`."""


class Accumulator(Protocol):
    """Adds tiles to the `result` of one request."""

    result: PassResult

    def add_tile(self, tile: Tile) -> None: ...


class AccumulatorFactory(Protocol):
    """What a pass sums. It is pickled and sent to the workers."""

    def create_accumulator(self, request: PassRequest) -> Accumulator: ...


class LikelihoodModel(AccumulatorFactory, Protocol):
    """A deviance as a function of the coefficients: a response model with a design matrix."""

    def build_response(self, request: EvaluationRequest, result: PassResult) -> EvaluationResponse:
        """Convert the sums over all rows to the optimizer's coefficients and basis."""

    def describe_problem(self, profile: DataProfile) -> Problem: ...


@dataclass(frozen=True)
class PassRequest:
    """The sums of `likelihood` at `evaluation`, over the rows in `folds` (None for all rows)."""

    likelihood: AccumulatorFactory
    evaluation: EvaluationRequest
    folds: frozenset[int] | None = None
    statistics: tuple[Statistic[Any], ...] = ()

    def get_key(self) -> list[Any]:
        """Return serializable data that distinguishes this request from the others of its fit."""
        options = [getattr(self.evaluation, entry.name) for entry in fields(self.evaluation)]
        return [
            [type(part).__name__ for part in (self.likelihood, *self.statistics)],
            [vars(option) if hasattr(option, "__dict__") else option for option in options],
            None if self.folds is None else sorted(self.folds),
        ]


@dataclass(frozen=True)
class FittingPass:
    """The reduction that takes each tile through all `requests` while it is in cache."""

    stages: Sequence[Stage]
    requests: Sequence[PassRequest]

    def get_key(self) -> list[Any]:
        return [request.get_key() for request in self.requests]

    def map_unit(self, items: Iterator[Block], context: UnitContext) -> list[PassResult]:
        """Sum one work unit. The lanes depend on the data alone, so the threads change no bit."""
        lanes: list[list[Accumulator]] = []
        with ThreadPoolExecutor(context.thread_count) as pool:
            for block in items:
                is_large = is_high_dimensional(block) and context.row_fraction > 1 / _LANE_COUNT
                lane_count = _LANE_COUNT if is_large else 1
                lanes += [self._create_accumulators() for _ in range(lane_count - len(lanes))]
                map_lanes = pool.map if min(lane_count, context.thread_count) > 1 else map
                for tiles in itertools.batched(iterate_tiles(block), lane_count, strict=False):
                    list(map_lanes(self._add_tile, lanes, tiles))
        lanes = lanes or [self._create_accumulators()]
        results = ([accumulator.result for accumulator in lane] for lane in lanes)
        return functools.reduce(self.merge, results)

    def merge(self, left: list[PassResult], right: list[PassResult]) -> list[PassResult]:
        return [first + second for first, second in zip(left, right, strict=True)]

    def _create_accumulators(self) -> list[Accumulator]:
        return [request.likelihood.create_accumulator(request) for request in self.requests]

    def _add_tile(self, accumulators: list[Accumulator], tile: Tile) -> None:
        with np.errstate(all="ignore"):
            for request, accumulator in zip(self.requests, accumulators, strict=True):
                if request.folds is None or tile.block.fold in request.folds:
                    accumulator.add_tile(tile)
