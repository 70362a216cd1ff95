"""A mergeable histogram of row sums, built in one pass with bounded memory."""

from dataclasses import dataclass

import numpy as np

from bigglm.core.arrays import Array, Floats, Ints
lazy from bigglm.kernels.binning import add_to_bins, compute_sort_keys


@dataclass(frozen=True)
class BinSketch:
    """Histogram in which values share a bin if their sort keys differ only in the last bits.

    `shift` is the minimum number of ignored bits that leaves at most `max_bins` bins. The bins
    therefore depend only on the set of values, not on row order or partitioning, and a few distinct
    values get one bin each. The sums are exact; only the order within a bin is lost.
    """

    max_bins: int  # a power of two
    # (bins, 2 + sums), in ascending order: the minimum value, the maximum value, then the sums.
    table: Floats
    shift: int = 0

    @classmethod
    def create_empty(cls, max_bins: int, sum_count: int) -> BinSketch:
        return cls(max_bins, np.empty((0, 2 + sum_count)))

    @property
    def low(self) -> Floats:
        return self.table[:, 0]

    @property
    def high(self) -> Floats:
        return self.table[:, 1]

    @property
    def sums(self) -> Floats:
        return self.table[:, 2:]

    def add_rows(self, values: Array, summands: Floats) -> BinSketch:
        """Return a sketch that also has these rows: `values` (n,) and `summands` (n, sums)."""
        sketch, values = self, np.array(values, np.float64)
        buffer = np.empty((2 * self.max_bins, self.table.shape[1]))
        while len(values):
            buffer[: len(sketch.table)] = sketch.table
            consumed_count, bin_count = add_to_bins(
                values, summands, sketch.shift, buffer, len(sketch.table)
            )
            sketch, values, summands = (
                sketch._from_table(buffer[:bin_count], 0),
                values[consumed_count:],
                summands[consumed_count:],
            )
        return sketch

    def merge(self, other: BinSketch) -> BinSketch:
        return self._from_table(np.concatenate([self.table, other.table]), other.shift)

    def _from_table(self, table: Floats, shift: int) -> BinSketch:
        if not len(table):
            return self
        keys, shift = compute_sort_keys(table[:, 0].copy()), max(shift, self.shift)
        order = np.argsort(keys, kind="stable")
        keys, table = keys[order].view(np.uint64), table.take(order, axis=0)
        # Adjacent bins stay separate while their highest differing bit is not shifted out.
        differences = keys[1:] ^ keys[:-1]
        if len(differences) >= self.max_bins:
            shift = max(
                shift, int(np.partition(differences, -self.max_bins)[-self.max_bins]).bit_length()
            )
        starts = np.flatnonzero(np.append(True, differences >> np.uint64(shift) > 0))
        return BinSketch(self.max_bins, merge_bins(table, starts), shift)


def merge_bins(table: Floats, starts: Ints) -> Floats:
    """Merge the bins of a sketch's table from each index in `starts` up to the next."""
    if len(starts) == len(table):
        return table
    merged = np.add.reduceat(table, starts)
    merged[:, 0], merged[:, 1] = table[starts, 0], np.maximum.reduceat(table[:, 1], starts)
    return merged
