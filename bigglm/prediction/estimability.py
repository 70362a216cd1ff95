"""Find the rows and table cells whose linear predictor the fitted data does not identify."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bigglm.core.arrays import Array, Floats, Mask
from bigglm.design.design import Term
from bigglm.design.layout import EncodedColumns
from bigglm.design.matrix import ColumnPointers, DesignMatrix
from bigglm.design.reference_grid import build_term_rows
from bigglm.fitting.result import FitResult
from bigglm.linalg.estimability import ROW_TOLERANCE


def compute_row_probes(result: FitResult) -> list[Floats]:
    """Return centred coefficient vectors of the design that test a row's estimability.

    A row x is non-estimable if `abs(x @ probe) > ROW_TOLERANCE` for any probe, without the
    offset. The list is empty for a model of full rank.
    """
    null_basis = result.coefficients.null_basis
    if null_basis is None:
        return []
    # All linear predictors share the design matrix, and so its null space.
    return [result.predictors_design.maps[-1] @ probe for probe in null_basis.compute_probes()]


@dataclass(frozen=True)
class EstimabilityCheck:
    """Estimability test for encoded rows. `probes` are expanded coefficients of `matrix`."""

    matrix: DesignMatrix
    probes: tuple[Floats, ...]

    @classmethod
    def from_result(cls, result: FitResult) -> EstimabilityCheck | None:
        """Return None for a model of full rank, all of whose rows are estimable."""
        probes = tuple(map(result.matrix.expand_coefficients, compute_row_probes(result)))
        return cls(result.matrix, probes) if probes else None

    def find_non_estimable(self, columns: EncodedColumns, row_count: int) -> Mask:
        """Return a mask of length `row_count`."""
        pointers, mask = ColumnPointers.from_columns(columns), np.zeros(row_count, bool)
        for probe in self.probes:
            mask |= np.abs(self.matrix.multiply_rows(pointers, probe, 0, row_count)) > ROW_TOLERANCE
        return mask


def find_non_estimable_cells(result: FitResult, term: Term, values: Mapping[int, Array]) -> Mask:
    """Return a mask of the non-estimable cells of one term's table.

    Only dependencies within `term` and the terms that it contains count. A dependency that involves
    other terms, such as a duplicated column, does not make any single cell non-estimable.

    Parameters
    ----------
    result
        A model with one linear predictor.
    term
        The term of the table.
    values
        Each variable's level indices or values in each cell, as for `build_term_rows`.
    """
    design, null_basis = result.design, result.coefficients.null_basis
    if null_basis is None:
        return np.zeros(values[term.variables[0]].shape[-1], bool)
    indices = [
        i for i, other in enumerate(design.terms) if set(other.variables) <= set(term.variables)
    ]
    null_basis = null_basis.restrict_to(
        np.isin(result.predictors_design.term_indices, [-1, *indices])
    )
    probes = result.predictors_design.uncentring_matrix @ null_basis.compute_probes().T
    products = probes[0] * design.formula.has_intercept
    for index in indices:
        products = products + build_term_rows(design, design.terms[index], values) @ probes
    return np.asarray((np.abs(products) > ROW_TOLERANCE).any(axis=1))
