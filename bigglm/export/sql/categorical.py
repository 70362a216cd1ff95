"""The probability of one class of a multinomial or ordinal model, as a SQL value."""

from collections.abc import Callable

from bigglm.core.arrays import Floats
from bigglm.errors import UsageError
from bigglm.export.sql.builder import Value, bind_values, sum_values
from bigglm.export.sql.predictor import apply_if_finite, apply_inverse_link, compute_bounded_exp
from bigglm.families import links

# For each asymmetric link F, the link G with 1 - F(eta) = G(-eta).
_REFLECTED_LINKS: dict[type[links.Link], links.Link] = {
    links.CLogLog: links.LogLog(),
    links.LogLog: links.CLogLog(),
}


def build_multinomial_probability(
    link: links.Link, predictor: Callable[[Floats], Value], coefs: list[Floats], class_index: int
) -> Value:
    """Return 1 / (1 + sum of the other classes' odds), so that each predictor appears once."""
    if link != links.Logit():
        raise UsageError(
            "Cannot write a multinomial probit's probabilities in SQL: they are integrals with no "
            "closed form. Use predict, export the utilities with type='link', or fit a logit."
        )
    other_coefs = [0 * coefs[0], *coefs]
    class_coef = other_coefs.pop(class_index)
    odds = sum_values(
        apply_if_finite(compute_bounded_exp, predictor(other_coef - class_coef))
        for other_coef in other_coefs
    )
    return odds.writer.to_value(1.0) / (odds + 1)


def build_ordinal_probability(
    link: links.Link, first_eta: Value, thresholds: Floats, class_index: int
) -> Value:
    """Return P(Y = class_index). `first_eta` is the linear predictor of the first threshold."""
    reflected = _REFLECTED_LINKS.get(type(link), link)
    shifts = (thresholds - thresholds[0]).tolist()

    def build_probability(eta: Value) -> Value:
        if class_index == 0:
            return apply_inverse_link(link, eta)
        lower = eta + shifts[class_index - 1]
        if class_index == len(shifts):
            return apply_inverse_link(reflected, -lower)
        upper = eta + shifts[class_index]
        # Subtract in the smaller tail, to avoid cancellation.
        left_tail = apply_inverse_link(link, upper) - apply_inverse_link(link, lower)
        return eta.writer.build_case(
            lower < 0,
            left_tail,
            apply_inverse_link(reflected, -lower) - apply_inverse_link(reflected, -upper),
        )

    return bind_values(build_probability, first_eta)
