"""Exceptions, warnings and helpers that format their messages."""

import difflib
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any


class BigGLMError(Exception):
    """Base class of all errors that bigglm raises.

    Attributes
    ----------
    exit_code : int
        Exit code of the command line for this error; 1 for the base class.
    """

    exit_code = 1

    def __str__(self) -> str:
        return escape_unprintable(super().__str__(), keep="\n")


class UsageError(BigGLMError, ValueError):
    """An argument, path, column name or credential is invalid. The exit code is 2."""

    exit_code = 2


class FormulaError(UsageError):
    """A formula or expression cannot be parsed or evaluated. The exit code is 2."""


class DataError(BigGLMError, ValueError):
    """A file is corrupt, or contains an invalid value. The exit code is 3."""

    exit_code = 3


class ConvergenceError(BigGLMError):
    """The optimizer did not converge. The exit code is 4.

    Parameters
    ----------
    message : str
        Description of the failure.
    coef : pandas.Series, optional
        Coefficients of the last iterate, available as the attribute `coef`.
    history : optional
        Record of the iterations, available as the attribute `history`.
    """

    exit_code = 4

    def __init__(self, message: str, coef: Any = None, history: Any = ()) -> None:
        super().__init__(message)
        self.coef = coef
        self.history = history


class GateError(BigGLMError):
    """A job's new model failed a gate, so the previous model stays live. The exit code is 5."""

    exit_code = 5


class StorageError(BigGLMError):
    """Storage failed, or a file changed during a read. A retry may succeed; the exit code is 75."""

    exit_code = 75


class ClusterError(BigGLMError):
    """The Dask cluster is unreachable, lost its workers, or has another bigglm version.

    A retry may succeed. The exit code is 75.
    """

    exit_code = 75


class BigGLMWarning(UserWarning):
    """Base class of all warnings that bigglm issues."""

    def __str__(self) -> str:
        return escape_unprintable(super().__str__(), keep="\n")


class SeparationWarning(BigGLMWarning):
    """The data is separated, so some coefficients have no finite estimate."""


class BoundaryWarning(BigGLMWarning):
    """A fitted mean, family parameter or variance is on the boundary of its range."""


class InferenceWarning(BigGLMWarning):
    """Some results are NaN because the data does not identify them or their variance."""


def escape_unprintable(text: str, keep: str = "") -> str:
    """Replace each unprintable character that is not in `keep` with its Python escape sequence."""
    return "".join(
        char if char.isprintable() or char in keep else repr(char)[1:-1] for char in text
    )


def format_list(items: Collection[object], limit: int = 8) -> str:
    """Join the first `limit` items with commas, and append the number of omitted items."""
    text = ", ".join(escape_unprintable(str(item)) for item in itertools.islice(items, limit))
    return text if len(items) <= limit else f"{text} and {len(items) - limit:,} more"


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the choice closest to `word`, or else lists the choices."""
    choices_by_lowercase = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), choices_by_lowercase, n=1)
    if matches:
        return f"Did you mean {choices_by_lowercase[matches[0]]!r}?"
    return f"Choose from: {format_list(choices_by_lowercase.values(), 30)}."


def require_choice(description: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise UsageError(
            f"Unknown {description} {value!r}. {format_suggestion(str(value), choices)}"
        )


def parse_names(parameter_name: str, value: str | Sequence[str]) -> list[str]:
    """Convert a name or a sequence of names to a list, or raise `UsageError`."""
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"{parameter_name} must be a name or a list of names, not {value!r:.80}.")
    return list(map(str, names))
