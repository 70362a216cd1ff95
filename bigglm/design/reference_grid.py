"""Design matrix rows of a term at specified levels and values, instead of at data rows."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from bigglm.core.arrays import Array, Floats
from bigglm.core.columns import Batch, Column
from bigglm.design.design import INTERCEPT, Design, NumericVariable, Term
from bigglm.design.factors import Factor
from bigglm.design.layout import cross_codings
from bigglm.formula.evaluation import evaluate_expression
from bigglm.formula.nodes import Node
from bigglm.formula.operators import to_floats
from bigglm.formula.smooths import Smooth


def build_term_rows(design: Design, term: Term, values: Mapping[int, Array]) -> Any:
    """Return sparse rows with one column per uncentred coefficient, zero outside `term`.

    `values` maps a variable's index to its level codes or numeric values. A basis has shape
    (columns, rows), but a smooth takes its untransformed argument.
    """
    codings = [
        _encode_variable(design.variables[index], uses_all_levels, values[index])
        for index, uses_all_levels in zip(term.variables, term.uses_all_levels, strict=True)
    ]
    rows = functools.reduce(_compute_row_kronecker, codings)
    indices = rows.indices.astype(np.int64) + term.start
    return sparse.csr_array((rows.data, indices, rows.indptr), (rows.shape[0], design.size))


def _encode_variable(
    variable: Factor | NumericVariable | Smooth, uses_all_levels: bool, values: Array
) -> Any:
    if isinstance(variable, Factor):
        return variable.build_coding_matrix(uses_all_levels)[values]
    columns = (
        variable.evaluate_basis(values) if isinstance(variable, Smooth) else np.atleast_2d(values)
    )
    return sparse.csr_array(columns.T, dtype=float)


def _compute_row_kronecker(fast: Any, slow: Any) -> Any:
    """Return the row-wise Kronecker product, with the columns of `fast` varying fastest."""
    slow = slow.tocoo()
    copies = fast[slow.row].tocoo()
    indices = slow.col[copies.row].astype(np.int64) * fast.shape[1] + copies.col
    entries = (copies.data * slow.data[copies.row], (slow.row[copies.row], indices))
    return sparse.csr_array(entries, (fast.shape[0], fast.shape[1] * slow.shape[1]))


def evaluate_variable(design: Design, node: Node, columns: Mapping[str, Floats]) -> Floats:
    """Evaluate a numeric variable, such as bs(age), at the values in `columns`."""
    batch_columns = {name: Column("number", values) for name, values in columns.items()}
    row_count = len(next(iter(columns.values())))
    column = evaluate_expression(node, Batch(batch_columns, row_count, ()), design.transform_states)
    return column.values if column.values.ndim > 1 else to_floats(column)


def build_term_cells(design: Design, term: Term) -> tuple[list[str], Any]:
    """Return names and sparse rows for the term's cells, including reference levels."""
    names, codings = [], []
    for index, uses_all_levels in zip(term.variables, term.uses_all_levels, strict=True):
        variable = design.variables[index]
        names.append(design.get_column_names(index, True))
        codings.append(
            variable.build_coding_matrix(uses_all_levels)
            if isinstance(variable, Factor)
            else sparse.eye_array(len(names[-1]))
        )
    rows = cross_codings(codings)
    entries = (rows.data, (rows.row, rows.col.astype(np.int64) + term.start))
    cells = [":".join(cell[::-1]) for cell in itertools.product(*names[::-1])]
    return cells, sparse.csr_array(entries, (len(cells), design.size), dtype=float)


def build_all_cells(design: Design, includes_smooths: bool = True) -> tuple[list[str], Any]:
    """Return names and sparse rows for all fixed-effect cells, including reference levels."""
    names = [INTERCEPT] * design.formula.has_intercept
    rows = [sparse.eye_array(len(names), design.size, format="csr")]
    for term in itertools.filterfalse(design.is_random, design.terms):
        if includes_smooths or not design.find_smooth(term):
            cells, coding = build_term_cells(design, term)
            names += cells
            rows.append(coding)
    return names, sparse.vstack(rows, format="csr")
