"""A family and link as the optimizer uses them: the range of the mean, and its typical scale."""

import math
from dataclasses import dataclass

import numpy as np

from bigglm.core.arrays import Array, Floats, Mask
from bigglm.families.base import Family
from bigglm.families.links import IDENTITY, Link


def is_quadratic(family: Family, link: Link) -> bool:
    """Return whether the deviance is quadratic in the coefficients, so that one step is exact."""
    return link == IDENTITY and family.is_canonical(IDENTITY)


@dataclass(frozen=True)
class Boundary:
    """An endpoint of the mean's range that corresponds to a finite linear predictor."""

    eta: float
    mean: float
    # +1 where the valid linear predictors lie above `eta`, else -1.
    side: int


@dataclass(frozen=True)
class ResponseModel:
    """A scalar family with its link, and the typical magnitudes of the response."""

    family: Family
    link: Link
    # A mean in the interior of the range, its linear predictor, and the IRLS weight there.
    mean: float
    eta: float
    weight: float
    boundaries: tuple[Boundary, ...]
    # The endpoints of the mean's range that correspond to an infinite linear predictor.
    asymptotes: tuple[float, float]

    @classmethod
    def from_mean(
        cls, family: Family, link: Link, mean: float, nobs: float, y: Array
    ) -> ResponseModel:
        """Build from the response's weighted `mean`, and its minimum and maximum in `y`."""
        low, high = np.clip((family.support.low, family.support.high), *link.means)
        with np.errstate(all="ignore"):
            if np.isinf(link.inverse(np.zeros(1))[0]):
                # If all responses have one sign, the optimum is on that side of the link's pole.
                low, high = 0.0 if y.min() > 0 else low, -0.0 if y.max() < 0 else high
        margin = 0.5 / (nobs + 1)
        with np.errstate(all="ignore"):
            if not low < mean < high:
                mean = low + max(abs(mean - low), margin) if mean <= low else high - margin
                mean = mean if mean < high else (low + high) / 2
            if not math.isfinite(link.link(np.array([mean]))[0]):
                mean += margin
            eta_bounds, centre = link.link(np.array([low, high])), link.link(np.array([mean]))
            weight = float(family.row_terms(link, np.array([mean]), centre).expected[0])
        boundaries = tuple(
            Boundary(float(eta), float(endpoint), 1 if eta < centre[0] else -1)
            for eta, endpoint in zip(eta_bounds, (low, high), strict=True)
            if math.isfinite(eta) and eta_bounds[0] != eta_bounds[1]
        )
        is_asymptote = np.isinf(eta_bounds) & family.support.closed
        asymptotes = (low if is_asymptote[0] else -math.inf, high if is_asymptote[1] else math.inf)
        return cls(family, link, float(mean), float(centre[0]), weight, boundaries, asymptotes)

    @property
    def link_scale(self) -> float:
        return self.link.get_scale(self.eta)

    @property
    def is_quadratic(self) -> bool:
        return is_quadratic(self.family, self.link)

    @property
    def has_asymptotes(self) -> bool:
        return any(map(math.isfinite, self.asymptotes))

    @property
    def allows_boundary_optimum(self) -> bool:
        """False if every boundary is an infinite mean at which the score is unbounded."""
        for boundary in self.boundaries:
            nearby_eta = np.array([boundary.eta + boundary.side * 1e-30 * self.link_scale])
            with np.errstate(all="ignore"):
                score = self.family.row_terms(self.link, np.array([self.mean]), nearby_eta).score[0]
            if math.isfinite(boundary.mean) or abs(score) < 1e6 * self.weight * self.link_scale:
                return True
        return False

    def find_asymptotic_rows(self, y: Floats) -> Mask:
        """Return a mask of rows whose likelihood increases monotonically as eta diverges."""
        return (y <= self.asymptotes[0]) | (y >= self.asymptotes[1])

    def compute_initial_predictors(self, y: Floats) -> Floats:
        """Return a valid linear predictor per row, at the midpoint of the mean and the response."""
        eta = self.link.link((y + self.mean) / 2)
        is_valid = np.isfinite(eta)
        for boundary in self.boundaries:
            is_valid &= boundary.side * (eta - boundary.eta) > 0
        return np.where(is_valid, eta, self.eta)

    def find_boundary_rows(self, boundary: Boundary, y: Floats) -> Mask:
        """Return a mask of rows whose deviance is finite at `boundary`, so they can attain it."""
        return np.isfinite(self.family.unit_deviance(y, np.full(len(y), boundary.mean)))
