"""Row-wise formula functions: conditions, rounding, binning and factors."""

import math
import zlib
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from bigglm.core.arrays import Array, Floats, Mask
from bigglm.core.columns import Column, select_code_dtype, union_masks
from bigglm.formula.contrasts import DENSE_CONTRASTS
from bigglm.formula.hashing import compute_number_bits, mix_bits
from bigglm.formula.levels import find_level_indices, to_factor
from bigglm.formula.operators import (
    Float32Selection,
    OperandError,
    build_derived_column,
    find_undefined_rows,
    is_text,
    round_to_precision,
    to_boolean,
    to_exact_numbers,
    to_floats,
)
from bigglm.formula.transforms import require_count


def is_missing(x: Column) -> Column:
    missing = np.zeros(x.values.shape[-1:], bool) if x.missing is None else x.missing
    return Column("boolean", missing, undefined=find_undefined_rows(x))


def build_missing_constant() -> Column:
    """Return `NA`."""
    return Column("boolean", np.array(False), np.array(True))


def _match_missing_constant(x: Column, other: Column) -> Column:
    """Return `x`, as text if it is `NA` and `other` is text."""
    if x.values.ndim or x.missing is None or not x.missing or not is_text(other):
        return x
    return replace(x, value_type="factor", values=np.array(0, np.uint8), levels=other.levels[:1])


def is_finite(x: Column) -> Column:
    finite = np.isfinite(to_floats(x))
    return Column("boolean", finite if x.missing is None else finite & ~x.missing)


def round_half_even(x: Floats, digits: int) -> Floats:
    """Round as R does: to the nearer enclosing decimal as a double, with ties to even."""
    require_count("digits", digits, -22, 22)
    if not digits:
        return np.rint(x)
    scale, unscale = (np.multiply, np.divide) if digits > 0 else (np.divide, np.multiply)
    power, magnitude = 10.0 ** abs(digits), np.abs(x)
    scaled = scale(magnitude, power)
    lower, upper = unscale(np.floor(scaled), power), unscale(np.ceil(scaled), power)
    excess = (magnitude - lower) - (upper - magnitude)
    rounds_down = (excess < 0) | ((excess == 0) & (np.floor(scaled) % 2 == 0))
    return np.where(scaled < 2.0**52, np.copysign(np.where(rounds_down, lower, upper), x), x)


def compute_logarithm(x: Floats, base: float | None) -> Floats:
    if base is None:
        return np.log(x)
    if not isinstance(base, int | float) or not 0 < base < math.inf or base == 1:
        raise OperandError(f"needs a positive number other than 1 for base, not {base!r}")
    return np.asarray(
        np.log2(x) if base == 2 else np.log10(x) if base == 10 else np.log(x) / math.log(base)
    )


def select_by_condition(test: Column, yes: Column, no: Column) -> Column:
    """Evaluate `ifelse`. Only the selected branch can make a row missing or undefined."""
    test = to_boolean(test)
    yes, no = _match_missing_constant(yes, no), _match_missing_constant(no, yes)
    if is_text(yes) != is_text(no):
        raise OperandError("mixes text and numbers. Give both branches the same type")

    def select_mask(first: Mask | None, second: Mask | None) -> Mask | None:
        if first is None and second is None:
            return None
        masks = (np.False_ if mask is None else mask for mask in (first, second))
        return np.broadcast_to(np.where(test.values, *masks), values.shape)

    levels = None
    if is_text(yes):
        encoded = pa.concat_arrays([yes.levels, no.levels]).dictionary_encode("encode")
        levels = encoded.dictionary
        codes = encoded.indices.to_numpy().astype(select_code_dtype(len(levels)))
        values = np.where(test.values, codes[yes.values], codes[len(yes.levels) :][no.values])
    elif yes.value_type == no.value_type == "boolean":
        values = np.where(test.values, yes.values, no.values)
    else:
        values = np.where(test.values, to_exact_numbers(yes), to_exact_numbers(no))
    missing = union_masks(test.missing, select_mask(yes.missing, no.missing))
    undefined = union_masks(test.undefined, select_mask(yes.undefined, no.undefined))
    if levels is not None or values.dtype == bool:
        return Column("boolean" if levels is None else "factor", values, missing, undefined, levels)
    if undefined is not None:
        values = np.where(undefined, np.nan, values)
    return Column("number", values, missing)


def assign_hash_folds(x: Column, k: int, seed: int) -> Column:
    """Hash each value into 0..k-1, independently of its dtype and its file."""
    if not isinstance(k, int) or k < 1 or not isinstance(seed, int):
        raise OperandError("needs integers for k and seed, as in fold(policy_id, 5)")
    keys: Array
    if is_text(x):
        texts = x.levels.fill_null("").cast(pa.binary()).to_pylist()
        keys = np.fromiter(map(zlib.crc32, texts), np.uint64, len(texts))[x.values]
    else:
        keys = compute_number_bits(x)
    return build_derived_column((mix_bits(keys, seed) % np.uint64(k)).astype(np.int64), x)


