"""The profiling pass over the usable rows: totals, factor levels and a pilot sample."""

import collections
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bigglm.core.arrays import Floats
from bigglm.core.columns import Column, select_code_dtype
from bigglm.core.serialization import Record
from bigglm.design.design import Design, NumericVariable, build_numeric_variable
from bigglm.design.factors import (
    COUNT,
    RESPONSE,
    WEIGHT,
    Factor,
    LevelCounts,
    build_level_limit_error,
    concatenate_levels,
)
from bigglm.design.model_frame import ModelFrame, ModelFrameBuilder
from bigglm.execution.reduction import Stage, UnitContext
from bigglm.families.likelihood import ResponseModel
from bigglm.formula.evaluation import TransformStates, get_factor_options
from bigglm.formula.smooths import Smooth
from bigglm.spec.model_spec import ModelSpec

# The pilot sample is this fraction of the rows, within bounds on its row and value counts.
PILOT_FRACTION, _PILOT_ROW_BOUNDS, _MAX_PILOT_VALUES = 0.03, (30_000, 250_000), 5_000_000


@dataclass(frozen=True)
class PilotSample(Record):
    """A stratified sample of one batch. Each row represents `expansion_weight` rows."""

    frame: ModelFrame
    expansion_weight: float


@dataclass(frozen=True)
class DataProfile(Record):
    """Totals of the usable rows. Its size grows with the levels and the pilot, not the rows."""

    row_count: int = 0
    n_dropped: int = 0
    dropped_by_column: collections.Counter[str] = field(default_factory=collections.Counter)
    # Indexed by COUNT, WEIGHT, RESPONSE and OFFSET. The last is meaningless without an offset.
    totals: Floats = field(default_factory=lambda: np.zeros(4))
    loglik_constant: float = 0.0
    level_counts: dict[int, LevelCounts] = field(default_factory=dict)
    pilot: list[PilotSample] = field(default_factory=list)
    # The minimum and maximum response.
    response_range: Floats = field(default_factory=lambda: np.array([math.inf, -math.inf]))
    beyond_knot_counts: collections.Counter[str] = field(default_factory=collections.Counter)

    @property
    def sorted_dropped_counts(self) -> dict[str, int]:
        return dict(self.dropped_by_column.most_common())

    @property
    def nobs(self) -> float:
        return float(self.totals[COUNT])

    @property
    def weight(self) -> float:
        return float(self.totals[WEIGHT])

    def build_response_model(self, spec: ModelSpec) -> ResponseModel:
        mean = self.totals[RESPONSE] / self.weight
        return ResponseModel.from_mean(spec.family, spec.link, mean, self.nobs, self.response_range)

    def build_design(
        self, spec: ModelSpec, transform_states: TransformStates, previous: Design | None = None
    ) -> Design:
        variables: list[Factor | NumericVariable | Smooth] = []
        columns = self.pilot[0].frame.variables
        for index, (node, column) in enumerate(zip(spec.formula.variables, columns, strict=True)):
            if index not in self.level_counts:
                width = len(column.values) if column.values.ndim > 1 else None
                variables.append(build_numeric_variable(node, transform_states, width))
                continue
            factor = Factor.from_counts(
                self.level_counts[index],
                get_factor_options(node),
                previous.get_factor(index) if previous else None,
            )
            if factor.size > max(10_000, 0.9 * self.nobs) and factor.contrast != "random":
                raise build_level_limit_error(
                    node.text,
                    f"{factor.size:,} levels on {self.row_count:,} rows; "
                    "beyond 10,000 levels the limit is nine for every ten rows",
                )
            variables.append(factor)
        return Design(spec.formula, transform_states, tuple(variables))


