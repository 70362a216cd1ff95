"""Rewrite the spellings of R, patsy and NumPy into calls of the registered functions."""

import itertools
import math
from collections.abc import Callable, Collection
from dataclasses import replace

from bigglm.errors import FormulaError, format_suggestion
from bigglm.formula.nodes import (
    Call,
    Literal,
    Name,
    Node,
    get_column_names,
    is_call,
    map_children,
    walk_nodes,
)
from bigglm.formula.options import Option, match_options, normalize_option_name
from bigglm.formula.registry import EQUAL_BREAKS, FUNCTIONS, LEVELS, RELABEL, is_aggregate
from bigglm.formula.vectors import NESTED_LIST, VECTOR_FUNCTIONS

# A baseline level selected by position. The colon makes the name unavailable in formulas.
LEVEL_INDEX = "index:"
# R's constants. A column of the same name shadows them.
NAMED_CONSTANTS: dict[str, Node] = {
    "T": Literal(True, text="T"),
    "F": Literal(False, text="F"),
    "pi": Literal(math.pi, text="pi"),
    "NA": Call("NA", (), text="NA"),
}
# Some rewrites repeat an argument, so nesting them grows the tree exponentially.
_MAX_NODES = 200_000

_R_NAMESPACES = ("base::", "stats::", "splines::", "mgcv::", "dplyr::", "lubridate::")
_PYTHON_NAMESPACES = ("np.", "numpy.", "math.")
_SYNONYMS = {
    "C": "factor", "as.factor": "factor", "droplevels": "factor", "as.ordered": "ordered",
    "as.double": "as.numeric", "minimum": "pmin", "maximum": "pmax", "where": "ifelse",
    "if_else": "ifelse", "isnan": "is.na", "isfinite": "is.finite", "ceiling": "ceil",
    "absolute": "abs", "fabs": "abs", "rint": "round", "around": "round", "fix": "trunc",
    "arcsin": "asin", "arccos": "acos", "arctan": "atan", "arcsinh": "asinh", "arccosh": "acosh",
    "arctanh": "atanh", "expit": "plogis", "logit": "qlogis", "mday": "day", "amin": "min",
    "amax": "max", "nanmin": "min", "nanmax": "max", "nanmean": "mean", "nanmedian": "median",
    "nanquantile": "quantile", "nanstd": "std", "pow": "power", "remainder": "mod",
    "true_divide": "divide", "logical_xor": "xor", "seq.int": "seq", "array": "c",
    "standardise": "standardize", "is.element": "isin",
}  # fmt: skip
_OPERATORS = {
    "power": "^", "add": "+", "multiply": "*", "divide": "/", "mod": "%%", "floor_divide": "%/%",
    "logical_and": "&", "logical_or": "|", "isin": "%in%", "equal": "==", "not_equal": "!=",
    "less": "<", "greater": ">", "less_equal": "<=", "greater_equal": ">=",
}  # fmt: skip
_CONTRASTS = {
    "contr.treatment": "treatment", "Treatment": "treatment", "contr.SAS": "treatment",
    "contr.sum": "sum", "Sum": "sum", "contr.poly": "poly", "Poly": "poly",
    "contr.helmert": "helmert", "Helmert": "helmert",
}  # fmt: skip
_PRECOMPUTE_ADVICE = "Compute it as a column of the data."
_ALTERNATIVES = {
    ("weighted.mean", "average", "wtd.mean", "wtd.quantile", "wtd.var", "weighted.median"): (
        "Write sum(w * x) / sum(w) for a weighted mean; aggregates also count freq_weights."
    ),
    ("lag", "lead", "diff", "shift", "cumsum", "cumprod", "cummax", "cummin", "rank", "ave"): (
        f"It depends on other rows. {_PRECOMPUTE_ADVICE}"
    ),
    ("paste", "paste0"): "Write interaction(a, b) to combine factors.",
    ("cr", "rcs"): "Write ns(x, df=4) for a natural cubic spline.",
    ("cc",): "Write s(x, cyclic=TRUE) for a cyclic spline.",
    ("te", "ti", "t2"): "Write bs(x, df=4):bs(z, df=4) for a tensor product.",
    ("polym",): "Write poly(x, 2) * poly(z, 2).",
    ("lo", "pspline"): "Write s(x) for a penalized spline.",
    ("mad",): "Write 1.4826 * median(abs(x - median(x))).",
    ("qcut", "ntile"): "Write cut(x, quantile(x, seq(0, 1, by=0.25)), include.lowest=TRUE).",
    ("findInterval", "digitize"): "Write cut(x, breaks, right=FALSE).",
    ("case_when", "switch", "select"): "Write a chain of ifelse().",
    ("addNA",): 'Write C(x, missing="level").',
    ("reorder", "fct_relevel"): "Write factor(x, levels=c(...)) or relevel(x, ref=).",
    ("difftime",): "Subtract the dates, as in as.numeric(end - start).",
    ("wday", "weekdays"): "Write weekday(x), in which Monday is 0.",
    ("as.POSIXct",): 'Compare a timestamp with text, as in time >= "2024-12-31 12:00".',
    ("is.nan", "is.null", "isnull", "isna"): "Write is.na(x).",
    ("substr", "substring", "grepl", "gsub", "sub", "nchar", "tolower", "toupper", "trimws"): (
        f"Formulas have no string functions. {_PRECOMPUTE_ADVICE}"
    ),
    ("signif",): "Write round(x, digits).",
    ("float", "int"): "Write as.numeric(x) or as.integer(x).",
    ("strata", "cluster"): "Write factor(x) for fixed effects, or pass cluster= to fit.",
}


