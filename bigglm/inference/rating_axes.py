"""The axes of a rating table: a factor's levels, or a numeric variable's values or bands."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from bigglm.core.arrays import Array, Floats, Ints
from bigglm.core.column_types import Types
from bigglm.design.design import Design, Term
from bigglm.design.factors import Factor
from bigglm.design.reference_grid import build_term_rows, evaluate_variable
from bigglm.formula.evaluation import apply_transform, get_cut_bands
from bigglm.formula.nodes import Call, Name, Node, build_column_node, get_column_names, walk_nodes
from bigglm.formula.registry import LEVELS
from bigglm.inference.rating_bands import MAX_DISTINCT_VALUES, Bands, Domain, Profile

MAX_TABLE_ROWS = 1_000_000
# The maximum relative difference between the product of the tables and `predict`.
LOOKUP_TOLERANCE = 1e-3
# Limits on the points, and on points times cells of the other axes, sampled for one variable.
_MAX_PROFILE_POINTS, _MAX_PROFILE_CELLS = 500_000, 2_000_000
# A variable's profile is sampled at about this many values of each variable that it crosses.
_CROSSED_STEP_COUNT = 16
_CELLS_PER_CHUNK = 20_000
PER_UNIT = "per unit"


@dataclass(frozen=True)
class Axis:
    node: Node
    keys: pd.Index
    # The input of `build_term_rows` at each key, for each variable that varies along this axis.
    values: Mapping[int, Array]
    # For a curve: the keys, in ascending order.
    points: Floats | None = None
    note: str = ""
    # For bands, including those of cut(): the columns low and high.
    edges: Mapping[str, Floats] = field(default_factory=dict)
    is_per_unit: bool = False


@dataclass(frozen=True)
class _TermLayout:
    """A term's variables, grouped by axis type. Keys and list items are variable indices."""

    term: Term
    # Factors and per-unit variables, whose keys do not depend on the bands.
    fixed_axes: Mapping[int, Axis]
    curves: Mapping[Node, Sequence[int]]

    def count_rows(self, band_counts: Mapping[Node, int]) -> int:
        fixed_count = math.prod(len(axis.keys) for axis in self.fixed_axes.values())
        return fixed_count * math.prod(band_counts[argument] for argument in self.curves)

    def build_axes(self, design: Design, bands: Mapping[Node, Bands]) -> list[Axis]:
        axes = dict(self.fixed_axes)
        for argument, members in self.curves.items():
            axes[members[0]] = _build_curve_axis(design, argument, members, bands[argument])
        return [axes[index] for index in sorted(axes)]


def get_curve_argument(design: Design, index: int, types: Types) -> Node:
    """Return the x-axis of a numeric variable's curve: its column, if it depends only on that."""
    node = design.formula.variables[index]
    names = get_column_names(node)
    handles_missing = any(
        isinstance(child, Call) and child.function in ("is.na", "is.finite")
        for child in walk_nodes(node)
    )
    if len(names) == 1 and types[names[0]] in ("number", "integer") and not handles_missing:
        return build_column_node(names[0])
    return node.args[0] if isinstance(node, Call) and node in design.transform_states else node


def map_cells(axes: Sequence[Axis], function: Callable[[Mapping[int, Array]], Array]) -> Array:
    """Apply `function` to the variables' values in all cells. Each axis gives one dimension."""
    shape = tuple(len(axis.keys) for axis in axes)
    cell_count, chunks = math.prod(shape), []
    for start in range(0, cell_count, _CELLS_PER_CHUNK):
        cells = np.arange(start, min(start + _CELLS_PER_CHUNK, cell_count))
        values = {
            index: axis_values[..., key_indices]
            for axis, key_indices in zip(axes, np.unravel_index(cells, shape), strict=True)
            for index, axis_values in axis.values.items()
        }
        chunks.append(function(values))
    return np.concatenate(chunks).reshape(shape)


def compute_effects(design: Design, term: Term, axes: Sequence[Axis], coef: Floats) -> Floats:
    """Return the term's part of the linear predictor in each cell."""
    return map_cells(axes, lambda values: build_term_rows(design, term, values) @ coef)


