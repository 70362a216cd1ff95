"""Anderson acceleration, for linearly convergent iterations that have no merit function."""

import collections
import math

import numpy as np

from bigglm.core.arrays import Array, Floats

_HISTORY_DEPTH = 4


class AndersonAccelerator:
    """Combines recent iterates so that their residuals have minimum norm (Walker and Ni, 2011)."""

    def __init__(self, max_step: float, limited_count: int | None = None) -> None:
        """Limit the change per iteration of the first `limited_count` entries to `max_step`.

        The trust radius shrinks below `max_step` when the iteration oscillates.
        """
        self._limited_entries = slice(limited_count)
        self._history = collections.deque[tuple[Floats, Array]](maxlen=_HISTORY_DEPTH + 1)
        self._max_step = self._trust_radius = max_step
        self._residual_norm, self._step_length = math.inf, max_step

    def __call__(self, start: Floats, result: Floats, weights: Floats) -> Floats:
        """Return the next iterate, after the fixed-point map took `start` to `result`.

        `weights` are the reciprocal standard errors of the entries.
        """
        history, residual = self._history, ((result - start) * weights).astype(np.float32)
        residual_norm = float(np.linalg.norm(residual))
        if residual_norm >= self._residual_norm and residual @ history[-1][1] < 0:
            self._trust_radius = max(self._step_length, self._trust_radius / 8) / 2
        else:
            self._trust_radius = min(1.5 * self._trust_radius, self._max_step)
        if residual_norm > 2 * self._residual_norm:
            history.clear()
        history.append((result, residual))
        step = self._extrapolate_iterate() - start
        # An extrapolation that opposes the residual leads to a repelling fixed point.
        if len(history) > 1 and (step * weights) @ residual < 0 and residual_norm > 0.1:
            step = result - start
        step_length = float(np.abs(step[self._limited_entries]).max())
        self._residual_norm, self._step_length = residual_norm, min(step_length, self._trust_radius)
        return start + step * (self._step_length / step_length if step_length else 1)

    def _extrapolate_iterate(self) -> Floats:
        history = self._history
        products = np.array(
            [[left @ right.astype(float) for _, left in history] for _, right in history]
        )
        norms, latest = np.sqrt(np.diag(products)), history[-1][0]
        if not (np.isfinite(products).all() and norms.all()):
            return latest
        cosines = products / np.outer(norms, norms) + 1e-10 * np.eye(len(history))
        mixing_weights = np.linalg.solve(cosines, norms.min() / norms) / norms
        pairs = zip(mixing_weights / mixing_weights.sum(), history, strict=True)
        return latest + sum(weight * (result - latest) for weight, (result, _) in pairs)