@dataclass(frozen=True)
class ProfilingPass:
    """The reduction that collects the levels, the totals and the pilot sample."""

    stages: Sequence[Stage]
    spec: ModelSpec
    pilot_fraction: float = PILOT_FRACTION

    @classmethod
    def from_frame_builder(
        cls,
        row_filter: Stage,
        frame_builder: ModelFrameBuilder,
        pilot_fraction: float = PILOT_FRACTION,
    ) -> ProfilingPass:
        return cls([row_filter, frame_builder], frame_builder.spec, pilot_fraction)

    def create_profiler(self, context: UnitContext) -> UnitProfiler:
        return UnitProfiler(self.spec, context, self.pilot_fraction)

    def map_unit(self, items: Iterator[ModelFrame], context: UnitContext) -> DataProfile:
        profiler = self.create_profiler(context)
        for frame in items:
            profiler.add_frame(frame)
        return profiler.get_profile()

    def merge(self, left: DataProfile, right: DataProfile) -> DataProfile:
        return merge_profiles([left, right])


class UnitProfiler:
    """Accumulates the profile of one work unit, one batch at a time."""

    def __init__(self, spec: ModelSpec, context: UnitContext, pilot_fraction: float) -> None:
        self.spec, self._context, self._pilot_fraction = spec, context, pilot_fraction
        self._generator = np.random.default_rng(context.index)
        self._profiles = [DataProfile()]

    def add_frame(self, frame: ModelFrame) -> DataProfile:
        """Add `frame` to the total, and return the profile of `frame` alone."""
        context = self._context
        target_row_count = min(
            max(
                self._pilot_fraction * context.row_count / context.row_fraction,
                _PILOT_ROW_BOUNDS[0],
            ),
            _compute_pilot_limit(frame),
        )
        profile = self._profile_frame(
            frame,
            math.ceil(
                target_row_count
                * context.row_fraction
                * frame.read_row_count
                / max(context.row_count, 1)
            ),
        )
        self._profiles = (
            [self.get_profile(), profile]
            if len(self._profiles) > 16
            else [*self._profiles, profile]
        )
        return profile

    def get_profile(self) -> DataProfile:
        return merge_profiles(self._profiles)

    def _profile_frame(self, frame: ModelFrame, sample_size: int) -> DataProfile:
        row_count, weight = len(frame), frame.weight
        dropped = collections.Counter(frame.dropped_by_column)
        if not row_count:
            return DataProfile(0, frame.n_dropped, dropped)
        y = frame.y.astype(np.float64, copy=False)
        offset = None if frame.offset is None else frame.offset.astype(np.float64, copy=False)
        weighted = [
            values if weight is None or values is None else values * weight
            for values in (y, offset)
        ]
        summands = [frame.frequency, weight, *weighted]
        totals = np.array(
            [row_count if values is None else values.sum() for values in summands], np.float64
        )
        constant = self.spec.family.loglik_constant(y, frame.prior_weight)
        for repeats in (frame.frequency, frame.copies):
            constant = constant if repeats is None else constant * repeats
        factor_indices = [
            index for index, column in enumerate(frame.variables) if column.value_type == "factor"
        ]
        named_factors = [
            (self.spec.formula.variables[index].text, frame.variables[index])
            for index in factor_indices
        ]
        level_counts = dict(
            zip(factor_indices, LevelCounts.from_columns(named_factors, summands), strict=True)
        )
        sample = _draw_sample(PilotSample(frame, 1.0), sample_size, self._generator)
        return DataProfile(
            row_count,
            frame.n_dropped,
            dropped,
            totals,
            float(np.sum(constant)),
            level_counts,
            [sample],
            np.array([frame.y.min(), frame.y.max()], float),
            collections.Counter(frame.beyond_knot_counts),
        )


