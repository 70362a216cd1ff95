"""Per-row likelihood terms of the common families, in loops that release the GIL.

numba calls libm's exp and log one value at a time, so this module defines versions that the
compiler can vectorize. Both are accurate to 2 ULP.
"""

import math

import numpy as np

from bigglm.core.arrays import MAX_EXPONENT, Floats
from bigglm.kernels.compiler import compile_inline, compile_kernel, compile_strict_kernel

# log(2) in two parts; the first is short enough to be multiplied by an exponent exactly.
_LOG_2_HIGH, _LOG_2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10
# Adding this rounds a number to an integer, and leaves the integer in the low bits.
_ROUNDING_CONSTANT = 1.5 * 2**52
_ROOT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_EXP_SERIES = tuple(1 / math.factorial(k) for k in range(13, -1, -1))
_ATANH_SERIES = tuple(2 / k for k in range(21, 1, -2))


@compile_inline
def exp(x: float) -> float:
    """Return e ** x, for |x| <= 700."""
    rounded = x * (1 / math.log(2)) + _ROUNDING_CONSTANT
    power = rounded - _ROUNDING_CONSTANT
    remainder = (x - power * _LOG_2_HIGH) - power * _LOG_2_LOW
    series = 0.0
    for coefficient in _EXP_SERIES:
        series = series * remainder + coefficient
    return series * np.int64((np.float64(rounded).view(np.int64) + 1023) << 52).view(np.float64)


@compile_inline
def _compute_log_ratio(s: float) -> float:
    """Return log((1 + s) / (1 - s)), for |s| <= 0.172."""
    series = 0.0
    for coefficient in _ATANH_SERIES:
        series = series * (s * s) + coefficient
    return 2 * s + s * (s * s) * series


@compile_inline
def log(x: float) -> float:
    """Return the natural logarithm of a positive `x`."""
    bits = np.float64(x).view(np.int64)
    power = (bits - _ROOT_HALF_BITS) >> 52
    mantissa = np.int64(bits - (power << 52)).view(np.float64)
    scale = float(np.int32(power))
    return scale * _LOG_2_HIGH + (
        _compute_log_ratio((mantissa - 1) / (mantissa + 1)) + scale * _LOG_2_LOW
    )


@compile_inline
def clip_to_bound(x: float, bound: float) -> float:
    return bound if x > bound else -bound if x < -bound else x


@compile_strict_kernel
def compute_log_link_terms(power: float, y: Floats, eta: Floats, out: Floats) -> None:
    """Fill the rows of `out` with a power variance family's `RowTerms` under the log link.

    Each is mu ** (2 - power) times a function of y / mu.
    """
    deviance, score, observed, expected, pearson = out[0], out[1], out[2], out[3], out[4]
    for i in range(len(y)):
        expected[i] = exp(clip_to_bound(eta[i], MAX_EXPONENT))
        score[i] = y[i] / expected[i]
    # Until the last loop, `score` holds y / mu.
    for i in range(len(y)):
        deviance[i] = log(score[i] if y[i] > 0 else 1.0)
    if power == 1:
        for i in range(len(y)):
            eta_excess = eta[i] - clip_to_bound(eta[i], MAX_EXPONENT)
            deviance[i] = 2 * (y[i] * (deviance[i] - eta_excess) - (y[i] - expected[i]))
    elif power == 2:
        for i in range(len(y)):
            eta_excess = eta[i] - clip_to_bound(eta[i], MAX_EXPONENT)
            deviance[i], expected[i] = 2 * (score[i] - 1 - (deviance[i] - eta_excess)), 1.0
    else:
        lower_factor, upper_factor = 2 / (1 - power), 2 / (2 - power)
        for i in range(len(y)):
            # A zero response does not divide by mu, so its eta needs no clipping.
            clipped_eta = clip_to_bound(eta[i], MAX_EXPONENT) if y[i] > 0 else eta[i]
            expected[i] = exp(clip_to_bound((2 - power) * clipped_eta, 2 * MAX_EXPONENT))
        for i in range(len(y)):
            ratio_power = exp(clip_to_bound((2 - power) * deviance[i], 700.0)) * (y[i] > 0)
            deviance[i] = expected[i] * (
                (ratio_power - score[i]) * lower_factor + (1 - ratio_power) * upper_factor
            )
    for i in range(len(y)):
        excess = score[i] - 1
        observed[i] = expected[i] * ((2 - power) + (power - 1) * score[i])
        score[i] = expected[i] * excess
        pearson[i] = score[i] * excess