def normalize_function_name(spelling: str) -> str:
    if spelling in ("np.var", "numpy.var"):
        return "np.var"  # unlike R's, it divides by n
    for prefix in (*_R_NAMESPACES, *_PYTHON_NAMESPACES):
        spelling = spelling.removeprefix(prefix)
    return _SYNONYMS.get(spelling, spelling)


def build_unknown_function_error(call: Call) -> FormulaError:
    name = call.function
    if name in (*VECTOR_FUNCTIONS, "cbind", "offset", "largest"):
        return FormulaError(f"{call.text} is not allowed here: it is not one value for each row.")
    advice = next((text for names, text in _ALTERNATIVES.items() if name in names), None)
    names = dict.fromkeys(["C", *FUNCTIONS, *_REWRITES])
    public_names = [
        candidate
        for candidate in names
        if candidate[0].isalpha() and candidate[-1] != ":" and candidate not in ("negate", "NA")
    ]
    return FormulaError(
        f"Unknown function {name!r} in {call.text}. "
        f"{advice or format_suggestion(name, public_names)}"
    )


def rewrite_idiom(call: Call) -> Node:
    """Return `call` in terms of registered functions: the same object if it already is."""
    node: Node = _drop_null_options(call)
    assert isinstance(node, Call)
    if call.function in _OPERATORS:
        node = _build_call(
            call,
            "I",
            _build_call(call, _OPERATORS[call.function], *_get_arguments(call, "x1", "x2")),
        )
    elif call.function in _REWRITES:
        node = _REWRITES[call.function](node)
    if node is not call and next(itertools.islice(walk_nodes(node), _MAX_NODES, None), None):
        raise FormulaError(f"{call.text[:80]} is nested too deeply. {_PRECOMPUTE_ADVICE}")
    return resolve_option_constants(node) if isinstance(node, Call) else node


def resolve_named_constants(node: Node, column_names: Collection[str]) -> Node:
    """Replace T, F, pi and NA by their values, except those that are in `column_names`.

    An expression with no other column is unchanged, so that a missing column is reported.
    """
    names = get_column_names(node)
    constants = {name for name in names if name in NAMED_CONSTANTS and name not in column_names}

    def substitute_constants(child: Node) -> Node:
        if isinstance(child, Name) and child.name in constants:
            return NAMED_CONSTANTS[child.name]
        return map_children(child, substitute_constants) if isinstance(child, Call) else child

    return substitute_constants(node) if 0 < len(constants) < len(names) else node


def resolve_option_constants(call: Call) -> Call:
    """Replace T, F, pi and NA in the options of `call`, where they cannot be columns."""

    def substitute_constants(node: Node) -> Node:
        if isinstance(node, Name):
            return NAMED_CONSTANTS.get(node.name, node)
        is_constant_call = isinstance(node, Call) and not is_aggregate(node)
        return (
            map_children(node, substitute_constants)
            if isinstance(node, Call) and is_constant_call
            else node
        )

    function = FUNCTIONS.get(call.function)
    if function is None or not function.options:
        return call
    input_count = len(call.args) if function.input_count is None else function.input_count
    args = (*call.args[:input_count], *map(substitute_constants, call.args[input_count:]))
    keywords = tuple(
        (key, value if key == "by" else substitute_constants(value)) for key, value in call.keywords
    )
    if (args[input_count:], keywords) == (call.args[input_count:], call.keywords):
        return call
    return replace(call, args=args, keywords=keywords)


