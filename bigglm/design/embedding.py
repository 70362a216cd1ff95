"""Mapping of coefficients between designs of the same formula with different factor levels."""

from dataclasses import dataclass

import numpy as np

from bigglm.core.arrays import Floats, Ints
from bigglm.design.design import Design
from bigglm.design.factors import Factor


@dataclass(frozen=True)
class Embedding:
    # The index of each old coefficient among the `size` new ones, or -1.
    indices: Ints
    size: int
    # On the old rows, the new design has the old columns, and zeros in all other columns.
    preserves_columns: bool

    @classmethod
    def from_designs(cls, old: Design, new: Design) -> Embedding | None:
        """Return None if the coefficients change meaning, as with a different reference level."""
        levels: dict[int, Ints] = {}
        preserves_columns = True
        for index, (old_variable, new_variable) in enumerate(
            zip(old.variables, new.variables, strict=True)
        ):
            if isinstance(old_variable, Factor) and isinstance(new_variable, Factor):
                fixed_levels = slice({"treatment": 1, "random": 0}.get(old_variable.contrast))
                if old_variable.labels[fixed_levels] != new_variable.labels[fixed_levels]:
                    return None
                levels[index] = old_variable.match_levels(new_variable)
                preserves_columns &= np.array_equal(
                    levels[index][old_variable.level_codes],
                    new_variable.lookup_levels(old_variable.values),
                )
        indices = [np.arange(int(old.formula.has_intercept))]
        for term, new_term in zip(old.terms, new.terms, strict=True):
            term_indices = np.array([new_term.start], float)
            strides = np.cumprod([1, *new_term.widths])
            for index, uses_all_levels, width, stride in zip(
                term.variables, term.uses_all_levels, term.widths, strides, strict=False
            ):
                columns = np.arange(width, dtype=float)
                if index in levels and old.get_factor(index).contrast in ("treatment", "random"):
                    columns = np.where(levels[index] < 0, np.nan, levels[index])
                    columns = columns if uses_all_levels else columns[1:] - 1
                term_indices = np.add.outer(columns * stride, term_indices).ravel()
            indices.append(np.nan_to_num(term_indices, nan=-1).astype(np.int64))
        all_indices = np.concatenate(indices)
        return cls(all_indices, new.size, bool(preserves_columns and (all_indices >= 0).all()))

    def __call__(self, coef: Floats) -> Floats:
        embedded = np.zeros(self.size)
        embedded[self.indices[self.indices >= 0]] = coef[self.indices >= 0]
        return embedded
