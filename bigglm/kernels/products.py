"""Products with a design matrix that is stored as numeric columns and factor codes.

A *column block* is one factor's indicator columns, optionally times a numeric column. It is a row
(codes index, multiplier index or -1, first cell) of `column_blocks`. Coefficients are ordered:
cells, the constant, the dense columns.
"""

import numpy as np

from bigglm.core.arrays import Floats, Ints
from bigglm.kernels.column_pointers import (
    CACHE_BLOCK_ROWS,
    read_codes,
    read_numbers,
    view_as_floats,
)
from bigglm.kernels.compiler import (
    LANES,
    broadcast_scalar,
    compile_kernel,
    compile_strict_kernel,
    fma,
    load_vector,
    store_vector,
    sum_lanes,
    transpose_square,
)

# The stride between buffered columns. The padding avoids cache set conflicts.
_COLUMN_STRIDE = CACHE_BLOCK_ROWS + 8
# The number of dense columns that stay in cache while they are multiplied by the others.
_PANEL_COLUMNS = 96
# The number of values that are transposed at a time.
_TRANSPOSE_VALUES = 1024

FourFloats = tuple[float, float, float, float]


def allocate_aligned_zeros(size: int) -> Floats:
    """Return zeros aligned to a cache line, so that no vector load crosses two lines."""
    padded = np.zeros(size + 8)
    offset = -padded.ctypes.data % 64 // 8
    return padded[offset : offset + size]


def get_cross_width(dense_count: int) -> int:
    """Return the sums per cell (one per dense column, and the score), padded to a multiple of 8."""
    return (dense_count + 8) // 8 * 8


def get_scratch_size(dense_count: int) -> int:
    return (dense_count + 12) * _COLUMN_STRIDE + max(
        _TRANSPOSE_VALUES, LANES * get_cross_width(dense_count)
    )


@compile_strict_kernel
def _add_columns(
    out: Floats, a: Floats, b: Floats, c: Floats, d: Floats, centre: FourFloats, slope: FourFloats
) -> None:
    for i in range(len(out)):
        partial_sum = slope[0] * (a[i] - centre[0]) + slope[1] * (b[i] - centre[1])
        out[i] += partial_sum + slope[2] * (c[i] - centre[2]) + slope[3] * (d[i] - centre[3])


@compile_kernel
def matvec(
    numbers: Ints,
    centres: Floats,
    codes: Ints,
    column_blocks: Ints,
    coef: Floats,
    start: int,
    out: Floats,
) -> None:
    """out = X @ coef, for the rows from `start` on."""
    dense_count = len(centres)
    constant_index, slopes = len(coef) - dense_count - 1, coef[len(coef) - dense_count :]
    buffers, cells = np.empty((4, 4 * CACHE_BLOCK_ROWS)), np.empty(4 * CACHE_BLOCK_ROWS, np.uint32)
    for row_start in range(0, len(out), 4 * CACHE_BLOCK_ROWS):
        eta = out[row_start : row_start + 4 * CACHE_BLOCK_ROWS]
        row_count, index = len(eta), start + row_start
        values = buffers[0, :row_count]
        for i in range(row_count):
            eta[i] = coef[constant_index]
        # Four columns at a time keep more reads from memory in flight.
        for j in range(0, dense_count, 4):
            k, m, n = (
                min(j + 1, dense_count - 1),
                min(j + 2, dense_count - 1),
                min(j + 3, dense_count - 1),
            )
            a, b = (
                view_as_floats(numbers[j], index, buffers[0, :row_count]),
                view_as_floats(numbers[k], index, buffers[1, :row_count]),
            )
            c, d = (
                view_as_floats(numbers[m], index, buffers[2, :row_count]),
                view_as_floats(numbers[n], index, buffers[3, :row_count]),
            )
            centre = centres[j], centres[k], centres[m], centres[n]
            slope = slopes[j], slopes[k] * (k > j), slopes[m] * (m > k), slopes[n] * (n > m)
            _add_columns(eta, a, b, c, d, centre, slope)
        for s in range(len(column_blocks)):
            read_codes(codes[column_blocks[s, 0]], start + row_start, cells[:row_count])
            table = coef[column_blocks[s, 2] :]
            if column_blocks[s, 1] < 0:
                for i in range(row_count):
                    eta[i] += table[cells[i]]
            else:
                read_numbers(numbers[column_blocks[s, 1]], start + row_start, 0.0, values)
                for i in range(row_count):
                    eta[i] += table[cells[i]] * values[i]


