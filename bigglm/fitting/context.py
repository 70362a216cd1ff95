"""The state of a fit in progress: the profiled data, its design matrix, and passes over it."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bigglm.core.arrays import Floats
from bigglm.core.control import Control, format_size
from bigglm.core.resources import get_memory_limit
from bigglm.core.serialization import serialize_value
from bigglm.design.blocks import Block, BlockEncoder
from bigglm.design.data_profile import DataProfile, concatenate_samples
from bigglm.design.design import Design
from bigglm.design.layout import Layout
from bigglm.design.matrix import DesignMatrix
from bigglm.design.model_frame import ModelFrameBuilder
from bigglm.design.multi_predictor import MultiPredictorDesign
from bigglm.errors import DataError
from bigglm.execution.reduction import ShufflePlan, Stage, UnitContext
from bigglm.execution.scan import Scan
from bigglm.families.likelihood import ResponseModel
from bigglm.fitting.categorical_likelihood import CategoricalLikelihood
from bigglm.fitting.likelihood_factory import build_likelihood_model, get_coefficient_names
from bigglm.fitting.objective import Objective, Start, minimize_objective
from bigglm.fitting.pass_generators import PassGenerator, run_generator
from bigglm.fitting.passes import FittingPass, PassRequest, PassResult
from bigglm.fitting.result import FitResult
from bigglm.fitting.scalar_likelihood import ScalarLikelihood
from bigglm.fitting.starting_values import compute_dense_centres
from bigglm.optimize.requests import Solution, SolveTarget
from bigglm.spec.features import Feature
from bigglm.spec.model_spec import ModelSpec

# A pass and its factorization hold about this many copies of the cross products.
_CROSS_PRODUCT_COPIES = 12


class PassRunner:
    """Runs pass generators over all rows of `scan`, which `stages` turn into blocks."""

    def __init__(self, scan: Scan, stages: Sequence[Stage]) -> None:
        self.scan, self.stages = scan, stages
        self._pass_count = 0
        self._precomputed: tuple[list[Any], list[PassResult]] | None = None

    def run_passes[T](self, generator: PassGenerator[T]) -> T:
        return run_generator(generator, self._run_pass)

    def set_precomputed(self, fitting_pass: FittingPass, results: list[PassResult]) -> None:
        """Use `results` for the next pass, if it has the same requests as `fitting_pass`."""
        self._precomputed = fitting_pass.get_key(), results

    @contextlib.contextmanager
    def shuffle_rows(self, shuffle_plan: ShufflePlan) -> Iterator[None]:
        """Within the block, passes read the shuffle's buckets, whose items are already blocks."""
        with self.scan.shuffle_rows(shuffle_plan):
            stages, self.stages = self.stages, ()
            yield
            self.stages = stages

    def _run_pass(self, requests: Sequence[PassRequest]) -> list[PassResult]:
        fitting_pass = FittingPass(self.stages, requests)
        key = fitting_pass.get_key()
        precomputed, self._precomputed = self._precomputed, None
        if precomputed and serialize_value(precomputed[0]) == serialize_value(key):
            return precomputed[1]
        self._pass_count += 1
        return self._reduce_rows(fitting_pass, f"pass {self._pass_count}", key)

    def _reduce_rows(self, fitting_pass: FittingPass, label: str, key: Any) -> list[PassResult]:
        return self.scan.reduce(fitting_pass, label, key)


