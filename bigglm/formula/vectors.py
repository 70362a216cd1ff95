"""Functions that build constant vectors, such as `c`, `seq` and `rep`. A vector is a tuple."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from bigglm.formula.operators import OperandError
from bigglm.formula.options import Option

MAX_CONSTANTS = 100_000
# The nested vector that holds the levels of `interaction`. Formulas cannot name it.
NESTED_LIST = "list:"

type Vector = tuple[Any, ...]


def to_vector(value: Any) -> Vector:
    return value if isinstance(value, tuple) else (value,)


def _require_length(length: Any) -> int:
    if not isinstance(length, int | float) or length < 0:
        raise OperandError("needs a length or count that is a non-negative number")
    if not length <= MAX_CONSTANTS:
        raise OperandError(f"holds at most {MAX_CONSTANTS:,} values. Use fewer")
    return math.ceil(length)


def _require_numbers(*values: Any) -> None:
    if not all(isinstance(value, int | float) and math.isfinite(value) for value in values):
        raise OperandError("needs one finite number for each end and for the step")


def _concatenate_vectors(arguments: Iterable[Any]) -> Vector:
    values: list[Any] = []
    for argument in arguments:
        values += to_vector(argument)
        _require_length(len(values))
    return tuple(values)


def _build_range(start: Any, stop: Any) -> Vector:
    if not (isinstance(start, int) and isinstance(stop, int) and 0 <= stop - start < MAX_CONSTANTS):
        raise OperandError(
            f"must be a constant here: an increasing range of at most {MAX_CONSTANTS:,} integers, "
            "as in 1:5. For other steps, use seq()"
        )
    return tuple(range(start, stop + 1))


def _build_sequence(start: Any, stop: Any, step: Any, length: Any) -> Vector:
    """R's `seq(from, to, by, length.out)`."""
    _require_numbers(*(value for value in (start, stop, step, length) if value is not None))
    if length is not None:
        length = _require_length(length)
        if start is not None and stop is not None:
            if step is not None:
                raise OperandError("takes only three of from, to, by and length.out")
            return tuple(np.linspace(start, stop, length).tolist())
        step = 1 if step is None else step
        if start is None:
            start = 1 if stop is None else stop - (length - 1) * step
        return tuple(start + index * step for index in range(length))
    if stop is None:
        if start is None or step is not None:
            raise OperandError("needs to= or length.out=, as in seq(0, 100, by=10)")
        start, stop = None, start
    start = 1 if start is None else start
    if step is None:
        step = 1 if stop >= start else -1
    if not step or (stop - start) / step < 0:
        raise OperandError("needs a value of by= that leads from its start to its end")
    count = _require_length(np.floor((stop - start) / step + 1e-10) + 1)
    clip = min if step > 0 else max
    return tuple(clip(start + index * step, stop) for index in range(count))


def _build_arange(start: Any, stop: Any, step: Any) -> Vector:
    start, stop = (0, start) if stop is None else (start, stop)
    _require_numbers(start, stop, step)
    _require_length((stop - start) / step if step else -1)
    return tuple(np.arange(start, stop, step).tolist())


def _repeat_values(values: Any, times: Any, each: Any) -> Vector:
    vector_count, element_count = _require_length(times), _require_length(each)
    _require_length(len(to_vector(values)) * max(vector_count, 1) * element_count)
    return tuple(value for value in to_vector(values) for _ in range(element_count)) * vector_count


def _sort_values(values: Any) -> Vector:
    if len({isinstance(value, str) for value in to_vector(values)}) > 1:
        raise OperandError("mixes text and numbers")
    return tuple(sorted(to_vector(values)))


_X = Option("x", is_required=True)
_START = Option("start", is_required=True)
_STOP = Option("stop", is_required=True)

# Each implementation with its options. With None, it takes an iterable of all its arguments.
VECTOR_FUNCTIONS: dict[str, tuple[Callable[..., Vector], tuple[Option, ...] | None]] = {
    "c": (_concatenate_vectors, None),
    NESTED_LIST: (lambda arguments: tuple(map(to_vector, arguments)), None),
    ":": (_build_range, (_START, _STOP)),
    "seq": (
        _build_sequence,
        (
            Option("from"),
            Option("to"),
            Option("by"),
            Option("length_out", aliases=("length", "len")),
        ),
    ),
    "linspace": (
        lambda start, stop, count: _build_sequence(start, stop, None, count),
        (_START, _STOP, Option("num", 50)),
    ),
    "arange": (_build_arange, (_START, Option("stop"), Option("step", 1))),
    "rep": (_repeat_values, (_X, Option("times", 1), Option("each", 1))),
    "rev": (lambda values: to_vector(values)[::-1], (_X,)),
    "sort": (_sort_values, (_X,)),
    "unique": (lambda values: tuple(dict.fromkeys(to_vector(values))), (_X,)),
}
