"""Model frames: evaluate a model's expressions on a batch, drop unusable rows and validate."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from bigglm.core.arrays import Array, Floats, Ints, Mask
from bigglm.core.columns import Batch, Column, union_masks
from bigglm.core.serialization import Record
from bigglm.design.factors import Factor
from bigglm.errors import DataError, FormulaError
from bigglm.formula.evaluation import TransformStates, evaluate_expression, report_operand_errors
from bigglm.formula.fitted_types import build_changed_type_error
from bigglm.formula.hashing import combine_hashes, hash_column
from bigglm.formula.levels import to_factor
from bigglm.formula.nodes import Call, Name, Node, get_column_names, walk_nodes
from bigglm.formula.operators import is_text, to_exact_numbers, to_floats
from bigglm.spec.model_spec import ModelSpec


@dataclass(frozen=True)
class ModelFrame(Record):
    """The usable rows of one batch. Factors still use the batch's codes."""

    y: Array
    # Prior weights (the trials, for a binomial proportion). None represents all ones.
    prior_weight: Floats | None
    frequency: Floats | None
    # The weights of a cbind() response, which multiply the likelihood but not `nobs`.
    copies: Floats | None
    offset: Array | None
    variables: tuple[Column, ...]
    read_row_count: int
    n_dropped: int = 0
    dropped_by_column: Mapping[str, int] = field(default_factory=dict)
    # Per spline, the number of rows outside its boundary knots.
    beyond_knot_counts: Mapping[str, int] = field(default_factory=dict)
    # One hash array per grouping, and the time within a cluster.
    keys: tuple[Array, ...] = ()
    time: Floats | None = None

    def __len__(self) -> int:
        return len(self.y)

    @property
    def nbytes(self) -> int:
        arrays = (
            self.y,
            self.prior_weight,
            self.frequency,
            self.copies,
            self.offset,
            *self.variables,
        )
        return sum(array.nbytes for array in (*arrays, *self.keys, self.time) if array is not None)

    @property
    def weight(self) -> Floats | None:
        return _multiply_weights(self.prior_weight, self.frequency, self.copies)

    def take(self, indices: Ints) -> ModelFrame:
        arrays = {name: getattr(self, name) for name in _ROW_FIELDS}
        return replace(
            self,
            variables=tuple(column.take(indices) for column in self.variables),
            keys=tuple(keys[indices] for keys in self.keys),
            **{name: values[indices] for name, values in arrays.items() if values is not None},
        )


_ROW_FIELDS = ("y", "prior_weight", "frequency", "copies", "offset", "time")


def _multiply_weights(*factors: Floats | None) -> Floats | None:
    product = None
    for factor in factors:
        if factor is not None:
            product = factor if product is None else product * factor
    return product


