"""Negative binomial and Tweedie log-likelihood terms, with derivatives in the family parameters."""

import math

from bigglm.core.arrays import MAX_EXPONENT, Floats
from bigglm.kernels.compiler import compile_inline, compile_kernel, compile_strict_kernel
from bigglm.kernels.likelihood import clip_to_bound, exp, log

# Series terms whose logarithm is this far below the largest are negligible.
_LOG_TERM_CUTOFF = 37.0


@compile_inline
def _compute_log1p_ratio(t: float) -> float:
    """Return log(1 + t) / t. Dividing by the rounded t cancels the rounding error of 1 + t."""
    total = 1 + t
    return log(total) / (total - 1) if total > 1 else 1.0


@compile_strict_kernel
def compute_negative_binomial_terms(alpha: float, y: Floats, eta: Floats, out: Floats) -> None:
    """Fill four `RowTerms` under the log link, for the variance mu + alpha * mu ** 2."""
    deviance, score, observed, expected = out[0], out[1], out[2], out[3]
    for i in range(len(y)):
        expected[i] = exp(clip_to_bound(eta[i], MAX_EXPONENT))
    for i in range(len(y)):
        deviance[i] = y[i] * log(y[i] / expected[i] if y[i] > 0 else 1.0)
    theta = 1 / alpha if alpha > 0 else 0.0
    for i in range(len(y)):
        mu = expected[i]
        scaled_residual = (y[i] - mu) / (1 + alpha * (mu if mu < y[i] else y[i]))
        log_term = (
            (1 + alpha * y[i])
            * scaled_residual
            * _compute_log1p_ratio(alpha * abs(scaled_residual))
        )
        # Beyond the clipping bound the deviance is linear in eta.
        eta_excess = eta[i] - clip_to_bound(eta[i], MAX_EXPONENT)
        linear_term = theta * eta_excess if eta_excess > 0 else -y[i] * eta_excess
        deviance[i] = 2 * (deviance[i] - log_term + linear_term)
    for i in range(len(y)):
        ratio = 1 / (1 + alpha * expected[i])
        score[i] = (y[i] - expected[i]) * ratio
        expected[i] *= ratio
        observed[i] = expected[i] * ratio * (1 + alpha * y[i])


@compile_inline
def _compute_log_derivatives(x: float, alpha: float) -> tuple[float, float, float]:
    """Return log(1 + alpha x) / alpha and its two derivatives in alpha, accurately near zero."""
    t = alpha * x
    log_ratio, inverse = _compute_log1p_ratio(t), 1 / (1 + t)
    first = (inverse - log_ratio) / t
    second = (-2 * first - inverse * inverse) / t
    if t < 4e-3:
        first = -1 / 2 + t * (2 / 3 - t * (3 / 4 - t * (4 / 5 - t * (5 / 6 - t * 6 / 7))))
        second = 2 / 3 - t * (3 / 2 - t * (12 / 5 - t * 10 / 3))
    return x * log_ratio, x * x * first, x * x * x * second


@compile_strict_kernel
def compute_negative_binomial_mean_part(alpha: float, y: Floats, mu: Floats, out: Floats) -> None:
    """Fill y log(mu) - (y + 1 / alpha) log(1 + alpha mu), and its two derivatives in alpha."""
    value, first_derivative, second_derivative = out[0], out[1], out[2]
    for i in range(len(y)):
        scaled_log, first, second = _compute_log_derivatives(mu[i], alpha)
        ratio = mu[i] / (1 + alpha * mu[i])
        value[i] = y[i] * log(mu[i] if y[i] > 0 else 1.0) - (1 + alpha * y[i]) * scaled_log
        first_derivative[i], second_derivative[i] = (
            -y[i] * ratio - first,
            y[i] * ratio * ratio - second,
        )


@compile_kernel
def _compute_polygammas(x: float) -> tuple[float, float, float]:
    """Return the log-gamma, digamma and trigamma functions of `x`."""
    first, second, z = 0.0, 0.0, x
    while z < 15:
        first, second, z = first - 1 / z, second + 1 / (z * z), z + 1
    r = 1 / (z * z)
    first += (
        math.log(z)
        - 0.5 / z
        - r * (1 / 12 - r * (1 / 120 - r * (1 / 252 - r * (1 / 240 - r / 132))))
    )
    second += (
        1 + 0.5 / z + r * (1 / 6 - r * (1 / 30 - r * (1 / 42 - r * (1 / 30 - r * 5 / 66))))
    ) / z
    return math.lgamma(x), first, second


