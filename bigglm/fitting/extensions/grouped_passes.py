"""Passes for a mixed model with very many groups, over buckets that each hold a range of groups.

Sums over unordered rows have an entry for every group, and a pass holds about a dozen such sums at
once. A bucket's sums have entries only for its own groups, so all buckets together make one copy.
"""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from bigglm.core.arrays import Array, Floats, Ints
from bigglm.core.control import Control, format_size
from bigglm.core.serialization import Record
from bigglm.design.blocks import Block
from bigglm.design.key_partitioning import (
    KeyPartitioning,
    PieceReader,
    choose_bucket_count,
    coalesce_records,
    unpack_block,
)
from bigglm.design.matrix import DesignMatrix
from bigglm.errors import DataError
from bigglm.execution.memory import MEMORY_TRACKER
from bigglm.execution.reduction import Stage, UnitContext
from bigglm.execution.scan import Scan
from bigglm.fitting.context import FitContext, PassRunner
from bigglm.fitting.extensions.laplace import DeterminantGradient
from bigglm.fitting.passes import FittingPass, PassResult
from bigglm.spec.features import Feature
from bigglm.spec.model_spec import ModelSpec

# Sums with fewer values than this are accumulated without a shuffle.
_MIN_GROUPED_VALUE_COUNT = 1_000_000
_MAX_BUCKET_COUNT = 64
# The float64 values that a fit holds per group: for each other column, and in addition.
_VALUES_PER_COLUMN, _VALUES_PER_GROUP = 5, 30
_PROFILE_BYTES = 700_000_000


