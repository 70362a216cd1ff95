"""Bind the arguments of calls, and evaluate expressions on a batch."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigglm.core.arrays import Floats
from bigglm.core.columns import Batch, Column
from bigglm.errors import FormulaError
from bigglm.formula import operators, vectors
from bigglm.formula.contrasts import LevelIndex
from bigglm.formula.idioms import LEVEL_INDEX, build_unknown_function_error
from bigglm.formula.nodes import RANDOM_INTERCEPT, Call, Literal, Name, Node, is_call, walk_nodes
from bigglm.formula.operators import OperandError
from bigglm.formula.options import match_options, order_options
from bigglm.formula.registry import FUNCTIONS, Function, is_aggregate
from bigglm.formula.sketches import TransformFitGenerator

# Options of `factor` that select its coding, and so have no effect inside another call.
_CODING_OPTIONS = ("ref", "contrast", "min_count")

# The fitted state of each stateful transform, keyed by its call.
TransformStates = Mapping[Node, Mapping[str, Any]]


class LargestLevel:
    """The value of `largest()`, which selects the level with the largest total weight."""


@dataclass(frozen=True)
class _DeferredOption:
    """An option, such as quantile(x, 0.5), whose value is known once the aggregates are fitted."""

    node: Node


def evaluate_expression(node: Node, batch: Batch, transform_states: TransformStates) -> Column:
    if isinstance(node, Name):
        return batch.columns[node.name]
    with np.errstate(all="ignore"):
        return _evaluate_node(node, batch, transform_states).broadcast_constant(batch.row_count)


def _evaluate_node(node: Node, batch: Batch, transform_states: TransformStates) -> Column:
    if isinstance(node, Name):
        return batch.columns[node.name]
    if isinstance(node, Literal):
        return operators.build_constant(node.value)
    assert isinstance(node, Call)
    function, inputs, _ = bind_call(node)
    columns = [_evaluate_node(arg, batch, transform_states) for arg in inputs]
    with report_operand_errors(node):
        if function.fit is None or function.is_aggregate:
            result: Column = function.evaluate(*columns, *get_parameters(node, transform_states))
            if function.preserves_precision:
                return operators.inherit_precision(result, columns[function.condition_count :])
            return result
        x = columns[0].broadcast_constant(batch.row_count)
        return operators.build_derived_column(
            apply_transform(node, operators.to_floats(x), transform_states), x
        )


def apply_transform(call: Call, x: Floats, transform_states: TransformStates) -> Floats:
    """Apply the fitted transform of `call` to `x`."""
    values: Floats = FUNCTIONS[call.function].evaluate(x, *get_parameters(call, transform_states))
    return values


def get_parameters(call: Call, transform_states: TransformStates) -> list[Any]:
    """Return the arguments that follow the inputs: the fitted state, or else the options."""
    function = FUNCTIONS[call.function]
    if function.fit is not None:
        return order_options(function.state, transform_states[call])
    return (
        order_options(function.options, bind_call(call, transform_states)[2])
        if function.options
        else []
    )


@contextlib.contextmanager
def report_operand_errors(node: Node, role: str = "") -> Iterator[None]:
    try:
        yield
    except OperandError as error:
        raise FormulaError(f"{role} {node.text} {error}.".lstrip()) from None


def validate_expression(node: Node) -> None:
    """Reject unknown functions and invalid arguments before any data is read."""
    if isinstance(node, Call):
        _, inputs, options = bind_call(node)
        for arg in inputs:
            if is_call(arg, "s"):
                raise FormulaError(f"In {node.text}, {arg.text} must be a term of its own.")
            validate_expression(arg)
            for option in get_factor_options(arg).keys() & _CODING_OPTIONS:
                raise FormulaError(
                    f"In {node.text}, {option}= would have no effect. Make C() the outermost call."
                )
        for value in options.values():
            if isinstance(value, _DeferredOption):
                _validate_deferred_option(value.node)


def _validate_deferred_option(node: Node) -> None:
    if is_aggregate(node):
        validate_expression(node)
    elif isinstance(node, Call) and not _is_fitted(node):
        if node.function not in FUNCTIONS and node.function not in vectors.VECTOR_FUNCTIONS:
            raise build_unknown_function_error(node)
        for child in node.children:
            _validate_deferred_option(child)
    else:
        evaluate_constant(node)


def _is_fitted(node: Node) -> bool:
    function = FUNCTIONS.get(node.function) if isinstance(node, Call) else None
    return function is not None and function.fit is not None


def find_stateful_calls(*nodes: Node | None) -> list[Call]:
    """Return the calls whose state is fitted from the data, innermost first."""
    calls = (
        descendant
        for node in nodes
        if node is not None
        for descendant in walk_nodes(node)
        if isinstance(descendant, Call)
    )
    return list(dict.fromkeys(filter(_is_fitted, calls)))


def start_transform_fit(call: Call, transform_states: TransformStates) -> TransformFitGenerator:
    """Return the generator that fits the state of `call` from sketches of its first argument."""
    function, _, options = bind_call(call, transform_states)
    assert function.fit is not None
    return function.fit(*order_options(function.options, options))


def get_factor_options(node: Node) -> Mapping[str, Any]:
    if is_call(node, RANDOM_INTERCEPT):
        return {"contrast": "random"}
    return bind_call(node)[2] if is_call(node, "factor") else {}


def get_cut_bands(call: Call, transform_states: TransformStates) -> tuple[list[float], list[str]]:
    """Return the ascending breaks of a call of `cut`, and the label of each band between them."""
    parameters = get_parameters(call, transform_states)
    bands = FUNCTIONS["cut"].evaluate(Column("number", np.empty(0)), *parameters)
    return sorted(parameters[0]), bands.levels.to_pylist()


def strip_stateful_calls(node: Node) -> Node:
    """Return an expression that needs no fitted state and is missing on the same rows."""
    if not isinstance(node, Call) or not find_stateful_calls(node):
        return node
    function, inputs, options = bind_call(node)
    if function.is_aggregate:
        return Literal(1.0)
    stripped = tuple(map(strip_stateful_calls, inputs))
    if function.fit is not None:
        return stripped[0]
    if any(isinstance(value, _DeferredOption) for value in options.values()):
        # Like `cut` and `interaction`, a grouping is a factor that is missing where an input is.
        return Call(RANDOM_INTERCEPT, stripped, text=node.text)
    return replace(node, args=stripped + node.args[len(inputs) :])


def bind_call(
    call: Call, transform_states: TransformStates | None = None
) -> tuple[Function, tuple[Node, ...], dict[str, Any]]:
    """Return the function, its inputs, and the options that the call passes, by option name.

    Options that depend on aggregates are evaluated only if `transform_states` is passed.
    """
    function = FUNCTIONS.get(call.function)
    if function is None:
        raise build_unknown_function_error(call)
    input_count = max(len(call.args), 1) if function.input_count is None else function.input_count
    if len(call.args) < input_count:
        raise FormulaError(f"Wrong arguments in {call.text}: it takes {input_count} from the data.")
    if not (function.options or call.keywords or call.args[input_count:]):
        return function, call.args, {}
    options = _bind_options(call, input_count, call.text)
    if transform_states is not None:
        options = {
            name: evaluate_constant(value.node, transform_states)
            if isinstance(value, _DeferredOption)
            else value
            for name, value in options.items()
        }
    return function, call.args[:input_count], options


@functools.lru_cache(maxsize=4096, typed=True)
def _bind_options(call: Call, input_count: int, text: str) -> dict[str, Any]:
    """Evaluate the options. `text` is in the cache key because equal calls may differ in text."""
    values: dict[str, Any] = {}
    for option, node in match_options(call, input_count, FUNCTIONS[call.function].options):
        if option.accepts_aggregates and find_stateful_calls(node):
            values[option.name] = _DeferredOption(node)
            continue
        value = values[option.name] = evaluate_constant(node)
        if isinstance(value, LargestLevel) and option.name != "ref":
            raise FormulaError(f"In {text}, largest() can only be the value of ref=.")
        if option.is_boolean and value not in (True, False):
            raise FormulaError(f"In {text}, {option.name} must be TRUE or FALSE.")
    return values


def evaluate_constant(node: Node, transform_states: TransformStates | None = None) -> Any:
    """Return the value of a constant expression: a scalar, or a tuple for a vector."""
    match node:
        case Literal(value):
            return operators.normalize_literal(value)
        case Call("largest", (), ()):
            return LargestLevel()
        case Call(name, (Literal(int() as position),)) if name == LEVEL_INDEX:
            return LevelIndex(position)
        case Call("negate", (Literal(int() as integer),)):
            return -integer
        case Call() if is_aggregate(node) and transform_states is not None:
            values = transform_states[node]["values"]
            return values[0] if len(values) == 1 else tuple(values)
        case Call(name, args, keywords) if name in vectors.VECTOR_FUNCTIONS:
            build, options = vectors.VECTOR_FUNCTIONS[name]
            with report_operand_errors(node):
                if options is None and not keywords:
                    return build(_evaluate_data_constant(arg, transform_states) for arg in args)
                pairs = match_options(node, 0, options or ())
                option_values = {
                    option.name: _evaluate_data_constant(arg, transform_states)
                    for option, arg in pairs
                }
                return build(*order_options(options or (), option_values))
        case Call() if not _is_fitted(node):
            return _evaluate_elementwise(node, transform_states)
    raise _build_constant_error(node)


def _evaluate_data_constant(node: Node, transform_states: TransformStates | None) -> Any:
    value = evaluate_constant(node, transform_states)
    if isinstance(value, LargestLevel):
        raise _build_constant_error(node)
    return value


def _evaluate_elementwise(call: Call, transform_states: TransformStates | None) -> Any:
    """Apply a row-wise function to scalars, or to each element of vectors, as in (0:4) / 4."""
    function, inputs, _ = bind_call(call)
    arguments = [_evaluate_data_constant(arg, transform_states) for arg in inputs]
    lengths = {len(argument) for argument in arguments if isinstance(argument, tuple)}
    if len(lengths) > 1:
        raise FormulaError(f"The vectors in {call.text} must have the same length.")
    parameters, results = get_parameters(call, transform_states or {}), []
    for index in range(max(lengths, default=1)):
        columns = [
            operators.build_constant(value[index] if isinstance(value, tuple) else value)
            for value in arguments
        ]
        with report_operand_errors(call), np.errstate(all="ignore"):
            result = function.evaluate(*columns, *parameters)
        scalar = result.values.item()
        is_invalid = result.undefined is not None or result.missing is not None
        if result.value_type == "factor" or is_invalid or math.isnan(scalar):
            raise _build_constant_error(call)
        # Return a date as ISO text, which a comparison parses in the other operand's unit.
        results.append(
            str(np.datetime64(int(scalar), "D")) if result.value_type == "date" else scalar
        )
    return tuple(results) if lengths else results[0]


def _build_constant_error(node: Node) -> FormulaError:
    if is_call(node, "NA"):
        return FormulaError(
            "NA cannot be a level, label, break or knot. To keep missing values as a level, "
            'write C(x, missing="level"); to test for them, write is.na(x).'
        )
    return FormulaError(
        f'{node.text} must be a constant here, such as 3, "north", c(1, 2) '
        "or an increasing range 1:5."
    )
