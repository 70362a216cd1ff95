"""NumPy's functions in SQL, built from those that all engines share. None raises on any double."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import erfcx

from bigglm.export.sql.builder import MAX_LOG, MIN_LOG, Value, bind_values, fold_values, sum_values

# All doubles of at least this magnitude are integers.
_INTEGER_THRESHOLD = 2.0**52
# The scaled normal tail is a polynomial of this degree in (z - _TAIL_SHIFT) / (z + _TAIL_SHIFT).
_TAIL_DEGREE, _TAIL_SHIFT = 24, 5.0
# Wichura's algorithm AS 241 for the normal quantile: numerators and denominators, constant first.
_CENTRAL_QUANTILE = (
    (
        3.3871328727963665, 133.14166789178438, 1971.5909503065513, 13731.69376550946,
        45921.95393154987, 67265.7709270087, 33430.57558358813, 2509.0809287301227,
    ),
    (
        1.0, 42.31333070160091, 687.1870074920579, 5394.196021424751,
        21213.794301586597, 39307.89580009271, 28729.085735721943, 5226.495278852854,
    ),
)  # fmt: skip
_NEAR_TAIL_QUANTILE = (
    (
        1.4234371107496835, 4.630337846156546, 5.769497221460691, 3.6478483247632045,
        1.2704582524523684, 0.2417807251774506, 0.022723844989269184, 0.0007745450142783414,
    ),
    (
        1.0, 2.053191626637759, 1.6763848301838038, 0.6897673349851,
        0.14810397642748008, 0.015198666563616457, 0.0005475938084995345, 1.0507500716444169e-09,
    ),
)  # fmt: skip
_FAR_TAIL_QUANTILE = (
    (
        6.657904643501103, 5.463784911164114, 1.7848265399172913, 0.29656057182850487,
        0.026532189526576124, 0.0012426609473880784, 2.7115555687434876e-05, 2.0103343992922881e-07,
    ),
    (
        1.0, 0.599832206555888, 0.1369298809227358, 0.014875361290850615,
        0.0007868691311456133, 1.8463183175100548e-05, 1.421511758316446e-07,
        2.0442631033899397e-15,
    ),
)  # fmt: skip


def add(*values: Value) -> Value:
    return sum_values(values)


def multiply(x: Value, y: Value) -> Value:
    return x * y


def divide(x: Value, y: Value) -> Value:
    if y.constant:
        return x / y
    writer = x.writer
    # ATAN2 distinguishes 0.0 from -0.0.
    return bind_values(
        lambda x, y: writer.build_case(
            y.equals(0), x * math.inf * writer.call_function("ATAN2", y, -1), x / y
        ),
        x,
        y,
    )


def log(x: Value, base: float | None = None) -> Value:
    if base is not None:
        return compute_log_base(base, x)
    writer = x.writer
    result = bind_values(
        lambda x: writer.build_case(x > 0, writer.call_function("LN", x), x.equals(0), -math.inf), x
    )
    return replace(result, may_be_extreme=False)


def compute_log_base(base: float, x: Value) -> Value:
    """Return a logarithm that is exact at powers of `base`, so that its floor is correct."""

    def snap_to_integer(y: Value) -> Value:
        nearest = floor(y + 0.5)
        return y.writer.build_case(abs(y - nearest) < abs(y) * 3e-16, nearest, y)

    return bind_values(snap_to_integer, log(x) / math.log(base))


def log1p(x: Value) -> Value:
    def correct_rounding(x: Value) -> Value:
        # The ratio corrects the rounding error of 1 + x.
        rounded_x = (x + 1) - 1
        return x.writer.build_case(
            rounded_x.equals(0), x, x > _INTEGER_THRESHOLD, log(x), log(x + 1) * (x / rounded_x)
        )

    return bind_values(correct_rounding, x)


def exp(x: Value) -> Value:
    writer = x.writer
    if not writer.engine.raises_on_overflow:
        return writer.call_function("EXP", x)

    def apply_guarded(x: Value) -> Value:
        return writer.build_case(
            x < MIN_LOG, 0.0, x > MAX_LOG, x * math.inf, writer.call_function("EXP", x)
        )

    return replace(
        bind_values(apply_guarded, replace(x, may_be_extreme=False)), may_be_extreme=True
    )


def expm1(x: Value) -> Value:
    return bind_values(lambda x: x.writer.call_function("TANH", x / 2) * (exp(x) + 1), x)


def sqrt(x: Value) -> Value:
    return bind_values(lambda x: x.writer.call_function("SQRT", x).where(~(x < 0)), x)


def _round_to_integer(function: str, x: Value) -> Value:
    # Spark gives a 64-bit integer.
    writer = x.writer
    return bind_values(
        lambda x: writer.build_case(
            abs(x) < _INTEGER_THRESHOLD, writer.call_function(function, x).cast_to("number"), x
        ),
        x,
    )


floor = functools.partial(_round_to_integer, "FLOOR")
ceil = functools.partial(_round_to_integer, "CEIL")


def call_periodic(function: str, x: Value) -> Value:
    return x.writer.call_function(function, x.nullify_non_finite())


def sign(x: Value) -> Value:
    return x.writer.call_function("SIGN", x.nullify_nan()).cast_to("number")


def select_extremum(function: str, x: Value, y: Value) -> Value:
    """Apply LEAST or GREATEST and propagate NULL, which most engines would skip."""

    def select_non_null(x: Value, y: Value) -> Value:
        result = x.writer.call_function(function, x, y).where((x <= math.inf) & (y <= math.inf))
        return replace(result, may_be_nan=False)

    return bind_values(select_non_null, x, y)


def minimum(*values: Value) -> Value:
    return fold_values(functools.partial(select_extremum, "LEAST"), values)


def maximum(*values: Value) -> Value:
    return fold_values(functools.partial(select_extremum, "GREATEST"), values)


def truncate(x: Value) -> Value:
    return bind_values(lambda x: x.writer.build_case(x < 0, ceil(x), floor(x)), x)


def round_half_even(x: Value, digits: int) -> Value:
    """Round as `formula.functions.round_half_even` does. The engines' ROUND differs."""
    writer, factor = x.writer, 10.0 ** abs(digits)

    def unscale(value: Value) -> Value:
        return value / factor if digits >= 0 else value * factor

    def round_value(x: Value) -> Value:
        def select_nearest(scaled: Value) -> Value:
            count = writer.call_function("FLOOR", scaled).cast_to("number")
            lower, upper = (
                unscale(count),
                unscale(writer.call_function("CEIL", scaled).cast_to("number")),
            )
            excess = (abs(x) - lower) - (upper - abs(x))
            is_even = (writer.call_function("FLOOR", count / 2) * 2).equals(count)
            nearest = writer.build_case((excess < 0) | (excess.equals(0) & is_even), lower, upper)
            return writer.build_case(
                scaled < _INTEGER_THRESHOLD, nearest * writer.call_function("SIGN", x), x
            )

        return bind_values(select_nearest, abs(x) * factor if digits >= 0 else abs(x) / factor)

    return bind_values(round_value, x)


