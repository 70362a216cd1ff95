"""The named constant arguments of formula functions, and how a call's arguments match them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bigglm.errors import FormulaError
from bigglm.formula.nodes import Call, Node


@dataclass(frozen=True)
class Option:
    """A name in formulas or in fitted state. Implementations receive the value by position."""

    name: str
    default: Any = None
    is_required: bool = False
    is_boolean: bool = False
    # Whether the value may depend on aggregates, as in knots=median(x).
    accepts_aggregates: bool = False
    aliases: tuple[str, ...] = ()


def normalize_option_name(name: str) -> str:
    """R's `Boundary.knots` and Python's `boundary_knots` are the same option."""
    return name.lower().replace(".", "_")


def match_options(
    call: Call, input_count: int, options: Sequence[Option]
) -> list[tuple[Option, Node]]:
    """Pair the arguments after the first `input_count` with `options`: by position and by name."""

    def build_error(problem: str) -> FormulaError:
        names = ", ".join(option.name for option in options)
        hint = f" Its options are: {names}." if options else ""
        if call.function in ("min", "max"):
            hint += f" For the row-wise value, write p{call.function}(x, 0)."
        return FormulaError(f"Wrong arguments in {call.text}: {problem}.{hint}")

    by_name = {name: option for option in options for name in (option.name, *option.aliases)}
    positional = call.args[input_count:]
    # A positional flag is never na.rm: in R, max(x, 0) is the maximum of x and 0.
    positional_options = [option for option in options if option.name != "na_rm"]
    if len(positional) > len(positional_options):
        raise build_error("too many positional arguments")
    matched = dict(zip(positional_options, positional, strict=False))
    for key, value in call.keywords:
        option = by_name.get(normalize_option_name(key))
        if option is None:
            raise build_error(f"got an unexpected keyword argument {key!r}")
        if option in matched:
            raise build_error("an option is given twice")
        matched[option] = value
    for option in options:
        if option.is_required and option not in matched:
            raise build_error(f"missing a required argument: {option.name!r}")
    return list(matched.items())


def order_options(options: Sequence[Option], values: Mapping[str, Any]) -> list[Any]:
    """Return the value or default of each option, in the order of `options`."""
    return [values.get(option.name, option.default) for option in options]
