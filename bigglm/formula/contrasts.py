"""Dense contrast matrices, and the selection of a baseline level by its index."""

import functools
from dataclasses import dataclass

import numpy as np

from bigglm.core.arrays import Floats
from bigglm.errors import FormulaError

DENSE_CONTRASTS = ("poly", "helmert")
# R's limit for `contr.poly`.
MAX_DENSE_LEVELS = 95


@dataclass(frozen=True)
class LevelIndex:
    """A baseline given by its 1-based position among the levels; -1 is the last level."""

    position: int

    def resolve_index(self, factor_name: str, level_count: int) -> int:
        """Return the 0-based index of the level."""
        if self.position == -1:
            return level_count - 1
        if not 1 <= self.position <= level_count:
            raise FormulaError(
                f"In {factor_name}, the baseline is level number {self.position}, but there are "
                f'{level_count} levels. To select a level by value, quote it: "{self.position}".'
            )
        return self.position - 1


def get_contrast_labels(contrast: str, level_count: int) -> tuple[str, ...]:
    """Return R's suffixes for the `level_count` - 1 columns of a dense contrast."""
    if level_count > MAX_DENSE_LEVELS:
        raise FormulaError(
            f"The {contrast} contrast takes at most {MAX_DENSE_LEVELS} levels, not "
            f"{level_count:,}. Use factor() with its default contrast."
        )
    if contrast == "helmert":
        return tuple(map(str, range(1, level_count)))
    return (".L", ".Q", ".C", *(f"^{degree}" for degree in range(4, level_count)))[
        : level_count - 1
    ]


@functools.cache
def build_contrast_matrix(contrast: str, level_count: int) -> Floats:
    """Return R's `contr.poly` or `contr.helmert`, of shape (level_count, level_count - 1)."""
    if contrast == "helmert":
        diagonal = np.diag(np.arange(level_count, dtype=float))
        return (diagonal - np.triu(np.ones_like(diagonal), 1))[:, 1:]
    scores = np.arange(level_count) - (level_count - 1) / 2
    basis = np.full((level_count, level_count), level_count**-0.5)
    for degree in range(1, level_count):
        column, previous = scores * basis[:, degree - 1], basis[:, :degree]
        for _ in range(2):  # Gram-Schmidt with reorthogonalization
            column -= previous @ (previous.T @ column)
        basis[:, degree] = column / np.linalg.norm(column)
    return basis[:, 1:]
