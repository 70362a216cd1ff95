"""Robust and cluster-robust covariance, with the conventions of R's sandwich package."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from bigglm.core.arrays import Floats
from bigglm.design.blocks import Block
from bigglm.design.group_sums import (
    OUTER_PRODUCT_FIELDS,
    GroupSummer,
    GroupTable,
    GroupTableBuilder,
    OuterProducts,
    number_runs,
)
from bigglm.design.key_partitioning import KeyPartitioning, choose_bucket_count
from bigglm.design.matrix import CrossProducts, DesignMatrix, ProductAccumulator
from bigglm.design.row_variance import RowVarianceFunction, build_row_variance
from bigglm.errors import DataError
from bigglm.execution.reduction import Stage, UnitContext
from bigglm.fitting.categorical_likelihood import CategoricalLikelihood
from bigglm.fitting.context import FitContext
from bigglm.fitting.scalar_likelihood import ScalarLikelihood
from bigglm.fitting.tiles import Tile, iterate_tiles
from bigglm.linalg.basis import Basis
from bigglm.linalg.covariance import Covariance
from bigglm.linalg.information import Information
from bigglm.linalg.sandwich import Meat
from bigglm.spec.model_spec import ModelSpec

# Clusters whose sums have at most this many values are accumulated without a shuffle.
_MAX_UNSHUFFLED_VALUE_COUNT = 2_000_000
# A row with this leverage determines its own fit, so its residual is zero.
_MAX_LEVERAGE = 1 - 1e-10
# The bread predates the last Newton step, so a leverage of one can be off by this much.
_LEVERAGE_TOLERANCE = 1e-4

# Returns each row's weighted score, with one array per linear predictor.
type ScoreFunction = Callable[[Block], Sequence[Floats]]


@dataclass(frozen=True)
class _RowScores:
    likelihood: ScalarLikelihood | CategoricalLikelihood
    expanded_coefs: Sequence[Floats]

    def __call__(self, block: Block) -> Sequence[Floats]:
        with np.errstate(all="ignore"):
            return self.likelihood.compute_row_scores(block, self.expanded_coefs)


@dataclass(frozen=True)
class _LeverageAdjustedScores:
    """The scores of HC2 and HC3, divided by (1 - leverage) ** power; NaN at a leverage of one."""

    likelihood: ScalarLikelihood
    expanded_coef: Floats
    # x'(X'WX)⁻¹x for each row.
    compute_variances: RowVarianceFunction
    power: float
    leverage_tolerance: float

    def __call__(self, block: Block) -> Sequence[Floats]:
        with np.errstate(all="ignore"):
            return [np.concatenate([self._compute_tile_scores(t) for t in iterate_tiles(block)])]

    def _compute_tile_scores(self, tile: Tile) -> Floats:
        model, eta = (
            self.likelihood.response_model,
            tile.compute_eta(self.likelihood.matrix, self.expanded_coef),
        )
        terms = model.family.row_terms(model.link, tile.y, eta)
        leverage = self.compute_variances(tile.block.columns.take(tile.span), len(tile.y))
        leverage *= tile.apply_weights(terms.expected) / tile.frequency
        scores = tile.apply_weights(terms.score) / (1 - leverage) ** self.power
        # A true leverage below one leaves a working residual of the order of 1 - leverage.
        residual_limit = 1e-3 * np.abs(1 - leverage) * model.link_scale
        is_interpolated = np.abs(terms.score) <= residual_limit * terms.expected
        limit = np.where(is_interpolated, 1 - self.leverage_tolerance, _MAX_LEVERAGE)
        return np.where(leverage < limit, scores, np.nan)


@dataclass(frozen=True)
class _UnclusteredPass:
    """Sums X' diag(u_j u_k) X for the row scores u of each of the `pairs` of linear predictors."""

    stages: Sequence[Stage]
    matrix: DesignMatrix
    basis: Basis
    compute_scores: ScoreFunction
    pairs: Sequence[tuple[int, int]]

    def map_unit(self, items: Iterator[Block], context: UnitContext) -> list[CrossProducts]:
        """Return no sums if any score is NaN."""
        accumulators = [ProductAccumulator(self.matrix, self.basis) for _ in self.pairs]
        for block in (block for block in items if len(block.y)):
            scores = self.compute_scores(block)
            if not accumulators or np.isnan(scores[0]).any():
                accumulators = []
                continue
            for tile in iterate_tiles(block):
                for (j, k), accumulator in zip(self.pairs, accumulators, strict=True):
                    products = scores[j][tile.span] * scores[k][tile.span] / tile.frequency
                    accumulator.add_rows(tile.pointers, tile.start, products, products)
        return [accumulator.products for accumulator in accumulators]

    def merge(self, left: list[CrossProducts], right: list[CrossProducts]) -> list[CrossProducts]:
        return [a + b for a, b in zip(left, right, strict=True)] if left and right else []


