"""Expand options keyed by term or coefficient, such as `bounds`, to a value per coefficient."""

from collections.abc import Iterator, Mapping

import numpy as np

from bigglm.core.arrays import Floats, Ints
from bigglm.errors import UsageError, format_suggestion
from bigglm.fitting.context import FitContext
from bigglm.optimize.penalties import BoxConstraint


def build_box_constraint(context: FitContext) -> BoxConstraint:
    """Convert `bounds` to one lower and one upper bound per coefficient, infinite by default."""
    lower, upper = np.full((2, context.predictors_design.size), [[-np.inf], [np.inf]])
    for indices, (minimum, maximum) in _resolve_names(context, context.spec.arguments.bounds):
        lower[indices] = -np.inf if minimum is None else minimum
        upper[indices] = np.inf if maximum is None else maximum
    return BoxConstraint(lower, upper)


def build_penalty_factors(context: FitContext, factors_by_name: Mapping[str, float]) -> Floats:
    """Return glmnet's penalty factors: zero for intercepts, and with a mean of one otherwise."""
    is_slope = context.predictors_design.term_indices >= 0
    factors = 1.0 * is_slope
    for indices, factor in _resolve_names(context, factors_by_name):
        factors[indices] = factor
    return factors * (is_slope.sum() / factors.sum() if factors.any() else 0)


def _resolve_names[T](context: FitContext, values: Mapping[str, T]) -> Iterator[tuple[Ints, T]]:
    """Yield (coefficient indices, value), terms first, so that a coefficient's own value wins."""
    term_indices = context.predictors_design.term_indices
    terms = {term.label: index for index, term in enumerate(context.design.terms)}
    names = {name: index for index, name in enumerate(context.coefficient_names)} if values else {}
    for name in sorted(values, key=lambda name: name not in terms):
        if name in terms:
            indices = np.flatnonzero(term_indices == terms[name])
        elif name in names:
            indices = np.array([names[name]])
        else:
            suggestion = format_suggestion(name, [*terms, *names])
            raise UsageError(f"There is no term or coefficient {name!r}. {suggestion}")
        if (term_indices[indices] < 0).any():
            raise UsageError(
                f"{name} is an intercept or threshold, so it takes no bound or penalty."
            )
        yield indices, values[name]
