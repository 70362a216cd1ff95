"""Several linear predictors on one design matrix, with their coefficients in one flat vector."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from bigglm.core.arrays import Floats, Ints
from bigglm.design.layout import MAX_DENSE_SYSTEM
from bigglm.design.matrix import DesignMatrix
from bigglm.errors import DataError
from bigglm.linalg.information import ALIASING_TOLERANCE, Information


@dataclass(frozen=True)
class MultiPredictorDesign:
    """Predictor k has the design coefficients ``maps[k] @ coef``. Nonzero map entries are ±1."""

    matrix: DesignMatrix
    maps: Sequence[Any]

    @classmethod
    def from_matrix(cls, matrix: DesignMatrix) -> MultiPredictorDesign:
        return cls(matrix, [sparse.eye_array(matrix.size, format="csr")])

    @property
    def size(self) -> int:
        return int(self.maps[0].shape[1])

    @functools.cached_property
    def column_indices(self) -> Ints:
        """The design column that each coefficient multiplies."""
        columns = np.zeros(self.size, np.int64)
        for predictor_map in self.maps:
            columns[predictor_map.indices] = np.arange(self.matrix.size)
        return columns

    @functools.cached_property
    def term_indices(self) -> Ints:
        """The term index of each coefficient, or -1 for an intercept."""
        design = self.matrix.layout.design
        sizes = [int(design.formula.has_intercept), *(term.size for term in design.terms)]
        return np.repeat(np.arange(len(sizes)) - 1, sizes)[self.column_indices]

    @functools.cached_property
    def uncentring_matrix(self) -> Any:
        """The sparse map from centred coefficients to those of the uncentred columns."""
        total, centres = sparse.eye_array(self.size, format="csr"), self.matrix.coefficient_centres
        for predictor_map in self.maps if centres.any() else ():
            total -= predictor_map[[0]].T @ sparse.csr_array((centres @ predictor_map)[None])
        return total

    def expand_coefficients(self, coef: Floats) -> list[Floats]:
        return [
            self.matrix.expand_coefficients(predictor_map @ coef) for predictor_map in self.maps
        ]

    def gather_score(self, scores: Sequence[Floats]) -> Floats:
        """Combine the scores of the linear predictors into the score of the flat vector."""
        return np.sum(
            [score @ predictor_map for score, predictor_map in zip(scores, self.maps, strict=True)],
            axis=0,
        )

    def build_constant_coefficients(self, constants: Floats) -> list[Floats]:
        """Return coefficients that make each predictor constant, as a list of length 0 or 1."""
        indices = self.matrix.layout.design.get_constant_slice()
        if indices is None:
            return []
        coef = np.zeros(self.size)
        for predictor_map, constant in zip(self.maps, constants, strict=True):
            coef[predictor_map.indices[indices]] = constant
        return [coef]

    @functools.cached_property
    def index_partition(self) -> tuple[Ints, Ints]:
        """The indices of the eliminated coefficients, all of one predictor, and the dense ones."""
        layout = self.matrix.layout
        eliminated = self.maps[-1].indices[layout.eliminated_indices].astype(np.int64)
        dense_indices = np.delete(np.arange(self.size), eliminated)
        if len(dense_indices) > MAX_DENSE_SYSTEM + len(self.maps):
            raise DataError(
                f"{len(self.maps) + 1:,} classes and {self.matrix.size:,} columns make "
                f"{self.size:,} coefficients; the limit is about {MAX_DENSE_SYSTEM:,}. Pool rare "
                "classes or levels with C(x, min_count=)."
            )
        is_numeric = layout.source_columns[self.column_indices[dense_indices]] != -1
        return eliminated, dense_indices[np.argsort(is_numeric, kind="stable")]

    def assemble_information(self, blocks: Mapping[tuple[int, int], Information]) -> Information:
        """Assemble the information from one block for each pair of predictors j <= k."""
        eliminated, dense_indices = self.index_partition
        total = sparse.csr_array((self.size, self.size))
        for (j, k), block in blocks.items():
            contribution = self.maps[j].T @ block.to_sparse() @ self.maps[k]
            total += contribution if j == k else contribution + contribution.T
        columns, diagonal = sparse.csr_array(total)[:, dense_indices], total.diagonal()
        return Information(
            eliminated,
            diagonal[eliminated],
            columns[eliminated].toarray(),
            dense_indices,
            columns[dense_indices].toarray(),
            int(np.count_nonzero(self.matrix.layout.source_columns[self.column_indices] != -1)),
            ALIASING_TOLERANCE**2 * np.abs(diagonal[dense_indices]),
        )
