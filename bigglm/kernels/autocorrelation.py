"""Sums over all pairs of rows in a cluster, for an AR(1) working correlation."""

from bigglm.core.arrays import Floats
from bigglm.kernels.compiler import compile_kernel


@compile_kernel
def add_pair_sums(
    residuals: Floats,
    correlation: Floats,
    first_derivative: Floats,
    second_derivative: Floats,
    out: Floats,
) -> None:
    """Add the first and second derivatives of sum(r_i r_j R_ij), then of sum(R_ij ** 2), to `out`.

    `correlation` is each row's correlation with the previous row. It and its derivatives are zero
    at the first row of a cluster.
    """
    a = da = dda = b = db = ddb = 0.0
    for i in range(1, len(residuals)):
        c, dc, ddc = correlation[i], first_derivative[i], second_derivative[i]
        a += residuals[i - 1]
        a, da, dda = c * a, dc * a + c * da, ddc * a + 2 * dc * da + c * dda
        c, dc, ddc = c * c, 2 * c * dc, 2 * (dc * dc + c * ddc)
        b += 1
        b, db, ddb = c * b, dc * b + c * db, ddc * b + 2 * dc * db + c * ddb
        out[0] += residuals[i] * da
        out[1] += residuals[i] * dda
        out[2] += db
        out[3] += ddb
