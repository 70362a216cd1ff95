"""`s(x)`: mgcv's P-splines, in a basis in which their penalty is diagonal."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigglm.core.arrays import Array, Floats
from bigglm.core.columns import select_code_dtype
from bigglm.core.serialization import Record
from bigglm.formula.operators import OperandError
from bigglm.formula.sketches import TransformFitGenerator, ValueRange
from bigglm.formula.transforms import parse_sorted_numbers, require_count

MAX_SMOOTH_BASIS = 500
# The four cubic B-splines that are nonzero on an interval, as coefficients of (1, t, t², t³).
_CUBICS = np.array([[1, -3, 3, -1], [4, 0, -6, 3], [1, 3, 3, -3], [0, 0, 0, 1]]) / 6


@dataclass(frozen=True)
class Smooth:
    """A basis of k cubic B-splines on uniform knots, without the constant; linear outside them."""

    knots: Sequence[float]
    k: int
    cyclic: bool
    # Column means over the fitted rows, which are subtracted from the basis.
    means: Sequence[float] = ()

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Smooth:
        return cls(state["knots"], state["k"], state["cyclic"], state["means"])

    @property
    def width(self) -> int:
        return self.k - 1

    @property
    def size(self) -> int:
        """The number of pieces."""
        return self.k if self.cyclic else self.k - 1

    @property
    def knot_spacing(self) -> float:
        return (self.knots[1] - self.knots[0]) / (self.k if self.cyclic else self.k - 3)

    def get_column_labels(self, uses_all_levels: bool) -> tuple[str, ...]:
        return tuple(str(column + 1) for column in range(self.width))

    def locate_pieces(self, x: Array) -> tuple[Array, Floats]:
        """Return each value's piece, and (t, t², t³) of its position there in knot spacings."""
        from bigglm.kernels.piecewise import locate_uniform_pieces

        pieces, powers = np.empty(len(x), np.uint32), np.empty((3, len(x)))
        position = (x.astype(np.float64) - self.knots[0]) / self.knot_spacing
        locate_uniform_pieces(position, self.size, self.cyclic, pieces, powers)
        return pieces.astype(select_code_dtype(self.size)), powers

    def evaluate_basis(self, x: Array) -> Floats:
        """Return the basis at `x`, of shape (columns, rows)."""
        pieces, powers = self.locate_pieces(x)
        coefficients = self.pieces[pieces]
        return np.asarray(
            coefficients[:, :, 0].T + np.einsum("icp,pi->ci", coefficients[:, :, 1:], powers)
        )

    @functools.cached_property
    def pieces(self) -> Floats:
        """Coefficients by [piece, column, power]. Unless cyclic, the outer pieces extrapolate."""
        interval_count, columns = self.k if self.cyclic else self.k - 3, self._eigenbasis[1]
        inner = np.stack(
            [columns[np.arange(i, i + 4) % self.k].T @ _CUBICS for i in range(interval_count)]
        )
        if not self.cyclic:
            outer_pieces = np.zeros((2, self.width, 4))
            outer_pieces[0, :, :2], outer_pieces[1, :, :2] = (
                inner[0, :, :2],
                inner[-1] @ [[1, 0], [1, 1], [1, 2], [1, 3]],
            )
            inner = np.concatenate([outer_pieces[:1], inner, outer_pieces[1:]])
        inner[:, :, 0] -= self.means or 0.0
        return inner

    @property
    def penalty(self) -> Floats:
        """The diagonal of the second-difference penalty matrix, of shape (columns,)."""
        return self._eigenbasis[0]

    @functools.cached_property
    def _eigenbasis(self) -> tuple[Floats, Floats]:
        """The penalty's eigenvalues, ascending, and its eigenvectors as columns."""
        indices = np.arange(self.k)
        if self.cyclic:
            frequencies = 2 * math.pi * (np.arange(2, self.k + 1) // 2) / self.k
            phases = (indices[1:] % 2 == 0) * math.pi / 2
            columns = np.cos(np.outer(indices, frequencies) - phases)
            return (2 - 2 * np.cos(frequencies)) ** 2, columns / np.linalg.norm(columns, axis=0)
        _, singular_values, singular_vectors = np.linalg.svd(
            np.diff(np.eye(self.k), 2, axis=0), full_matrices=False
        )
        linear_trend = (indices - indices.mean()) / np.linalg.norm(indices - indices.mean())
        columns = np.column_stack([linear_trend, singular_vectors[::-1].T])
        return np.append(0, singular_values[::-1] ** 2), columns * np.sign(columns[-1])


@dataclass(frozen=True)
class _PowerSums(Record):
    sums: Floats

    def merge(self, other: _PowerSums) -> _PowerSums:
        return _PowerSums(self.sums + other.sums)


@dataclass(frozen=True)
class _PowerSumRequest:
    smooth: Smooth

    def summarize(self, values: Floats, counts: Floats | None) -> _PowerSums:
        pieces, powers = self.smooth.locate_pieces(values)
        weights = [counts, *(powers if counts is None else powers * counts)]
        return _PowerSums(
            np.stack(
                [np.bincount(pieces, weight, self.smooth.size) for weight in weights],
                1,
                dtype=float,
            )
        )


def fit_smooth(k: int, cyclic: bool, bs: str, knots: Any) -> TransformFitGenerator:
    require_count("k", k, 4, MAX_SMOOTH_BASIS)
    if bs not in ("ps", "cp"):
        raise OperandError('needs bs="ps", or bs="cp" for a cycle: every smooth is a P-spline')
    cyclic, bounds = bool(cyclic) or bs == "cp", parse_sorted_numbers("knots", knots)
    if knots is not None and len(bounds) != 2:
        raise OperandError("needs the two bounds of its range for knots, as in knots=c(0, 24)")
    if not bounds:
        (value_range,) = yield [ValueRange()]
        margin = 0 if cyclic else (value_range.high - value_range.low) / 1000
        bounds = [value_range.low - margin, value_range.high + margin]
    if not 0 < bounds[1] - bounds[0] < math.inf:
        raise OperandError("needs values that vary on the fitted rows. Remove the term")
    smooth = Smooth(bounds, k, cyclic)
    (powers,) = yield [_PowerSumRequest(smooth)]
    means = np.einsum("icp,ip->c", smooth.pieces, powers.sums) / max(
        powers.sums[:, 0].sum(), 1e-300
    )
    return {"knots": bounds, "k": k, "cyclic": cyclic, "means": means.tolist()}


def defer_basis_expansion(x: Floats, *state: Any) -> Floats:
    """A smooth stays one number a row until the design encodes it."""
    return x