@contextlib.contextmanager
def open_grouped_passes(context: FitContext) -> Iterator[PassRunner]:
    """Yield the context's runner, or one over buckets if the model has very many groups."""
    layout = context.matrix.layout
    level_count = layout.eliminated_cell_count
    column_count = context.matrix.expanded_size - level_count
    is_large = level_count * column_count >= _MIN_GROUPED_VALUE_COUNT
    if not (layout.eliminated_term and layout.design.has_penalized_terms and is_large):
        yield context.runner
        return
    required_bytes = 8 * level_count * (_VALUES_PER_COLUMN * column_count + _VALUES_PER_GROUP)
    budget = context.control.memory_bytes
    if budget and required_bytes > budget:
        raise DataError(
            f"The {level_count - 1:,} groups of {layout.eliminated_term.label} and the model's "
            f"other columns need about {format_size(required_bytes)}, and the memory budget is "
            f"{format_size(budget)}. Increase Control(memory=), or use fewer columns or smaller "
            "crossed factors."
        )
    bucket_count = choose_bucket_count(context.profile.row_count, _key_by_level(context.pilot))
    bucket_count = min(bucket_count, _MAX_BUCKET_COUNT)
    levels_per_bucket = -(-level_count // bucket_count)
    partitioning = _LevelPartitioning(
        context.runner.stages, bucket_count, levels_per_bucket=levels_per_bucket
    )
    with _reserve_memory(required_bytes), context.runner.shuffle_rows(partitioning):
        pa.default_memory_pool().release_unused()
        yield _GroupedPassRunner(context.runner.scan, context.matrix, levels_per_bucket)


def reserve_group_memory(
    spec: ModelSpec, control: Control
) -> contextlib.AbstractContextManager[None]:
    """Reserve memory for profiling a mixed model, whose number of groups is not yet known."""
    byte_count = min(_PROFILE_BYTES, (control.memory_bytes or 0) // 2)
    return _reserve_memory(byte_count * (Feature.RANDOM_EFFECTS in spec.features))


@contextlib.contextmanager
def _reserve_memory(byte_count: int) -> Iterator[None]:
    """Withhold `byte_count` bytes of the budget from the row cache."""
    MEMORY_TRACKER.reserve_bytes(byte_count, sys.maxsize)
    try:
        yield
    finally:
        MEMORY_TRACKER.release_bytes(byte_count)


def _key_by_level(block: Block) -> Block:
    return replace(block, keys=block.columns.codes[:1])


@dataclass(frozen=True)
class _LevelPartitioning(KeyPartitioning):
    levels_per_bucket: int = 1

    def split_items(self, items: Iterator[Block]) -> Iterator[tuple[Array, Ints]]:
        return super().split_items(map(_key_by_level, items))

    def assign_buckets(self, keys: Array) -> Array:
        return keys.astype(np.int64) // self.levels_per_bucket

    def join_pieces(self, pieces: PieceReader) -> Iterator[Block]:
        return (replace(unpack_block(records), keys=()) for records in coalesce_records(pieces()))


@dataclass(frozen=True)
class CompactPassResult(Record):
    """A pass result whose per-level tables are stored as the slices that are not zero.

    Each of `slices` is (array key, start index in the flattened array, values).
    """

    remainder: PassResult
    slices: list[tuple[Any, int, Floats]]


@dataclass(frozen=True)
class _LevelArray:
    """The attribute `name` of `owner`: an array that starts with tables of one row per level."""

    owner: Any
    name: str
    table_widths: list[int]

    def get_flat(self) -> Floats:
        return np.asarray(getattr(self.owner, self.name)).reshape(-1)

    def set_flat(self, values: Floats) -> None:
        shape = getattr(self.owner, self.name).shape[1:]
        object.__setattr__(self.owner, self.name, values.reshape(-1, *shape))


def _find_level_arrays(matrix: DesignMatrix, result: PassResult) -> dict[Any, _LevelArray]:
    strides = [max(stride, 1) for first, _, stride, _ in matrix.pair_table[0].tolist() if not first]
    arrays: dict[Any, _LevelArray] = {}
    for key, products in result.products.items():
        if len(products.cross):  # The null model has no levels.
            arrays[key, "cross"] = _LevelArray(products, "cross", [products.cross.shape[1]])
            arrays[key, "pairs"] = _LevelArray(products, "pairs", strides)
    if gradient := result.find_statistic(DeterminantGradient):
        arrays["determinant"] = _LevelArray(gradient, "values", [1])
    return arrays


@dataclass(frozen=True)
class _GroupedPass:
    fitting_pass: FittingPass
    matrix: DesignMatrix
    levels_per_bucket: int
    stages: Sequence[Stage] = ()

    def map_unit(self, items: Iterator[Block], context: UnitContext) -> list[CompactPassResult]:
        results = self.fitting_pass.map_unit(items, context)
        return [self._compact_result(result, context.index) for result in results]

    def merge(
        self, left: list[CompactPassResult], right: list[CompactPassResult]
    ) -> list[CompactPassResult]:
        return [
            CompactPassResult(first.remainder + second.remainder, first.slices + second.slices)
            for first, second in zip(left, right, strict=True)
        ]

    def _compact_result(self, result: PassResult, bucket: int) -> CompactPassResult:
        """The pages of the other buckets' levels were never touched, and so used no memory."""
        level_count, slices = self.matrix.layout.eliminated_cell_count, []
        low, high = (min(end * self.levels_per_bucket, level_count) for end in (bucket, bucket + 1))
        for key, array in _find_level_arrays(self.matrix, result).items():
            values, table_start = array.get_flat(), 0
            for width in array.table_widths:
                start, stop = table_start + low * width, table_start + high * width
                slices.append((key, start, values[start:stop].copy()))
                table_start += level_count * width
            # Each table keeps one row, which distinguishes it from the null model's.
            array.set_flat(np.append(np.zeros(sum(array.table_widths)), values[table_start:]))
        return CompactPassResult(result, slices)

    def expand_result(self, compact: CompactPassResult) -> PassResult:
        """Rebuild the full tables, emptying `compact.slices` to limit the peak memory."""
        level_count = self.matrix.layout.eliminated_cell_count
        arrays = _find_level_arrays(self.matrix, compact.remainder)
        for array in arrays.values():
            remainder = array.get_flat()
            values = np.zeros((level_count - 1) * sum(array.table_widths) + len(remainder))
            values[len(values) - len(remainder) :] = remainder
            array.set_flat(values)
        while compact.slices:
            key, start, values = compact.slices.pop()
            arrays[key].get_flat()[start : start + len(values)] = values
        return compact.remainder


class _GroupedPassRunner(PassRunner):
    def __init__(self, scan: Scan, matrix: DesignMatrix, levels_per_bucket: int) -> None:
        super().__init__(scan, ())
        self._matrix, self._levels_per_bucket = matrix, levels_per_bucket

    def _reduce_rows(self, fitting_pass: FittingPass, label: str, key: Any) -> list[PassResult]:
        grouped_pass = _GroupedPass(fitting_pass, self._matrix, self._levels_per_bucket)
        return list(map(grouped_pass.expand_result, self.scan.reduce(grouped_pass, label, key)))
