"""Execution and convergence settings."""

import numbers
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from bigglm.core.resources import get_core_count
from bigglm.errors import UsageError

if TYPE_CHECKING:
    from bigglm.io.storage import Location

ProgressCallback = Callable[[str, int, int], None]

_SIZE_PATTERN = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Control:
    """Execution and convergence settings. Only `tolerance` can change the estimates.

    Parameters
    ----------
    max_iterations : int, default 100
        Maximum number of Newton iterations before `ConvergenceError` is raised.
    tolerance : float, default 1e-7
        Distance from the optimum, in standard errors, at which the fit has converged.
    memory : int or str, optional
        Memory budget for the data in each process, in bytes or as a size such as ``"4GB"``. The
        default is 40% of the memory limit of the machine, container or Dask worker.
    threads : int, optional
        Number of threads without a cluster. The default is the number of available cores.
    progress : bool or callable, default False
        True reports progress on stderr. A function is called as ``progress(stage,
        completed_task_count, task_count)``.
    checkpoint : str or path-like, optional
        Directory or URL that stores the result of each completed pass, so that the same fit resumes
        there after an interruption.

    Raises
    ------
    UsageError
        If a setting has the wrong type or is out of range.
    """

    max_iterations: int = 100
    tolerance: float = 1e-7
    memory: int | str | None = None
    threads: int | None = None
    progress: bool | ProgressCallback = False
    # Quoted for `inspect.signature`, since `Location` is not imported at run time.
    checkpoint: "str | os.PathLike[str] | Location | None" = field(default=None, repr=False)  # noqa: UP037

    def __post_init__(self) -> None:
        counts = {"max_iterations": self.max_iterations, "threads": self.threads}
        for name, count in counts.items():
            if count is None and name == "threads":
                continue
            if not isinstance(count, numbers.Integral) or count < 1:
                raise UsageError(f"{name} must be a whole number of at least 1, not {count!r}.")
        if not isinstance(self.tolerance, numbers.Real) or not 0 < self.tolerance < 1:
            raise UsageError(f"tolerance must lie between 0 and 1, not {self.tolerance!r}.")
        if not (callable(self.progress) or self.progress in (True, False, None)):
            raise UsageError(f"progress must be True, False or a function, not {self.progress!r}.")
        if self.memory_bytes == 0:
            raise UsageError(f'memory must be more than zero, as in "4GB", not {self.memory!r}.')

    @property
    def thread_count(self) -> int:
        """The number of threads to use: `threads`, or else the number of available cores."""
        return self.threads or get_core_count()

    @property
    def memory_bytes(self) -> int | None:
        """`memory` in bytes, or None if it is not set."""
        if self.memory is None:
            return None
        match = _SIZE_PATTERN.fullmatch(str(self.memory))
        if not match:
            raise UsageError(f'memory must be a size such as "4GB", not {self.memory!r}.')
        amount, prefix, binary_suffix = match.groups()
        exponent = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        return int(float(amount) * (1024 if binary_suffix else 1000) ** exponent)


def format_size(size: float) -> str:
    """Format a size in bytes with a decimal unit, as in "1.5 GB"."""
    for unit in ("kB", "MB", "GB", "TB"):
        size /= 1000
        if size < 999.5:
            return f"{size:.3g} {unit}"
    return f"{size:,.0f} TB"
