"""The likelihood of a multinomial or ordinal model, with K - 1 linear predictors for K classes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bigglm.core.arrays import Floats, Ints
from bigglm.design.blocks import Block
from bigglm.design.data_profile import DataProfile
from bigglm.design.layout import EncodedColumns
from bigglm.design.matrix import ColumnPointers, CrossProducts, DesignMatrix, ProductAccumulator
from bigglm.design.multi_predictor import MultiPredictorDesign
from bigglm.families.categorical import CategoricalFamily, CategoricalTerms, Ordinal
from bigglm.families.links import Link
from bigglm.families.separation import split_curvature
from bigglm.fitting.passes import Accumulator, PassRequest, PassResult
from bigglm.fitting.tiles import Tile
from bigglm.linalg.information import Information
from bigglm.optimize.requests import (
    DomainViolation,
    EvaluationRequest,
    EvaluationResponse,
    EvaluationResult,
    Problem,
    ScoreResult,
)

# The cross products for each pair (j, k) of linear predictors with j <= k.
type _ProductsByPair = dict[tuple[int, int], CrossProducts]


@dataclass(frozen=True)
class CategoricalLikelihood:
    """The `LikelihoodModel` of a categorical family. The response is a class index from zero."""

    predictors_design: MultiPredictorDesign
    family: CategoricalFamily
    link: Link

    @classmethod
    def from_matrix(
        cls, matrix: DesignMatrix, family: CategoricalFamily, link: Link, class_count: int
    ) -> CategoricalLikelihood:
        maps = family.build_coefficient_maps(matrix.size, class_count)
        return cls(MultiPredictorDesign(matrix, maps), family, link)

    def describe_problem(self, profile: DataProfile) -> Problem:
        term_indices = self.predictors_design.term_indices
        return Problem(
            len(term_indices),
            find_term_starts(term_indices),
            profile.nobs,
            link_scale=1.0,
            deviance_scale=profile.weight / 4,
            is_quadratic=False,
            estimates_dispersion=False,
            allows_boundary_optimum=False,
            allows_basis_change=False,
        )

    def create_accumulator(self, request: PassRequest) -> Accumulator:
        return _CategoricalAccumulator(self, request.evaluation)

    def build_response(self, request: EvaluationRequest, result: PassResult) -> EvaluationResponse:
        design, matrix = self.predictors_design, self.predictors_design.matrix
        scores = [result.get_score(k, matrix.expanded_size) for k in range(len(design.maps))]
        score = design.gather_score([matrix.contract_vector(part) for part in scores])
        gram_sum = sum(products.gram.sum() for products in result.products.values())
        if not math.isfinite(result.deviance + score.sum() + gram_sum):
            return DomainViolation(1.0)
        if request.is_score_only:
            return ScoreResult(result.deviance, 0.0, score)
        parts: dict[str, _ProductsByPair] = defaultdict(dict)
        for (part_name, j, k), products in result.products.items():
            parts[part_name][j, k] = products
        basis, main = matrix.original_basis, parts["observed"]
        column_max_abs = np.stack([matrix.extract_column_max_abs(p, basis) for p in main.values()])
        observed = information = non_diverging = self._assemble_information(main)
        if "diverging" in parts:
            observed = information = non_diverging + self._assemble_information(parts["diverging"])
        if "clipping" in parts:
            information = observed + self._assemble_information(parts["clipping"])
        return EvaluationResult(
            result.deviance,
            0.0,
            score,
            information,
            column_max_abs.max(axis=0)[design.column_indices],
            total_weight=sum(float(p.gram[0, 0]) for (j, k), p in main.items() if j == k),
            non_diverging_information=non_diverging if "diverging" in parts else None,
            expected_information=observed,
            has_clipped_weights=request.clips_weights and "clipping" in parts,
        )

    def _assemble_information(self, blocks: _ProductsByPair) -> Information:
        matrix = self.predictors_design.matrix
        return self.predictors_design.assemble_information(
            {
                pair: matrix.extract_information(products, matrix.original_basis)
                for pair, products in blocks.items()
            }
        )

    def compute_predictors(
        self, columns: EncodedColumns, expanded_coefs: Sequence[Floats], row_count: int
    ) -> Floats:
        """Return the linear predictors without the offset, of shape (K - 1, row_count)."""
        matrix, pointers = self.predictors_design.matrix, ColumnPointers.from_columns(columns)
        return np.stack([matrix.multiply_rows(pointers, c, 0, row_count) for c in expanded_coefs])

    def apply_offset(self, eta: Floats, offset: Floats | None) -> Floats:
        """Only an ordinal model has an offset, in eta_k = threshold_k - (x·b + offset)."""
        return eta if offset is None else eta - offset

    def compute_row_scores(self, block: Block, expanded_coefs: Sequence[Floats]) -> list[Floats]:
        """Return each row's weighted score, in a list with one array per linear predictor."""
        eta = self.compute_predictors(block.columns, expanded_coefs, len(block.y))
        terms = self.family.compute_terms(self.link, block.y, self.apply_offset(eta, block.offset))
        return [score if block.weight is None else score * block.weight for score in terms.score]

    def compute_row_deviances(self, y: Floats, eta: Floats, offset: Floats | None) -> Floats:
        """Return unit deviances for `eta` of shape (K - 1, rows)."""
        eta = self.apply_offset(eta, offset)
        return self.family.compute_terms(self.link, y.astype(np.int64), eta).deviance

    def iterate_row_groups(
        self, tile: Tile, expanded_coefs: Sequence[Floats]
    ) -> Iterator[tuple[Tile, range, CategoricalTerms]]:
        """Yield (rows, predictor indices, terms) for rows that depend on the same predictors."""
        y, family, matrix = tile.y.astype(np.int64), self.family, self.predictors_design.matrix
        predictor_count = len(expanded_coefs)
        if not isinstance(family, Ordinal):
            eta = np.stack([tile.multiply_vector(matrix, coef) for coef in expanded_coefs])
            yield tile, range(predictor_count), family.compute_terms(self.link, y, eta)
            return
        # Ordinal predictors differ only in their thresholds, and a class depends on at most two.
        thresholds = [coef[matrix.layout.cell_count] for coef in expanded_coefs]
        offset = None if tile.block.offset is None else tile.block.offset[tile.span]
        shared_eta = tile.multiply_vector(matrix, expanded_coefs[0]) - thresholds[0]
        shared_eta = self.apply_offset(shared_eta, offset)
        for label in range(predictor_count + 1):
            rows = np.flatnonzero(y == label)
            indices = range(max(label - 1, 0), min(label + 1, predictor_count))
            if len(rows):
                eta = np.add.outer([thresholds[index] for index in indices], shared_eta[rows])
                terms = family.compute_class_terms(self.link, label, eta)
                yield _select_rows(tile, rows), indices, terms