def choose_axes(
    design: Design, types: Types, coef: Floats, data_domains: Mapping[Node, Domain] | None
) -> tuple[list[list[Axis]], bool]:
    """Return each term's axes, and whether `MAX_TABLE_ROWS` made some bands too wide.

    A variable has the same bands in every table, so errors of terms that cancel also cancel.
    Without `data_domains`, a curve spans the range that its transform has stored.
    """
    domains = dict(data_domains or {})
    layouts = [
        _lay_out_term(design, term, types, domains, data_domains is not None)
        for term in design.terms
    ]
    bands = {argument: Bands(domain.values) for argument, domain in domains.items()}
    counts = {
        argument: len(domain.values) if domain.is_complete else MAX_DISTINCT_VALUES
        for argument, domain in domains.items()
    }
    oversized = [layout for layout in layouts if layout.count_rows(counts) > MAX_TABLE_ROWS]
    banded = [
        argument
        for argument, domain in domains.items()
        if not domain.is_complete or any(argument in layout.curves for layout in oversized)
    ]
    # The errors of the variables add up on the log scale. 5% is a margin for sampling.
    tolerance = 0.95 * math.log1p(LOOKUP_TOLERANCE) / max(len(banded), 1)
    profiles = {
        argument: _sample_profile(design, coef, layouts, domains, argument, tolerance)
        for argument in banded
    }
    bands |= {argument: profile.partition(tolerance) for argument, profile in profiles.items()}
    counts = {argument: len(argument_bands.points) for argument, argument_bands in bands.items()}
    limits = _limit_band_counts(layouts, counts, banded)
    for argument in (argument for argument in banded if limits[argument] < counts[argument]):
        bands[argument] = profiles[argument].partition_within(tolerance, limits[argument])
    return [layout.build_axes(design, bands) for layout in layouts], limits != counts


def _lay_out_term(
    design: Design, term: Term, types: Types, domains: dict[Node, Domain], has_data: bool
) -> _TermLayout:
    """Without data, also extend `domains` by the stored range of each curve."""
    factors = design.get_factor_indices(term)
    fixed_axes = {index: _build_level_axis(design, index) for index in factors}
    curves: dict[Node, list[int]] = {}
    for index in (index for index in term.variables if index not in factors):
        node = design.formula.variables[index]
        if has_data:
            argument = get_curve_argument(design, index, types)
        elif isinstance(node, Call) and (bounds := _get_fitted_range(design, index)):
            argument = node.args[0]
            is_integer = isinstance(argument, Name) and types[argument.name] == "integer"
            bounds = [*bounds, *(domains[argument].values if argument in domains else ())]
            domains[argument] = Domain.from_range(min(bounds), max(bounds), is_integer)
        else:
            fixed_axes[index] = _build_per_unit_axis(design, index)
            continue
        curves.setdefault(argument, []).append(index)
    return _TermLayout(term, fixed_axes, curves)