@dataclass(frozen=True)
class _UnshuffledClusterPass:
    """Sums the scores by cluster for each of `groupings`, whose clusters are few."""

    stages: Sequence[Stage]
    group_summer: GroupSummer
    compute_scores: ScoreFunction
    groupings: Sequence[int]

    def map_unit(self, items: Iterator[Block], context: UnitContext) -> list[GroupTable]:
        builders = [GroupTableBuilder(self.group_summer) for _ in self.groupings]
        for block in (block for block in items if len(block.y)):
            scores = self.compute_scores(block)
            for grouping, builder in zip(self.groupings, builders, strict=True):
                builder.add_rows(block.columns, block.keys[grouping], scores)
        return [builder.get_table() for builder in builders]

    def merge(self, left: list[GroupTable], right: list[GroupTable]) -> list[GroupTable]:
        builders = [GroupTableBuilder(self.group_summer) for _ in self.groupings]
        for builder, table in zip(2 * builders, left + right, strict=True):
            builder.add_table(table)
        return [builder.get_table() for builder in builders]


@dataclass(frozen=True)
class BucketedClusterPass:
    """Sums the outer products of cluster scores, over buckets that each hold whole clusters."""

    group_summer: GroupSummer
    compute_scores: ScoreFunction
    stages: Sequence[Stage] = ()

    def map_unit(self, items: Iterator[Block], context: UnitContext) -> OuterProducts:
        summer = self.group_summer
        total, large_clusters = summer.create_empty_products(), GroupTableBuilder(summer)
        for block in items:
            scores = self.compute_scores(block)
            if block.has_complete_groups:
                total += summer.sum_sorted_groups(block.columns, number_runs(block.keys[0]), scores)
            else:
                large_clusters.add_rows(block.columns, block.keys[0], scores)
        table = large_clusters.get_table()
        return total + summer.compute_outer_products(table.sums, table.links)

    def merge(self, left: OuterProducts, right: OuterProducts) -> OuterProducts:
        return left + right


def compute_robust_meat(
    context: FitContext, coef: Floats, basis: Basis, bread: Covariance, rank: int
) -> Meat:
    """Sum the scores' outer products. `bread` is for the centred `coef`, at unit dispersion."""
    spec, matrix, nobs = context.spec, context.matrix, context.profile.nobs
    if nobs <= rank:
        raise DataError(
            f"Robust errors need more rows than coefficients, but there are {nobs:g} rows and "
            f"{rank} coefficients. Use fewer terms."
        )
    likelihood, design = context.likelihood, context.predictors_design
    compute_scores: ScoreFunction = _RowScores(likelihood, design.expand_coefficients(coef))
    if spec.arguments.cluster:
        scale = (
            1.0
            if spec.arguments.cov == "HC0" or spec.arguments.correlation
            else (nobs - 1) / (nobs - rank)
        )
        group_summer = GroupSummer.from_predictors(design, basis, bread.root)
        return build_meat(
            spec, group_summer, _sum_clusters(context, group_summer, compute_scores), scale
        )
    if spec.arguments.cov in ("HC2", "HC3"):
        assert isinstance(likelihood, ScalarLikelihood)
        compute_scores = _LeverageAdjustedScores(
            likelihood,
            matrix.expand_coefficients(coef),
            build_row_variance(
                matrix, replace(bread, root=matrix.uncentre_coefficients(bread.root))
            ),
            power=0.5 if spec.arguments.cov == "HC2" else 1.0,
            leverage_tolerance=1 - _MAX_LEVERAGE if spec.is_quadratic else _LEVERAGE_TOLERANCE,
        )
    pairs = list(itertools.combinations_with_replacement(range(len(design.maps)), 2))
    is_scalar = isinstance(likelihood, ScalarLikelihood)
    matrix_basis, runner = basis if is_scalar else matrix.original_basis, context.runner
    reduction = _UnclusteredPass(runner.stages, matrix, matrix_basis, compute_scores, pairs)
    if not (sums := runner.scan.reduce(reduction, "robust")):
        return Meat(matrix.layout.create_empty_information(), basis, is_defined=False)
    blocks = {
        pair: matrix.extract_information(products, matrix_basis)
        for pair, products in zip(pairs, sums, strict=True)
    }
    total = blocks[0, 0] if is_scalar else design.assemble_information(blocks)
    return Meat(
        total.multiply_scalar(nobs / (nobs - rank) if spec.arguments.cov == "HC1" else 1.0), basis
    )


