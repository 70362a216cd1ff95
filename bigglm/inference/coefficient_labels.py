"""Names and linear maps of a model's coefficients, including baselines, for use in tests."""

import math
from typing import Any

import numpy as np
from scipy import linalg, sparse

from bigglm.core.arrays import Floats, Ints
from bigglm.design.design import Design, Term
from bigglm.design.reference_grid import build_all_cells
from bigglm.fitting.result import FitResult

# Degrees of freedom are rounded up, unless they exceed an integer by at most this amount.
_DF_ROUNDING_TOLERANCE = 0.05


def build_coefficient_cells(
    result: FitResult, includes_smooths: bool = True
) -> tuple[list[str], Any]:
    """Return the cell names, and a sparse matrix (cells, coefficients) that gives their values."""
    names, rows = build_all_cells(result.design, includes_smooths)
    if not (family := result.spec.family).has_classes:
        return names, rows
    assert result.response_levels is not None
    predictor_count = result.response_levels.size - 1
    blocks = (
        [sparse.eye_array(predictor_count), rows[1:, 1:]]
        if family.is_ordered
        else [rows] * predictor_count
    )
    names = family.get_coefficient_names(names, result.response_levels.labels)
    return names, sparse.block_diag(blocks, "csr")


def get_term_label(design: Design, term: Term) -> str:
    """Return a unique label: a column can be both fixed and random, as in year + (1 | year)."""
    return f"(1 | {term.label})" if design.is_random(term) else term.label


def get_smooth_curves(result: FitResult, term: Term) -> dict[str, tuple[Ints, Floats]]:
    """Return, for each curve of a smooth, its unaliased indices and their penalty weights."""
    curves, aliased = {}, result.coefficients.aliased
    for label, indices, weights in result.design.iterate_penalty_blocks(term):
        penalties = np.broadcast_to(
            result.hyperparameters.smoothing_parameters[label] * weights, len(indices)
        )
        curves[label] = indices[~aliased[indices]], penalties[~aliased[indices]]
    return curves


def compute_leading_components(result: FitResult, indices: Ints, penalties: Floats) -> Any:
    """Return sparse rows for the components of a curve that the penalty shrinks least.

    The other components are near zero under any hypothesis, and would reduce a test's power.
    Following Wood (2013), the component count is tr(2F - F²), where F is the shrinkage matrix.
    """
    size = result.predictors_design.size
    if not len(indices):
        return sparse.csr_array((0, size))
    covariance = (
        result.coefficients.model_based.compute_block(indices) / result.statistics.dispersion
    )
    if not (np.diag(covariance) > 0).all():
        return sparse.eye_array(size, format="csr")[indices]
    shrinkage, components = linalg.eigh(covariance * penalties @ covariance, covariance)
    component_count = max(math.ceil(np.sum(1 - shrinkage**2) - _DF_ROUNDING_TOLERANCE), 1)
    return (
        sparse.csr_array(components.T[:component_count])
        @ sparse.eye_array(size, format="csr")[indices]
    )