def rewrite_membership(call: Call) -> Call:
    """Resolve the constants in `x %in% c(...)`. As in R, NA among them matches a missing `x`."""
    call = resolve_option_constants(call)
    x, vector = call.args
    assert isinstance(vector, Call)
    choices = tuple(arg for arg in vector.args if not is_call(arg, "NA"))
    if len(choices) == len(vector.args):
        return call
    is_member = replace(call, args=(x, replace(vector, args=choices)))
    return _build_call(call, "|", is_member, _build_call(call, "is.na", x))


def _drop_null_options(call: Call) -> Call:
    if call.function not in FUNCTIONS:
        return call
    nulls = (Name("NULL"), Name("None"))
    keywords = tuple((key, value) for key, value in call.keywords if value not in nulls)
    return call if len(keywords) == len(call.keywords) else replace(call, keywords=keywords)


def _build_call(source: Call, function: str, *args: Node, **keywords: Node) -> Call:
    """Return a call that messages quote as `source`."""
    return Call(function, args, tuple(keywords.items()), text=source.text)


def _get_arguments(call: Call, *names: str) -> list[Node]:
    """Return the required arguments `names`, passed by position or by name."""
    pairs = match_options(call, 0, [Option(name, is_required=True) for name in names])
    by_name = {option.name: node for option, node in pairs}
    return [by_name[name] for name in names]


def _rewrite_quoted_name(call: Call) -> Node:
    match _get_arguments(call, "name"):
        case [Literal(str() as name)] if name:
            return Name(name)
    raise FormulaError(f"{call.text} needs a column name in quotes, as in Q('net weight').")


def _rewrite_clip(call: Call) -> Node:
    options = (
        Option("a", is_required=True),
        Option("a_min", aliases=("min",)),
        Option("a_max", aliases=("max",)),
    )
    arguments = {option.name: node for option, node in match_options(call, 0, options)}
    node = arguments["a"]
    for name, function in (("a_min", "pmax"), ("a_max", "pmin")):
        if (bound := arguments.get(name, Name("None"))) != Name("None"):
            node = _build_call(call, function, node, bound)
    return node if node is not arguments["a"] else _build_call(call, "I", node)


def _rewrite_between(call: Call) -> Node:
    x, left, right = _get_arguments(call, "x", "left", "right")
    return _build_call(
        call,
        "I",
        _build_call(call, "&", _build_call(call, ">=", x, left), _build_call(call, "<=", x, right)),
    )


def _rewrite_xor(call: Call) -> Node:
    negated = (_build_call(call, "!", side) for side in _get_arguments(call, "x", "y"))
    return _build_call(call, "!=", *negated)


def _rewrite_coalesce(call: Call) -> Node:
    if len(call.args) < 2 or call.keywords:
        raise FormulaError(f"{call.text} needs two or more values, as in coalesce(x, 0).")
    node = call.args[-1]
    for value in reversed(call.args[:-1]):
        node = _build_call(call, "ifelse", _build_call(call, "is.na", value), node, value)
    return node


def _rewrite_extremum(call: Call) -> Node:
    """With na.rm=TRUE, `pmin` and `pmax` are missing only where all their arguments are."""
    if not call.keywords:
        return call
    [(_, value)] = match_options(call, len(call.args), [Option("na_rm")])
    skips_missing = NAMED_CONSTANTS.get(value.name) if isinstance(value, Name) else value
    if not (isinstance(skips_missing, Literal) and skips_missing.value in (True, False)):
        raise FormulaError(f"In {call.text}, na.rm must be TRUE or FALSE.")
    args = call.args
    if skips_missing.value and len(args) > 1:
        args = tuple(
            _rewrite_coalesce(_build_call(call, "coalesce", *args[index:], *args[:index]))
            for index in range(len(args))
        )
    return _build_call(call, call.function, *args)


def _rewrite_if_else(call: Call) -> Node:
    """Accept the argument names of R's `ifelse` and dplyr's `if_else`."""
    if not call.keywords:
        return call
    aliases = {"test": "condition", "yes": "true", "no": "false"}
    options = [Option(name, is_required=True, aliases=(aliases[name],)) for name in aliases]
    arguments = dict(match_options(call, 0, options))
    return _build_call(call, "ifelse", *(arguments[option] for option in options))


