"""Generalized variance inflation factors (Fox and Monette, 1992)."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bigglm.core.arrays import Floats, Ints
from bigglm.errors import UsageError
from bigglm.fitting.result import FitResult
from bigglm.inference.coefficient_labels import get_smooth_curves
from bigglm.inference.tables import MAX_COVARIANCE
from bigglm.linalg.correlation import CorrelationFactor
from bigglm.linalg.covariance import Covariance
from bigglm.prediction.intervals import require_variances


def compute_variance_inflation(result: FitResult) -> pd.DataFrame:
    """Return the GVIF of each fixed term, taken jointly over all classes."""
    require_variances(result, "Variance inflation")
    design, term_indices = result.design, result.predictors_design.term_indices
    terms = [term for term in design.terms if not design.is_random(term)]
    slope_indices = np.flatnonzero(
        (term_indices >= 0) & (term_indices < len(terms)) & ~result.coefficients.aliased
    )
    eliminated_term, log_gvifs = result.matrix.layout.eliminated_term, None
    if (
        eliminated_term in terms
        and np.count_nonzero(term_indices == terms.index(eliminated_term)) == eliminated_term.size
    ):
        is_eliminated = term_indices[slope_indices] == terms.index(eliminated_term)
        log_gvifs = _compute_log_gvifs(
            result, slope_indices[~is_eliminated], slope_indices[is_eliminated]
        )
    log_gvifs = log_gvifs or _compute_log_gvifs(result, slope_indices, slope_indices[:0]) or {}
    df = pd.Series(np.bincount(term_indices[slope_indices], minlength=len(terms)))
    if edf := result.hyperparameters.edf:
        term_edfs = [sum(edf[label] for label in get_smooth_curves(result, term)) for term in terms]
        df = pd.Series([term_edf or count for term_edf, count in zip(term_edfs, df, strict=True)])
    log_gvif = np.array([log_gvifs.get(term_index, np.nan) for term_index in range(len(terms))])
    # A smooth that is shrunk to an edf below 1 is adjusted as if its df were 1.
    columns = {
        "gvif": np.exp(log_gvif),
        "df": df,
        "gvif_adjusted": np.exp(log_gvif / (2 * df.clip(1))),
    }
    return pd.DataFrame(columns).set_axis(pd.Index([term.label for term in terms], name="term"))


def _compute_log_gvifs(
    result: FitResult, dense_indices: Ints, eliminated_indices: Ints
) -> dict[int, float] | None:
    """Return log(det(V_t) det(P_t)) for each term t; V is the slopes' covariance, P = V^-1.

    The block of `eliminated_indices` is never formed. Those coefficients are conditionally
    independent given the others, which yields the others' block of P and from it their own GVIF.
    Return None if they are not independent, as when one factor is nested in another.
    """
    predictors_design, covariance = result.predictors_design, result.coefficients.model_based
    if len(dense_indices) > MAX_COVARIANCE:
        raise UsageError(
            "If a large factor is aliased with other terms or has a separated baseline, or the "
            f"model has classes or random intercepts, vif supports at most {MAX_COVARIANCE:,} "
            f"coefficients, not {len(dense_indices):,}. Remove the redundant term, pool rare "
            "levels, or change the baseline with C(x, ref=largest())."
        )
    # Use the intercepts of the centred columns, which are not nearly collinear with the slopes.
    identity = sparse.eye_array(predictors_design.size, format="csr")
    centres = predictors_design.matrix.coefficient_centres
    intercept_rows = [
        coefficient_map[[0]]
        + sparse.csr_array((centres @ coefficient_map * ~result.coefficients.separated)[None])
        for coefficient_map in (
            predictors_design.maps if result.design.formula.has_intercept else ()
        )
    ]
    rows = sparse.vstack([*intercept_rows, identity[dense_indices]], format="csr")
    intercepts = slice(len(intercept_rows))
    block, log_gvifs = covariance.compute_cross_covariance(rows), {}
    factored = _factorize_covariance(block)
    information = inverse = factored.compute_inverse()
    if len(eliminated_indices):
        cross_covariance = covariance.compute_cross_covariance(identity[eliminated_indices], rows)
        slopes = cross_covariance @ inverse
        conditional_variances = _compute_conditional_variances(
            covariance, identity[eliminated_indices], slopes, cross_covariance
        )
        if conditional_variances is None:
            return None
        information = inverse + slopes.T @ (slopes / conditional_variances[:, None])
        log_product = factored.log_determinant + _factorize_covariance(information).log_determinant
        marginal_log_det, joint_log_det = (
            np.linalg.slogdet(matrix[intercepts, intercepts])[1]
            for matrix in (inverse, information)
        )
        log_gvifs[int(predictors_design.term_indices[eliminated_indices[0]])] = (
            log_product + marginal_log_det - joint_log_det
        )
    projection = np.linalg.solve(information[intercepts, intercepts], information[intercepts])
    information = information - information[:, intercepts] @ projection
    for term_index in np.unique(predictors_design.term_indices[dense_indices]).tolist():
        indices = len(intercept_rows) + np.flatnonzero(
            predictors_design.term_indices[dense_indices] == term_index
        )
        term_blocks = (matrix[np.ix_(indices, indices)] for matrix in (block, information))
        log_gvifs[term_index] = sum(
            _factorize_covariance(term_block).log_determinant for term_block in term_blocks
        )
    return log_gvifs


def _compute_conditional_variances(
    covariance: Covariance, rows: Any, slopes: Floats, cross_covariance: Floats
) -> Floats | None:
    """Return the conditional variances, or None if a random probe finds residual covariance."""
    conditional_variances = covariance.compute_variances(rows) - np.einsum(
        "ij,ij->i", slopes, cross_covariance
    )
    if (conditional_variances <= 0).any():
        return None
    probe = np.random.default_rng(0).standard_normal(len(conditional_variances)) / np.sqrt(
        conditional_variances
    )
    residual_covariance = (
        covariance.compute_cross_covariance(rows, (probe @ rows)[None])[:, 0]
        - slopes @ (probe @ cross_covariance)
        - conditional_variances * probe
    )
    return (
        conditional_variances
        if np.abs(residual_covariance / np.sqrt(conditional_variances)).max() < 1e-6
        else None
    )


def _factorize_covariance(matrix: Floats) -> CorrelationFactor:
    factored = CorrelationFactor.from_covariance(matrix)
    if factored.is_singular:
        raise UsageError(
            "The covariance is nearly singular, so variance inflation factors cannot be "
            "computed. Change a separated baseline with C(x, ref=largest()), and write powers as "
            "poly(x, degree)."
        )
    return factored
