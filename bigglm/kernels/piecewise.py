"""Evaluation of piecewise polynomials, for splines."""

import numpy as np

from bigglm.core.arrays import Floats, Ints
from bigglm.kernels.compiler import compile_kernel


@compile_kernel
def evaluate_pieces(x: Floats, origins: Floats, pieces: Floats, out: Floats) -> None:
    """out[column, row] = the sum of pieces[i, column, power] * (x[row] - origins[i]) ** power."""
    degree = pieces.shape[2] - 1
    for row in range(len(x)):
        piece = 0
        for i in range(1, len(origins)):  # counting has no branch to mispredict
            piece += x[row] >= origins[i]
        distance = x[row] - origins[piece]
        for column in range(pieces.shape[1]):
            value = pieces[piece, column, degree]
            for power in range(degree - 1, -1, -1):
                value = value * distance + pieces[piece, column, power]
            out[column, row] = value


@compile_kernel
def locate_uniform_pieces(
    positions: Floats, piece_count: int, cyclic: bool, pieces: Ints, powers: Floats
) -> None:
    """Locate `positions` among unit-width pieces. Unless `cyclic`, the outer two are unbounded."""
    for i in range(len(positions)):
        position = positions[i] if abs(positions[i]) < 1e300 else 0.0
        if cyclic:
            position -= piece_count * np.floor(position / piece_count)
        start = min(max(np.floor(position), 0.0), piece_count - (1.0 if cyclic else 2.0))
        t = position - start
        pieces[i] = int(start) + (not cyclic and position >= 0)
        is_inside = 0 <= t <= 1
        powers[0, i], powers[1, i] = t, t * t if is_inside else 0.0
        powers[2, i] = t * t * t if is_inside else 0.0