def _reject_band_labels(call: Call) -> Node:
    """R gives level codes for as.numeric(cut(x, 3)). Here it would parse labels like "(0,1]"."""
    if call.args and is_call(inner := call.args[0], "cut"):
        pairs = match_options(inner, 1, FUNCTIONS["cut"].options)
        if all(option.name != "labels" for option, _ in pairs):
            raise FormulaError(
                f"{call.text} does not give level codes. "
                "For the number of each band, write cut(x, breaks, labels=FALSE)."
            )
    return call


def _rewrite_subtract(call: Call) -> Node:
    left, right = _get_arguments(call, "x1", "x2")
    return _build_call(call, "I", _build_call(call, "+", left, _build_call(call, "negate", right)))


def _rewrite_population_moment(call: Call, function: str) -> Node:
    """NumPy's `std` and `var` divide by n."""
    keywords = tuple(({"ddof": Literal(0)} | dict(call.keywords)).items())
    return replace(call, function=function, keywords=keywords)


def _rewrite_percentile(call: Call) -> Node:
    x, percent = _get_arguments(call, "a", "q")
    return _build_call(call, "quantile", x, _build_call(call, "/", percent, Literal(100)))


def _rewrite_distribution(call: Call) -> Node:
    """Apply the location and scale of pnorm(x, mean, sd), qlogis(p, location, scale) and so on."""
    if not call.args or len(call.children) == 1:
        return call
    options = Option("location", aliases=("mean",)), Option("scale", aliases=("sd",))
    arguments = {option.name: node for option, node in match_options(call, 1, options)}
    location, scale = arguments.get("location", Literal(0)), arguments.get("scale", Literal(1))
    if call.function in ("qnorm", "qlogis"):
        scaled = _build_call(call, "*", scale, _build_call(call, call.function, call.args[0]))
        return _build_call(call, "I", _build_call(call, "+", location, scaled))
    centered = _build_call(call, "+", call.args[0], _build_call(call, "negate", location))
    return _build_call(call, call.function, _build_call(call, "/", centered, scale))


def _rewrite_cut(call: Call) -> Node:
    """cut(x, 5) fits its breaks, and with labels=FALSE the result is the number of the band."""

    def rewrite_breaks(breaks: Node) -> Node:
        is_count = isinstance(breaks, Literal) and type(breaks.value) is int and breaks.value > 1
        return _build_call(call, EQUAL_BREAKS, call.args[0], breaks) if is_count else breaks

    if not call.args:
        return call
    args = (call.args[0], *map(rewrite_breaks, call.args[1:2]), *call.args[2:])
    keywords = tuple(
        (key, rewrite_breaks(value) if key == "breaks" else value) for key, value in call.keywords
    )
    is_unchanged = (args[1:], keywords) == (call.args[1:], call.keywords)
    call = call if is_unchanged else replace(call, args=args, keywords=keywords)
    call = resolve_option_constants(call)
    for option, value in match_options(call, 1, FUNCTIONS["cut"].options):
        if option.name == "labels" and isinstance(value, Literal) and value.value is False:
            return _build_call(call, "as.integer", call)
    return call


def _rewrite_interaction(call: Call) -> Node:
    levels = _build_call(call, NESTED_LIST, *(_build_call(call, LEVELS, arg) for arg in call.args))
    return replace(call, keywords=(*call.keywords, ("levels", levels)))


def _add_factor_options(source: Call, x: Node, options: dict[str, Node]) -> Call:
    """Return factor(x, **options), merged with `x` if that is itself a call of `factor`."""
    if is_call(x, "factor"):
        inner = match_options(x, 1, FUNCTIONS["factor"].options)
        x, options = (
            x.args[0] if x.args else x,
            {option.name: node for option, node in inner} | options,
        )
    return _build_call(source, "factor", x, **options)


def _rewrite_relevel(call: Call) -> Node:
    x, reference = _get_arguments(call, "x", "ref")
    return _add_factor_options(call, x, {"ref": _to_level_index(call, reference)})


def _to_level_index(call: Call, reference: Node) -> Node:
    """R takes an unquoted baseline as the position of a level."""
    if isinstance(reference, Literal) and type(reference.value) is int:
        return _build_call(call, LEVEL_INDEX, reference)
    return reference