@compile_kernel
def rmatvec(
    numbers: Ints,
    centres: Floats,
    codes: Ints,
    column_blocks: Ints,
    vector: Floats,
    start: int,
    out: Floats,
) -> None:
    """out += X' @ by, for the rows from `start` on."""
    constant_index = len(out) - len(centres) - 1
    buffer, cells = np.empty(4 * CACHE_BLOCK_ROWS), np.empty(4 * CACHE_BLOCK_ROWS, np.uint32)
    for row_start in range(0, len(vector), 4 * CACHE_BLOCK_ROWS):
        chunk = vector[row_start : row_start + 4 * CACHE_BLOCK_ROWS]
        row_count, index = len(chunk), start + row_start
        values = buffer[:row_count]
        out[constant_index] += chunk.sum()
        for j in range(len(centres)):
            read_numbers(numbers[j], index, centres[j], values)
            dot = 0.0
            for i in range(row_count):
                dot += values[i] * chunk[i]
            out[constant_index + 1 + j] += dot
        for s in range(len(column_blocks)):
            read_codes(codes[column_blocks[s, 0]], index, cells[:row_count])
            table = out[column_blocks[s, 2] :]
            if column_blocks[s, 1] < 0:
                for i in range(row_count):
                    table[cells[i]] += chunk[i]
            else:
                read_numbers(numbers[column_blocks[s, 1]], index, 0.0, values)
                for i in range(row_count):
                    table[cells[i]] += chunk[i] * values[i]


@compile_kernel
def _compute_max_abs(values: Floats) -> float:
    # A magnitude's bit pattern has the same sort order, and integer maxima vectorize.
    bits = values.view(np.int64)
    max_bits = 0
    for i in range(len(bits)):
        max_bits = max(max_bits, bits[i] & 0x7FFF_FFFF_FFFF_FFFF)
    return np.int64(max_bits).view(np.float64)


@compile_kernel
def _add_gram(columns: Floats, weight: Floats, panel: Floats, gram: Floats) -> None:
    """Add the lower triangle of columns · diag(weight) · columns', in register-sized blocks.

    For few columns this is several times as fast as BLAS, and it accepts negative weights.
    """
    dense_count, row_count = len(gram) - 3, len(weight)
    for column_start in range(0, dense_count, _PANEL_COLUMNS):
        for i in range(column_start, dense_count, 4):
            for k in range(4):
                source, target = columns[(i + k) * _COLUMN_STRIDE :], panel[k * _COLUMN_STRIDE :]
                for r in range(row_count):
                    target[r] = source[r] * weight[r]
                for r in range(LANES):
                    target[row_count + r] = 0.0
            for j in range(column_start, min(column_start + _PANEL_COLUMNS, i + 4, dense_count), 3):
                a0 = a1 = a2 = b0 = b1 = b2 = c0 = c1 = c2 = d0 = d1 = d2 = broadcast_scalar(0.0)
                for r in range(0, row_count, LANES):
                    index = j * _COLUMN_STRIDE + r
                    x0, x1, x2 = (
                        load_vector(columns, index),
                        load_vector(columns, index + _COLUMN_STRIDE),
                        load_vector(columns, index + 2 * _COLUMN_STRIDE),
                    )
                    w = load_vector(panel, r)
                    a0, a1, a2 = fma(w, x0, a0), fma(w, x1, a1), fma(w, x2, a2)
                    w = load_vector(panel, r + _COLUMN_STRIDE)
                    b0, b1, b2 = fma(w, x0, b0), fma(w, x1, b1), fma(w, x2, b2)
                    w = load_vector(panel, r + 2 * _COLUMN_STRIDE)
                    c0, c1, c2 = fma(w, x0, c0), fma(w, x1, c1), fma(w, x2, c2)
                    w = load_vector(panel, r + 3 * _COLUMN_STRIDE)
                    d0, d1, d2 = fma(w, x0, d0), fma(w, x1, d1), fma(w, x2, d2)
                for k, (s0, s1, s2) in enumerate(
                    (
                        (sum_lanes(a0), sum_lanes(a1), sum_lanes(a2)),
                        (sum_lanes(b0), sum_lanes(b1), sum_lanes(b2)),
                        (sum_lanes(c0), sum_lanes(c1), sum_lanes(c2)),
                        (sum_lanes(d0), sum_lanes(d1), sum_lanes(d2)),
                    )
                ):
                    gram[i + k, j] += s0
                    gram[i + k, j + 1] += s1
                    gram[i + k, j + 2] += s2


