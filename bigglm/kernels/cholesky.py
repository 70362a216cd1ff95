"""A Cholesky factorization without pivoting that skips linearly dependent columns."""

import numpy as np

from bigglm.core.arrays import Floats, Mask
from bigglm.kernels.compiler import compile_kernel


@compile_kernel
def factorize_unpivoted(matrix: Floats, min_pivots: Floats, pivots: Floats, dropped: Mask) -> None:
    """Overwrite the lower triangle with L, dropping each column whose pivot is below `min_pivots`.

    A dropped column's row holds its projection on the earlier columns, and its diagonal is 1.
    """
    for j in range(len(matrix)):
        row = matrix[j]
        for i in range(j + 1):
            earlier_row = matrix[i]
            remainder = row[i]
            for k in range(i):
                remainder -= row[k] * earlier_row[k]
            if i < j:
                row[i] = 0.0 if dropped[i] else remainder / earlier_row[i]
            else:
                pivots[j], dropped[j] = remainder, not remainder > min_pivots[j]
                row[j] = 1.0 if dropped[j] else np.sqrt(remainder)