def _parse_contrast(call: Call, node: Node) -> dict[str, Node] | None:
    """Return the options of `factor` for contr.sum, Treatment("a") and the like."""
    name = node.name if isinstance(node, Name) else node.function if isinstance(node, Call) else ""
    if isinstance(node, Literal) and str(node.value).startswith("contr."):
        name = str(node.value)
    name = normalize_function_name(name)
    if name in ("sum", "treatment", "poly", "helmert") and isinstance(node, Name):
        name = f"contr.{name}"
    if name in ("Diff", "contr.sdif"):
        raise FormulaError(
            f"In {call.text}, {name} is not supported. Use Treatment, Sum, Poly or Helmert."
        )
    if name not in _CONTRASTS:
        return None
    options: dict[str, Node] = {"contrast": Literal(_CONTRASTS[name])}
    if name == "contr.SAS":
        options["ref"] = _build_call(call, LEVEL_INDEX, Literal(-1))
    accepted_options = [Option("n")] if name.startswith("contr.") else []
    accepted_options += {
        "Treatment": [Option("reference")],
        "contr.treatment": [Option("base")],
    }.get(name, [])
    for option, value in match_options(node, 0, accepted_options) if isinstance(node, Call) else ():
        if option.name != "n":
            options["ref"] = _to_level_index(call, value) if option.name == "base" else value
    return options


def _rewrite_factor(call: Call) -> Node:
    """Accept a contrast or R's levels as second argument, `labels=`, `ordered=` and `ordered()`."""
    if not call.args:
        return call
    x, *positional = call.args
    options = {normalize_option_name(key): value for key, value in call.keywords}
    added_options: dict[str, Node] = {}
    if positional and (contrast := _parse_contrast(call, positional[0])) is not None:
        added_options, positional = contrast, positional[1:]
    elif (
        positional
        and isinstance(positional[0], Call)
        and positional[0].function in VECTOR_FUNCTIONS
    ):
        added_options, positional = (
            dict(zip(("levels", "labels"), positional, strict=False)),
            positional[2:],
        )
    for key in options.keys() & {"contr", "contrast"}:
        if (contrast := _parse_contrast(call, options[key])) is not None:
            added_options |= contrast
            del options[key]
    if not (added_options or call.function == "ordered" or options.keys() & {"labels", "ordered"}):
        return call
    if positional or options.keys() & added_options.keys():
        raise FormulaError(f"Wrong arguments in {call.text}: name each option, and give it once.")
    options |= added_options
    # Like an ordered column of the data, an ordered factor has treatment contrasts by default.
    options.pop("ordered", None)
    if "labels" in options:
        if "levels" not in options:
            raise FormulaError(
                f"In {call.text}, labels= needs the levels that it names, as in "
                'factor(x, levels=c(0, 1), labels=c("no", "yes")).'
            )
        relabeled = _build_call(call, RELABEL, x, options.pop("levels"), options.pop("labels"))
        return _build_call(call, "factor", resolve_option_constants(relabeled), **options)
    return _add_factor_options(call, x, options)


_REWRITES: dict[str, Callable[[Call], Node]] = {
    **dict.fromkeys(("pnorm", "qnorm", "plogis", "qlogis"), _rewrite_distribution),
    **dict.fromkeys(("pmin", "pmax"), _rewrite_extremum),
    **dict.fromkeys(("as.numeric", "as.integer"), _reject_band_labels),
    "Q": _rewrite_quoted_name,
    "between": _rewrite_between,
    "clip": _rewrite_clip,
    "coalesce": _rewrite_coalesce,
    "cut": _rewrite_cut,
    "factor": _rewrite_factor,
    "ifelse": _rewrite_if_else,
    "interaction": _rewrite_interaction,
    "logical_not": lambda call: _build_call(call, "!", *_get_arguments(call, "x")),
    "negative": lambda call: _build_call(
        call, "I", _build_call(call, "negate", *_get_arguments(call, "x"))
    ),
    "np.var": lambda call: _rewrite_population_moment(call, "var"),
    "ordered": _rewrite_factor,
    "percentile": _rewrite_percentile,
    "reciprocal": lambda call: _build_call(
        call, "I", _build_call(call, "/", Literal(1), *_get_arguments(call, "x"))
    ),
    "relevel": _rewrite_relevel,
    "square": lambda call: _build_call(
        call, "I", _build_call(call, "^", *_get_arguments(call, "x"), Literal(2))
    ),
    "std": lambda call: _rewrite_population_moment(call, "sd"),
    "subtract": _rewrite_subtract,
    "xor": _rewrite_xor,
}