def find_term_starts(term_indices: Ints) -> Ints:
    """Return the first index of each run of coefficients of one term; the intercept's is -1."""
    return np.flatnonzero(np.diff(term_indices, prepend=-2))


class _CategoricalAccumulator:
    def __init__(self, likelihood: CategoricalLikelihood, request: EvaluationRequest) -> None:
        design = likelihood.predictors_design
        self._likelihood, self._request, self._matrix = likelihood, request, design.matrix
        self._expanded_coefs = design.expand_coefficients(request.coef)
        self._expanded_steps = request.last_step and design.expand_coefficients(
            request.last_step[0]
        )
        self._product_accumulators: dict[tuple[str, int, int], ProductAccumulator] = {}
        self.result = PassResult()

    def add_tile(self, tile: Tile) -> None:
        matrix, result = self._matrix, self.result
        for rows, indices, terms in self._likelihood.iterate_row_groups(tile, self._expanded_coefs):
            result.deviance += rows.sum_weighted(terms.deviance)
            for index, row_scores in zip(indices, terms.score, strict=True):
                score = result.get_score(index, matrix.expanded_size)
                row_scores = rows.apply_weights(row_scores)
                matrix.add_transposed(rows.pointers, rows.start, row_scores, score)
            if not self._request.is_score_only:
                self._add_curvature(rows, indices, terms)

    def _add_curvature(self, tile: Tile, indices: range, terms: CategoricalTerms) -> None:
        eta_change, family = None, self._likelihood.family
        if steps := self._expanded_steps:
            eta_change = np.stack([tile.multiply_vector(self._matrix, steps[k]) for k in indices])
        needs_full_rank = self._request.clips_weights or self._request.forces_convexity
        rows, parts = split_curvature(family, tile.y, terms, eta_change, needs_full_rank)
        for (j, k), curvature in terms.curvature.items():
            self._add_products(("observed", indices[j], indices[k]), tile, curvature)
        for part_name, curvatures in parts.items():
            subset = _select_rows(tile, rows)
            for j, k in terms.curvature:
                self._add_products((part_name, indices[j], indices[k]), subset, curvatures[:, j, k])

    def _add_products(self, key: tuple[str, int, int], tile: Tile, curvature: Floats) -> None:
        if key not in self._product_accumulators:
            accumulator = ProductAccumulator(self._matrix, self._matrix.original_basis)
            self._product_accumulators[key] = accumulator
            self.result.products[key] = accumulator.products
        weight = np.ascontiguousarray(tile.apply_weights(curvature))
        self._product_accumulators[key].add_rows(tile.pointers, tile.start, weight, weight)


def _select_rows(tile: Tile, rows: Ints) -> Tile:
    block = tile.block.take(rows + tile.start)
    return Tile(block, ColumnPointers.from_columns(block.columns), 0, tile.y[rows])
