"""The requests that an optimizer yields, and the results that it receives and returns."""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from bigglm.core.arrays import Floats, Ints
from bigglm.linalg.basis import Basis
from bigglm.linalg.covariance import Covariance, NullSpace
from bigglm.linalg.information import Information
from bigglm.optimize.barrier import Barrier

# What a solution must provide: an approximate start for another fit; the minimum deviance; the
# coefficients with the observed information; or the coefficients with the expected information.
type SolveTarget = Literal["start", "deviance", "coefficients", "estimates"]


@dataclass(frozen=True)
class Problem:
    """The size, scales and properties of a minimization problem.

    Attributes
    ----------
    size : int
        The number of coefficients.
    term_starts : ndarray of int
        The index of each term's first coefficient.
    nobs : float
        The number of observations.
    link_scale : float
        A change in the linear predictor that counts as large: 1 for the log link.
    deviance_scale : float
        The change in deviance if every linear predictor changed by `link_scale`.
    is_quadratic : bool
        Whether the deviance is quadratic in the coefficients, so that one Newton step is exact.
    estimates_dispersion : bool
        Whether standard errors scale with an estimated dispersion.
    allows_boundary_optimum : bool
        Whether the optimum may put some means on the boundary of their range.
    target : SolveTarget
        What the solution must provide.
    allows_basis_change : bool
        Whether a pass can replace nearly dependent columns by their residuals.
    has_merit_function : bool
        Whether the score is the gradient of the deviance, so that a line search is valid.
    """

    size: int
    term_starts: Ints
    nobs: float
    link_scale: float
    deviance_scale: float
    is_quadratic: bool
    estimates_dispersion: bool
    allows_boundary_optimum: bool
    target: SolveTarget = "estimates"
    allows_basis_change: bool = True
    has_merit_function: bool = True

    def compute_predictor_change(self, step: Floats, column_max_abs: Floats) -> float:
        """Estimate the maximum change of any row's linear predictor, in units of `link_scale`."""
        if not self.size:
            return 0.0
        change_by_term = np.maximum.reduceat(np.abs(step) * column_max_abs, self.term_starts)
        return float(np.linalg.norm(change_by_term)) / self.link_scale


@dataclass(frozen=True)
class EvaluationRequest:
    """A request for the deviance at `coef`, with its score and information on `basis`.

    Attributes
    ----------
    initial_mean_fraction : float
        The fraction of each linear predictor that still comes from the row's own initial mean.
    last_step : (ndarray, float) or None
        The step that led to `coef`, and its decrease of `initial_mean_fraction`. With it, the
        pass also finds diverging rows and the feasible fraction of the step.
    clips_weights : bool
        Limit the range of the IRLS weights, so that the information has the rank of the columns.
    forces_convexity : bool
        Give every row a positive curvature, where the observed information is indefinite.
    needs_expected_information : bool
        Also accumulate the expected information, for the standard errors.
    barrier, previous_barrier : Barrier or None
        The barrier that keeps means off their boundary. The previous one, if given, supplies the
        curvature, so that the step follows the central path.
    is_score_only : bool
        Accumulate no information, and respond with a `ScoreResult`.
    """

    coef: Floats
    basis: Basis
    initial_mean_fraction: float = 0.0
    last_step: tuple[Floats, float] | None = None
    clips_weights: bool = False
    forces_convexity: bool = False
    needs_expected_information: bool = False
    barrier: Barrier | None = None
    previous_barrier: Barrier | None = None
    is_score_only: bool = False


@dataclass(frozen=True)
class DomainViolation:
    """Some mean was out of range. `feasible_fraction` of the last step would have been valid."""

    feasible_fraction: float


@dataclass(frozen=True)
class ScoreResult:
    """The deviance, Pearson's statistic, and the score: -1/2 of the deviance's gradient."""

    deviance: float
    pearson: float
    score: Floats


@dataclass(frozen=True)
class EvaluationResult(ScoreResult):
    """A `ScoreResult` with the information: 1/2 of the deviance's Hessian.

    Attributes
    ----------
    column_max_abs : ndarray of shape (size,)
        The largest absolute value in each coefficient's column.
    total_weight : float
        The sum of the IRLS weights.
    non_diverging_information : Information or None
        The information without the rows whose linear predictor diverges, if there are any.
    expected_information : Information or None
        The Fisher information, if it was requested or equals `information`.
    has_clipped_weights : bool
        Whether `clips_weights` changed any weight.
    barrier_penalties : (float, float)
        The values of the barrier and of the previous barrier.
    boundary_distance, reachable_boundary_distance : float
        The minimum distance of a linear predictor from a boundary, in units of `link_scale`:
        over all rows, and over the rows whose deviance is finite on the boundary.
    """

    information: Information
    column_max_abs: Floats
    total_weight: float
    non_diverging_information: Information | None = None
    expected_information: Information | None = None
    has_clipped_weights: bool = False
    barrier_penalties: tuple[float, float] = (0.0, 0.0)
    boundary_distance: float = math.inf
    reachable_boundary_distance: float = math.inf

    def map_information(self, transform: Callable[[Information], Information]) -> Self:
        """Apply `transform` once to each distinct information matrix."""
        information = transform(self.information)
        non_diverging, expected = (
            information if other is self.information else other and transform(other)
            for other in (self.non_diverging_information, self.expected_information)
        )
        return replace(
            self,
            information=information,
            non_diverging_information=non_diverging,
            expected_information=expected,
        )


@dataclass(frozen=True)
class Iteration:
    """One row of `Model.history`. `decrement` is the decrease that a full Newton step predicts."""

    deviance: float
    decrement: float
    step_size: float


@dataclass(frozen=True)
class Solution:
    """An optimizer's result. After a failure, only the first three attributes are set.

    Attributes
    ----------
    failure : str or None
        Why the iteration stopped before the optimum.
    covariance : Covariance
        The inverse information, at unit dispersion.
    aliased, unbounded : NullSpace
        The directions that the columns do not identify, and those without a finite optimum.
    column_norms : ndarray of shape (size,)
        The weighted norm of each centred column, under IRLS weights that sum to `norm_weight`.
    basis : Basis
        The basis of the last pass.
    information : Information or None
        The observed information of the last pass, if `basis` is the original one.
    """

    coef: Floats
    history: tuple[Iteration, ...]
    failure: str | None = None
    deviance: float = math.nan
    pearson: float = math.nan
    on_boundary: bool = False
    covariance: Covariance | None = None
    aliased: NullSpace | None = None
    unbounded: NullSpace | None = None
    column_norms: Floats | None = None
    norm_weight: float = 1.0
    basis: Basis | None = None
    information: Information | None = None

    def resolve_aliasing(self) -> tuple[NullSpace, Covariance]:
        """Return the aliased directions as R chooses them, and the covariance without them."""
        assert not (self.aliased is None or self.column_norms is None or self.covariance is None)
        aliased = self.aliased.move_pivots_last(self.column_norms)
        return aliased, aliased.remove_from(self.covariance)


type EvaluationResponse = EvaluationResult | ScoreResult | DomainViolation
# An optimizer yields each request, is sent its response, and returns a T.
type SolverGenerator[T] = Generator[EvaluationRequest, EvaluationResponse, T]
