"""Factor levels: counted over all rows, then fixed as an encoding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy from scipy import sparse

from bigglm.core.arrays import Floats, Ints
from bigglm.core.columns import Column
from bigglm.core.serialization import Record
from bigglm.errors import DataError, FormulaError, format_suggestion
from bigglm.formula.contrasts import (
    DENSE_CONTRASTS,
    LevelIndex,
    build_contrast_matrix,
    get_contrast_labels,
)
from bigglm.formula.evaluation import LargestLevel
from bigglm.formula.levels import find_level_indices
from bigglm.formula.operators import normalize_literal
lazy from bigglm.kernels.column_pointers import accumulate_level_sums, build_pointer_table

MAX_LEVELS, _LARGE_LEVEL_COUNT = 2_000_000, 10_000
MISSING_LABEL, POOLED_LABEL, UNSEEN_LABEL = "(missing)", "(other)", "(unseen)"
# Column indices of `LevelCounts.sums`.
COUNT, WEIGHT, RESPONSE, OFFSET = range(4)


@dataclass(frozen=True)
class LevelCounts(Record):
    """Sums for each observed value. `order` is the declared order, if all batches agree on it."""

    name: str
    values: pa.Array
    sums: Floats
    order: pa.Array | None

    @classmethod
    def from_columns(
        cls, columns: Sequence[tuple[str, Column]], summands: Sequence[Floats | None]
    ) -> list[LevelCounts]:
        """Sum the four `summands` by level for each named factor. None represents all ones."""
        codes = [np.ascontiguousarray(column.values) for _, column in columns]
        values = [
            summand if summand is None else np.ascontiguousarray(summand, float)
            for summand in summands
        ]
        starts = np.cumsum([0, *(len(column.levels) for _, column in columns)])
        sums = np.zeros((starts[-1], 4))
        if columns:
            accumulate_level_sums(
                build_pointer_table(codes), starts, build_pointer_table(values), len(codes[0]), sums
            )
        tables = zip(columns, np.split(sums, starts[1:]), strict=False)
        return [cls._from_observed_levels(name, column, table) for (name, column), table in tables]

    @classmethod
    def _from_observed_levels(cls, name: str, column: Column, sums: Floats) -> LevelCounts:
        values, order = (
            column.levels,
            column.levels.drop_null() if column.has_declared_order else None,
        )
        if not sums[:, COUNT].all():
            observed = np.flatnonzero(sums[:, COUNT])
            values, sums = values.take(observed), sums[observed]
        return cls(name, values, sums, order)

    @classmethod
    def merge_all(cls, level_counts: Sequence[LevelCounts]) -> LevelCounts:
        first = level_counts[0]
        order = first.order
        if any(
            counts.order is None or order is None or not counts.order.equals(order)
            for counts in level_counts
        ):
            order = None
        encoded = concatenate_levels([counts.values for counts in level_counts]).dictionary_encode(
            "encode"
        )
        totals = sum_by_level(
            encoded.indices.to_numpy(), np.concatenate([counts.sums for counts in level_counts])
        )
        if len(totals) > MAX_LEVELS:
            raise build_level_limit_error(
                first.name, f"more than {MAX_LEVELS:,} levels, which is the limit"
            )
        return cls(first.name, encoded.dictionary, totals, order)


def sum_by_level(indices: Ints, sums: Floats) -> Floats:
    """Sum the rows of `sums` that have the same index."""
    return np.stack([np.bincount(indices, column) for column in sums.T], 1, dtype=float)


def concatenate_levels(arrays: Sequence[pa.Array]) -> pa.Array:
    """Concatenate, as float64 if types differ: `ifelse` can give floats in only some batches."""
    if len({array.type for array in arrays}) > 1:
        arrays = [array.cast(pa.float64()) for array in arrays]
    return pa.concat_arrays(arrays)


def build_level_limit_error(name: str, problem: str) -> DataError:
    return DataError(
        f"The factor {name} has {problem}. If it is an ID, remove it from the formula; otherwise "
        "pool its rare levels, or group them in a column of the data."
    )


@dataclass(frozen=True)
class Factor:
    """Maps ``values[i]`` to level ``level_codes[i]``. The first level is the reference level."""

    values: pa.Array
    level_codes: Ints
    labels: tuple[str, ...]
    # "treatment", "sum", one of DENSE_CONTRASTS, or "random" for a grouping factor.
    contrast: str = "treatment"
    pooled_level: int | None = None

    @property
    def size(self) -> int:
        return len(self.labels)

    @property
    def is_text(self) -> bool:
        return bool(pa.types.is_string(self.values.type))

    @classmethod
    def from_counts(
        cls, counts: LevelCounts, options: Mapping[str, Any], previous: Factor | None = None
    ) -> Factor:
        """Build a factor, retaining the reference and the unpooled levels of `previous`."""
        keys = counts.values if counts.order is None else pc.index_in(counts.values, counts.order)
        order = pc.sort_indices(keys).to_numpy()
        values, sums = counts.values.take(order), counts.sums[order]
        if options.get("contrast") == "random":
            # Unseen groups map to an extra last level, which has no rows and a zero effect.
            labels = _format_labels(values)
            labels.append(_make_unique_label(UNSEEN_LABEL, labels))
            return cls(values, np.arange(len(values)), tuple(labels), "random", len(values))
        is_rare = sums[:, COUNT] < options.get("min_count", 0)
        if previous is not None:
            is_rare &= np.isin(
                previous.lookup_levels(values),
                (-1, -1 if previous.pooled_level is None else previous.pooled_level),
            )
        common = np.flatnonzero(~is_rare)
        labels = _format_labels(values.take(common))
        if is_rare.any():
            labels.append(_make_unique_label(POOLED_LABEL, labels))
        level_codes = np.full(len(values), len(common))
        level_codes[common] = np.arange(len(common))
        reference = options.get("ref")
        if previous is not None and previous.labels[0] in labels:
            reference = previous.labels[0]
        elif previous is not None and not isinstance(reference, LargestLevel):
            reference = None
        if reference is not None:
            if isinstance(reference, LargestLevel):
                reference_index = int(np.bincount(level_codes, sums[:, WEIGHT]).argmax())
            elif isinstance(reference, LevelIndex):
                reference_index = reference.resolve_index(counts.name, len(labels))
            else:
                reference_index = _find_label_index(counts.name, reference, labels)
            labels.insert(0, labels.pop(reference_index))
            level_codes = np.where(
                level_codes == reference_index, 0, level_codes + (level_codes < reference_index)
            )
        pooled_level = int(level_codes[is_rare][0]) if is_rare.any() else None
        return cls(
            values, level_codes, tuple(labels), options.get("contrast", "treatment"), pooled_level
        )

    def has_same_levels(self, other: Factor) -> bool:
        is_same = self.labels == other.labels and self.values.equals(other.values)
        return bool(is_same and np.array_equal(self.level_codes, other.level_codes))

    def match_levels(self, other: Factor) -> Ints:
        """Return, for each level, the index of the level of `other` with its label, or -1."""
        return find_level_indices(pa.array(self.labels), pa.array(other.labels))

    def lookup_levels(self, values: pa.Array) -> Ints:
        """Return the level of each value: the pooled level or -1 for an unseen value."""
        unseen_level = -1 if self.pooled_level is None else self.pooled_level
        if values.type != self.values.type or len(self.values) < max(
            2 * len(values), _LARGE_LEVEL_COUNT
        ):
            return np.append(self.level_codes, unseen_level)[
                find_level_indices(values, self.values)
            ]
        # Each call builds a hash table of the searched array, so search the smaller one.
        encoded = values.dictionary_encode("encode")
        indices = find_level_indices(self.values, encoded.dictionary)
        levels = np.full(len(encoded.dictionary) + 1, unseen_level)
        levels[indices] = self.level_codes
        return np.asarray(levels[encoded.indices.to_numpy()])

    def get_column_labels(self, uses_all_levels: bool) -> tuple[str, ...]:
        if uses_all_levels:
            return self.labels
        if self.contrast in DENSE_CONTRASTS:
            return get_contrast_labels(self.contrast, self.size)
        return self.labels[:-1] if self.contrast == "sum" else self.labels[1:]

    def build_coding_matrix(self, uses_all_levels: bool) -> Any:
        """Return the sparse coding matrix, of shape (levels, coefficients)."""
        size = self.size
        if uses_all_levels or self.contrast == "treatment":
            return sparse.eye_array(
                size, size - (not uses_all_levels), k=-(not uses_all_levels), format="csr"
            )
        if self.contrast in DENSE_CONTRASTS:
            get_contrast_labels(self.contrast, size)  # raises if there are too many levels
            return sparse.csr_array(build_contrast_matrix(self.contrast, size))
        return sparse.vstack([sparse.eye_array(size - 1), -np.ones((1, size - 1))], format="csr")


def _format_labels(values: pa.Array) -> list[str]:
    items = values.to_pylist()
    labels = [_format_label(item) for item in items]
    if pa.types.is_floating(values.type) and len(set(labels)) < len(labels):
        labels = [repr(item) for item in items]
    if values.null_count:
        labels[items.index(None)] = _make_unique_label(MISSING_LABEL, labels)
    return labels


def _format_label(value: object) -> str:
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _make_unique_label(label: str, labels: list[str]) -> str:
    """Parenthesize `label` until it is unique: the data may have a level named "(other)"."""
    while label in labels:
        label = f"({label})"
    return label


def _find_label_index(name: str, reference: object, labels: list[str]) -> int:
    label = _format_label(normalize_literal(reference))
    if label not in labels:
        raise FormulaError(
            f"In {name}, the baseline {reference!r} is no level of the usable rows. "
            f"{format_suggestion(label, labels[:10_000])}"
        )
    return labels.index(label)
