"""Passes that fit stateful transforms (`scale`, `poly`, splines) and the response levels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigglm.core.arrays import Mask
from bigglm.core.column_types import Types
from bigglm.core.columns import Batch, Column, union_masks
from bigglm.design.factors import Factor, LevelCounts
from bigglm.errors import DataError, format_list
from bigglm.execution.reduction import Stage, UnitContext
from bigglm.execution.scan import Scan
from bigglm.families.base import Family
from bigglm.formula.evaluation import (
    TransformStates,
    evaluate_expression,
    find_stateful_calls,
    get_factor_options,
    report_operand_errors,
    start_transform_fit,
    strip_stateful_calls,
)
from bigglm.formula.levels import to_factor
from bigglm.formula.nodes import Call, Literal, Name, Node
from bigglm.formula.operators import to_floats
from bigglm.formula.registry import LEVELS
from bigglm.formula.sketches import Sketch, SketchRequest, TransformFitGenerator
from bigglm.spec.model_spec import ModelSpec

MAX_CLASSES = 200


def fit_transforms(scan: Scan, spec: ModelSpec) -> TransformStates:
    """Fit all transforms. Independent ones share each pass; nested ones use later passes."""
    transform_states: dict[Node, Mapping[str, Any]] = {}
    pending_calls = find_stateful_calls(*spec.expressions)
    generators: dict[Call, TransformFitGenerator] = {}
    sketches_by_call: dict[Call, Any] = {}
    while pending_calls:
        requests_by_call: dict[Call, Sequence[SketchRequest]] = {}
        for call in list(pending_calls):
            if all(inner in transform_states for inner in find_stateful_calls(*call.children)):
                try:
                    with report_operand_errors(call):
                        if call not in generators:
                            generators[call] = start_transform_fit(call, transform_states)
                        requests_by_call[call] = generators[call].send(
                            sketches_by_call.pop(call, None)
                        )
                except StopIteration as stop:
                    transform_states[call] = stop.value
                    pending_calls.remove(call)
        if requests_by_call:
            sketches = scan.reduce(
                _SketchPass([scan.filter], spec, transform_states, [*requests_by_call.items()]),
                "learn",
            )
            sketches_by_call = dict(zip(requests_by_call, sketches, strict=True))
    return transform_states


def _find_incomplete_rows(batch: Batch, spec: ModelSpec) -> Mask | None:
    """Return a mask of the rows that will be dropped for a missing value."""
    return union_masks(
        *(
            evaluate_expression(strip_stateful_calls(node), batch, {}).missing
            for node in spec.expressions
        )
    )


def _select_counted_rows(
    batch: Batch, spec: ModelSpec, column: Column, dropped: Mask | None = None
) -> tuple[Any, Any]:
    """Return a selector of the valid rows with nonzero weights, and their frequencies."""
    skipped, frequencies = union_masks(column.missing, column.find_invalid_rows(), dropped), None
    for node in spec.weight_expressions:
        weight = evaluate_expression(node, batch, {})
        with report_operand_errors(node, "The weight"):
            values = to_floats(weight)
        is_zero = values == 0
        skipped = union_masks(
            skipped, is_zero if weight.missing is None else is_zero & ~weight.missing
        )
    if spec.freq_weights is not None:
        frequencies = values
        skipped = union_masks(skipped, ~((frequencies > 0) & (frequencies < np.inf)))
    rows = slice(None) if skipped is None else ~skipped
    return rows, None if frequencies is None else frequencies[rows]


@dataclass(frozen=True)
class _SketchPass:
    stages: Sequence[Stage]
    spec: ModelSpec
    transform_states: TransformStates
    requests_by_call: Sequence[tuple[Call, Sequence[SketchRequest]]]

    def map_unit(self, items: Iterator[Batch], context: UnitContext) -> list[list[Sketch]]:
        total = [
            [request.summarize(np.empty(0), None) for request in requests]
            for _, requests in self.requests_by_call
        ]
        for batch in items:
            sketches = []
            has_smooths = any(call.function == "s" for call, _ in self.requests_by_call)
            dropped = _find_incomplete_rows(batch, self.spec) if has_smooths else None
            for call, requests in self.requests_by_call:
                column = evaluate_expression(call.args[0], batch, self.transform_states)
                rows, frequencies = _select_counted_rows(
                    batch, self.spec, column, dropped if call.function == "s" else None
                )
                with report_operand_errors(call):
                    values = (
                        column.take(np.arange(batch.row_count)[rows])
                        if call.function == LEVELS
                        else to_floats(column)[rows]
                    )
                    sketches.append(
                        [request.summarize(values, frequencies) for request in requests]
                    )
            total = self.merge(total, sketches)
        return total

    def merge(self, left: list[list[Sketch]], right: list[list[Sketch]]) -> list[list[Sketch]]:
        merged = []
        for (call, _), *pair in zip(self.requests_by_call, left, right, strict=True):
            with report_operand_errors(call):
                merged.append(
                    [
                        left_sketch.merge(right_sketch)
                        for left_sketch, right_sketch in zip(*pair, strict=True)
                    ]
                )
        return merged


def fit_response_levels(
    scan: Scan, spec: ModelSpec, transform_states: TransformStates
) -> Factor | None:
    """Return the classes, or a binomial factor's two levels (the second is success), or None."""
    response, *failures = spec.response
    if (family := spec.family).has_classes:
        return _build_class_factor(
            scan.reduce(_ResponseLevelPass([scan.filter], spec, transform_states), "learn"),
            response,
            family,
        )
    if failures or not spec.family.counts_trials or not has_levels(response, scan.types):
        return None
    level_counts = scan.reduce(_ResponseLevelPass([scan.filter], spec, transform_states), "learn")
    response_levels = (
        Factor.from_counts(level_counts[0], get_factor_options(response)) if level_counts else None
    )
    if response_levels is not None and response_levels.size != 2:
        raise DataError(
            f"A binomial response needs two levels, but {response.text} has "
            f"{response_levels.size:,}: {format_list(response_levels.labels)}. "
            f"Name the success, as in I({response.text} == {response_levels.labels[-1]!r})."
        )
    return response_levels


