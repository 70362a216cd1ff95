"""Perturbations for marginal effects: a numeric derivative, or a factor set to each level.

Each accumulates, over rows, means and their gradients in the expanded coefficients. `sums` has
shape (means, 1 + gradient size), with the mean in column 0. A categorical model has one mean per
class, its probability, and a gradient for each linear predictor.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from scipy import sparse

from bigglm.core.arrays import Floats
from bigglm.core.columns import Column
from bigglm.design.design import NumericVariable, Term
from bigglm.design.expanded_rows import ExpandedRows, iterate_expanded_rows
from bigglm.design.layout import EncodedColumns, Product
from bigglm.design.reference_grid import build_term_rows
from bigglm.families.links import Cauchit, CLogLog, Link, Log, Logit, LogLog, Probit
from bigglm.fitting.result import FitResult
from bigglm.formula.differentiation import differentiate_expression, find_differentiable_inputs
from bigglm.formula.levels import to_factor
from bigglm.formula.nodes import RANDOM_INTERCEPT, Node, is_call
from bigglm.prediction.labeled_rows import LabeledRows
from bigglm.prediction.predictor import Predictor
from bigglm.prediction.response_scale import Response, build_response

# The inverses of these links have no singularity within distance 1 of the real axis. On an interval
# of this width, this many Chebyshev points interpolate them and their derivatives to about 10
# digits.
_INTERPOLABLE_LINKS = (Logit(), Probit(), CLogLog(), LogLog(), Cauchit())
_INTERVAL_WIDTH, _CHEBYSHEV_POINT_COUNT = 1.5, 20
_MAX_GRADIENT_VALUES = 2_000_000


@dataclass(frozen=True)
class BatchState:
    """The rows of one batch, and cached values that several perturbations share."""

    labeled_rows: LabeledRows
    # On the link scale, including the offsets.
    predictor: Predictor

    @functools.cached_property
    def tiles(self) -> list[ExpandedRows]:
        return list(
            iterate_expanded_rows(
                self.predictor.matrix, self.labeled_rows.columns, len(self.labeled_rows)
            )
        )

    @functools.cached_property
    def response(self) -> Response:
        return build_response(
            self.labeled_rows.spec.family, self.labeled_rows.spec.link, self.labeled_rows.eta
        )

    def flatten_weighted(self, derivatives: Floats) -> Floats:
        """Reshape to (outputs * predictors, rows), and multiply by the frequency weights."""
        return derivatives.reshape(-1, len(self.labeled_rows)) * self.labeled_rows.frequency

    @functools.cached_property
    def factors(self) -> dict[int, tuple[Column, Any]]:
        """For each factor: its column, and the level index of each of its codes."""
        design = self.predictor.matrix.layout.design
        used = {index for term in design.terms for index in design.get_factor_indices(term)}
        columns = {index: to_factor(self.labeled_rows.frame.variables[index]) for index in used}
        return {
            i: (column, design.get_factor(i).lookup_levels(column.levels))
            for i, column in columns.items()
        }


class Perturbation(Protocol):
    @property
    def names(self) -> Sequence[str]: ...

    def get_sum_shape(self, predictor: Predictor) -> tuple[int, int]:
        """Return the shape of `sums`."""

    def accumulate_sums(self, state: BatchState, sums: Floats) -> None: ...

    def compute_effects(self, means: Floats, predictor: Predictor) -> Iterator[tuple[Floats, Any]]:
        """Yield chunks of effects and their gradients in the coefficients."""


@dataclass(frozen=True)
class NumericDerivative:
    """The derivative with respect to `input_node`, through every term and offset that uses it."""

    input_node: Node

    @property
    def names(self) -> Sequence[str]:
        return [self.input_node.text]

    def get_sum_shape(self, predictor: Predictor) -> tuple[int, int]:
        return predictor.output_count, 1 + predictor.expanded_coef.size

    def accumulate_sums(self, state: BatchState, sums: Floats) -> None:
        layout = state.predictor.matrix.layout
        expanded_coef = np.atleast_2d(state.predictor.expanded_coef)
        labeled_rows = state.labeled_rows
        transform_states = layout.design.transform_states
        first_derivatives = state.flatten_weighted(state.response.first_derivatives)
        variable_derivatives = {
            index: differentiate_expression(
                node, self.input_node, labeled_rows.batch, transform_states
            )
            for index, node in enumerate(layout.design.formula.variables)
            if index not in state.factors
            and self.input_node in (node, *find_differentiable_inputs(node, transform_states))
        }
        derivative = np.zeros((len(expanded_coef), len(labeled_rows)))
        gradients = np.zeros((len(first_derivatives), expanded_coef.shape[1]))
        for offset in state.predictor.offsets:
            derivative = state.predictor.apply_offset(
                derivative,
                differentiate_expression(
                    offset, self.input_node, labeled_rows.batch, transform_states
                ),
            )
        for position, product in enumerate(layout.dense, layout.cell_count + 1):
            product_derivative = _differentiate_product(product, labeled_rows, variable_derivatives)
            if product_derivative is not None:
                derivative += expanded_coef[:, [position]] * product_derivative
                gradients[:, position] += first_derivatives @ product_derivative
        for block in (block for block in layout.column_blocks if block.multiplier >= 0):
            product = layout.multipliers[block.multiplier]
            codes = labeled_rows.columns.codes[block.combined_factor]
            product_derivative = _differentiate_product(product, labeled_rows, variable_derivatives)
            if product_derivative is not None:
                derivative += expanded_coef[:, block.cells].take(codes, axis=1) * product_derivative
                for gradient, first_derivative in zip(gradients, first_derivatives, strict=True):
                    gradient[block.cells] += np.bincount(
                        codes, first_derivative * product_derivative, block.size
                    )
        second_derivatives = state.flatten_weighted(
            state.response.compute_second_derivatives(derivative)
        )
        for tile in state.tiles:
            gradients += tile.multiply_left(second_derivatives[:, tile.rows])
        sums[:, 0] += first_derivatives.reshape(len(sums), -1) @ derivative.ravel()
        sums[:, 1:] += gradients.reshape(len(sums), -1)

    def compute_effects(self, means: Floats, predictor: Predictor) -> Iterator[tuple[Floats, Any]]:
        yield _contract_gradients(means, predictor)


def _contract_gradients(means: Floats, predictor: Predictor) -> tuple[Floats, Floats]:
    """Return the means, and their gradients in the original coefficients."""
    expansion_matrix = predictor.matrix.centred_expansion_matrix
    if predictor.categorical_likelihood:
        expansion_matrix = sparse.vstack(
            [
                expansion_matrix @ coefficient_map
                for coefficient_map in predictor.categorical_likelihood.predictors_design.maps
            ]
        )
    return means[:, 0], means[:, 1:] @ expansion_matrix


def _differentiate_product(
    product: Product, labeled_rows: LabeledRows, variable_derivatives: dict[int, Any]
) -> Floats | None:
    def select_column(values: Any, column: int) -> Any:
        return values[column] if np.ndim(values) > 1 else values

    derivative = None
    for index, column in (pair for pair in product if pair[0] in variable_derivatives):
        product_derivative = np.full(
            len(labeled_rows), select_column(variable_derivatives[index], column), float
        )
        for other, other_column in (pair for pair in product if pair[0] != index):
            product_derivative *= select_column(
                labeled_rows.frame.variables[other].values, other_column
            )
        derivative = product_derivative if derivative is None else derivative + product_derivative
    return derivative


@dataclass(frozen=True)
class LevelSwitch:
    """Predicts every row at every level. It supports any factor, at a cost linear in the levels."""

    # The names of the non-baseline levels.
    names: Sequence[str]
    index: int
    # If other expressions also use the factor's column: its name, and its value for each level.
    column: str | None = None
    values: Column | None = None

    def get_sum_shape(self, predictor: Predictor) -> tuple[int, int]:
        return (len(self.names) + 1) * predictor.output_count, 1 + predictor.expanded_coef.size

    def accumulate_sums(self, state: BatchState, sums: Floats) -> None:
        spec, labeled_rows = state.labeled_rows.spec, state.labeled_rows
        for level, level_sums in enumerate(
            sums.reshape(-1, state.predictor.output_count, sums.shape[1])
        ):
            eta, columns = self._predict_at_level(state, level)
            response = build_response(spec.family, spec.link, eta)
            level_sums[:, 0] += response.values @ labeled_rows.frequency
            first_derivatives = state.flatten_weighted(response.first_derivatives)
            for tile in iterate_expanded_rows(state.predictor.matrix, columns, len(labeled_rows)):
                level_sums[:, 1:] += tile.multiply_left(first_derivatives[:, tile.rows]).reshape(
                    len(level_sums), -1
                )

    def _predict_at_level(self, state: BatchState, level: int) -> tuple[Floats, EncodedColumns]:
        labeled_rows = state.labeled_rows
        batch = state.labeled_rows.batch
        layout = state.predictor.matrix.layout
        if self.column is not None and self.values is not None:
            replaced_columns = {self.column: self.values.take(np.full(len(labeled_rows), level))}
            pairs = zip(layout.design.formula.variables, labeled_rows.frame.variables, strict=True)
            groups: dict[Node, Column] = {
                node: column for node, column in pairs if is_call(node, RANDOM_INTERCEPT)
            }
            batch = replace(batch, columns={**batch.columns, **replaced_columns})
            return state.predictor.compute_linear_predictor(batch, groups)[:2]
        variables = [
            state.factors.get(i, [variable])[0]
            for i, variable in enumerate(labeled_rows.frame.variables)
        ]
        levels = {index: codes for index, (_, codes) in state.factors.items()}
        levels[self.index] = np.full_like(levels[self.index], level)
        columns = layout.encode_columns(variables, levels, len(labeled_rows))
        eta = state.predictor.multiply_columns(columns, len(labeled_rows))
        return state.predictor.apply_offset(eta, labeled_rows.frame.offset), columns

    def compute_effects(self, means: Floats, predictor: Predictor) -> Iterator[tuple[Floats, Any]]:
        levels = means.reshape(-1, predictor.output_count, means.shape[1])
        yield _contract_gradients((levels[1:] - levels[0]).reshape(-1, means.shape[1]), predictor)


@dataclass(frozen=True)
class LinearLevelSwitch(LevelSwitch):
    """Under the identity link, each level's sums are the baseline's, shifted to its cells."""

    coef: Floats = field(kw_only=True)

    def get_sum_shape(self, predictor: Predictor) -> tuple[int, int]:
        return 1, super().get_sum_shape(predictor)[1]

    def compute_effects(self, means: Floats, predictor: Predictor) -> Iterator[tuple[Floats, Any]]:
        layout, sums, level_count = predictor.matrix.layout, means[0, 1:], len(self.names) + 1
        level_sums = sparse.csr_array((level_count, len(sums)))
        for block in layout.column_blocks:
            if self.index in (combined_factor := layout.combined_factors[block.combined_factor]):
                preceding = combined_factor[: combined_factor.index(self.index)]
                coded = (layout.design.variables[index] for index in preceding)
                stride = math.prod(
                    variable.size for variable in coded if not isinstance(variable, NumericVariable)
                )
                cells = block.start + np.flatnonzero(sums[block.cells])
                levels, cell_indices = np.indices((level_count, len(cells))).reshape(2, -1)
                entries = (
                    sums[cells[cell_indices]],
                    (levels, cells[cell_indices] + stride * levels),
                )
                level_sums += sparse.csr_array(entries, level_sums.shape)
        level_sums = level_sums @ layout.expansion_matrix
        gradient = level_sums[1:] - level_sums[np.zeros(level_count - 1, int)]
        yield gradient @ self.coef, gradient


@dataclass(frozen=True)
class LevelShift:
    """For a factor that interacts only with factors, so that each level shifts eta by a constant.

    Within each group (a cell of `interacting_factors`), the mean is one function of that shift. It
    is evaluated at a few `points`, and the sparse `interpolation` maps those values to every level.
    """

    names: Sequence[str]
    index: int
    interacting_factors: Sequence[int]
    group_count: int
    # For each (group, level): the sparse row that gives its shift, and the shift.
    coding: Any
    shifts: Floats
    points: Floats
    interpolation: Any
    # Leading entries of the expanded vector need no sums if only these terms use them.
    skipped_cell_count: int

    @classmethod
    def from_terms(
        cls, names: Sequence[str], index: int, terms: Sequence[Term], result: FitResult
    ) -> LevelShift:
        design, layout = result.design, result.matrix.layout
        interacting_factors = sorted(
            {other for term in terms for other in term.variables} - {index}
        )
        sizes = [design.get_factor(member).size for member in (*interacting_factors, index)]
        cells = dict(
            zip(
                (*interacting_factors, index),
                np.indices(sizes).reshape(len(sizes), -1),
                strict=True,
            )
        )
        coding = functools.reduce(
            operator.add, (build_term_rows(design, term, cells) for term in terms)
        )
        shifts = coding @ result.coefficients.centred
        points, interpolation = _build_interpolation(result.spec.link, shifts)
        skipped_cell_count = layout.eliminated_cell_count if layout.eliminated_term in terms else 0
        group_count = math.prod(sizes[:-1])
        return cls(
            names,
            index,
            interacting_factors,
            group_count,
            coding,
            shifts,
            points,
            interpolation,
            skipped_cell_count,
        )

    def get_sum_shape(self, predictor: Predictor) -> tuple[int, int]:
        gradient_size = predictor.expanded_coef.size - self.skipped_cell_count
        return self.group_count * len(self.points), 1 + gradient_size

    def accumulate_sums(self, state: BatchState, sums: Floats) -> None:
        link, design, cell = state.labeled_rows.spec.link, state.predictor.matrix.layout.design, 0
        for index in (*self.interacting_factors, self.index):
            column, levels = state.factors[index]
            cell = cell * design.get_factor(index).size + levels[column.values]
        remaining_eta = state.labeled_rows.eta - self.shifts[cell]
        group = np.asarray(cell) // (len(self.names) + 1)
        for tile in state.tiles:
            for group_index, group_sums in enumerate(np.split(sums, self.group_count)):
                members = (
                    np.flatnonzero(group[tile.rows] == group_index)
                    if self.interacting_factors
                    else None
                )
                rows = tile.select_rows(members, self.skipped_cell_count)
                eta, frequency = remaining_eta[rows.rows], state.labeled_rows.frequency[rows.rows]
                for point, row in zip(self.points, group_sums, strict=True):
                    row[0] += frequency @ link.inverse(eta + point)
                    row[1:] += rows.multiply_left(link.derivative(eta + point) * frequency)

    def compute_effects(self, means: Floats, predictor: Predictor) -> Iterator[tuple[Floats, Any]]:
        matrix = predictor.matrix
        level_count = len(self.names) + 1
        intercept_column = 1 + matrix.layout.cell_count - self.skipped_cell_count
        other_gradients = means[:, 1:] @ matrix.centred_expansion_matrix[self.skipped_cell_count :]
        # The observed levels do not contribute, because every row is set to the same level.
        other_gradients[:, self.coding.indices] = 0
        other_gradients = sparse.csr_array(other_gradients)
        group_blocks = (
            self.interpolation[start : start + level_count]
            for start in range(0, len(self.shifts), level_count)
        )
        by_group = sparse.block_diag(list(group_blocks), "csr")
        summation = sparse.hstack([sparse.eye_array(level_count)] * self.group_count, format="csr")
        interpolation = summation @ by_group
        first_derivatives = by_group @ means[:, intercept_column]
        values = interpolation @ means[:, 0]
        term_gradients = summation @ sparse.diags_array(first_derivatives) @ self.coding
        width = np.unique(other_gradients.indices).size + term_gradients[[0]].nnz + self.group_count
        step = max(_MAX_GRADIENT_VALUES // width, 1)
        for start in range(1, level_count, step):
            levels = np.arange(start, min(start + step, level_count))
            baseline = np.zeros_like(levels)
            gradient = (
                (interpolation[levels] - interpolation[baseline]) @ other_gradients
                + term_gradients[levels]
                - term_gradients[baseline]
            )
            is_dense = 20 * width > matrix.size
            yield values[levels] - values[0], gradient.toarray() if is_dense else gradient


def _build_interpolation(link: Link, shifts: Floats) -> tuple[Floats, Any]:
    low, high = shifts.min(), shifts.max()
    if link == Log():
        return np.array([high]), sparse.csr_array(np.exp(shifts - high)[:, None])
    if link not in _INTERPOLABLE_LINKS:
        return shifts, sparse.eye_array(len(shifts), format="csr")
    order = np.argsort(shifts, kind="stable")
    split_indices = np.flatnonzero(np.diff((shifts[order] - low) // _INTERVAL_WIDTH)) + 1
    points, blocks = [], []
    for group in np.split(shifts[order], split_indices):
        nodes = np.unique(group)
        if len(nodes) > _CHEBYSHEV_POINT_COUNT:
            middle, half_width = (nodes[0] + nodes[-1]) / 2, (nodes[-1] - nodes[0]) / 2
            nodes = np.unique(
                middle + half_width * np.polynomial.chebyshev.chebpts1(_CHEBYSHEV_POINT_COUNT)
            )
        points.append(nodes)
        blocks.append(sparse.csr_array(_compute_lagrange_weights(nodes, group)))
    return np.concatenate(points), sparse.block_diag(blocks, "csr")[np.argsort(order)]


def _compute_lagrange_weights(points: Floats, targets: Floats) -> Floats:
    """Return the (targets, points) matrix of Lagrange interpolation weights."""
    weights = np.ones((len(points), len(targets)))
    for weight, point in zip(weights, points, strict=True):
        for other in points[points != point]:
            weight *= (targets - other) / (point - other)
    return weights.T
