"""A fitted model's linear predictor and mean, as SQL values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bigglm.core.arrays import Floats
from bigglm.design.design import Design, Term
from bigglm.design.factors import Factor
from bigglm.errors import UsageError
from bigglm.export.sql import math_functions
from bigglm.export.sql.bases import Basis, NumericBasis
from bigglm.export.sql.builder import Value, Writer, bind_values, sum_values
from bigglm.export.sql.expressions import Translator
from bigglm.export.sql.levels import build_factor_basis
from bigglm.export.sql.operations import to_number
from bigglm.families import links
from bigglm.fitting.result import FitResult
from bigglm.prediction.predictor import Predictor


class LinearPredictor:
    """Generates the linear predictor for any vector of centred coefficients."""

    def __init__(self, result: FitResult, predictor: Predictor, writer: Writer) -> None:
        self.writer, self.design = writer, result.design
        self.centres = result.matrix.coefficient_centres
        translator = Translator(writer, result.types, self.design.transform_states)
        self.bases = [
            _build_basis(self.design, i, translator) for i in range(len(self.design.variables))
        ]
        offsets = (to_number(translator.translate(node)) for node in predictor.offsets)
        # An ordinal model adds its offset to x·b, which is subtracted from the thresholds.
        self.offsets = [
            -offset if predictor.categorical_likelihood else offset for offset in offsets
        ]

    def __call__(self, coef: Floats, with_offsets: bool = True) -> Value:
        design, centres, summands = self.design, self.centres.copy(), []
        terms = [term for term in design.terms if coef[term.coefficient_slice].any()]
        for term in terms:
            axes = [self.bases[index] for index in term.variables]
            if len(axes) == 1 and isinstance(axes[0], NumericBasis) and centres[term.start]:
                # Centre a number far from zero, such as a timestamp, to avoid cancellation.
                axes = [NumericBasis(axes[0].x - float(centres[term.start]))]
                centres[term.start] = 0
            effects = _compute_level_effects(design, term, coef)
            order = np.argsort([axis.folding_priority for axis in axes], kind="stable")
            summands.append(
                _contract_effects(
                    effects.transpose(order), [axes[axis_index] for axis_index in order]
                )
            )
        # A variable with only zero coefficients must still give NULL where it is invalid.
        used_indices = {index for term in terms for index in term.variables}
        summands += (
            basis.weight_by_numbers(np.zeros(basis.width))
            for i, basis in enumerate(self.bases)
            if i not in used_indices
        )
        constant = float(coef[0] - centres @ coef) if design.formula.has_intercept else 0.0
        return sum_values(
            [self.writer.to_value(constant), *summands, *(self.offsets if with_offsets else ())]
        )


def _build_basis(design: Design, index: int, translator: Translator) -> Basis:
    node, variable = design.formula.variables[index], design.variables[index]
    if isinstance(variable, Factor):
        return build_factor_basis(variable, node, translator)
    translated = translator.translate(node)
    return translated if isinstance(translated, Basis) else NumericBasis(to_number(translated))


def _compute_level_effects(design: Design, term: Term, coef: Floats) -> Floats:
    """Return the term's effects by level, with one axis for each variable."""
    effects = coef[term.coefficient_slice].reshape(term.widths, order="F")
    for axis, (index, uses_all_levels) in enumerate(
        zip(term.variables, term.uses_all_levels, strict=True)
    ):
        if index in design.get_factor_indices(term):
            coding, moved_effects = (
                design.get_factor(index).build_coding_matrix(uses_all_levels),
                np.moveaxis(effects, axis, 0),
            )
            flat = coding @ moved_effects.reshape(
                len(moved_effects), math.prod(moved_effects.shape[1:])
            )
            effects = np.moveaxis(flat.reshape(len(flat), *moved_effects.shape[1:]), 0, axis)
    return effects


def _contract_effects(effects: Floats, axes: Sequence[Basis]) -> Value:
    if len(axes) == 1:
        return axes[0].weight_by_numbers(effects)
    return axes[0].weight_by_expressions(
        lambda column: _contract_effects(effects[column], axes[1:])
    )


def apply_inverse_link(link: links.Link, eta: Value) -> Value:
    # Dispatch on the exact type, because a subclass may override the inverse.
    inverse = _INVERSES.get(type(link))
    if inverse is None:
        raise UsageError(
            f"Cannot write the {link} link in SQL, because it is a user-defined Python class. "
            "Export the linear predictor with type='link', and apply the inverse link to that."
        )
    return apply_if_finite(lambda eta: inverse(eta, link), eta)


def apply_if_finite(function: Callable[[Value], Value], eta: Value) -> Value:
    return bind_values(
        lambda eta: function(replace(eta, may_be_nan=False)).where(abs(eta) < math.inf), eta
    )


def _invert_power_link(eta: Value, link: links.Power) -> Value:
    base, writer = eta if link.sign > 0 else -eta, eta.writer
    if link.exponent == 1:
        return base
    if link.exponent == -1:
        return math_functions.divide(writer.to_value(1.0), base)
    return math_functions.power(base, writer.to_value(1 / link.exponent)).nullify_nan()


def compute_bounded_exp(x: Value) -> Value:
    """Return exp(x) with x clipped to ±700, so that a sum of thousands cannot overflow."""
    writer = x.writer
    return replace(
        writer.call_function(
            "EXP", writer.call_function("LEAST", writer.call_function("GREATEST", x, -700), 700)
        ),
        may_be_extreme=False,
    )


_INVERSES: dict[type[links.Link], Callable[[Value, Any], Value]] = {
    links.Log: lambda eta, _: math_functions.exp(eta),
    links.Power: _invert_power_link,
    links.Logit: lambda eta, _: eta.writer.to_value(1.0) / (compute_bounded_exp(-eta) + 1),
    links.Probit: lambda eta, _: math_functions.normal_cdf(eta),
    links.CLogLog: lambda eta, _: -math_functions.expm1(-math_functions.exp(eta)),
    links.LogLog: lambda eta, _: math_functions.exp(-math_functions.exp(-eta)),
    links.Cauchit: lambda eta, _: eta.writer.call_function("ATAN2", 1.0, -eta) / math.pi,
}
