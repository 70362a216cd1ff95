"""Projected Newton step for a few bounded parameters, such as theta or variances."""

import numpy as np

from bigglm.core.arrays import Floats

Box = tuple[Floats, Floats]


def compute_bounded_step(
    point: Floats, gradient: Floats, hessian: Floats, bounds: Box, max_step: float
) -> tuple[Floats, float]:
    """Return the next point and the distance to the minimum, in standard errors.

    `gradient` and `hessian` are derivatives of a deviance. The step along each eigenvector of
    `hessian` is at most `max_step`.
    """
    lower, upper = bounds
    is_free = ~(((point <= lower) & (gradient > 0)) | ((point >= upper) & (gradient < 0)))
    eigenvalues, eigenvectors = np.linalg.eigh(hessian[np.ix_(is_free, is_free)])
    rotated_gradient = gradient[is_free] @ eigenvectors
    # Absolute eigenvalues give a descent direction where the curvature is zero or negative.
    rotated_step = rotated_gradient / np.maximum(
        np.abs(eigenvalues), np.abs(rotated_gradient) / max_step + 1e-300
    )
    step = np.zeros(len(point))
    step[is_free] = -eigenvectors @ rotated_step
    return (point + step).clip(lower, upper), float(np.sqrt(rotated_gradient @ rotated_step / 2))
