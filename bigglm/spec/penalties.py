"""Penalties, priors and bounds, parsed from objects, strings or job file tables."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from bigglm.errors import UsageError, require_choice
from bigglm.formula.evaluation import evaluate_constant
from bigglm.formula.nodes import Call, Name, Node
from bigglm.formula.parser import parse_expression

Bounds = Mapping[str, tuple[float | None, float | None]]

MAX_ALPHAS, MAX_FOLDS = 1000, 100


def _require_number(name: str, value: object, low: float, high: float = math.inf) -> None:
    is_valid = (
        isinstance(value, numbers.Real) and low <= float(value) <= high and math.isfinite(value)
    )
    if not is_valid or isinstance(value, bool):
        valid_range = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise UsageError(f"{name} must be a number {valid_range}, not {value!r}.")


@dataclass(frozen=True)
class ElasticNet:
    """Elastic net penalty, which includes the lasso and ridge regression.

    The fit minimizes glmnet's objective, ``deviance / (2 * sum(w)) + alpha * sum(f * p(s * b))``
    with ``p(x) = l1_ratio * abs(x) + (1 - l1_ratio) * x**2 / 2``. Here ``w`` are the weights, ``b``
    the coefficients, ``s`` the standard deviations of their columns and ``f`` the penalty factors.
    The intercept is not penalized.

    Parameters
    ----------
    alpha : float or {"cv", "path"}
        Penalty weight, at least 0. "cv" selects it from a regularization path by cross-validation.
        "path" fits the path and uses its last, smallest value.
    l1_ratio : float, default 1.0
        Fraction of the penalty that is L1: 1 is the lasso, and 0 is ridge regression.
    standardize : bool, default True
        Whether to penalize standardized coefficients. If False, ``s`` is 1.
    factors : mapping of str to float, optional
        Penalty factors by term or coefficient name; 0 means unpenalized. The factors are rescaled
        to a mean of 1.
    alphas : int or sequence of float, default 100
        The values on the path, or their number (at most 1000). A generated path descends from the
        smallest alpha at which all penalized coefficients are zero.
    folds : int, default 5
        Number of cross-validation folds, from 2 to 100. A row's fold depends on its values, not on
        its file or position.
    seed : int, default 0
        Seed of the assignment of rows to folds.
    fold_by : str, optional
        Expression, such as an ID column, whose equal values share a fold. Integers up to `folds`
        are used as fold numbers.
    rule : {"min", "1se"}, default "min"
        "min" selects the alpha with the minimum cross-validated deviance, and "1se" the largest
        alpha within one standard error of that minimum.

    Raises
    ------
    UsageError
        If a parameter has the wrong type or is out of range.
    """

    alpha: float | str
    l1_ratio: float = 1.0
    standardize: bool = True
    _: KW_ONLY
    factors: Mapping[str, float] = field(default_factory=dict)
    alphas: int | Sequence[float] = 100
    folds: int = 5
    seed: int = 0
    fold_by: str | None = None
    rule: str = "min"

    def __post_init__(self) -> None:
        if isinstance(self.alpha, str):
            require_choice("value for alpha:", self.alpha, ("cv", "path"))
        else:
            _require_number("alpha", self.alpha, 0)
        _require_number("l1_ratio", self.l1_ratio, 0, 1)
        _require_number("folds", self.folds, 2, MAX_FOLDS)
        _require_number("seed", self.seed, 0)
        require_choice("rule", self.rule, ("min", "1se"))
        if self.standardize not in (True, False) or not isinstance(self.factors, Mapping):
            raise UsageError(
                "standardize must be True or False, and factors a dict by term, not "
                f"standardize={self.standardize!r:.40} and factors={self.factors!r:.80}."
            )
        for term, factor in self.factors.items():
            _require_number(f"The penalty factor of {term}", factor, 0)
        normalized: dict[str, Any] = {
            "factors": {str(term): float(factor) for term, factor in self.factors.items()}
        }
        if isinstance(self.alphas, numbers.Integral | str) or not hasattr(self.alphas, "__len__"):
            _require_number("alphas", self.alphas, 2, MAX_ALPHAS)
            normalized["alphas"] = int(self.alphas)
        else:
            _require_number("The number of alphas", len(self.alphas), 1, MAX_ALPHAS)
            for alpha in self.alphas:  # type: ignore[union-attr]
                _require_number("Each of alphas", alpha, 0)
            normalized["alphas"] = tuple(sorted(map(float, set(self.alphas)), reverse=True))  # type: ignore[arg-type]
        # NumPy scalars cannot be serialized to a model file.
        normalized |= {
            "folds": int(self.folds),
            "seed": int(self.seed),
            "l1_ratio": float(self.l1_ratio),
        }
        normalized["alpha"] = self.alpha if isinstance(self.alpha, str) else float(self.alpha)
        for name, value in (normalized | {"standardize": bool(self.standardize)}).items():
            object.__setattr__(self, name, value)

    @property
    def name(self) -> str:
        """Display name: "ridge", "lasso", or "elastic net" followed by `l1_ratio`."""
        return {0.0: "ridge", 1.0: "lasso"}.get(self.l1_ratio, f"elastic net ({self.l1_ratio:g})")


@dataclass(frozen=True)
class NormalPrior:
    """Independent zero-mean normal priors on all coefficients except the intercept.

    Parameters
    ----------
    scale : float
        Prior standard deviation of each unstandardized coefficient, from 1e-100 to 1e100.

    Raises
    ------
    UsageError
        If `scale` is not a number in that range.
    """

    scale: float

    def __post_init__(self) -> None:
        _require_number("A prior's scale", self.scale, 1e-100, 1e100)
        object.__setattr__(self, "scale", float(self.scale))


_ELASTIC_NET_PRESETS: dict[str, dict[str, float]] = {
    "lasso": {},
    "ridge": {"l1_ratio": 0},
    "elastic_net": {},
}


def parse_penalty(argument: object) -> ElasticNet | str | None:
    """Parse an `ElasticNet`, "firth", a string such as "lasso(0.01)", or a dict of fields."""
    if argument is None or isinstance(argument, ElasticNet):
        return argument
    if isinstance(argument, str) and argument.strip().lower() == "firth":
        return "firth"
    return _parse_specification(
        "penalty", argument, ElasticNet, _ELASTIC_NET_PRESETS, "'firth' or 'lasso(0.01)'"
    )


def parse_prior(argument: object) -> NormalPrior | None:
    """Convert the `prior` argument: None, a `NormalPrior`, a mapping or a string."""
    if argument is None or isinstance(argument, NormalPrior):
        return argument
    return _parse_specification("prior", argument, NormalPrior, {"normal": {}}, "'normal(2.5)'")


def _parse_specification[T](
    role: str,
    argument: object,
    specification_type: Callable[..., T],
    presets: Mapping[str, Any],
    example: str,
) -> T:
    def evaluate_option(node: Node) -> Any:
        if isinstance(node, Call) and node.function == "c" and node.keywords:
            return {key: evaluate_option(child) for key, child in node.keywords}
        return node.name if isinstance(node, Name) else evaluate_constant(node)

    args: Sequence[Any] = ()
    fields = argument
    if isinstance(argument, str) and isinstance(call := parse_expression(argument), Call):
        require_choice(role, call.function, presets)
        args = list(map(evaluate_option, call.args))
        fields = presets[call.function] | {
            key: evaluate_option(node) for key, node in call.keywords
        }
    if not isinstance(fields, Mapping):
        raise UsageError(
            f"{role} must be a bigglm.{specification_type.__name__}, "
            f"or text such as {example}, not {argument!r}."
        )
    options = dataclasses.fields(specification_type)  # type: ignore[arg-type]
    for key in fields:
        require_choice(f"option of the {role}:", key, [option.name for option in options])
    try:
        return specification_type(*args, **fields)
    except TypeError as error:
        raise UsageError(
            f"Wrong arguments for the {role}: {str(error).partition(') ')[2]}."
        ) from None


def parse_bounds(argument: object) -> Bounds:
    """Parse (low, high) pairs by coefficient or term. None or an infinity means unbounded."""
    try:
        bounds = {
            str(name): (_parse_bound(low, -math.inf), _parse_bound(high, math.inf))
            for name, (low, high) in dict(argument or {}).items()  # type: ignore[call-overload]
        }
    except TypeError, ValueError:
        raise UsageError(
            f"bounds must map names to pairs, as in {{'age': (0, None)}}, not {argument!r:.80}."
        ) from None
    for name, (low, high) in bounds.items():
        if low is not None and high is not None and low > high:
            raise UsageError(
                f"In bounds, the lower bound of {name} exceeds the upper: {low:g} > {high:g}."
            )
    return bounds


def _parse_bound(argument: Any, unbounded_value: float) -> float | None:
    if argument is None or float(argument) == unbounded_value:
        return None
    if not math.isfinite(float(argument)):
        raise ValueError
    return float(argument)