@dataclass(frozen=True)
class FitContext:
    """Everything that is fixed once the data has been profiled.

    Attributes
    ----------
    profile : DataProfile
        Totals and level counts of all rows.
    pilot : Block
        A weighted sample of the rows. It only chooses starting values, centres and scales.
    previous : FitResult or None
        The model that is being refitted.
    """

    runner: PassRunner
    frame_builder: ModelFrameBuilder
    profile: DataProfile
    pilot: Block
    matrix: DesignMatrix
    control: Control
    previous: FitResult | None

    @classmethod
    def from_profile(
        cls,
        scan: Scan,
        frame_builder: ModelFrameBuilder,
        profile: DataProfile,
        control: Control,
        previous: FitResult | None = None,
        centres: Floats | None = None,
    ) -> FitContext:
        """Fix the design. `centres` of the dense columns default to their means in the pilot."""
        spec = frame_builder.spec
        _require_rows(profile, spec)
        previous_design = previous.design if previous else None
        design = profile.build_design(
            frame_builder.spec, frame_builder.transform_states, previous_design
        )
        layout = Layout(design, allows_elimination=Feature.CORRELATED_ROWS not in spec.features)
        _require_memory(layout)
        encoder = BlockEncoder(layout)
        pilot = encoder(concatenate_samples(profile.pilot))
        if centres is None:
            centres = compute_dense_centres(design, pilot, len(layout.dense))
        runner = PassRunner(scan, [scan.filter, frame_builder, encoder])
        matrix = DesignMatrix(layout, centres)
        return cls(
            runner, frame_builder, replace(profile, pilot=[]), pilot, matrix, control, previous
        )

    @property
    def spec(self) -> ModelSpec:
        return self.frame_builder.spec

    @property
    def design(self) -> Design:
        return self.matrix.layout.design

    @functools.cached_property
    def likelihood(self) -> ScalarLikelihood | CategoricalLikelihood:
        levels = self.frame_builder.response_levels
        return build_likelihood_model(self.spec, self.matrix, self.profile, levels)

    @functools.cached_property
    def null_likelihood(self) -> ScalarLikelihood | CategoricalLikelihood:
        """The likelihood of the model with only its intercept and offsets."""
        levels, matrix = self.frame_builder.response_levels, self.matrix.build_null_matrix()
        return build_likelihood_model(self.spec, matrix, self.profile, levels)

    @functools.cached_property
    def predictors_design(self) -> MultiPredictorDesign:
        return self.likelihood.predictors_design

    @property
    def coefficient_names(self) -> list[str]:
        return get_coefficient_names(self.spec, self.design, self.frame_builder.response_levels)

    @property
    def response_model(self) -> ResponseModel:
        """The family and link, for a model with one linear predictor."""
        assert isinstance(self.likelihood, ScalarLikelihood)
        return self.likelihood.response_model

    @property
    def has_small_pilot(self) -> bool:
        """Whether the pilot is under half of the rows, so that fitting it first saves time."""
        return 2 * len(self.pilot.y) < self.profile.row_count

    def minimize_objective(
        self, objective: Objective, start: Start, target: SolveTarget = "estimates"
    ) -> PassGenerator[Solution]:
        return minimize_objective(objective, start, self.profile, self.control, target)

    def run_pilot_passes[T](self, generator: PassGenerator[T]) -> T:
        """Run `generator` on the pilot sample, in this process."""
        unit = UnitContext(0, len(self.pilot.y), 1.0, self.control.thread_count)
        return run_generator(
            generator, lambda requests: FittingPass((), requests).map_unit(iter([self.pilot]), unit)
        )


def _require_rows(profile: DataProfile, spec: ModelSpec) -> None:
    if profile.row_count:
        return
    if profile.n_dropped:
        column, count = profile.dropped_by_column.most_common(1)[0]
        raise DataError(
            f"No rows are left to fit: {profile.n_dropped:,} have missing values, {count:,} of "
            f"them in {column!r}. Impute those values, or remove the column from the model."
        )
    raise DataError(
        "No rows are left to fit: the data is empty, or the filter keeps no row"
        f"{f' ({spec.arguments.where})' if spec.arguments.where else ''}, or every weight is zero."
    )


def _require_memory(layout: Layout) -> None:
    expanded_size = layout.expansion_matrix.shape[0]
    dense_size = expanded_size - layout.eliminated_cell_count
    required_bytes = _CROSS_PRODUCT_COPIES * 8 * expanded_size * dense_size
    if required_bytes > get_memory_limit():
        largest_terms = sorted(layout.design.terms, key=lambda term: -term.size)[:2]
        labels = " and ".join(f"{term.label} ({term.size:,} columns)" for term in largest_terms)
        raise DataError(
            f"The model would need about {format_size(required_bytes)} of memory, and the limit "
            f"here is {format_size(get_memory_limit())}. Its largest terms are {labels}. "
            "Pool rare levels with C(x, min_count=), or remove a term."
        )
