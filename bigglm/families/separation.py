"""Curvature of rows whose class is separated, or nearly so, from another class.

A row's likelihood increases with each of its margins: the difference between its class's utility
and another's, or its distance from a threshold. Under separation some margins diverge, while the
row's other margins stay finite.
"""

import numpy as np

from bigglm.core.arrays import Floats, Ints, Mask
from bigglm.families.categorical import CategoricalFamily, CategoricalTerms

# A margin whose gradient is below this has reached its asymptote.
_GRADIENT_TOLERANCE = 1e-14
# The minimum eigenvalue of a row's curvature while the rank of the design is determined.
_MIN_CURVATURE = 1e-6


def split_curvature(
    family: CategoricalFamily,
    y: Floats,
    terms: CategoricalTerms,
    eta_change: Floats | None,
    clips_curvature: bool,
) -> tuple[Ints, dict[str, Floats]]:
    """Remove the saturated and the diverging margins from `terms.curvature`, in place.

    `eta_change` is the last step's change in the linear predictors. Returns row indices and, for
    each row, its diverging curvature ("diverging") and, if `clips_curvature`, the correction that
    makes its curvature positive definite ("clipping").
    """
    rows, predictor_count = (
        _find_candidate_rows(family, terms, eta_change, clips_curvature),
        len(terms.score),
    )
    if not len(rows):
        return rows, {}
    curvatures = np.empty((len(rows), predictor_count, predictor_count))
    for (j, k), values in terms.curvature.items():
        curvatures[:, j, k] = curvatures[:, k, j] = values[rows]
    scores, labels = np.stack([score[rows] for score in terms.score], axis=1), y[rows]
    components = {"diverging": np.zeros_like(curvatures), "clipping": np.zeros_like(curvatures)}
    for label in np.unique(labels):
        in_class, margins = labels == label, family.build_margin_map(int(label), predictor_count)
        inverse_map = np.linalg.inv(margins)
        gradient, curvature = (
            scores[in_class] @ inverse_map,
            inverse_map.T @ curvatures[in_class] @ inverse_map,
        )
        is_finite = gradient > _GRADIENT_TOLERANCE
        curvature = _mask_margins(curvature, is_finite)
        if eta_change is not None:
            # A diverging margin's Newton step is gradient / curvature; test for a third of it.
            is_finite &= (
                3 * (margins @ eta_change[:, rows[in_class]]).T * curvature.diagonal(0, 1, 2)
                <= gradient
            )
        retained = _mask_margins(curvature, is_finite)
        curvatures[in_class] = margins.T @ retained @ margins
        components["diverging"][in_class] = margins.T @ (curvature - retained) @ margins
        if clips_curvature:
            eigenvalues, eigenvectors = np.linalg.eigh(curvature)
            deficit, eigenvectors = (
                np.maximum(np.abs(eigenvalues), _MIN_CURVATURE) - eigenvalues,
                margins.T @ eigenvectors,
            )
            components["clipping"][in_class] = eigenvectors * deficit[:, None] @ eigenvectors.mT
    for (j, k), values in terms.curvature.items():
        values[rows] = curvatures[:, j, k]
    return rows, {name: component for name, component in components.items() if component.any()}


def _mask_margins(curvature: Floats, margins: Mask) -> Floats:
    return np.asarray(curvature * margins[:, None] * margins[:, :, None])


def _find_candidate_rows(
    family: CategoricalFamily,
    terms: CategoricalTerms,
    eta_change: Floats | None,
    clips_curvature: bool,
) -> Ints:
    """Return a superset of the rows that `split_curvature` changes, using an inexpensive test."""
    curvatures = terms.curvature
    gradients, diagonal = list(terms.score), [curvatures[j, j] for j in range(len(terms.score))]
    if not family.is_ordered:  # the first class has no linear predictor
        gradients.append(np.sum(gradients, axis=0))
    is_candidate = np.abs(gradients).min(axis=0) < (
        _MIN_CURVATURE if clips_curvature else _GRADIENT_TOLERANCE
    )
    if eta_change is not None:
        if not family.is_ordered:
            diagonal.append(
                2 * np.sum(list(curvatures.values()), axis=0) - np.sum(diagonal, axis=0)
            )
        change_range = eta_change.max(axis=0, initial=0) - eta_change.min(axis=0, initial=0)
        is_candidate |= 3 * change_range * np.abs(np.divide(diagonal, gradients)).max(axis=0) > 1
    if clips_curvature and family.is_ordered:
        is_candidate |= curvatures[0, 0] < _MIN_CURVATURE
        if (0, 1) in curvatures:
            is_candidate |= curvatures[0, 0] * curvatures[1, 1] < curvatures[0, 1] ** 2
    rows = np.flatnonzero(is_candidate)
    return rows[np.isfinite([component[rows] for component in curvatures.values()]).all(axis=0)]