def guard_missing(function: Callable[[Value], Value], x: Value) -> Value:
    """Apply a `function` that would give a number for NULL or NaN."""
    return bind_values(lambda x: function(x).where(x <= math.inf), x)


def asin(x: Value) -> Value:
    return bind_values(lambda x: x.writer.call_function("ASIN", x).where(abs(x) <= 1), x)


def acos(x: Value) -> Value:
    return bind_values(lambda x: x.writer.call_function("ACOS", x).where(abs(x) <= 1), x)


def atan(x: Value) -> Value:
    return x.writer.call_function("ATAN", x)


def sinh(x: Value) -> Value:
    return bind_values(lambda x: tanh(x) * cosh(x), x)


def cosh(x: Value) -> Value:
    return bind_values(lambda growth: (growth + x.writer.to_value(1.0) / growth) / 2, exp(abs(x)))


def tanh(x: Value) -> Value:
    return x.writer.call_function("TANH", x)


def asinh(x: Value) -> Value:
    return x.writer.call_function("ASINH", x)


def acosh(x: Value) -> Value:
    return bind_values(lambda x: x.writer.call_function("ACOSH", x).where(~(x < 1)), x)


def atanh(x: Value) -> Value:
    return bind_values(lambda x: (log1p(x) - log1p(-x)) / 2, x)


