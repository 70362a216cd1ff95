"""Coordinate descent on an information matrix with one diagonal block."""

from bigglm.core.arrays import Floats
from bigglm.kernels.compiler import compile_strict_kernel


@compile_strict_kernel
def run_coordinate_descent(
    diagonal: Floats,
    border: Floats,
    core: Floats,
    limits: Floats,
    score: Floats,
    coef: Floats,
    sweep_count: int,
) -> None:
    """Update `coef` and `score` in place.

    The rows of `limits` are the L1 weight, the lower bound, the upper bound, and whether it is
    fixed.
    """
    dense_start = len(diagonal)
    for _ in range(sweep_count):
        for j in range(len(coef)):
            curvature = diagonal[j] if j < dense_start else core[j - dense_start, j - dense_start]
            if limits[3, j] or (curvature <= 0 and limits[0, j] == 0):
                continue
            gradient = score[j] + curvature * coef[j]
            excess, target = abs(gradient) - limits[0, j], 0.0
            # For a duplicate of an active column, the gradient equals the penalty up to rounding.
            if excess > 1e-11 * limits[0, j] and curvature > 0:
                target = (excess if gradient > 0 else -excess) / curvature
            target = min(max(target, limits[1, j]), limits[2, j])
            change, coef[j] = target - coef[j], target
            if change == 0:
                continue
            row = border[j] if j < dense_start else core[j - dense_start]
            for k in range(len(row)):
                score[dense_start + k] -= change * row[k]
            if j < dense_start:
                score[j] -= change * curvature
            else:
                for k in range(dense_start):
                    score[k] -= change * border[k, j - dense_start]
