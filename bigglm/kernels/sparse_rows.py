"""Loops over design matrix rows in sparse form: cell indices and their values."""

import numpy as np

from bigglm.core.arrays import Floats, Ints
from bigglm.kernels.compiler import compile_kernel


@compile_kernel
def add_cell_quadratic_forms(
    cells: Ints, values: Floats, dense: Floats, diagonal: Floats, table: Floats, out: Floats
) -> None:
    """Add the terms of each row's x'Ax that involve a cell.

    A is symmetric, with the diagonal `diagonal`. `table` has its last columns, for every cell.
    """
    first_dense = table.shape[1] - len(dense)
    skipped_count = len(table) - first_dense
    flat, width = table.reshape(-1), np.uint64(table.shape[1])
    starts, cross_terms = np.empty(len(out), np.uint64), np.empty(len(out))
    for a in range(len(cells)):
        for i in range(len(out)):
            starts[i] = np.uint64(cells[a, i]) * width
            cross_terms[i] = diagonal[np.uint64(cells[a, i])] * values[a, i] / 2
        for b in range(a + 1, len(cells)):
            other_cells, multipliers = cells[b], values[b]
            for i in range(len(out)):
                cross_terms[i] += (
                    flat[starts[i] + np.uint64(other_cells[i] - skipped_count)] * multipliers[i]
                )
        for j in range(len(dense)):
            column, multipliers = flat[first_dense + j :], dense[j]
            for i in range(len(out)):
                cross_terms[i] += column[starts[i]] * multipliers[i]
        for i in range(len(out)):
            out[i] += 2 * values[a, i] * cross_terms[i]


@compile_kernel
def add_to_groups(
    cells: Ints,
    values: Floats,
    dense: Floats,
    expansion: tuple[Ints, Ints, Floats],
    groups: Ints,
    weights: Floats,
    table: Floats,
) -> None:
    """Add weighted rows to `table[group]`. The CSR `expansion` maps expanded indices to columns."""
    starts, columns, entries = expansion
    first_dense = len(starts) - 1 - len(dense)
    for i in range(len(weights)):
        row = table[groups[i]]
        for a in range(len(cells)):
            for entry_index in range(starts[cells[a, i]], starts[cells[a, i] + 1]):
                row[columns[entry_index]] += entries[entry_index] * values[a, i] * weights[i]
        for j in range(len(dense)):
            for entry_index in range(starts[first_dense + j], starts[first_dense + j + 1]):
                row[columns[entry_index]] += entries[entry_index] * dense[j, i] * weights[i]
