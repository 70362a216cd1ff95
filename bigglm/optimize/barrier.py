"""Logarithmic barrier that keeps the means inside their domain during the iteration."""

import math
from dataclasses import dataclass

import numpy as np

from bigglm.core.arrays import Floats

_REDUCTION_FACTOR = 0.03
# A smaller distance from the boundary is below the rounding error of the linear predictor.
_MIN_SLACK = 1e-13


@dataclass(frozen=True)
class Barrier:
    """Subtracts ``strength * log(1 + width / slack)`` from the log-likelihood of a bounded row.

    `slack` is the distance of the linear predictor from the boundary, in units of the link scale.
    Unlike ``-log(slack)``, the term decays beyond `width`, so many rows far from the boundary do
    not accumulate a bias.
    """

    strength: float
    width: float

    @classmethod
    def create_initial(cls, mean_deviance: float) -> Barrier:
        return cls(0.1 * max(mean_deviance, 1e-300), 10.0)

    def reduce_strength(self, slack: float) -> Barrier:
        # The minimum slack can decrease with the square of the strength, as for a Tweedie zero.
        reduction = min(max(_REDUCTION_FACTOR, math.sqrt(_MIN_SLACK / slack)), 1.0)
        return Barrier(self.strength * reduction, self.width * _REDUCTION_FACTOR)

    def is_negligible(self, deviance: float, slack: float) -> bool:
        # An intermediate slack does not yet show whether the optimum is on the boundary.
        is_unbiased = self.strength <= 1e-10 * deviance and not 1e-9 < slack < 1e-3
        return self.width <= (1e-8 if is_unbiased else 1e-12)

    def compute_penalty(self, slack: Floats) -> float:
        """Return the total added to the deviance."""
        return float(2 * self.strength * np.log1p(self.width / slack).sum())

    def compute_gradient(self, slack: Floats) -> Floats:
        """Return the first derivative of each row's log-likelihood term with respect to slack."""
        return self.strength * self.width / (slack * (slack + self.width))

    def compute_curvature(self, slack: Floats) -> Floats:
        """Return the negated second derivative of each row's log-likelihood term."""
        return self.compute_gradient(slack) * (1 / slack + 1 / (slack + self.width))