@dataclass(frozen=True)
class ModelFrameBuilder:
    """Pipeline stage that builds a `ModelFrame` from a `Batch`."""

    spec: ModelSpec
    transform_states: TransformStates
    response_levels: Factor | None

    def __call__(self, batch: Batch) -> ModelFrame:
        return self.build_frame(batch)[0]

    def build_frame(self, batch: Batch) -> tuple[ModelFrame, Mask | None]:
        """Return the usable rows, and a mask of the batch's skipped rows, or None."""
        spec = self.spec
        values = {
            node: evaluate_expression(node, batch, self.transform_states)
            for node in spec.expressions
        }
        missing = union_masks(*(column.missing for column in values.values()))
        dropped = self._count_missing(batch, values, missing)
        prior, frequency = (
            None
            if node is None
            else require_non_negative("weight", node, values[node], batch, missing)
            for node in (spec.weights, spec.freq_weights)
        )
        skipped = union_masks(
            missing, *(weight == 0 for weight in (prior, frequency) if weight is not None)
        )
        copies = None
        if len(spec.response) == 2:
            successes, failures = (
                require_non_negative("count", count_node, values[count_node], batch, skipped)
                for count_node in spec.response
            )
            prior, copies = successes + failures, prior
            skipped = union_masks(skipped, prior == 0)
            with np.errstate(all="ignore"):
                y: Array = successes / prior
        else:
            y = self._encode_response(values[spec.response[0]], batch, skipped)
        for node in (*spec.formula.variables, *spec.offsets):
            require_finite(node, values[node], batch, skipped)
        variables = tuple(to_design_variable(values[node]) for node in spec.formula.variables)
        offset = sum_offsets(spec.offsets, values)
        n_dropped = 0 if missing is None else int(np.count_nonzero(missing))
        frame = ModelFrame(
            y, prior, frequency, copies, offset, variables, batch.read_row_count, n_dropped, dropped
        )
        keys, time = self._compute_group_keys(batch, values, skipped)
        frame = replace(
            frame, beyond_knot_counts=self._count_beyond_knots(batch, skipped), keys=keys, time=time
        )
        if skipped is not None and skipped.any():
            frame = frame.take(np.flatnonzero(~skipped))
        variables_downcast = tuple(
            replace(column, values=_downcast_integers(column.values))
            if column.values.dtype.kind == "i"
            else column
            for column in frame.variables
        )
        return replace(frame, y=_downcast_integers(frame.y), variables=variables_downcast), skipped

    def _compute_group_keys(
        self, batch: Batch, values: Mapping[Node, Column], skipped: Mask | None
    ) -> tuple[tuple[Array, ...], Floats | None]:
        keys, time = [], None
        for nodes in self.spec.groupings:
            columns = [evaluate_expression(node, batch, {}) for node in nodes]
            for node, column in (
                () if self.spec.groups_by_row_values else zip(nodes, columns, strict=True)
            ):
                require_finite(node, column, batch, skipped)
            keys.append(combine_hashes(map(hash_column, columns), batch.row_count))
        if (time_node := self.spec.time) is not None:
            require_finite(time_node, values[time_node], batch, skipped)
            with report_operand_errors(time_node, "The time"):
                time = to_floats(values[time_node])
        return tuple(keys), time

    def _count_beyond_knots(self, batch: Batch, skipped: Mask | None) -> dict[str, int]:
        counts = {}
        for call, transform_state in self.transform_states.items():
            if (
                isinstance(call, Call)
                and "knots" in transform_state
                and not transform_state.get("cyclic")
            ):
                column = evaluate_expression(call.args[0], batch, self.transform_states)
                x, knots = to_exact_numbers(column), np.array(transform_state["knots"])
                outside, ignored = (
                    (x < knots[0]) | (x > knots[-1]),
                    union_masks(skipped, column.missing),
                )
                counts[call.text] = int(
                    np.count_nonzero(outside if ignored is None else outside & ~ignored)
                )
        return counts

    def _count_missing(
        self, batch: Batch, values: Mapping[Node, Column], missing: Mask | None
    ) -> dict[str, int]:
        """Return, per column, the number of dropped rows on which it is missing."""
        if missing is None:
            return {}
        missing_by_column: dict[str, Mask] = {}
        for node, column in values.items():
            for name in get_column_names(node):
                column_missing = batch.columns[name].missing
                if column_missing is not None and column.missing is not None:
                    missing_by_column[name] = missing_by_column.get(name, False) | (
                        column_missing & column.missing
                    )
        counts = {name: int(np.count_nonzero(mask)) for name, mask in missing_by_column.items()}
        for name, count in counts.items():
            if count and self.spec.arguments.missing == "error":
                file = batch.get_source_file(int(missing_by_column[name].argmax()))
                raise DataError(
                    f"Column {name!r} has missing values in {file}. "
                    "Impute them, or pass missing='drop' to exclude those rows."
                )
        return {name: count for name, count in counts.items() if count}

    def _encode_response(self, column: Column, batch: Batch, skipped: Mask | None) -> Array:
        node, family = self.spec.response[0], self.spec.family
        require_finite(node, column, batch, skipped)
        if self.response_levels is not None:
            column = to_factor(column)
            if is_text(column) != self.response_levels.is_text:
                description = "text" if is_text(column) else "numbers"
                raise build_changed_type_error(node.text, description, batch.origins[0][0])
            y: Array = self.response_levels.lookup_levels(column.levels)[column.values]
            requirement = (
                f"The response must be {' or '.join(map(repr, self.response_levels.labels))}"
            )
            _reject_invalid_rows(
                y < 0,
                skipped,
                batch,
                column,
                requirement,
                "Correct them or filter them with where=.",
            )
            return y
        if is_text(column):
            raise DataError(
                f"The response {node.text} is text, but the {family} family needs numbers. Use "
                f"family='binomial' for two levels, or types={{{node.text!r}: 'number'}}."
            )
        with report_operand_errors(node, "The response"):
            y = to_exact_numbers(column)
        y = y.view(np.int8) if y.dtype == bool else y
        if len(y) and np.isfinite([family.support.low, family.support.high]).any():
            extremes = np.array([np.fmin.reduce(y), np.fmax.reduce(y)])
            if family.support.excludes(extremes).any():
                requirement = f"The {family} family needs {family.support.describe(node.text)}"
                remedy = "Filter them out with where=, or choose another family."
                if family.counts_trials:
                    remedy = "For counts, write cbind(successes, failures)."
                _reject_invalid_rows(
                    family.support.excludes(y), skipped, batch, column, requirement, remedy
                )
        return y