@compile_kernel
def compute_negative_binomial_count_part(alpha: float, y: Floats, out: Floats) -> None:
    """Fill the log-likelihood terms without mu, and their two derivatives in alpha."""
    theta = 1 / alpha
    at_theta = _compute_polygammas(min(theta, 1e3))
    for i in range(len(y)):
        count = y[i]
        if theta < 30:
            at_sum = _compute_polygammas(theta + count)
            digamma_change, trigamma_change = at_sum[1] - at_theta[1], at_sum[2] - at_theta[2]
            value = at_sum[0] - at_theta[0] + count * math.log(alpha)
            first_derivative = theta * (count - theta * digamma_change)
            second_derivative = (
                theta * theta * (theta * (2 * digamma_change + theta * trigamma_change) - count)
            )
        else:  # Stirling's series, where those differences would cancel
            scaled_log, first_derivative, second_derivative = _compute_log_derivatives(count, alpha)
            ratio = 1 / (1 + alpha * count)
            value = scaled_log * (1 + alpha * (count - 0.5)) - count
            first_derivative += (count - 0.5) * count * ratio
            second_derivative -= (count - 0.5) * (count * ratio) ** 2
            for sign, u, jacobian in ((1.0, alpha * ratio, ratio), (-1.0, alpha, 1.0)):
                tail = 1 / 12 - u * u * (1 / 120 - u * u * (1 / 252 - u * u / 240))
                value += sign * u * (1 / 12 - u * u * (1 / 360 - u * u / 1260))
                first_derivative += sign * tail * jacobian**2
                second_derivative -= sign * (
                    u / 60 * jacobian**4 + (sign > 0) * 2 * count * tail * jacobian**3
                )
        out[0, i], out[1, i], out[2, i] = (
            value - math.lgamma(count + 1),
            first_derivative,
            second_derivative,
        )


@compile_kernel
def fill_tweedie_table(shape: float, table: Floats) -> None:
    for j in range(1, len(table)):
        value, first, second = _compute_polygammas(j * shape)
        table[j, 0], table[j, 1], table[j, 2] = (
            value + math.lgamma(j + 1.0),
            j * first,
            j * j * second,
        )


@compile_kernel
def sum_tweedie_series(log_z: Floats, shape: float, table: Floats, out: Floats) -> None:
    """Compute log(sum over j of z ** j / (j! gamma(j shape))), and its derivatives.

    The rows of `out` are the value, the first derivatives in log(z) and in `shape`, and the three
    second derivatives. See Dunn and Smyth (2005).
    """
    for i in range(len(log_z)):
        peak = math.exp(min((log_z[i] - shape * math.log(shape)) / (1 + shape), 34.0))
        centre = max(int(peak + 0.5), 1)
        # The terms are smooth and unimodal in j, so sampling every `stride`-th is sufficient.
        stride = max(int(math.sqrt(peak / (1 + shape)) / 2), 1)
        max_term = modal_derivative = total = a = b = aa = ab = bb = 0.0
        for step in (stride, -stride):
            j = centre if step > 0 else centre + step
            while j >= 1:
                if j < len(table):
                    log_denominator, first_derivative, second_derivative = (
                        float(table[j, 0]),
                        float(table[j, 1]),
                        float(table[j, 2]),
                    )
                else:
                    log_denominator, first_derivative, second_derivative = _compute_polygammas(
                        j * shape
                    )
                    log_denominator, first_derivative, second_derivative = (
                        log_denominator + math.lgamma(j + 1.0),
                        j * first_derivative,
                        second_derivative * j * j,
                    )
                term = j * log_z[i] - log_denominator
                if j == centre:
                    max_term, modal_derivative = term, first_derivative
                if not term > max_term - _LOG_TERM_CUTOFF or abs(j - centre) > 200 * stride:
                    break
                term_weight, u, v = (
                    exp(min(term - max_term, 700.0)),
                    float(j - centre),
                    modal_derivative - first_derivative,
                )
                total, a, b = total + term_weight, a + term_weight * u, b + term_weight * v
                aa, ab, bb = (
                    aa + term_weight * u * u,
                    ab + term_weight * u * v,
                    bb + term_weight * (v * v - second_derivative),
                )
                j += step
        a, b = a / total, b / total
        out[0, i], out[1, i], out[2, i] = (
            max_term + math.log(total * stride),
            centre + a,
            b - modal_derivative,
        )
        out[3, i], out[4, i], out[5, i] = aa / total - a * a, ab / total - a * b, bb / total - b * b
