"""Every function of the formula language, with its options, evaluation, derivative and SQL.

Names of functions, options and fitted state are string literals, because formulas and model files
hold them. Implementations receive their values by position, so Python parameter names are private.
Other spellings of these functions are in `idioms`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
lazy from scipy import special

from bigglm.core.columns import Column
from bigglm.formula import (
    aggregates,
    calendar,
    casts,
    derivatives,
    functions,
    interactions,
    levels,
    operators,
    smooths,
    transforms,
)
from bigglm.formula.derivatives import DerivativeRule, build_chain_rule, multiply_derivatives
from bigglm.formula.nodes import RANDOM_INTERCEPT, Call, Node
from bigglm.formula.options import Option
from bigglm.formula.sketches import TransformFitGenerator

# Functions that `idioms` inserts. The colon makes the names unavailable in formulas.
EQUAL_BREAKS, LEVELS, RELABEL = "breaks:", "levels:", "relabel:"

# Takes a module of `export.sql` (by default `operations`), which is in a higher layer and needs
# sqlglot. Returns the function (*inputs, *parameters) that generates the SQL. The layer order
# forbids importing the module's type, so tests/formula/test_registry.py checks these lambdas.
type SqlRule = Callable[[Any], Callable[..., Any]]


@dataclass(frozen=True)
class Function:
    """One function. Its parameters are its fitted `state` if it has `fit`, else its `options`."""

    # (*input columns, *parameters) -> Column. A fitted transform takes and returns arrays.
    evaluate: Callable[..., Any]
    # None if SQL cannot express the function. One without inputs is written as its value.
    sql: SqlRule | None
    # None if the result is piecewise constant in the inputs.
    derivative: DerivativeRule | None = None
    # The number of leading arguments that come from the data; None for any number.
    input_count: int | None = 1
    options: tuple[Option, ...] = ()
    # (*options) -> a generator that requests summaries of the input and returns the state.
    fit: Callable[..., TransformFitGenerator] | None = None
    state: tuple[Option, ...] = ()
    is_aggregate: bool = False
    # Whether the result is a numeric step function, so that an effect is per unit of the result.
    is_step: bool = False
    # The number of leading inputs that only select among the others.
    condition_count: int = 0
    # Whether it only selects an input or changes its sign, so that a float32 input's 0.2 still
    # compares equal to 0.2.
    preserves_precision: bool = False


def _define_numeric(
    ufunc: Callable[..., Any],
    partials: Callable[..., Sequence[Any]] | None,
    sql: SqlRule,
    input_count: int | None = 1,
) -> Function:
    """Define a numeric function. `sql` takes `math_functions`; without `partials` it is a step."""
    return Function(
        operators.lift_arithmetic(ufunc),
        lambda operations: operations.lift_numeric(sql(operations.math_functions)),
        build_chain_rule(partials) if partials else None,
        input_count,
        is_step=partials is None,
    )


def _define_unary(
    compute: Callable[..., Any],
    derivative: Callable[..., Any] | None,
    sql: SqlRule,
    *options: Option,
) -> Function:
    """Define a function (x, *options) of one number. Without `derivative` it is a step function."""

    def evaluate(x: Column, *parameters: Any) -> Column:
        return operators.build_derived_column(compute(operators.to_floats(x), *parameters), x)

    return Function(
        evaluate,
        lambda operations: operations.lift_unary(sql(operations.math_functions)),
        build_chain_rule(lambda *arguments: [derivative(*arguments)]) if derivative else None,
        options=options,
        is_step=derivative is None,
    )


def _define_extremum(ufunc: np.ufunc, sql: SqlRule) -> Function:
    function = _define_numeric(ufunc, derivatives.build_extremum_partials(ufunc), sql, None)
    return replace(function, preserves_precision=True)


def _define_comparison(sign: str, name: str) -> Function:
    return Function(
        operators.build_comparison(name),
        lambda sql: functools.partial(sql.compare_values, sign),
        input_count=2,
    )


def _define_calendar(arrow_name: str, sql_name: str) -> Function:
    return Function(
        functools.partial(calendar.extract_calendar_field, arrow_name),
        lambda sql: functools.partial(sql.extract_calendar, sql_name),
        is_step=True,
    )


def _define_aggregate(
    fit: Callable[..., TransformFitGenerator], *options: Option, keeps_type: bool = False
) -> Function:
    return Function(
        aggregates.evaluate_location if keeps_type else aggregates.evaluate_statistic,
        lambda sql: functools.partial(sql.write_aggregate, keeps_type),
        options=options,
        fit=fit,
        state=(Option("values"),),
        is_aggregate=True,
    )


def _define_transform(
    evaluate: Callable[..., Any], derivative: Callable[..., Any], sql: SqlRule, *state: Option
) -> Function:
    """Define a fitted function (x, *state) of one number. `sql` takes `export.sql.bases`."""
    return Function(
        evaluate,
        lambda operations: (
            lambda x, *values: sql(operations.bases)(operations.to_number(x), *values)
        ),
        build_chain_rule(lambda *arguments: [derivative(*arguments)]),
        state=state,
    )


def _define_flag(name: str, default: bool, *aliases: str) -> Option:
    return Option(name, default, is_boolean=True, aliases=aliases)


def _compute_normal_density(x: Any) -> Any:
    return np.exp(-0.5 * x**2) / math.sqrt(2 * math.pi)


_AFFINE = _define_transform(
    transforms.standardize_values,
    lambda x, shift, scale: 1 / scale,
    lambda bases: lambda x, shift, scale: (x - shift) / scale,
    Option("shift"),
    Option("spread"),
)
_POLYNOMIAL = _define_transform(
    transforms.evaluate_polynomials,
    derivatives.differentiate_polynomials,
    lambda bases: bases.build_polynomial_basis,
    *(Option("degree"), Option("centres", ()), Option("scales", ())),
)
_SPLINE = _define_transform(
    transforms.evaluate_splines,
    derivatives.differentiate_splines,
    lambda bases: bases.build_spline_basis,
    *(Option("knots"), Option("degree"), Option("intercept"), Option("natural")),
    Option("reflections", (1, 1)),
)
_SMOOTH = _define_transform(
    smooths.defer_basis_expansion,
    derivatives.differentiate_smooth,
    lambda bases: bases.build_smooth_basis,
    *(Option("knots"), Option("k"), Option("cyclic"), Option("means")),
)
_NA_RM = _define_flag("na_rm", True)
_KNOTS = Option("knots", accepts_aggregates=True)
_BOUNDARY_KNOTS = Option("boundary_knots", accepts_aggregates=True)
_INTERCEPT = _define_flag("intercept", False, "include_intercept")

FUNCTIONS: dict[str, Function] = {
    # Operators
    "+": replace(
        _define_numeric(np.add, None, lambda sql: sql.add, None),
        derivative=derivatives.differentiate_sum,
        is_step=False,
    ),
    "negate": Function(
        operators.negate_column,
        lambda sql: sql.negate_value,
        build_chain_rule(lambda x: [-1.0]),
        preserves_precision=True,
    ),
    "*": _define_numeric(np.multiply, lambda x, y: [y, x], lambda sql: sql.multiply, 2),
    "/": _define_numeric(np.divide, lambda x, y: [1 / y, -x / y**2], lambda sql: sql.divide, 2),
    "^": _define_numeric(
        operators.raise_to_power,
        lambda x, y: [multiply_derivatives(x ** (y - 1), y), multiply_derivatives(np.log(x), x**y)],
        lambda sql: sql.power,
        2,
    ),
    "%%": _define_numeric(np.mod, lambda x, y: [1.0, -(x // y)], lambda sql: sql.modulo, 2),
    "%/%": _define_numeric(np.floor_divide, None, lambda sql: sql.floor_divide, 2),
    "==": _define_comparison("==", "equal"),
    "!=": _define_comparison("!=", "not_equal"),
    "<": _define_comparison("<", "less"),
    ">": _define_comparison(">", "greater"),
    "<=": _define_comparison("<=", "less_equal"),
    ">=": _define_comparison(">=", "greater_equal"),
    "&": Function(operators.logical_and, lambda sql: sql.logical_and, input_count=2),
    "|": Function(operators.logical_or, lambda sql: sql.logical_or, input_count=2),
    "!": Function(operators.logical_not, lambda sql: sql.logical_not),
    "%in%": Function(
        operators.is_in,
        lambda sql: sql.is_in,
        options=(Option("among", is_required=True, accepts_aggregates=True),),
    ),
    "I": Function(lambda x: x, lambda sql: lambda x: x, derivatives.differentiate_identity),
    # Elementary functions
    "log": _define_unary(
        functions.compute_logarithm,
        lambda x, base: 1 / (x * math.log(base or math.e)),
        lambda sql: sql.log,
        Option("base"),
    ),
    "log1p": _define_unary(np.log1p, lambda x: 1 / (1 + x), lambda sql: sql.log1p),
    "log2": _define_unary(
        np.log2, lambda x: 1 / (x * math.log(2)), lambda sql: lambda x: sql.log(x, 2)
    ),
    "log10": _define_unary(
        np.log10, lambda x: 1 / (x * math.log(10)), lambda sql: lambda x: sql.log(x, 10)
    ),
    "exp": _define_unary(np.exp, np.exp, lambda sql: sql.exp),
    "expm1": _define_unary(np.expm1, np.exp, lambda sql: sql.expm1),
    "sqrt": _define_unary(np.sqrt, lambda x: 0.5 / np.sqrt(x), lambda sql: sql.sqrt),
    "abs": replace(_define_unary(np.abs, np.sign, lambda sql: abs), preserves_precision=True),
    "sin": _define_unary(np.sin, np.cos, lambda sql: lambda x: sql.call_periodic("SIN", x)),
    "cos": _define_unary(
        np.cos, lambda x: -np.sin(x), lambda sql: lambda x: sql.call_periodic("COS", x)
    ),
    "tan": _define_unary(
        np.tan, lambda x: np.cos(x) ** -2, lambda sql: lambda x: sql.call_periodic("TAN", x)
    ),
    "asin": _define_unary(np.arcsin, lambda x: (1 - x**2) ** -0.5, lambda sql: sql.asin),
    "acos": _define_unary(np.arccos, lambda x: -((1 - x**2) ** -0.5), lambda sql: sql.acos),
    "atan": _define_unary(np.arctan, lambda x: 1 / (1 + x**2), lambda sql: sql.atan),
    "sinh": _define_unary(np.sinh, np.cosh, lambda sql: sql.sinh),
    "cosh": _define_unary(np.cosh, np.sinh, lambda sql: sql.cosh),
    "tanh": _define_unary(np.tanh, lambda x: np.cosh(x) ** -2, lambda sql: sql.tanh),
    "asinh": _define_unary(np.arcsinh, lambda x: 1 / np.hypot(1, x), lambda sql: sql.asinh),
    "acosh": _define_unary(np.arccosh, lambda x: (x**2 - 1) ** -0.5, lambda sql: sql.acosh),
    "atanh": _define_unary(np.arctanh, lambda x: 1 / (1 - x**2), lambda sql: sql.atanh),
    "plogis": _define_unary(
        lambda x: special.expit(x),
        lambda x: 0.25 * np.cosh(x / 2) ** -2,
        lambda sql: sql.logistic_cdf,
    ),
    "qlogis": _define_unary(
        lambda p: special.logit(p), lambda p: 1 / (p * (1 - p)), lambda sql: sql.logistic_quantile
    ),
    "pnorm": _define_unary(
        lambda x: special.ndtr(x),
        _compute_normal_density,
        lambda sql: lambda x: sql.guard_missing(sql.normal_cdf, x),
    ),
    "qnorm": _define_unary(
        lambda p: special.ndtri(p),
        lambda p: 1 / _compute_normal_density(special.ndtri(p)),
        lambda sql: sql.normal_quantile,
    ),
    "pmin": _define_extremum(np.minimum, lambda sql: sql.minimum),
    "pmax": _define_extremum(np.maximum, lambda sql: sql.maximum),
    # Step functions
    "floor": _define_unary(np.floor, None, lambda sql: sql.floor),
    "ceil": _define_unary(np.ceil, None, lambda sql: sql.ceil),
    "trunc": _define_unary(np.trunc, None, lambda sql: sql.truncate),
    "sign": _define_unary(np.sign, None, lambda sql: sql.sign),
    "round": _define_unary(
        functions.round_half_even,
        None,
        lambda sql: sql.round_half_even,
        Option("digits", 0, aliases=("decimals",)),
    ),
    "fold": Function(
        functions.assign_hash_folds,
        None,
        options=(Option("k", is_required=True), Option("seed", 0)),
        is_step=True,
    ),
    "year": _define_calendar("year", "YEAR"),
    "quarter": _define_calendar("quarter", "QUARTER"),
    "month": _define_calendar("month", "MONTH"),
    "day": _define_calendar("day", "DAY"),
    "weekday": _define_calendar("day_of_week", "WEEKDAY"),
    "hour": _define_calendar("hour", "HOUR"),
    # Conditions and conversions
    "ifelse": Function(
        functions.select_by_condition,
        lambda sql: sql.select_by_condition,
        derivatives.differentiate_if_else,
        3,
        condition_count=1,
        preserves_precision=True,
    ),
    "NA": Function(functions.build_missing_constant, None, input_count=0),
    "is.na": Function(functions.is_missing, lambda sql: sql.is_missing),
    "is.finite": Function(functions.is_finite, lambda sql: sql.is_finite),
    "as.numeric": Function(
        casts.convert_to_number,
        lambda sql: sql.convert_to_number,
        derivatives.differentiate_identity,
    ),
    "as.integer": Function(
        casts.convert_to_integer, lambda sql: sql.convert_to_integer, is_step=True
    ),
    "as.logical": Function(casts.convert_to_boolean, lambda sql: sql.convert_to_boolean),
    "as.character": Function(casts.convert_to_text, lambda sql: sql.convert_to_text),
    "as.Date": Function(
        casts.convert_to_date,
        lambda sql: sql.convert_to_date,
        options=(Option("format"),),
        is_step=True,
    ),
    # Factors
    "factor": Function(
        functions.build_factor,
        lambda sql: sql.build_factor,
        options=(
            Option("ref"),
            Option("levels"),
            Option("contrast", "treatment"),
            Option("missing", "drop"),
            Option("min_count", 0),
        ),
    ),
    "cut": Function(
        functions.cut_into_bands,
        lambda sql: sql.cut_into_bands,
        options=(
            Option("breaks", is_required=True, accepts_aggregates=True),
            Option("labels"),
            _define_flag("right", True),
            _define_flag("include_lowest", False),
            Option("dig_lab", 15),
        ),
    ),
    "interaction": Function(
        interactions.combine_factors,
        lambda sql: sql.combine_factors,
        input_count=None,
        options=(
            Option("sep", "."),
            _define_flag("drop", True),
            Option("levels", is_required=True, accepts_aggregates=True),
        ),
    ),
    RELABEL: Function(
        functions.relabel_levels,
        lambda sql: sql.relabel_levels,
        options=(Option("levels"), Option("labels")),
    ),
    RANDOM_INTERCEPT: Function(
        levels.build_grouping_factor,
        lambda sql: lambda *values: list(map(sql.build_factor, values)),
        input_count=None,
    ),
    # Aggregates
    "mean": _define_aggregate(aggregates.fit_mean, _NA_RM, keeps_type=True),
    "median": _define_aggregate(aggregates.fit_median, _NA_RM, keeps_type=True),
    "min": _define_aggregate(aggregates.fit_minimum, _NA_RM, keeps_type=True),
    "max": _define_aggregate(aggregates.fit_maximum, _NA_RM, keeps_type=True),
    "range": _define_aggregate(aggregates.fit_range, _NA_RM),
    "quantile": _define_aggregate(
        aggregates.fit_quantiles,
        Option("probs", (0, 0.25, 0.5, 0.75, 1), aliases=("q", "p", "prob")),
        *(_NA_RM, _define_flag("names", True), Option("type", 7)),
        keeps_type=True,
    ),
    "sum": _define_aggregate(aggregates.fit_sum, _NA_RM),
    "var": _define_aggregate(aggregates.fit_variance, Option("ddof", 1), _NA_RM),
    "sd": _define_aggregate(aggregates.fit_standard_deviation, Option("ddof", 1), _NA_RM),
    "IQR": _define_aggregate(aggregates.fit_interquartile_range, _NA_RM),
    EQUAL_BREAKS: _define_aggregate(aggregates.fit_equal_breaks, Option("count")),
    LEVELS: _define_aggregate(interactions.fit_levels),
    # Fitted transforms
    "scale": replace(
        _AFFINE,
        fit=transforms.fit_scale,
        options=(
            Option("center", True, accepts_aggregates=True),
            Option("scale", True, accepts_aggregates=True),
        ),
    ),
    "center": replace(_AFFINE, fit=transforms.fit_center),
    "standardize": replace(
        _AFFINE,
        fit=transforms.fit_standardize,
        options=(_define_flag("center", True), _define_flag("rescale", True), Option("ddof", 0)),
    ),
    "poly": replace(
        _POLYNOMIAL,
        fit=transforms.fit_polynomials,
        options=(Option("degree", 1), _define_flag("raw", False)),
    ),
    "bs": replace(
        _SPLINE,
        fit=transforms.fit_b_splines,
        options=(Option("df"), _KNOTS, Option("degree", 3), _INTERCEPT, _BOUNDARY_KNOTS),
    ),
    "ns": replace(
        _SPLINE,
        fit=transforms.fit_natural_splines,
        options=(Option("df"), _KNOTS, _INTERCEPT, _BOUNDARY_KNOTS),
    ),
    "s": replace(
        _SMOOTH,
        fit=smooths.fit_smooth,
        options=(Option("k", 10), _define_flag("cyclic", False), Option("bs", "ps"), _KNOTS),
    ),
}


def is_aggregate(node: Node) -> bool:
    function = FUNCTIONS.get(node.function) if isinstance(node, Call) else None
    return function is not None and function.is_aggregate