def _sample_profile(
    design: Design,
    coef: Floats,
    layouts: Sequence[_TermLayout],
    domains: Mapping[Node, Domain],
    argument: Node,
    tolerance: float,
) -> Profile:
    """Bound the change along `argument` by its maximum over the cells of the other axes."""
    layouts = [layout for layout in layouts if argument in layout.curves]
    crossed = {
        node: Bands(domain.sample_points(_CROSSED_STEP_COUNT)) for node, domain in domains.items()
    }
    counts = {node: len(bands.points) for node, bands in crossed.items()} | {argument: 1}
    cell_count = max(layout.count_rows(counts) for layout in layouts)

    def compute_chunk(low: Floats, high: Floats) -> Floats:
        bands = crossed | {argument: Bands(np.concatenate([low, high]))}
        # Terms with the same axes are summed first, since their changes may cancel.
        changes: dict[tuple[Node, ...], Floats] = {}
        for layout in layouts:
            axes = sorted(layout.build_axes(design, bands), key=lambda axis: axis.node.text)
            position = next(
                i for i, axis in enumerate(axes) if axis.points is bands[argument].points
            )
            effects = np.moveaxis(compute_effects(design, layout.term, axes, coef), position, 0)
            at_low, at_high = effects.reshape(2, len(low), -1)
            key = tuple(axis.node for axis in axes)
            changes[key] = changes.get(key, 0) + (at_high - at_low)
        return np.sum([np.abs(change).max(axis=1) for change in changes.values()], axis=0)

    def compute_change(low: Floats, high: Floats) -> Floats:
        size = max(_MAX_PROFILE_CELLS // (2 * cell_count), 1)
        with np.errstate(all="ignore"):
            chunks = [
                compute_chunk(low[start : start + size], high[start : start + size])
                for start in range(0, len(low), size)
            ]
        change = np.concatenate([np.empty(0), *chunks])
        return np.where(np.isfinite(change), change, np.nan)

    max_points = min(_MAX_PROFILE_POINTS, _MAX_PROFILE_CELLS // cell_count)
    return Profile.sample(domains[argument], compute_change, tolerance, max_points)


def _limit_band_counts(
    layouts: Sequence[_TermLayout], counts: Mapping[Node, int], banded: Sequence[Node]
) -> dict[Node, int]:
    """Reduce the longest banded axis of each table until it has at most `MAX_TABLE_ROWS`."""
    limits = dict(counts)
    for layout in layouts:
        arguments = [argument for argument in layout.curves if argument in banded]
        while arguments and layout.count_rows(limits) > MAX_TABLE_ROWS:
            longest = max(arguments, key=limits.__getitem__)
            if limits[longest] <= 2:
                break
            limits[longest] = limits[longest] * 49 // 50
    return limits


def _build_level_axis(design: Design, index: int) -> Axis:
    node, factor = design.formula.variables[index], design.get_factor(index)
    levels: Ints = np.arange(factor.size)
    edges = _get_band_edges(design, node, factor)
    if edges:
        levels = np.argsort(edges["low"], kind="stable")
    keys = pd.Index(factor.labels, name=node.text)[levels]
    return Axis(
        node, keys, {index: levels}, edges={side: values[levels] for side, values in edges.items()}
    )


def _get_band_edges(design: Design, node: Node, factor: Factor) -> dict[str, Floats]:
    """Return the edges of `cut` bands. They are NaN for the pooled and the missing level."""
    while isinstance(node, Call) and node.function in ("factor", LEVELS):
        node = node.args[0]
    if not (isinstance(node, Call) and node.function == "cut"):
        return {}
    breaks, labels = get_cut_bands(node, design.transform_states)
    bands = pd.DataFrame({"low": breaks[:-1], "high": breaks[1:]}, labels).reindex(factor.labels)
    return {side: bands[side].to_numpy(float) for side in ("low", "high")}


def _get_fitted_range(design: Design, index: int) -> Sequence[float]:
    transform_state = design.transform_states.get(design.formula.variables[index], {})
    if "knots" in transform_state:
        return transform_state["knots"][0], transform_state["knots"][-1]
    if transform_state.get("centres"):
        mean, deviation = transform_state["centres"][0], transform_state["scales"][1]
        return mean - 2.5 * deviation, mean + 2.5 * deviation
    return ()


def _build_per_unit_axis(design: Design, index: int) -> Axis:
    node, labels = design.formula.variables[index], design.variables[index].get_column_labels(True)
    keys = [f"{PER_UNIT} of [{label}]" for label in labels] if len(labels) > 1 else [PER_UNIT]
    note = f"Raise the relativity to the power of {node.text}"
    if isinstance(node, Call) and "shift" in (
        transform_state := design.transform_states.get(node, {})
    ):
        note += (
            f", which is ({node.args[0].text} - {transform_state['shift']}) / "
            f"{transform_state['spread']}"
        )
    values = {index: np.eye(len(keys))}
    return Axis(node, pd.Index(keys, name=node.text), values, note=f"{note}.", is_per_unit=True)


def _build_curve_axis(design: Design, argument: Node, members: Sequence[int], bands: Bands) -> Axis:
    points = bands.points

    def evaluate_at_points(node: Node) -> Floats:
        if node == argument:
            return points
        if isinstance(argument, Name):
            return evaluate_variable(design, node, {argument.name: points})
        assert isinstance(node, Call)
        return apply_transform(node, points, design.transform_states)

    values = {index: evaluate_at_points(design.formula.variables[index]) for index in members}
    is_integer = np.abs(points).max() < 2**53 and np.array_equal(points, points.round())
    keys = pd.Index(points.astype(np.int64) if is_integer else points, name=argument.text)
    if bands.edges is None:
        return Axis(argument, keys, values, points)
    note = f"{argument.text} is in bands: use the first row with {argument.text} <= high."
    edges = {"low": bands.edges[:-1], "high": bands.edges[1:]}
    return Axis(argument, keys, values, points, note, edges)