def logistic_cdf(x: Value) -> Value:
    return x.writer.to_value(1.0) / (exp(-x) + 1)


def logistic_quantile(p: Value) -> Value:
    return bind_values(lambda p: log(divide(p, -p + 1)).where(p <= 1), p)


def normal_quantile(p: Value) -> Value:
    writer = p.writer

    def evaluate_ratio(r: Value, coefficients: Sequence[Sequence[float]]) -> Value:
        numerator, denominator = (
            evaluate_horner(r, polynomial, [0] * 7) for polynomial in coefficients
        )
        return numerator / denominator

    def evaluate_tail(r: Value) -> Value:
        near, far = (
            evaluate_ratio(r - 1.6, _NEAR_TAIL_QUANTILE),
            evaluate_ratio(r - 5, _FAR_TAIL_QUANTILE),
        )
        return writer.build_case(r <= 5, near, r < math.inf, far, r)

    def evaluate_quantile(p: Value) -> Value:
        q = p - 0.5
        central = q * evaluate_ratio(-(q * q) + 0.180625, _CENTRAL_QUANTILE)
        tail = bind_values(
            evaluate_tail,
            writer.call_function("SQRT", -log(writer.call_function("LEAST", p, -p + 1))),
        )
        return writer.build_case(
            abs(q) <= 0.425, central, ~(p < 0) & (p <= 1), tail * writer.call_function("SIGN", q)
        )

    return bind_values(evaluate_quantile, replace(p, may_be_extreme=False))


def power(x: Value, y: Value) -> Value:
    writer = x.writer
    if y.constant == 0.5:
        return sqrt(x)
    if y.constant in (1, 2, 3, 4) and not x.may_be_extreme:
        return writer.call_function("POWER", x, y)
    x, y = x.nullify_nan(), y.nullify_nan()
    if not writer.engine.raises_on_overflow:
        return writer.call_function("POWER", x, y)

    def apply_guarded(x: Value, y: Value) -> Value:
        def clip_to_range(magnitude: Value) -> Value:
            infinity = writer.call_function("POWER", writer.call_function("SIGN", x), y) * math.inf
            return writer.build_case(
                magnitude < MIN_LOG,
                0.0,
                magnitude > MAX_LOG,
                infinity,
                writer.call_function("POWER", x, y),
            )

        real_power = bind_values(clip_to_range, (y * log(abs(x))).nullify_nan())
        is_complex = (x < 0) & (floor(y) < y)
        return writer.build_case(x.equals(0) & (y < 0), math.inf, is_complex, math.nan, real_power)

    return replace(bind_values(apply_guarded, x, y), may_be_extreme=True)


def modulo(x: Value, y: Value) -> Value:
    def match_divisor_sign(remainder: Value, y: Value) -> Value:
        return y.writer.build_case(_have_opposite_signs(remainder, y), remainder + y, remainder)

    return bind_values(lambda y: bind_values(match_divisor_sign, _compute_remainder(x, y), y), y)


def floor_divide(x: Value, y: Value) -> Value:
    def compute_quotient(x: Value, y: Value) -> Value:
        def floor_quotient(remainder: Value) -> Value:
            return floor((x - remainder) / y + 0.5) - x.writer.build_case(
                _have_opposite_signs(remainder, y), 1.0, 0.0
            )

        if y.constant:
            return bind_values(floor_quotient, _compute_remainder(x, y))
        return x.writer.build_case(
            y.equals(0), divide(x, y), bind_values(floor_quotient, _compute_remainder(x, y))
        )

    return divide(x, y) if y.constant == 0 else bind_values(compute_quotient, x, y)


