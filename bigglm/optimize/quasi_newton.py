"""Quasi-Newton iteration with an approximate information matrix; its passes sum only the score."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from bigglm.core.arrays import Floats
from bigglm.linalg.basis import Basis
from bigglm.linalg.information import Factorization
from bigglm.optimize.requests import DomainViolation, EvaluationRequest, SolverGenerator

# Maps (coef, score) to (step, predicted decrease in deviance).
Stepper = Callable[[Floats, Floats], tuple[Floats, float]]

_MAX_PASSES = 30
# A decrement that shrinks more slowly than this per pass indicates a poor approximation.
_MAX_DECREMENT_RATIO = 0.5


@dataclass(frozen=True)
class QuasiNewtonState:
    coef: Floats
    deviance: float
    step: Floats
    decrement: float
    is_converged: bool = False


def run_quasi_newton(
    coef: Floats, stepper: Stepper, is_converged: Callable[[QuasiNewtonState], bool]
) -> SolverGenerator[QuasiNewtonState | None]:
    """Return the best state reached, or None if the start is outside the domain.

    There is no line search: the caller falls back on Newton's method.
    """
    best: QuasiNewtonState | None = None
    for _ in range(_MAX_PASSES):
        response = yield EvaluationRequest(
            coef, Basis.create_original(len(coef)), is_score_only=True
        )
        if isinstance(response, DomainViolation):
            break
        state = QuasiNewtonState(coef, response.deviance, *stepper(coef, response.score))
        if is_converged(state):
            return replace(state, is_converged=True)
        if best and not state.decrement < _MAX_DECREMENT_RATIO * best.decrement:
            break
        best, coef = state, coef + state.step
    return best


class BfgsStepper:
    """A `Stepper` that applies BFGS updates to an initial factorization."""

    def __init__(self, factor: Factorization) -> None:
        self._factor = factor
        self._secant_pairs: list[tuple[Floats, Floats]] = []
        self._previous: tuple[Floats, Floats] | None = None

    def __call__(self, coef: Floats, score: Floats) -> tuple[Floats, float]:
        if self._previous is not None:
            coef_change, score_decrease = coef - self._previous[0], self._previous[1] - score
            if coef_change @ score_decrease > 0:
                self._secant_pairs.append((coef_change, score_decrease))
        self._previous = coef, score
        step = self._solve_system(score, len(self._secant_pairs))
        return step, float(step @ score)

    def _solve_system(self, score: Floats, pair_count: int) -> Floats:
        """Apply the inverse after `pair_count` updates (Nocedal and Wright, algorithm 7.4)."""
        if not pair_count:
            return self._factor.solve_system(score)
        coef_change, score_decrease = self._secant_pairs[pair_count - 1]
        projection = float(coef_change @ score / (coef_change @ score_decrease))
        step = self._solve_system(score - projection * score_decrease, pair_count - 1)
        return (
            step
            + (projection - float(score_decrease @ step / (coef_change @ score_decrease)))
            * coef_change
        )
