"""The record that each version stores of the run that created it. Field names are JSON keys."""

import contextlib
import datetime
import importlib.metadata
import math
import platform
from typing import Any, Literal

import pydantic

from bigglm.errors import DataError
from bigglm.execution.dataset import Window
from bigglm.fitting.provenance import Changes
from bigglm.fitting.result import FitResult
from bigglm.persistence.version_store import RECORD_FILE, VersionStore, read_file_if_exists
from bigglm.version import __version__

_LIBRARIES = ("numpy", "scipy", "pandas", "pyarrow", "numba", "dask", "distributed", "fsspec")


class GateResult(pydantic.BaseModel, frozen=True):
    """The result of one gate. `gate` is its key in the job file."""

    gate: str
    result: Literal["passed", "failed", "skipped"]
    message: str
    value: float | None = None
    limit: float | None = None

    def __str__(self) -> str:
        return f"{self.gate}: {self.message}"


class RowCounts(pydantic.BaseModel, frozen=True):
    fitted: int
    dropped: int
    dropped_by_column: dict[str, int]

    @property
    def dropped_fraction(self) -> float:
        return self.dropped / (self.fitted + self.dropped)


class RunRecord(pydantic.BaseModel, frozen=True):
    version: str
    as_of: datetime.date
    started: str
    # The version that was live when the data was listed and the gates were evaluated.
    previous: str | None
    method: Literal["fit", "refit"]
    # A hash of all that determines the fit: files, window, row selection and model.
    fingerprint: str
    job: dict[str, dict[str, Any]]
    window: Window | None
    rows: RowCounts
    deviance: float | None
    # Estimated hyperparameters and dispersion.
    estimates: dict[str, Any] = {}
    passes: int
    seconds: dict[str, float]
    libraries: dict[str, str]
    gates: list[GateResult]
    changes: Changes | None
    inputs: list[dict[str, Any]]

    @property
    def order(self) -> tuple[datetime.date, str]:
        return self.as_of, self.started

    @property
    def failures(self) -> list[GateResult]:
        return [gate for gate in self.gates if gate.result == "failed"]


def read_record(store: VersionStore, version: str) -> RunRecord | None:
    """Return the version's record, or None if the version is incomplete."""
    location = store.get_file_location(version, RECORD_FILE)
    if (content := read_file_if_exists(location)) is None:
        return None
    with contextlib.suppress(pydantic.ValidationError):
        if (record := RunRecord.model_validate_json(content)).version == version:
            return record
    raise DataError(
        f"{location} is corrupt. Restore it from a backup, or delete that version's directory; "
        "if it is live, promote another version first."
    )


def describe_hyperparameters(result: FitResult) -> dict[str, Any]:
    family, hyperparameters = result.spec.family, result.hyperparameters
    # JSON cannot represent infinity.
    estimates: dict[str, Any] = {
        name: "inf" if value == math.inf else value
        for name, value in result.spec.estimated_family_parameters.items()
    }
    if family.fixed_dispersion is None or result.spec.arguments.correlation:
        estimates["dispersion"] = result.statistics.dispersion
    for name in ("alpha", "working_correlation", "edf", "random_sd"):
        if (value := getattr(hyperparameters, name)) not in (None, {}):
            estimates[name] = value
    return estimates


def get_library_versions() -> dict[str, str]:
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {"bigglm": __version__, "python": platform.python_version(), **versions}