def _compute_pilot_limit(frame: ModelFrame) -> int:
    width = 1 + sum(
        len(column.values) if column.values.ndim > 1 else 1 for column in frame.variables
    )
    return max(min(_MAX_PILOT_VALUES // width, _PILOT_ROW_BOUNDS[1]), 20 * width)


def _draw_sample(
    sample: PilotSample, sample_size: int, generator: np.random.Generator
) -> PilotSample:
    """Draw one random row from each of `sample_size` consecutive strata; files are often sorted."""
    row_count = len(sample.frame)
    if sample_size >= row_count:
        return sample
    indices = (
        (np.arange(sample_size) + generator.random(sample_size)) * (row_count / sample_size)
    ).astype(np.int64)
    frame = sample.frame.take(indices.clip(max=row_count - 1))
    variables = tuple(map(_drop_unused_levels, frame.variables))
    return PilotSample(
        replace(frame, variables=variables), sample.expansion_weight * row_count / sample_size
    )


def _drop_unused_levels(column: Column) -> Column:
    if column.value_type != "factor" or len(column.levels) <= len(column.values):
        return column
    codes = np.arange(len(column.values), dtype=select_code_dtype(len(column.values)))
    return replace(column, values=codes, levels=column.levels.take(column.values))


def merge_profiles(profiles: Sequence[DataProfile]) -> DataProfile:
    nonempty_profiles = [profile for profile in profiles if profile.row_count]
    pilot = [sample for profile in profiles for sample in profile.pilot]
    if len(pilot) > 64:
        pilot = [PilotSample(concatenate_samples(pilot), 1.0)]
    # If the row count was only an estimate, the samples can exceed their limit.
    if pilot and sum(len(sample.frame) for sample in pilot) > 2 * _compute_pilot_limit(
        pilot[0].frame
    ):
        generator = np.random.default_rng(len(pilot))
        pilot = [_draw_sample(sample, (len(sample.frame) + 1) // 2, generator) for sample in pilot]
    level_counts = nonempty_profiles[0].level_counts if nonempty_profiles else {}
    if len(nonempty_profiles) > 1:
        level_counts = {
            index: LevelCounts.merge_all(
                [profile.level_counts[index] for profile in nonempty_profiles]
            )
            for index in level_counts
        }
    return DataProfile(
        sum(profile.row_count for profile in profiles),
        sum(profile.n_dropped for profile in profiles),
        sum((profile.dropped_by_column for profile in profiles), collections.Counter[str]()),
        np.sum([profile.totals for profile in profiles], axis=0),
        sum(profile.loglik_constant for profile in profiles),
        level_counts,
        pilot,
        np.array(
            [
                min(profile.response_range[0] for profile in profiles),
                max(profile.response_range[1] for profile in profiles),
            ]
        ),
        sum((profile.beyond_knot_counts for profile in profiles), collections.Counter[str]()),
    )


def concatenate_samples(samples: Sequence[PilotSample]) -> ModelFrame:
    """Concatenate the samples, weighting each row by the number of rows that it represents."""
    frames = [sample.frame for sample in samples]
    weights = [
        np.full(len(sample.frame), sample.expansion_weight)
        * (1.0 if (weight := sample.frame.weight) is None else weight)
        for sample in samples
    ]
    offsets = [frame.offset for frame in frames if frame.offset is not None]
    variables = tuple(
        map(_concatenate_columns, zip(*(frame.variables for frame in frames), strict=True))
    )
    y = np.concatenate([frame.y for frame in frames])
    offset = np.concatenate(offsets) if offsets else None
    keys = tuple(map(np.concatenate, zip(*(frame.keys for frame in frames), strict=True)))
    prior = np.concatenate(
        [
            np.ones(len(frame)) if frame.prior_weight is None else frame.prior_weight
            for frame in frames
        ]
    )
    # The expansion weight multiplies the frequency, so that each row's variance is unchanged.
    return ModelFrame(
        y, prior, np.concatenate(weights) / prior, None, offset, variables, len(y), keys=keys
    )


def _concatenate_columns(columns: Sequence[Column]) -> Column:
    if columns[0].value_type != "factor":
        return Column("number", np.concatenate([column.values for column in columns], axis=-1))
    encoded = concatenate_levels([column.levels for column in columns]).dictionary_encode("encode")
    table = encoded.indices.to_numpy().astype(select_code_dtype(len(encoded.dictionary)))
    starts = np.cumsum([0, *(len(column.levels) for column in columns)])
    codes = [table[start:][column.values] for start, column in zip(starts, columns, strict=False)]
    return Column("factor", np.concatenate(codes), levels=encoded.dictionary)
