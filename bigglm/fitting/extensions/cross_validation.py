"""Cross-validation folds that depend on the rows' values, and not on their files or order."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bigglm.core.arrays import Array, Floats
from bigglm.design.blocks import Block
from bigglm.design.group_sums import KeyEncoder
from bigglm.design.key_partitioning import (
    KeyPartitioning,
    PieceReader,
    choose_bucket_count,
    coalesce_records,
    unpack_block,
)
from bigglm.errors import DataError
from bigglm.execution.reduction import Stage, UnitContext
from bigglm.fitting.context import FitContext
from bigglm.formula.hashing import combine_hashes, mix_bits
from bigglm.spec.penalties import ElasticNet

# Up to this many groups per fold are assigned by rank. With more, a hash leaves a fold empty
# with a probability below exp(-50).
_MAX_RANKED_GROUPS_PER_FOLD = 50


def partition_into_folds(context: FitContext) -> contextlib.AbstractContextManager[None]:
    """If the model cross-validates, shuffle the rows so that each block has those of one fold."""
    penalty = context.spec.arguments.penalty
    if not isinstance(penalty, ElasticNet) or penalty.alpha != "cv":
        return contextlib.nullcontext()
    partitioning = _FoldPartitioning(
        context.runner.stages,
        choose_bucket_count(context.profile.row_count, context.pilot),
        fold_count=penalty.folds,
        seed=penalty.seed,
        spreads_duplicates=not penalty.fold_by,
        assignment=_assign_folds(context, penalty) if penalty.fold_by else None,
    )
    return context.runner.shuffle_rows(partitioning)


@dataclass(frozen=True)
class _FoldAssignment:
    """The fold of each group: `keys` is sorted, and `folds` has the same length."""

    keys: Array
    folds: Floats


def _assign_folds(context: FitContext, penalty: ElasticNet) -> _FoldAssignment | None:
    """Distribute the groups of `fold_by` evenly over the folds, or return None if they are many.

    Costs one pass, unless the pilot sample already shows many groups or holds every row.
    """
    fold_count, pilot, runner = penalty.folds, context.pilot, context.runner
    keys, limit = np.unique(pilot.keys[0]), _MAX_RANKED_GROUPS_PER_FOLD * fold_count
    if len(keys) <= limit and len(pilot.y) < context.profile.row_count:
        keys = runner.scan.reduce(_DistinctKeyPass(runner.stages, limit + 1), "folds")
    if len(keys) > limit:
        return None
    if len(keys) < fold_count:
        raise DataError(
            f"fold_by={penalty.fold_by!r} has {len(keys)} distinct value{'s' * (len(keys) > 1)}, "
            f"too few for folds={fold_count}. Use fewer folds, or a column with more values."
        )
    # A user's own fold numbers, from zero or from one, are kept.
    numbers = np.arange(fold_count + 1, dtype=np.uint64)
    number_keys = combine_hashes([mix_bits(numbers)], fold_count + 1)
    folds = np.nonzero(keys[:, None] == number_keys)[1] % fold_count
    if len(folds) < len(keys) or len(np.unique(folds)) < fold_count:
        folds = mix_bits(keys, penalty.seed).argsort().argsort() % fold_count
    return _FoldAssignment(keys, folds.astype(float))


@dataclass(frozen=True)
class _DistinctKeyPass:
    """Finds the `limit` smallest distinct keys, in order."""

    stages: Sequence[Stage]
    limit: int

    def map_unit(self, items: Iterator[Block], context: UnitContext) -> Array:
        keys: Array = np.empty(0, np.uint64)
        for block in items:
            keys = self.merge(keys, block.keys[0])
        return keys

    def merge(self, left: Array, right: Array) -> Array:
        return np.union1d(left, right)[: self.limit]


@dataclass(frozen=True)
class _FoldPartitioning(KeyPartitioning):
    """A key is the hash of a row's values, or of its `fold_by`.

    With `spreads_duplicates`, the rows of one key go to the folds round-robin; otherwise a cell of
    factors would be held out entirely. `assignment` replaces the hash if there are few groups.
    """

    fold_count: int = 5
    seed: int = 0
    spreads_duplicates: bool = True
    assignment: _FoldAssignment | None = None

    def join_pieces(self, pieces: PieceReader) -> Iterator[Block]:
        encoder, group_totals = KeyEncoder(), np.zeros(0)
        for records in coalesce_records(pieces()):
            block = unpack_block(records)
            # Each row covers the interval [start, start + count), where unit k is fold k mod K.
            starts, counts = self._find_first_folds(block.keys[0]), np.ones(len(records))
            if self.spreads_duplicates:
                counts = counts if block.frequency is None else block.frequency
                groups = encoder(block.keys[0])
                group_totals = np.pad(group_totals, (0, encoder.key_count - len(group_totals)))
                starts += group_totals[groups] + _count_earlier_rows(groups, counts)
                group_totals += np.bincount(groups, counts, len(group_totals))
            for fold in range(self.fold_count):
                overlaps = self._measure_fold(starts + counts, fold) - self._measure_fold(
                    starts, fold
                )
                fractions = overlaps / counts
                if len(rows := np.flatnonzero(fractions > 1e-9)):
                    subset = replace(block.take(rows), keys=(), fold=fold)
                    if subset.frequency is not None and subset.weight is not None:
                        weight, frequency = subset.weight, subset.frequency
                        subset = replace(
                            subset,
                            weight=weight * fractions[rows],
                            frequency=frequency * fractions[rows],
                        )
                    yield subset

    def _find_first_folds(self, keys: Array) -> Floats:
        if self.assignment:
            return self.assignment.folds[np.searchsorted(self.assignment.keys, keys)]
        return (mix_bits(keys, self.seed) % np.uint64(self.fold_count)).astype(float)

    def _measure_fold(self, ends: Floats, fold: int) -> Floats:
        """Return the length of each interval [0, end) that belongs to `fold`."""
        cycles = np.floor(ends / self.fold_count)
        return np.asarray(cycles + (ends - cycles * self.fold_count - fold).clip(0, 1))


def _count_earlier_rows(groups: Array, counts: Floats) -> Floats:
    """Return, for each row, the sum of `counts` over the earlier rows of its group."""
    order, earlier = np.argsort(groups, kind="stable"), np.empty(len(counts))
    cumulative = np.cumsum(counts[order]) - counts[order]
    earlier[order] = cumulative - cumulative[np.searchsorted(groups[order], groups[order])]
    return earlier
