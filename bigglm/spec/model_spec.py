"""The model specification: the arguments of a fit, parsed once and validated."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bigglm.errors import FormulaError, UsageError
from bigglm.families.base import Family
from bigglm.families.likelihood import is_quadratic
from bigglm.families.links import Link
from bigglm.formula.conditions import parse_condition, parse_rowwise_expression
from bigglm.formula.evaluation import validate_expression
from bigglm.formula.idioms import resolve_named_constants
from bigglm.formula.nodes import (
    RANDOM_INTERCEPT,
    Call,
    Name,
    Node,
    build_column_node,
    get_column_names,
    is_call,
)
from bigglm.formula.parser import parse_expression
from bigglm.formula.terms import Formula, expand_formula
from bigglm.spec.arguments import FitArguments
from bigglm.spec.features import PLAIN_FEATURES, Feature, validate_features
from bigglm.spec.penalties import ElasticNet

_expand_formula_cached = functools.lru_cache(maxsize=64)(expand_formula)


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A parsed model. Build it with `build_spec`.

    Attributes
    ----------
    arguments : FitArguments
        What the user requested.
    family : Family
        The requested family with a value for each parameter: the initial value during a fit, and
        the estimate in its result.
    data_columns : tuple of str
        The data's column names, if the formula has a dot, or if an expression uses T, F, pi or NA,
        which are constants unless they are column names.
    response : tuple of Node
        One expression, or the successes and the failures.
    groupings : tuple of tuple of Node
        For each clustering, or for the cross-validation folds, the expressions whose values
        together identify a row's group.
    groups_by_row_values : bool
        Whether the only grouping is by all of a row's values, with missing as an ordinary value.
    time : Node or None
        Orders the rows of a cluster under an AR(1) correlation.
    """

    arguments: FitArguments
    family: Family
    features: Feature
    data_columns: tuple[str, ...]
    formula: Formula
    response: tuple[Node, ...]
    offsets: tuple[Node, ...]
    weights: Node | None
    freq_weights: Node | None
    where: Node | None
    groupings: tuple[tuple[Node, ...], ...] = ()
    groups_by_row_values: bool = False
    time: Node | None = None

    @property
    def link(self) -> Link:
        return self.arguments.link

    @property
    def is_plain(self) -> bool:
        """Whether the fit minimizes the unpenalized deviance of one linear predictor."""
        return self.features in PLAIN_FEATURES

    @property
    def is_quadratic(self) -> bool:
        return is_quadratic(self.family, self.link)

    @property
    def is_robust(self) -> bool:
        return bool(self.features & (Feature.ROBUST_ERRORS | Feature.CLUSTERS))

    @property
    def estimated_family_parameters(self) -> dict[str, float]:
        """The current values of the family's parameters that the user did not fix, by name."""
        return self.family.get_parameters() if Feature.FAMILY_PARAMETER in self.features else {}

    @property
    def weight_expressions(self) -> list[Node]:
        return [node for node in (self.weights, self.freq_weights) if node is not None]

    @property
    def expressions(self) -> Sequence[Node]:
        """The expressions of the model frame. The row filter, `where`, is not one of them."""
        groupings = () if self.groups_by_row_values else self.groupings
        groups = [node for nodes in (*groupings, (self.time,)) for node in nodes if node]
        return [
            *self.response,
            *self.formula.variables,
            *self.offsets,
            *self.weight_expressions,
            *groups,
        ]

    @property
    def columns(self) -> list[str]:
        return get_column_names(*self.expressions)

    @property
    def checkpoint_key(self) -> str:
        """A string that differs between any two different specifications."""
        components = [(type(c).__qualname__, vars(c)) for c in (self.family, self.link)]
        options = vars(self.arguments) | {"family": None, "link": None}
        return repr([components, options, self.features, self.data_columns])


def build_spec(
    arguments: FitArguments, data_columns: Sequence[str] = (), family: Family | None = None
) -> ModelSpec:
    """Parse and validate `arguments`. `family` supplies an earlier estimate of theta or the power.

    Raises
    ------
    FormulaError
        If the formula or an expression is invalid.
    UsageError
        If the link does not suit the family, or two features cannot be combined.
    """
    family = family or arguments.family.get_initial_family()
    family.require_link(arguments.link)
    formula = _expand_formula_cached(arguments.formula, tuple(data_columns))
    features = _find_features(arguments, formula)
    validate_features(features)
    offset_argument = () if arguments.offset is None else (parse_expression(arguments.offset),)
    spec = ModelSpec(
        arguments=arguments,
        family=family,
        features=features,
        data_columns=tuple(data_columns),
        formula=formula,
        response=_parse_response(formula.response, family),
        offsets=(*formula.offsets, *offset_argument),
        weights=parse_condition(arguments.weights),
        freq_weights=parse_condition(arguments.freq_weights),
        where=parse_condition(arguments.where),
    )
    spec = _add_groupings(_resolve_constants(spec) if data_columns else spec)
    _validate_expressions(spec)
    return spec