@compile_strict_kernel
def compute_logit_tails(eta: Floats, out: Floats) -> None:
    """Fill the rows of `out` with the logit link's `Tails`."""
    log_p, log_q, d_log_p, negative_d_log_q, density_log_derivative = (
        out[0],
        out[1],
        out[2],
        out[3],
        out[4],
    )
    for i in range(len(eta)):
        density_log_derivative[i] = exp(clip_to_bound(-abs(eta[i]), 700.0))
    for i in range(len(eta)):
        # log(1 + odds), corrected for the rounding error of the sum.
        odds, total = density_log_derivative[i], 1 + density_log_derivative[i]
        log_normalizer = log(total) + (odds - (total - 1)) / total
        log_p[i] = (eta[i] if eta[i] < 0 else 0.0) - log_normalizer
        log_q[i] = (0.0 if eta[i] < 0 else -eta[i]) - log_normalizer
    for i in range(len(eta)):
        large = 1 / (1 + density_log_derivative[i])
        small = density_log_derivative[i] * large
        d_log_p[i], negative_d_log_q[i] = (large, small) if eta[i] < 0 else (small, large)
        density_log_derivative[i] = d_log_p[i] - negative_d_log_q[i]


@compile_kernel
def compute_binomial_terms(
    y: Floats,
    log_p: Floats,
    log_q: Floats,
    d_log_p: Floats,
    negative_d_log_q: Floats,
    density_log_derivative: Floats,
    out: Floats,
) -> int:
    """Fill four `RowTerms`. Return the count of fractional y, whose deviance omits its constant."""
    deviance, score, observed, expected = out[0], out[1], out[2], out[3]
    fractional_count = 0
    for i in range(len(y)):
        fractional_count += y[i] * (1 - y[i]) > 0
        deviance[i] = -2 * (y[i] * log_p[i] + (1 - y[i]) * log_q[i])
    for i in range(len(y)):
        score[i] = y[i] * d_log_p[i] - (1 - y[i]) * negative_d_log_q[i]
        expected[i] = d_log_p[i] * negative_d_log_q[i]
    for i in range(len(y)):
        success_term, failure_term = y[i] * d_log_p[i], (1 - y[i]) * negative_d_log_q[i]
        observed[i] = success_term * (d_log_p[i] - density_log_derivative[i]) + failure_term * (
            negative_d_log_q[i] + density_log_derivative[i]
        )
    return fractional_count


@compile_strict_kernel
def compute_softmax_terms(
    y: Floats, eta: Floats, deviance: Floats, probability: Floats, complement: Floats, score: Floats
) -> None:
    """Fill the deviance, and each non-reference class's probability, complement and score."""
    max_eta, total, non_max_total = np.zeros(len(y)), np.empty(len(y)), np.empty(len(y))
    for k in range(len(eta)):
        for i in range(len(y)):
            max_eta[i] = eta[k, i] if eta[k, i] > max_eta[i] else max_eta[i]
    # The sum without the most probable class gives that class's complement without cancellation.
    for i in range(len(y)):
        total[i], deviance[i] = exp(clip_to_bound(-max_eta[i], 700.0)), max_eta[i]
        non_max_total[i] = total[i] if max_eta[i] > 0 else 0.0
    for k in range(len(eta)):
        for i in range(len(y)):
            probability[k, i] = exp(clip_to_bound(eta[k, i] - max_eta[i], 700.0))
            total[i] += probability[k, i]
            non_max_total[i] += probability[k, i] if eta[k, i] < max_eta[i] else 0.0
            deviance[i] -= eta[k, i] if y[i] == k + 1 else 0.0
    for k in range(len(eta)):
        for i in range(len(y)):
            is_dominant = probability[k, i] > 0.99 * total[i]
            complement[k, i] = (
                non_max_total[i] if is_dominant else total[i] - probability[k, i]
            ) / total[i]
            probability[k, i] /= total[i]
            score[k, i] = complement[k, i] if y[i] == k + 1 else -probability[k, i]
    for i in range(len(y)):
        deviance[i] = 2 * (deviance[i] + log(total[i]))