def _sum_clusters(
    context: FitContext, summer: GroupSummer, compute_scores: ScoreFunction
) -> list[OuterProducts]:
    """Return the outer products for each grouping, shuffling only for those of many clusters."""
    scan, stages, row_count = context.runner.scan, context.runner.stages, context.profile.row_count
    groupings, products = range(len(context.pilot.keys)), {}

    def count_values(grouping: int) -> float:
        cluster_count = _estimate_cluster_count(context, grouping)
        level_entries = min(cluster_count * len(summer.eliminated_indices), row_count)
        return cluster_count * len(summer.dense_indices) + level_entries

    if small := [g for g in groupings if count_values(g) <= _MAX_UNSHUFFLED_VALUE_COUNT]:
        tables = scan.reduce(
            _UnshuffledClusterPass(stages, summer, compute_scores, small), "clusters"
        )
        for grouping, table in zip(small, tables, strict=True):
            products[grouping] = summer.compute_outer_products(table.sums, table.links)
    large = [grouping for grouping in groupings if grouping not in small]
    for grouping in large:
        bucket_count, is_last = choose_bucket_count(row_count, context.pilot), grouping == large[-1]
        with scan.shuffle_rows(KeyPartitioning(stages, bucket_count, grouping, is_last, True)):
            products[grouping] = scan.reduce(
                BucketedClusterPass(summer, compute_scores), "clusters"
            )
    return [products[grouping] for grouping in groupings]


def _estimate_cluster_count(context: FitContext, grouping: int) -> float:
    """Return an upper estimate: the pilot's singletons give the rows in unsampled clusters."""
    keys, row_count = context.pilot.keys[grouping], context.profile.row_count
    sizes = np.unique(keys, return_counts=True)[1]
    previous_count = context.previous.statistics.cluster_counts[grouping] if context.previous else 0
    unsampled_count = np.sum(sizes == 1) * (row_count / len(keys) - 1)
    return min(previous_count + len(sizes) + unsampled_count, row_count)


def build_meat(
    spec: ModelSpec, summer: GroupSummer, products: Sequence[OuterProducts], scale: float
) -> Meat:
    """Combine one grouping, or two and their intersection (Cameron, Gelbach and Miller, 2011)."""
    counts = tuple(part.group_count for part in products)
    for name, count in zip(spec.arguments.cluster, counts, strict=False):
        if count < 2:
            raise DataError(f"{name} has one value on all the rows. Clustering needs at least two.")
    weights = [
        sign * scale * (1 if spec.arguments.correlation else count / (count - 1))
        for sign, count in zip((1, 1, -1), counts, strict=False)
    ]
    diagonal, border, core, probed = (
        np.sum([w * getattr(part, name) for w, part in zip(weights, products, strict=True)], axis=0)
        for name in OUTER_PRODUCT_FIELDS
    )
    eliminated, dense = summer.eliminated_indices, summer.dense_indices
    sums = Information(eliminated, diagonal, border, dense, core, 0, np.zeros(len(core)))
    level_count = len(eliminated)
    level_sums = [p.links.to_sparse((p.group_count, level_count)) for p in products if p.links]
    if not level_count or len(level_sums) < len(products):
        return Meat(sums, summer.basis, counts, probed)
    links = sparse.vstack(level_sums, format="csr")
    del level_sums
    # Remove the empty rows without copying the entries, of which there may be millions.
    used_rows = np.flatnonzero(np.diff(links.indptr))
    row_starts = np.append(links.indptr[used_rows], links.indptr[-1:])
    links = sparse.csr_array((links.data, links.indices, row_starts), (len(used_rows), level_count))
    return Meat(sums, summer.basis, counts, probed, links, np.repeat(weights, counts)[used_rows])