def to_design_variable(column: Column) -> Column:
    """Convert a validated column for the design: booleans become factors, masks are removed."""
    column = to_factor(column) if column.value_type == "boolean" else column
    if column.missing is None and column.undefined is None:
        return column
    return replace(column, missing=None, undefined=None)


def sum_offsets(nodes: Iterable[Node], values: Mapping[Node, Column]) -> Array | None:
    total = None
    for node in nodes:
        with report_operand_errors(node, "The offset"):
            offset = to_exact_numbers(values[node])
        total = offset if total is None else np.add(total, offset, dtype=np.float64)
    return total


def require_finite(node: Node, column: Column, batch: Batch, skipped: Mask | None) -> None:
    is_invalid = column.find_invalid_rows()
    if (
        is_invalid is None
        or not (is_invalid := is_invalid if skipped is None else is_invalid & ~skipped).any()
    ):
        return
    row = int(is_invalid.argmax())
    inputs = ", ".join(
        f"{name} = {batch.columns[name].format_value(row)}" for name in get_column_names(node)
    )
    if not inputs:
        raise FormulaError(f"{node.text} has no finite value on any row. Change the expression.")
    function_names = {
        descendant.function for descendant in walk_nodes(node) if isinstance(descendant, Call)
    }
    problem, remedy = "infinite or undefined", "correct them"
    if not isinstance(node, Name):
        remedy = "change the expression"
    if column.value_type == "factor" and "cut" in function_names:
        problem, remedy = "outside the breaks", "widen the breaks (or set include.lowest=TRUE)"
    elif column.value_type == "factor":
        problem = "infinite, undefined or not among the given levels"
    raise DataError(
        f"{node.text} is {problem} on some rows of {batch.get_source_file(row)} (first: {inputs}). "
        f"Filter those rows out with where=, or {remedy}."
    )


def require_non_negative(
    role: str, node: Node, column: Column, batch: Batch, skipped: Mask | None
) -> Floats:
    require_finite(node, column, batch, skipped)
    with report_operand_errors(node, f"The {role}"):
        values = to_floats(column)
    requirement = f"A {role} must not be negative ({node.text} >= 0)"
    _reject_invalid_rows(
        values < 0, skipped, batch, column, requirement, "Correct them or filter them with where=."
    )
    return values


def _reject_invalid_rows(
    is_invalid: Mask,
    skipped: Mask | None,
    batch: Batch,
    column: Column,
    requirement: str,
    remedy: str,
) -> None:
    is_invalid = is_invalid if skipped is None else is_invalid & ~skipped
    if is_invalid.any():
        row = int(is_invalid.argmax())
        raise DataError(
            f"{requirement}, but {batch.get_source_file(row)} has other values "
            f"(first: {column.format_value(row)}). {remedy}"
        )


def _downcast_integers(values: Array) -> Array:
    """Cast integers to the smallest dtype that represents them, to reduce cache memory."""
    if values.dtype.kind not in "iu" or values.itemsize == 1 or not len(values):
        return values
    minimum, maximum = values.min(), values.max()
    for dtype in (np.int8, np.int16, np.int32):
        if np.iinfo(dtype).min <= minimum and maximum <= np.iinfo(dtype).max:
            return values.astype(dtype, copy=False)
    return values
