"""Count the results that are NaN because the data does not identify them, and warn of them."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path

from bigglm.errors import InferenceWarning

_PACKAGE_DIRECTORY = f"{Path(__file__).parents[1]}{os.sep}"


@dataclass(frozen=True)
class UndefinedCounts:
    """Counts that workers return with their results, so that the client process warns."""

    non_estimable: int = 0
    # Estimable, but with a variance that is zero, negative or NaN.
    undefined_variance: int = 0

    def __add__(self, other: UndefinedCounts) -> UndefinedCounts:
        return UndefinedCounts(
            self.non_estimable + other.non_estimable,
            self.undefined_variance + other.undefined_variance,
        )

    def emit_warnings(self, noun: str, outcome: str = "The result is NaN for") -> None:
        """Warn of each nonzero count of the items that the singular `noun` names."""
        if count := self.non_estimable:
            emit_inference_warning(
                f"{outcome} {count:,} non-estimable {noun}{'s' * (count > 1)}: the fitted rows do "
                "not identify the value, as in an empty cell of an interaction. See "
                "model.aliased; pool levels, remove the redundant term, or refit with such rows."
            )
        if count := self.undefined_variance:
            emit_inference_warning(
                f"Tests and intervals are NaN for {count:,} {noun}{'s' * (count > 1)} whose "
                "estimated variance is zero, negative or undefined. The causes are a perfect fit "
                "or, with robust errors, too few clusters or a row of leverage one."
            )


def emit_inference_warning(message: str) -> None:
    emit_warning(message, InferenceWarning)


def emit_warning(message: str, category: type[Warning]) -> None:
    """Attribute the warning to the first stack frame outside this package."""
    warnings.warn(message, category, skip_file_prefixes=(_PACKAGE_DIRECTORY,))