def _have_opposite_signs(x: Value, y: Value) -> Value:
    return ((x < 0) & (y > 0)) | ((x > 0) & (y < 0))


def _compute_remainder(x: Value, y: Value) -> Value:
    """Return x - k * y exactly, of either sign, for an integer k that makes it smaller than y."""
    writer = x.writer

    def compute_exactly(x: Value, y: Value) -> Value:
        if writer.engine.remainder:
            remainder = Value(
                writer, writer.parse_snippet(writer.engine.remainder, x.sql, y.sql), may_be_nan=True
            )
        else:
            # Reduce in two steps, because each quotient must be exactly representable as a double.
            remainder = bind_values(_reduce_modulo, bind_values(_reduce_modulo, x, y * 2.0**48), y)
        return remainder.where((abs(x) < math.inf) & (abs(y) > 0) & (y <= math.inf))

    return writer.to_value(math.nan) if y.constant == 0 else bind_values(compute_exactly, x, y)


def _reduce_modulo(x: Value, y: Value) -> Value:
    def split_halves(number: Value) -> tuple[Value, Value]:
        high = number * (2.0**27 + 1) - (number * (2.0**27 + 1) - number)
        return high, number - high

    def subtract_multiple(quotient: Value, y: Value) -> Value:
        # Dekker's product: the halves multiply without rounding.
        (a, b), (c, d), product = split_halves(quotient), split_halves(y), quotient * y
        return (x - product) - (a * c - product + a * d + b * c + b * d)

    # These values have the magnitude of x or y, so they need no overflow guards.
    divisor = replace(y, may_be_extreme=False)
    quotient = replace(x.writer.call_function("TRUNC", x / y), may_be_extreme=False)
    return x.writer.build_case(
        abs(x) < abs(y), x, bind_values(subtract_multiple, quotient, divisor)
    )


def evaluate_horner(x: Value, coefficients: Sequence[float], origins: Sequence[float]) -> Value:
    """c0 + (x - o0) * (c1 + (x - o1) * (c2 + ...))."""
    result = x.writer.to_value(coefficients[-1])
    for coefficient, origin in reversed(list(zip(coefficients[:-1], origins, strict=False))):
        result = result * (x - origin if origin else x) + coefficient
    return result


def normal_cdf(x: Value) -> Value:
    """Return the normal CDF to about 14 significant digits. Few engines have erfc."""
    writer = x.writer

    def evaluate_tail(z: Value) -> Value:
        series = bind_values(
            lambda t: evaluate_horner(t, _fit_tail_series(), [0] * _TAIL_DEGREE),
            (z - _TAIL_SHIFT) / (z + _TAIL_SHIFT),
        )
        return series / (z + _TAIL_SHIFT) * exp(z * z * -0.5)

    def evaluate_cdf(x: Value) -> Value:
        magnitude = replace(
            writer.build_case(abs(x) < 1e-20, 0.0, writer.call_function("LEAST", abs(x), 40)),
            may_be_extreme=False,
        )
        return bind_values(
            lambda tail_probability: writer.build_case(
                x < 0, tail_probability, -tail_probability + 1
            ),
            bind_values(evaluate_tail, magnitude),
        )

    return bind_values(evaluate_cdf, x)


@functools.cache
def _fit_tail_series() -> list[float]:
    def compute_scaled_tail(t: np.ndarray) -> np.ndarray:
        z = _TAIL_SHIFT * (1 + t) / (1 - t)
        return np.asarray((z + _TAIL_SHIFT) * erfcx(z * math.sqrt(0.5)) / 2)

    chebyshev = np.polynomial.Chebyshev.interpolate(compute_scaled_tail, _TAIL_DEGREE)
    return list(map(float, chebyshev.convert(kind=np.polynomial.Polynomial).coef))