def cut_into_bands(
    x: Column,
    breaks: tuple[float, ...],
    labels: tuple[str, ...] | bool | None = None,
    right: bool = True,
    include_lowest: bool = False,
    label_digits: int = 15,
) -> Column:
    if not isinstance(breaks, tuple) or len(breaks) < 2 or len(set(breaks)) < len(breaks):
        raise OperandError(
            "needs two or more different breaks, as in cut(age, c(17, 25, Inf)). "
            "For tied quantiles, write unique(quantile(...))"
        )
    if any(isinstance(edge, str) for edge in breaks):
        raise OperandError("needs numbers for its breaks")
    edges, values = np.sort(np.array(breaks, float)), to_floats(x)
    if labels is None:
        labels = _format_band_labels(edges, right, include_lowest, label_digits)
    elif labels is False:
        labels = tuple(map(str, range(1, len(edges))))
    labels = tuple(map(str, labels if isinstance(labels, tuple) else (labels,)))
    if not len(set(labels)) == len(labels) == len(edges) - 1:
        raise OperandError(f"needs a different label for each band, {len(edges) - 1} in all")
    edges = round_to_precision(edges, x)
    if isinstance(x, Float32Selection):
        values = round_to_precision(values, x)
    band_indices = np.searchsorted(edges, values, side="left" if right else "right") - 1
    is_outside = (band_indices < 0) | (band_indices >= len(labels))
    if include_lowest:
        is_outside &= values != edges[0 if right else -1]
    if x.missing is not None:
        is_outside &= ~x.missing
    codes = band_indices.clip(0, len(labels) - 1).astype(select_code_dtype(len(labels)))
    levels = pa.array(labels)
    return Column(
        "factor", codes, x.missing, is_outside if is_outside.any() else None, levels, True
    )


def _format_band_labels(
    edges: Array, right: bool, include_lowest: bool, digits: int
) -> tuple[str, ...]:
    """As in R, use more than `digits` significant digits if two edges would otherwise be equal."""
    require_count("dig.lab", digits, 1, 50)
    for precision in range(min(digits, 15), 18):
        edge_texts = [f"{edge:.{precision}g}".replace("inf", "Inf") for edge in edges]
        if len(set(edge_texts)) == len(edge_texts):
            break
    labels = [
        f"({lower_text},{upper_text}]" if right else f"[{lower_text},{upper_text})"
        for lower_text, upper_text in pairwise(edge_texts)
    ]
    if include_lowest:
        closed_index = 0 if right else -1
        labels[closed_index] = f"[{labels[closed_index][1:-1]}]"
    return tuple(labels)


def build_factor(
    x: Column,
    ref: Any = None,
    levels: tuple[Any, ...] | None = None,
    contrast: str = "treatment",
    missing: str = "drop",
    min_count: float = 0,
) -> Column:
    """Evaluate `factor` and `C`. The design matrix applies `ref`, `contrast` and `min_count`."""
    if contrast not in ("treatment", "sum", *DENSE_CONTRASTS):
        raise OperandError('needs contrast="treatment", "sum", "poly" or "helmert"')
    if missing not in ("drop", "level"):
        raise OperandError('needs missing="drop" or missing="level"')
    if isinstance(min_count, str | tuple) or isinstance(ref, tuple):
        raise OperandError("needs one number for min_count and one level for ref")
    x = to_factor(x) if levels is None else _apply_level_order(to_factor(x), levels)
    if missing == "drop":
        return x
    # A null among the levels is the level for missing values.
    codes = x.values.astype(select_code_dtype(len(x.levels) + 1))
    if x.missing is not None:
        codes[x.missing] = len(x.levels)
    extended_levels = pa.concat_arrays([x.levels, pa.nulls(1, x.levels.type)])
    return replace(x, values=codes, missing=None, levels=extended_levels)


def _apply_level_order(x: Column, levels: tuple[Any, ...]) -> Column:
    levels = levels if isinstance(levels, tuple) else (levels,)
    if len(set(levels)) < len(levels) or not levels:
        raise OperandError('needs different levels, as in levels=c("low", "high")')
    if any(isinstance(level, str) != is_text(x) for level in levels):
        raise OperandError("needs levels of the column's type: quoted for text, otherwise unquoted")
    level_types = set(map(type, levels))
    declared_levels = pa.array(levels if len(level_types) == 1 else list(map(float, levels)))
    indices = find_level_indices(x.levels, declared_levels)[x.values]
    is_undeclared = indices < 0 if x.missing is None else (indices < 0) & ~x.missing
    undefined = union_masks(x.undefined, is_undeclared if is_undeclared.any() else None)
    codes = indices.clip(0).astype(select_code_dtype(len(levels)))
    return Column("factor", codes, x.missing, undefined, declared_levels, True)


def relabel_levels(x: Column, levels: Any, labels: Any) -> Column:
    """Evaluate `factor(x, levels=, labels=)`, merging levels that have the same label."""
    x = _apply_level_order(to_factor(x), levels)
    if not isinstance(labels, tuple) or len(labels) != len(x.levels):
        raise OperandError(f"needs one label for each of its {len(x.levels)} levels")
    encoded = pa.array(map(str, labels), pa.string()).dictionary_encode()
    codes = encoded.indices.to_numpy().astype(x.values.dtype)
    return replace(x, values=codes[x.values], levels=encoded.dictionary)
