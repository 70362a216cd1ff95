"""Combine the first fitting pass with the profiling pass, by speculating on the design and a start.

The speculation is the previous model, or a fit to a few work units. Its sums are used only if the
profile has exactly the speculated levels. For a linear model they then determine the optimum.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bigglm.core.arrays import Floats
from bigglm.core.control import Control
from bigglm.design.blocks import Block, BlockEncoder
from bigglm.design.data_profile import PILOT_FRACTION, DataProfile, ProfilingPass
from bigglm.design.embedding import Embedding
from bigglm.design.factors import COUNT
from bigglm.design.matrix import DesignMatrix
from bigglm.design.model_frame import ModelFrame, ModelFrameBuilder
from bigglm.errors import BigGLMError
from bigglm.execution.reduction import Stage, UnitContext
from bigglm.execution.scan import Scan
from bigglm.fitting.context import FitContext
from bigglm.fitting.initialization import compute_cold_starts, compute_warm_starts
from bigglm.fitting.objective import Start
from bigglm.fitting.passes import FittingPass, PassRequest, PassResult
from bigglm.fitting.result import FitResult
from bigglm.fitting.scalar_likelihood import ScalarLikelihood
from bigglm.fitting.tiles import HIGH_DIMENSIONAL_COLUMNS
from bigglm.optimize.requests import EvaluationRequest

# A partial scan reads at most one of this many work units.
_MIN_LINEAR_UNIT_COUNT = 16
# A nonlinear model saves only one read, which matters once the rows are too many to cache. It also
# needs enough rows of each level for a start as good as the pilot's.
_MIN_NONLINEAR_UNIT_COUNT, _MAX_SCANNED_UNIT_COUNT, _MIN_ROWS_PER_LEVEL = 64, 32, 300


@dataclass(frozen=True)
class WarmStart:
    """Coefficients of the model and its null model, for the design of `matrix`.

    Attributes
    ----------
    has_complete_profile : bool
        Whether `profile` describes all the rows, so that no profiling pass is needed.
    is_near_optimum : bool
        Whether one pass may suffice.
    """

    matrix: DesignMatrix
    coef: Floats
    null_coef: Floats
    profile: DataProfile
    has_complete_profile: bool = False
    is_near_optimum: bool = False

    def matches_context(self, context: FitContext) -> bool:
        """Return whether the levels and the boundaries of the means are as speculated."""
        speculated, design = self.matrix.layout.design, context.design
        indices = [index for term in design.terms for index in design.get_factor_indices(term)]
        if not all(speculated.get_factor(i).has_same_levels(design.get_factor(i)) for i in indices):
            return False
        if not context.spec.is_plain:
            return True
        response_model = self.profile.build_response_model(context.spec)
        return response_model.boundaries == context.response_model.boundaries

    def embed_in(self, matrix: DesignMatrix) -> WarmStart | None:
        """Return this start for a design with other levels, or None if there is no equivalent."""
        embedding = Embedding.from_designs(self.matrix.layout.design, matrix.layout.design)
        if embedding is None or len(self.coef) != self.matrix.size:
            return None
        return WarmStart(matrix, embedding(self.coef), self.null_coef, self.profile)


def resume_from_warm_start(
    scan: Scan,
    frame_builder: ModelFrameBuilder,
    control: Control,
    warm_start: WarmStart,
    previous: FitResult | None,
) -> tuple[FitContext, tuple[Start, Start]]:
    """Profile the rows, and start from `warm_start` unless the profile invalidates it."""
    spec, results = frame_builder.spec, None
    profiling_pass = ProfilingPass.from_frame_builder(scan.filter, frame_builder)
    if warm_start.has_complete_profile:
        profile = warm_start.profile
    elif spec.is_plain:
        fused = _FusedPass.from_warm_start(profiling_pass, warm_start)
        profile, results = scan.reduce(fused, "profile", fused.fitting_pass.get_key())
    else:
        profile = scan.reduce(profiling_pass, "profile")
    centres = warm_start.matrix.centres
    context = FitContext.from_profile(scan, frame_builder, profile, control, previous, centres)
    start: WarmStart | None = warm_start
    if not warm_start.matches_context(context):
        start = warm_start.embed_in(context.matrix) if previous else None
    elif results and (previous or spec.is_quadratic or _improves_on_null_model(*results)):
        context.runner.set_precomputed(fused.fitting_pass, results)
    elif results:
        start = None
    if start is None:
        return context, compute_cold_starts(context)
    return context, compute_warm_starts(context, start.coef, start.null_coef, start.is_near_optimum)


def _improves_on_null_model(main: PassResult, null: PassResult) -> bool:
    """In sorted files, a fit to a few work units may be worse than the null model."""
    return main.boundary_distance > 0 and main.deviance <= 1.01 * null.deviance


def run_partial_scan(
    scan: Scan, frame_builder: ModelFrameBuilder, control: Control
) -> WarmStart | None:
    """Fit a few evenly spaced work units, if the data is large enough for that to save a read."""
    spec, unit_count = frame_builder.spec, scan.unit_count
    if spec.is_quadratic:
        is_worthwhile = unit_count >= _MIN_LINEAR_UNIT_COUNT
    else:
        is_worthwhile = unit_count >= _MIN_NONLINEAR_UNIT_COUNT
        is_worthwhile &= len(scan.types) < HIGH_DIMENSIONAL_COLUMNS
    if not (spec.is_plain and is_worthwhile):
        return None
    scanned_count, pilot_fraction, min_level_count = 2, 0.0, 3
    if not spec.is_quadratic:
        scanned_count = min(unit_count // _MIN_LINEAR_UNIT_COUNT, _MAX_SCANNED_UNIT_COUNT)
        pilot_fraction = PILOT_FRACTION * unit_count / scanned_count
        min_level_count = _MIN_ROWS_PER_LEVEL
    profiling_pass = ProfilingPass.from_frame_builder(scan.filter, frame_builder, pilot_fraction)
    partial_pass = _PartialProfilingPass(profiling_pass, unit_count, scanned_count)
    profile = scan.reduce(partial_pass, "partial scan", is_partial=True)
    # A level that occurs only a few times suggests that others did not occur at all.
    if any(c.sums[:, COUNT].min() <= min_level_count for c in profile.level_counts.values()):
        return None
    try:
        context = FitContext.from_profile(scan, frame_builder, profile, control)
    except BigGLMError:  # These rows may lack a baseline; the full profile reports real errors.
        return None
    if context.response_model.boundaries:  # A start from few rows would put others out of range.
        return None
    likelihoods = context.likelihood, context.null_likelihood
    coef, null_coef = (
        start.candidates[0] if start.candidates else np.zeros(likelihood.predictors_design.size)
        for start, likelihood in zip(compute_cold_starts(context, True), likelihoods, strict=True)
    )
    return WarmStart(context.matrix, coef, null_coef, context.profile)


@dataclass(frozen=True)
class _PartialProfilingPass:
    """Profiles `scanned_count` evenly spaced work units, and does not read the others."""

    profiling_pass: ProfilingPass
    unit_count: int
    scanned_count: int

    @property
    def stages(self) -> Sequence[Stage]:
        return self.profiling_pass.stages

    def map_unit(self, items: Iterator[ModelFrame], context: UnitContext) -> DataProfile:
        # A linear model caches no rows, and any start serves it, so one batch is enough.
        batch_count = 1 if self.profiling_pass.spec.is_quadratic else None
        if context.index % -(-self.unit_count // self.scanned_count):
            batch_count = 0
        context = UnitContext(context.index, context.row_count, 1 / self.scanned_count)
        return self.profiling_pass.map_unit(itertools.islice(items, batch_count), context)

    def merge(self, left: DataProfile, right: DataProfile) -> DataProfile:
        return self.profiling_pass.merge(left, right)


type _FusedResult = tuple[DataProfile, list[PassResult]]


@dataclass(frozen=True)
class _FusedPass:
    """The profiling pass, together with the first requests of the two optimizers."""

    profiling_pass: ProfilingPass
    encoder: BlockEncoder
    fitting_pass: FittingPass

    @classmethod
    def from_warm_start(cls, profiling_pass: ProfilingPass, start: WarmStart) -> _FusedPass:
        spec = profiling_pass.spec
        response_model = start.profile.build_response_model(spec)
        models = (start.matrix, start.coef), (start.matrix.build_null_matrix(), start.null_coef)
        requests = [
            PassRequest(
                ScalarLikelihood(matrix, response_model),
                EvaluationRequest(coef, matrix.original_basis, clips_weights=True),
            )
            for matrix, coef in models
        ]
        if spec.is_quadratic:  # One step is exact, so the smallest pilot suffices.
            profiling_pass = replace(profiling_pass, pilot_fraction=0)
        return cls(profiling_pass, BlockEncoder(start.matrix.layout), FittingPass((), requests))

    @property
    def stages(self) -> Sequence[Stage]:
        return self.profiling_pass.stages

    def map_unit(self, items: Iterator[ModelFrame], context: UnitContext) -> _FusedResult:
        profiler, design = self.profiling_pass.create_profiler(context), self.encoder.layout.design

        def iterate_blocks() -> Iterator[Block]:
            for frame in items:
                level_counts = profiler.add_frame(frame).level_counts.items()
                # A new level invalidates the speculation, so its sums would be discarded.
                if all(
                    design.get_factor(index).lookup_levels(counts.values).min() >= 0
                    for index, counts in level_counts
                ):
                    yield self.encoder(frame)

        results = self.fitting_pass.map_unit(iterate_blocks(), context)
        return profiler.get_profile(), results

    def merge(self, left: _FusedResult, right: _FusedResult) -> _FusedResult:
        profile = self.profiling_pass.merge(left[0], right[0])
        return profile, self.fitting_pass.merge(left[1], right[1])
