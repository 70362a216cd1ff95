"""Minimization of a quadratic under an L1 penalty and box constraints."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bigglm.core.arrays import Floats, Mask
from bigglm.linalg.information import Factorization, Information
lazy from bigglm.kernels.coordinate_descent import run_coordinate_descent

_MAX_ITERATIONS, _DESCENT_CYCLES, _MAX_HALVINGS = 500, 4, 12
# The smallest ridge, relative to the diagonal, that the factorization resolves.
_RELATIVE_RIDGE = 1e-9


@dataclass(frozen=True)
class ConstrainedStepSolver:
    """Active-set solver for ``deviance + 2 * l1_weights @ abs(coef)`` within box constraints."""

    l1_weights: Floats
    lower: Floats
    upper: Floats

    def compute_value(self, coef: Floats) -> float:
        """Return the L1 penalty, on the deviance scale."""
        return 2 * float(self.l1_weights @ np.abs(coef))

    def project_to_bounds(self, coef: Floats) -> Floats:
        """Clip `coef`, and set values within rounding error of a bound equal to the bound."""
        for bound in (self.lower, self.upper):
            coef = np.where(np.isclose(coef, bound, 1e-14, 0), bound, coef)
        return coef.clip(self.lower, self.upper)

    def find_active(self, coef: Floats) -> Mask:
        """Return a mask of the coefficients at a bound, or set to zero by the penalty."""
        is_zeroed: Mask = (coef == 0) & (self.l1_weights > 0)
        return is_zeroed | (coef <= self.lower) | (coef >= self.upper)

    def regularize_information(self, information: Information) -> Information:
        """Add a ridge to penalized columns, so that only unpenalized ones can be found aliased."""
        ridge = (np.abs(information.get_diagonal()) + self.l1_weights) * (self.l1_weights > 0)
        return information.add_diagonal(ridge)

    def compute_step(
        self, information: Information, score: Floats, coef: Floats, frozen: Mask
    ) -> tuple[Floats, float]:
        """Return the step and its predicted decrease in penalized deviance.

        Coordinate descent identifies the active set, and Newton's method solves for the free
        coefficients. Coefficients in the mask `frozen` do not change.
        """

        def compute_decrease(target: Floats) -> float:
            step = target - coef
            penalty_decrease = 2 * self.l1_weights @ (np.abs(coef) - np.abs(target))
            return float(step @ (2 * score - information.multiply_vector(step)) + penalty_decrease)

        target, scale, is_subspace_optimum = coef, np.sqrt(np.abs(information.get_diagonal())), True
        for _ in range(_MAX_ITERATIONS + 2 * len(coef)):
            residual_score = score - information.multiply_vector(target - coef)
            # Change the active set only at a subspace optimum, which prevents cycling.
            if is_subspace_optimum:
                descended = self._run_coordinate_descent(
                    information, residual_score, target, frozen
                )
                # Relative to the step, plus the rounding error of the coefficients.
                tolerance = 1e-10 * np.abs((descended - coef) * scale) + 1e-14 * np.abs(
                    descended * scale
                )
                if np.abs((descended - target) * scale).max(initial=0) <= tolerance.max(initial=0):
                    break
                target, residual_score = (
                    descended,
                    score - information.multiply_vector(descended - coef),
                )
            factor = self._factorize_free_columns(information, frozen | self.find_active(target))
            direction = factor.solve_system(residual_score - self.l1_weights * np.sign(target))
            target, is_subspace_optimum = self._search_projected_path(
                target, direction, compute_decrease
            )
        return target - coef, max(compute_decrease(target), 0.0)

    def _factorize_free_columns(self, information: Information, active: Mask) -> Factorization:
        """Factorize, with a small ridge if the free columns are linearly dependent.

        The step then follows the dependency until one of its coefficients becomes active.
        """
        factor = Factorization(information, active)
        if not (factor.is_dropped > active).any():
            return factor
        ridge = _RELATIVE_RIDGE * (
            np.abs(information.get_diagonal()) + _RELATIVE_RIDGE * self.l1_weights
        )
        is_constrained = (self.l1_weights > 0) | (self.lower > -np.inf) | (self.upper < np.inf)
        return Factorization(information.add_diagonal(ridge * is_constrained), active)

    def _search_projected_path(
        self, coef: Floats, direction: Floats, compute_decrease: Callable[[Floats], float]
    ) -> tuple[Floats, bool]:
        """Return an improved point with no change of sign, and whether the full step was taken."""
        lower = np.where((self.l1_weights > 0) & (coef > 0), self.lower.clip(min=0), self.lower)
        upper = np.where((self.l1_weights > 0) & (coef < 0), self.upper.clip(max=0), self.upper)
        endpoints = np.where(direction > 0, upper, lower)
        max_steps = np.divide(
            endpoints - coef, direction, out=np.full(len(direction), np.inf), where=direction != 0
        )
        if (first_breakpoint := max_steps.min(initial=np.inf)) >= 1:
            return (coef + direction).clip(lower, upper), True
        best = np.where(
            max_steps <= first_breakpoint, endpoints, coef + first_breakpoint * direction
        ).clip(lower, upper)
        best_decrease, step_sizes = compute_decrease(best), 0.5 ** np.arange(_MAX_HALVINGS)
        trials = (
            (coef + step_size * direction).clip(lower, upper)
            for step_size in step_sizes[step_sizes > first_breakpoint]
        )
        return next(
            (trial for trial in trials if compute_decrease(trial) > best_decrease), best
        ), False

    def _run_coordinate_descent(
        self, information: Information, residual_score: Floats, coef: Floats, frozen: Mask
    ) -> Floats:
        order = np.concatenate([information.eliminated_indices, information.dense_indices])
        constraints = np.stack([self.l1_weights, self.lower, self.upper, frozen])[:, order]
        arrays = information.diagonal, information.border, information.core, constraints
        diagonal, border, core, constraints = map(np.ascontiguousarray, arrays)
        ordered, result = coef[order], np.empty(len(coef))
        run_coordinate_descent(
            diagonal, border, core, constraints, residual_score[order], ordered, _DESCENT_CYCLES
        )
        result[order] = ordered
        return result
