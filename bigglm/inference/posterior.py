"""Sample the exact posterior with an independence Metropolis-Hastings sampler.

The proposals come from the Laplace approximation and do not depend on the chain's state, so one
pass evaluates them all.
"""

import math
import numbers
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import fft

from bigglm.core.arrays import Floats, Ints
from bigglm.core.control import Control
from bigglm.design.blocks import Block
from bigglm.design.expanded_rows import iterate_expanded_rows
from bigglm.errors import BigGLMWarning, UsageError
from bigglm.execution.dataset import Dataset
from bigglm.execution.reduction import Stage, UnitContext
from bigglm.fitting.categorical_likelihood import CategoricalLikelihood
from bigglm.fitting.fit import reopen_fitted_rows
from bigglm.fitting.result import FitResult
from bigglm.fitting.scalar_likelihood import ScalarLikelihood
from bigglm.spec.features import Feature

MAX_VALUES = 50_000_000
# Small data has a less normal posterior but cheap passes, so it gets more proposals per draw.
_MAX_THINNING, _ROW_EVALUATION_BUDGET = 16, 100_000_000
_MAX_ROUNDS = 3
_TILE_VALUES, _TILE_DRAWS = 65_536, 256


def sample_posterior(
    result: FitResult, draws: int, seed: int | None, data: Dataset, client: Any, control: Control
) -> pd.DataFrame:
    spec, coefficients = result.spec, result.coefficients
    unsupported_features = (
        Feature.ELASTIC_NET
        | Feature.FIRTH
        | Feature.BOUNDS
        | Feature.SMOOTHS
        | Feature.RANDOM_EFFECTS
        | Feature.GEE
    )
    result.reject_features(
        "The posterior", unsupported_features, "Fit with prior=NormalPrior(scale) alone."
    )
    if coefficients.separated.any() or result.statistics.on_boundary:
        raise UsageError(
            "With separation or an optimum on the boundary, the posterior has no normal "
            "approximation. Fit with prior=NormalPrior(scale), and the family's usual link."
        )
    free_indices = np.flatnonzero(~coefficients.aliased)
    if (
        not isinstance(draws, numbers.Integral)
        or not 0 < draws * len(coefficients.aliased) <= MAX_VALUES
    ):
        raise UsageError(
            "draws must be an integer from 1 to "
            f"{MAX_VALUES // max(len(coefficients.aliased), 1):,}, the limit for this many "
            f"coefficients, not {draws!r}."
        )
    precision = (
        (result.predictors_design.term_indices[free_indices] >= 0) / spec.arguments.prior.scale**2
        if spec.arguments.prior
        else 0.0
    )
    max_thinning = max(MAX_VALUES // (draws * len(coefficients.aliased)), 1)
    thinning = min(
        max(_ROW_EVALUATION_BUDGET // (result.statistics.row_count * draws), 1),
        _MAX_THINNING,
        max_thinning,
    )
    mode, rng = result.coef[free_indices], np.random.default_rng(seed)
    # Tails heavier than the normal's prevent the chain from stalling in the posterior's tails.
    proposal_df = max(10 * len(free_indices), result.statistics.nobs / 20)
    proposal = _Proposal(mode, coefficients.model_based.compute_block(free_indices), proposal_df)
    with reopen_fitted_rows(result, data, client, control) as passes:
        for _ in range(_MAX_ROUNDS):
            points, log_density = proposal.draw_points(draws * thinning, rng)
            coefs = np.zeros((len(points) + 1, len(coefficients.aliased)))
            coefs[:, free_indices] = np.vstack([mode, points])
            deviance_pass = _DeviancePass(passes.stages, result.likelihood, coefs)
            mode_deviance, deviances = np.split(passes.scan.reduce(deviance_pass, "posterior"), [1])
            result.require_fitted_rows(float(mode_deviance[0]))
            scaled_deviances = (deviances - mode_deviance) / result.statistics.dispersion
            log_ratios = np.nan_to_num(
                -(scaled_deviances + (points**2 * precision).sum(axis=1)) / 2 - log_density,
                nan=-np.inf,
            )
            chain, acceptance = _run_chain(log_ratios, rng)
            sample = points[chain[thinning - 1 :: thinning]]
            effective_sizes = _estimate_effective_sizes(sample)
            if effective_sizes.min(initial=draws) >= draws / 2 or draws < 100:
                break
            proposal, thinning = (
                proposal.adapt_to_points(points, log_ratios),
                min(4 * thinning, 4 * _MAX_THINNING, max_thinning),
            )
        else:
            warnings.warn(
                f"The posterior is far from normal: {draws:,} draws have an effective sample size "
                f"of only {effective_sizes.min():,.0f}. Use a prior of smaller scale, or pool "
                "rare levels.",
                BigGLMWarning,
                stacklevel=3,
            )
    names = [result.names[index] for index in free_indices]
    table = pd.DataFrame(sample, columns=names).reindex(columns=pd.Index(result.names, name="term"))
    table.attrs = {
        "acceptance_rate": acceptance,
        "effective_sample_size": float(effective_sizes.min(initial=draws)),
        "effective_sample_sizes": dict(zip(names, effective_sizes.tolist(), strict=True)),
    }
    return table


@dataclass(frozen=True)
class _Proposal:
    """A multivariate t proposal distribution."""

    centre: Floats
    covariance: Floats
    df: float

    def draw_points(self, point_count: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """Return points (point_count, coefficients) and their unnormalized log densities."""
        std_errors = np.sqrt(np.diag(self.covariance))
        eigenvalues, eigenvectors = np.linalg.eigh(
            self.covariance / np.outer(std_errors, std_errors)
        )
        root = (eigenvectors * np.sqrt(eigenvalues.clip(0))) @ eigenvectors.T * std_errors
        standardized = rng.standard_normal((point_count, len(std_errors)))
        standardized /= np.sqrt(rng.chisquare(self.df, (point_count, 1)) / self.df)
        log_density = (
            np.log1p((standardized**2).sum(axis=1) / self.df) * -(self.df + len(std_errors)) / 2
        )
        return self.centre + standardized @ root, log_density

    def adapt_to_points(self, points: Floats, log_ratios: Floats) -> _Proposal:
        """Move toward the importance-weighted moments, according to their effective size."""
        weights = np.exp(log_ratios - log_ratios.max())
        weights = np.minimum(weights, weights.mean() * math.sqrt(len(weights)))
        weights /= weights.sum()
        blend_weight = 1 / (1 + 3 * len(self.centre) * (weights @ weights))
        centre = self.centre + blend_weight * (weights @ points - self.centre)
        sample_covariance = (points - centre).T * weights @ (points - centre)
        covariance = blend_weight * sample_covariance + (1 - blend_weight) * self.covariance
        return _Proposal(centre, covariance, min(self.df, max(3 * len(centre), 8)))


def _run_chain(log_ratios: Floats, rng: np.random.Generator) -> tuple[Ints, float]:
    """Return the chain's state (a proposal index) after each step, and the acceptance rate."""
    # The initial state is drawn by importance weight, so no burn-in is needed.
    current = int(np.argmax(log_ratios + rng.gumbel(size=len(log_ratios))))
    thresholds = (log_ratios + rng.exponential(size=len(log_ratios))).tolist()
    log_ratio_list = log_ratios.tolist()
    indices = []
    for index, threshold in enumerate(thresholds):
        current = index if threshold > log_ratio_list[current] else current
        indices.append(current)
    chain = np.array(indices)
    return chain, float(np.mean(chain == np.arange(len(chain))))


def _estimate_effective_sizes(sample: Floats) -> Floats:
    """Return each column's effective sample size, by Geyer's initial positive sequence."""
    draw_count, effective_sizes = len(sample), []
    for column in sample.T:
        spectrum = np.abs(fft.rfft(column - column.mean(), 2 * draw_count)) ** 2
        autocovariances = fft.irfft(spectrum)[: draw_count - draw_count % 2]
        pairs = autocovariances.reshape(-1, 2).sum(axis=1)
        total = 2 * pairs[np.logical_and.accumulate(pairs > 0)].sum() - autocovariances[:1].sum()
        effective_sizes.append(
            min(draw_count * autocovariances[0] / total, draw_count) if total > 0 else 1.0
        )
    return np.array(effective_sizes)


@dataclass(frozen=True)
class _DeviancePass:
    stages: Sequence[Stage]
    likelihood: ScalarLikelihood | CategoricalLikelihood
    # Uncentred coefficients, of shape (proposals, coefficients).
    coefs: Floats

    def map_unit(self, items: Iterator[Block], context: UnitContext) -> Floats:
        predictors_design, totals = self.likelihood.predictors_design, np.zeros(len(self.coefs))
        expansion_matrices = [
            predictors_design.matrix.centred_expansion_matrix @ coefficient_map
            for coefficient_map in predictors_design.maps
        ]
        for block in items:
            step = max(_TILE_DRAWS, _TILE_VALUES // max(len(block.y), 1))
            for start in range(0, len(totals), step):
                expanded_coefs = [
                    expansion_matrix @ self.coefs[start : start + step].T
                    for expansion_matrix in expansion_matrices
                ]
                with np.errstate(all="ignore"):
                    totals[start : start + step] += self._sum_deviances(block, expanded_coefs)
        return totals

    def _sum_deviances(self, block: Block, expanded_coefs: Sequence[Floats]) -> Floats:
        matrix = self.likelihood.predictors_design.matrix
        proposal_count = expanded_coefs[0].shape[1]
        cell_count = matrix.layout.cell_count
        step = max(_TILE_VALUES // proposal_count, 1)
        totals = np.zeros(proposal_count)
        for tile in iterate_expanded_rows(matrix, block.columns, len(block.y)):
            for start in range(0, tile.dense.shape[1], step):
                tile_rows = slice(start, min(start + step, tile.dense.shape[1]))
                rows = slice(tile.rows.start + tile_rows.start, tile.rows.start + tile_rows.stop)
                eta = np.stack(
                    [tile.dense[:, tile_rows].T @ coef[cell_count:] for coef in expanded_coefs]
                )
                if cell_count:
                    eta += [tile.cells[tile_rows] @ coef[:cell_count] for coef in expanded_coefs]
                y = np.repeat(block.y[rows].astype(np.float64), proposal_count)
                offset = (
                    None if block.offset is None else np.repeat(block.offset[rows], proposal_count)
                )
                deviances = self.likelihood.compute_row_deviances(
                    y, eta.reshape(len(expanded_coefs), -1), offset
                ).reshape(-1, proposal_count)
                totals += (
                    deviances.sum(axis=0)
                    if block.weight is None
                    else block.weight[rows] @ deviances
                )
        return totals

    def merge(self, left: Floats, right: Floats) -> Floats:
        return left + right
