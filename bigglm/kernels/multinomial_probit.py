"""The multinomial probit likelihood, by Gauss-Hermite quadrature centred on each row's mode."""

import math

import numpy as np

from bigglm.core.arrays import Floats
from bigglm.kernels.compiler import compile_inline, compile_kernel
from bigglm.kernels.likelihood import exp

_DENSITY_AT_ZERO = 1 / math.sqrt(2 * math.pi)
# Beyond this the normal distribution function underflows.
_MAX_Z = 36.0


@compile_inline
def _compute_normal_terms(z: float) -> tuple[float, float]:
    """Return the normal CDF and the inverse Mills ratio."""
    z = min(max(z, -_MAX_Z), _MAX_Z)
    probability = 0.5 * math.erfc(-z * math.sqrt(0.5))
    return probability, _DENSITY_AT_ZERO * exp(-0.5 * z * z) / probability


@compile_kernel
def compute_probit_choice(
    margins: Floats,
    nodes: Floats,
    weights: Floats,
    log_p: Floats,
    gradient: Floats,
    negative_hessian: Floats,
) -> None:
    """Compute the probability that one utility is the maximum, from its `margins` over the others.

    Fills its logarithm, and the gradient and negated Hessian of that in the margins.
    """
    margin_count = len(margins)
    modal_cdf, ratios, sums = (
        np.empty(margin_count),
        np.empty(margin_count),
        np.empty((margin_count + 1, margin_count)),
    )
    for i in range(margins.shape[1]):
        mode, curvature = 0.0, 1.0
        for _ in range(3):
            score, curvature = -mode, 1.0
            for k in range(margin_count):
                z = max(mode + margins[k, i], -_MAX_Z)
                ratio = _compute_normal_terms(z)[1]
                score, curvature = score + ratio, curvature + ratio * (ratio + z)
            mode += score / curvature
        width, log_modal_value, total = curvature**-0.5, -0.5 * mode * mode, 0.0
        for k in range(margin_count):
            modal_cdf[k] = _compute_normal_terms(mode + margins[k, i])[0]
            log_modal_value += math.log(modal_cdf[k])
        sums[:] = 0
        for q in range(len(nodes)):
            t = mode + width * nodes[q]
            node_weight = weights[q] * exp(0.5 * (nodes[q] * nodes[q] + mode * mode - t * t))
            for k in range(margin_count):
                probability, ratios[k] = _compute_normal_terms(t + margins[k, i])
                node_weight *= probability / modal_cdf[k]
            total += node_weight
            for k in range(margin_count):
                weighted_ratio = node_weight * ratios[k]
                sums[margin_count, k] += weighted_ratio
                sums[k, k] -= weighted_ratio * (t + margins[k, i])
                for m in range(k):
                    sums[k, m] += weighted_ratio * ratios[m]
        log_p[i] = log_modal_value + math.log(total * width * _DENSITY_AT_ZERO)
        for k in range(margin_count):
            gradient[k, i] = sums[margin_count, k] / total
            for m in range(k + 1):
                negative_hessian[k, m, i] = negative_hessian[m, k, i] = (
                    gradient[k, i] * gradient[m, i] - sums[k, m] / total
                )