def _build_class_factor(
    level_counts: Sequence[LevelCounts], response: Node, family: Family
) -> Factor:
    options = get_factor_options(response)
    classes = Factor.from_counts(level_counts[0], options) if level_counts else None
    if classes is None or not 2 <= classes.size <= MAX_CLASSES:
        raise DataError(
            f"The {family} family needs from 2 to {MAX_CLASSES} classes, but on the usable rows "
            f"{response.text} has {classes.size if classes else 0:,}. Check the filter, or bin a "
            "number with cut()."
        )
    is_unordered = classes.is_text and level_counts[0].order is None
    if family.is_ordered and (
        is_unordered
        or classes.pooled_level is not None
        or classes.values.null_count
        or "ref" in options
    ):
        example = ", ".join(map(repr, classes.labels[:8]))
        raise DataError(
            f"The ordinal family needs the order of the classes, and {response.text} declares "
            f"none. List them from lowest to highest, as in C(response, levels=c({example}))."
        )
    return classes


def has_levels(node: Node, types: Types) -> bool:
    match node:
        case Name(name):
            return types[name] in ("text", "category")
        case Call("I", branches) | Call("ifelse", (_, *branches)):
            return all(has_levels(branch, types) for branch in branches)
        case Call("factor" | "cut" | "as.character" | "interaction") | Literal(str()):
            return True
    return False


@dataclass(frozen=True)
class _ResponseLevelPass:
    stages: Sequence[Stage]
    spec: ModelSpec
    transform_states: TransformStates

    def map_unit(self, items: Iterator[Batch], context: UnitContext) -> list[LevelCounts]:
        node, total = self.spec.response[0], list[LevelCounts]()
        for batch in items:
            column = to_factor(evaluate_expression(node, batch, self.transform_states))
            dropped, family = None, self.spec.family
            if family.has_classes:
                dropped = _find_incomplete_rows(batch, self.spec)
                column = (
                    replace(column, has_declared_order=False)
                    if family.is_ordered and column.is_nominal
                    else column
                )
            codes = column.values[_select_counted_rows(batch, self.spec, column, dropped)[0]]
            if len(codes):
                named_columns = [(node.text, replace(column, values=codes))]
                total = self.merge(total, LevelCounts.from_columns(named_columns, [None] * 4))
        return total

    def merge(self, left: list[LevelCounts], right: list[LevelCounts]) -> list[LevelCounts]:
        return [LevelCounts.merge_all(left + right)] if left and right else left or right