@compile_kernel
def add_dense_products(
    numbers: Ints,
    centres: Floats,
    codes: Ints,
    column_blocks: Ints,
    start: int,
    weight: Floats,
    score: Floats,
    scratch: Floats,
    gram: Floats,
    dense_score: Floats,
    cross: Floats,
    column_max_abs: Floats,
) -> None:
    """Add dense'·W·dense, dense'·score and blocks'·[W·dense, score]; update `column_max_abs`.

    `weight` is rounded in place.
    """
    dense_count = len(centres) + 1
    columns, panel = scratch, scratch[(dense_count + 8) * _COLUMN_STRIDE :]
    by_row = scratch[(dense_count + 12) * _COLUMN_STRIDE :]
    cells, multipliers = (
        np.empty((len(column_blocks), CACHE_BLOCK_ROWS), np.uint32),
        np.ones((len(column_blocks), CACHE_BLOCK_ROWS)),
    )
    for row_start in range(0, len(weight), CACHE_BLOCK_ROWS):
        w, s = (
            weight[row_start : row_start + CACHE_BLOCK_ROWS],
            score[row_start : row_start + CACHE_BLOCK_ROWS],
        )
        row_count = len(w)
        _round_weights(w)
        for j in range(dense_count):
            column_values = columns[j * _COLUMN_STRIDE : j * _COLUMN_STRIDE + row_count]
            if j:
                read_numbers(numbers[j - 1], start + row_start, centres[j - 1], column_values)
                column_max_abs[j - 1] = max(column_max_abs[j - 1], _compute_max_abs(column_values))
            else:
                for i in range(row_count):
                    column_values[i] = 1.0
            dot = 0.0
            for i in range(row_count):
                dot += column_values[i] * s[i]
            dense_score[j] += dot
        _add_gram(columns, w, panel, gram)
        if not len(column_blocks):
            continue
        for k in range(len(column_blocks)):
            read_codes(codes[column_blocks[k, 0]], start + row_start, cells[k, :row_count])
            column = column_blocks[k, 1]
            if column >= 0:
                read_numbers(numbers[column], start + row_start, 0.0, multipliers[k, :row_count])
                column_max_abs[column] = max(
                    column_max_abs[column], _compute_max_abs(multipliers[k, :row_count])
                )
        for i in range(row_count):
            panel[i], columns[dense_count * _COLUMN_STRIDE + i] = w[i], s[i]
        _add_cross_products(
            columns, panel, row_count, dense_count, column_blocks, cells, multipliers, by_row, cross
        )


@compile_kernel
def _add_cross_products(
    columns: Floats,
    weight: Floats,
    row_count: int,
    dense_count: int,
    column_blocks: Ints,
    cells: Ints,
    multipliers: Floats,
    by_row: Floats,
    cross: Floats,
) -> None:
    """Transpose a tile of rows at a time, so that each row is added to its cells as vectors."""
    width = cross.shape[1]
    tile_rows = max(_TRANSPOSE_VALUES // width // LANES, 1) * LANES
    for row_start in range(0, row_count, tile_rows):
        tile_size = min(tile_rows, row_count - row_start)
        for i in range(0, tile_size, LANES):
            w = load_vector(weight, row_start + i)
            for column_start in range(0, width, LANES):
                index = column_start * _COLUMN_STRIDE + row_start + i
                transpose_square(
                    columns,
                    index,
                    _COLUMN_STRIDE,
                    w,
                    dense_count - column_start,
                    by_row,
                    i * width + column_start,
                    width,
                )
        for k in range(len(column_blocks)):
            block_cells, factor, origin = (
                cells[k, row_start:],
                multipliers[k, row_start:],
                column_blocks[k, 2],
            )
            if width == LANES:
                for i in range(tile_size):
                    index = (origin + block_cells[i]) * LANES
                    row = load_vector(by_row, i * LANES)
                    store_vector(
                        cross,
                        index,
                        fma(broadcast_scalar(factor[i]), row, load_vector(cross, index)),
                    )
                continue
            for i in range(tile_size):
                index, multiplier = (origin + block_cells[i]) * width, broadcast_scalar(factor[i])
                for lane in range(0, width, LANES):
                    row = load_vector(by_row, i * width + lane)
                    store_vector(
                        cross, index + lane, fma(multiplier, row, load_vector(cross, index + lane))
                    )


@compile_kernel
def add_pair_tables(
    numbers: Ints,
    codes: Ints,
    column_blocks: Ints,
    pairs: Ints,
    start: int,
    weight: Floats,
    scratch: Floats,
    out: Floats,
) -> None:
    """Add block'·W·block for each row (block, block, stride, offset in `out`) of `pairs`.

    Blocks with the same codes have a diagonal product, which a stride of zero selects. `scratch`
    has a row as long as `weight` for each column of codes, and two more.
    """
    row_count = len(weight)
    product, values, cells = scratch[0], scratch[1], scratch[2:].view(np.uint32)
    for c in range(len(codes)):
        read_codes(codes[c], start, cells[c, :row_count])
    for p in range(len(pairs)):
        w = weight
        for side in range(2):
            if column_blocks[pairs[p, side], 1] >= 0:
                read_numbers(numbers[column_blocks[pairs[p, side], 1]], start, 0.0, values)
                for i in range(row_count):
                    product[i] = w[i] * values[i]
                w = product
        left_cells, right_cells = (
            cells[column_blocks[pairs[p, 0], 0]],
            cells[column_blocks[pairs[p, 1], 0]],
        )
        stride, table = np.uint64(pairs[p, 2]), out[pairs[p, 3] :]
        for i in range(row_count):
            table[left_cells[i] * stride + right_cells[i]] += w[i]


@compile_kernel
def _round_weights(weight: Floats) -> None:
    """Round to 31 bits. Sums of such weights are unbiased, so dependent columns stay dependent."""
    bits = weight.view(np.int64)
    for i in range(len(bits)):
        bits[i] = (bits[i] + (1 << 21)) & -(1 << 22)