def _find_features(arguments: FitArguments, formula: Formula) -> Feature:
    family, penalty = arguments.family, arguments.penalty
    is_requested = {
        Feature.CLASSES: family.has_classes,
        Feature.FAMILY_PARAMETER: family.get_initial_family() is not family,
        Feature.ELASTIC_NET: isinstance(penalty, ElasticNet),
        Feature.PENALTY_PATH: isinstance(penalty, ElasticNet) and isinstance(penalty.alpha, str),
        Feature.FIRTH: penalty == "firth",
        Feature.PRIOR: arguments.prior,
        Feature.BOUNDS: arguments.bounds,
        Feature.SMOOTHS: formula.has_call("s"),
        Feature.RANDOM_EFFECTS: formula.has_call(RANDOM_INTERCEPT),
        Feature.GEE: arguments.correlation,
        Feature.CORRELATED_ROWS: arguments.correlation not in (None, "independence"),
        Feature.ROBUST_ERRORS: arguments.cov != "model",
        Feature.LEVERAGE_CORRECTION: arguments.cov in ("HC2", "HC3"),
        Feature.CLUSTERS: arguments.cluster,
        Feature.FREQUENCY_WEIGHTS: arguments.freq_weights,
    }
    return Feature(sum(feature.value for feature in Feature if is_requested[feature]))


def _resolve_constants(spec: ModelSpec) -> ModelSpec:
    resolve = functools.partial(resolve_named_constants, column_names=frozenset(spec.data_columns))
    formula = replace(
        spec.formula,
        variables=tuple(map(resolve, spec.formula.variables)),
        offsets=tuple(map(resolve, spec.formula.offsets)),
    )
    return replace(
        spec,
        formula=formula,
        response=tuple(map(resolve, spec.response)),
        offsets=tuple(map(resolve, spec.offsets)),
        weights=spec.weights and resolve(spec.weights),
        freq_weights=spec.freq_weights and resolve(spec.freq_weights),
        where=spec.where and resolve(spec.where),
    )


def _add_groupings(spec: ModelSpec) -> ModelSpec:
    arguments, penalty = spec.arguments, spec.arguments.penalty
    if isinstance(penalty, ElasticNet) and penalty.alpha == "cv":
        if penalty.fold_by:
            return replace(spec, groupings=((parse_rowwise_expression(penalty.fold_by),),))
        # A row is identified by all its values except its frequency weight.
        names = sorted(set(spec.columns) - set(get_column_names(spec.freq_weights)))
        values = tuple(map(build_column_node, names))
        return replace(spec, groupings=(values,), groups_by_row_values=True)
    clusters = tuple(map(_parse_cluster, arguments.cluster))
    intersection = [clusters] if len(clusters) == 2 else []
    groupings = (*((node,) for node in clusters), *intersection)
    return replace(spec, groupings=groupings, time=_parse_time(arguments.correlation))


def _validate_expressions(spec: ModelSpec) -> None:
    for node in (*spec.response, *spec.offsets):
        if is_call(node, "s"):
            raise FormulaError(f"{node.text} can only be a term, on the right of the ~.")
    if spec.family.is_ordered and not spec.formula.has_intercept:
        raise FormulaError("An ordinal model needs its intercept, which becomes the thresholds.")
    if spec.family.has_classes and not spec.family.is_ordered and spec.offsets:
        raise FormulaError(
            "A multinomial model takes no offset: it would not say which class it is for."
        )
    for node in spec.expressions:
        validate_expression(node)


def _parse_response(node: Node, family: Family) -> tuple[Node, ...]:
    if not (isinstance(node, Call) and node.function == "cbind"):
        return (node,)
    if len(node.args) != 2 or node.keywords or not family.counts_trials:
        raise FormulaError(
            f"Cannot use {node.text} with the {family} family. "
            "Write cbind(successes, failures), with family='binomial' or 'quasibinomial'."
        )
    return node.args


def _parse_cluster(text: str) -> Node:
    """Parse a cluster. Reject `a + b`: it is two-way in R, but as a sum it would merge groups."""
    match node := parse_rowwise_expression(text):
        case Call("+" | "-" | "*" | "/" | "^", (Name(first), Name(second))):
            raise UsageError(
                f"cluster={text!r} is ambiguous. For two-way clustering, pass "
                f"cluster={[first, second]} (--cluster twice). For one cluster per pair, add a "
                f"column that names the pair. For arithmetic, write I({text})."
            )
    return node


def _parse_time(correlation: str | None) -> Node | None:
    match None if correlation is None else parse_expression(correlation):
        case None | Name("independence" | "exchangeable"):
            return None
        case Call("ar1", (time,), ()):
            return parse_rowwise_expression(
                time.text if isinstance(time, Call) else f"`{time.text}`"
            )
    raise UsageError(
        f"Unknown correlation {correlation!r}. Choose independence, exchangeable, or "
        "ar1(time) with the column that orders each cluster's rows."
    )
