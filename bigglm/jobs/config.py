"""The schema of the job file, which is validated before any data is read."""

import datetime
import os
import tomllib
import typing
from typing import Annotated, Any, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator

from bigglm.core.control import Control
from bigglm.errors import UsageError, format_list, format_suggestion
from bigglm.execution.dataset import Dataset, Window, dataset
from bigglm.formula.conditions import parse_condition
from bigglm.io.redaction import redact_url
from bigglm.io.storage import Location
from bigglm.spec.penalties import parse_bounds, parse_penalty, parse_prior

_MAX_FILE_BYTES = 1_000_000
_MAX_DAYS = 100_000


def _resolve_relative_path(path: str, info: pydantic.ValidationInfo) -> str:
    if "://" in path or not info.context:
        return path
    return os.path.join(info.context, os.path.expanduser(path))


def _build_validator(parse: typing.Callable[[Any], object]) -> AfterValidator:
    def validate_value(value: Any) -> Any:
        parse(value)
        return value

    return AfterValidator(validate_value)


def _normalize_bounds(value: object) -> dict[str, list[float | None]]:
    """Replace infinite bounds, which TOML allows but the run record's JSON does not, with None."""
    return {name: list(bounds) for name, bounds in parse_bounds(value).items()}


Text = Annotated[str, Field(min_length=1)]
Path = Annotated[Text, AfterValidator(_resolve_relative_path), PlainSerializer(redact_url)]
Condition = Annotated[str, _build_validator(parse_condition)]
Days = Annotated[int, Field(ge=0, le=_MAX_DAYS)]
Limit = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
# May contain credentials, so it is excluded from records and messages. This must remain an
# assignment: a `type` statement would lose `exclude=True`.
StorageOptions = Annotated[dict[str, Any], Field(exclude=True, repr=False)]
_StringAsList = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


class Table(pydantic.BaseModel, frozen=True, strict=True, extra="forbid", allow_inf_nan=False):
    def get_explicit_values(self) -> dict[str, Any]:
        """Return the non-default values, so that keys added by later releases change nothing."""
        return self.model_dump(exclude_defaults=True)


class WindowTable(Table, frozen=True):
    column: Text
    days: Annotated[Days, Field(ge=1)]
    lag: Days = 0

    def build_window(self, as_of: datetime.date) -> Window:
        last = as_of - datetime.timedelta(self.lag)
        return Window(self.column, last - datetime.timedelta(self.days - 1), last)


class DataTable(Table, frozen=True):
    """The arguments of `bigglm.dataset`."""

    path: Annotated[list[Path], Field(min_length=1), _StringAsList]
    where: Condition | None = None
    window: WindowTable | None = None
    storage_options: StorageOptions = {}
    types: dict[str, str] | None = None
    require: str | None = None
    encoding: str = "utf-8"
    delimiter: str | None = None
    decimal: str = "."
    thousands: str | None = None
    null_values: list[str] | None = None

    def build_dataset(self, as_of: datetime.date, *conditions: str | None) -> Dataset:
        """Return the rows in the window that satisfy `where` and all `conditions`."""
        where = (
            " & ".join(f"({condition})" for condition in (self.where, *conditions) if condition)
            or None
        )
        window = self.window.build_window(as_of) if self.window else None
        options: dict[str, Any] = dict(self) | {"where": where, "window": window}
        return dataset(options.pop("path"), **options)


class ModelTable(Table, frozen=True):
    """The arguments of `bigglm.fit`, passed unchanged."""

    formula: Text
    family: str = "gaussian"
    link: str | None = None
    weights: str | None = None
    freq_weights: str | None = None
    offset: str | None = None
    where: Condition | None = None
    missing: str = "drop"
    cov: str = "model"
    cluster: str | list[str] | None = None
    correlation: str | None = None
    penalty: Annotated[Any, _build_validator(parse_penalty)] = None
    prior: Annotated[Any, _build_validator(parse_prior)] = None
    bounds: Annotated[Any, AfterValidator(_normalize_bounds)] = None


class ClusterTable(Table, frozen=True):
    scheduler: Text | None = None


class ControlTable(Table, frozen=True):
    """The arguments of `bigglm.Control`."""

    max_iterations: int = Control.max_iterations
    tolerance: float = Control.tolerance
    memory: str | None = None
    threads: int | None = None

    @model_validator(mode="after")
    def _validate_table(self) -> Self:
        Control(**self.get_explicit_values())
        return self


class OutputTable(Table, frozen=True):
    path: Path
    storage_options: StorageOptions = {}


class HoldoutTable(Table, frozen=True):
    where: Condition
    max_deviance_increase: Limit | None = None
    max_ae_error: Limit | None = None
    max_ae_change: Limit | None = None

    @model_validator(mode="after")
    def _validate_table(self) -> Self:
        if len(self.get_explicit_values()) == 1:
            raise ValueError("Set max_deviance_increase, max_ae_error or max_ae_change")
        return self


class GatesTable(Table, frozen=True):
    max_age_days: Days | None = None
    date_column: Text | None = None
    min_rows: Annotated[int, Field(ge=0)] | None = None
    max_dropped: Fraction | None = None
    max_dropped_increase: Fraction = 0.01
    separation: bool = True
    max_drift: Limit | None = None
    max_drift_by_term: dict[str, Limit] = {}
    holdout: HoldoutTable | None = None

    @model_validator(mode="after")
    def _validate_table(self) -> Self:
        if self.date_column and self.max_age_days is None:
            raise ValueError("date_column affects only max_age_days, which is not set")
        return self


class Job(Table, frozen=True):
    data: DataTable
    model: ModelTable
    output: OutputTable
    cluster: ClusterTable = ClusterTable()
    control: ControlTable = ControlTable()
    gates: GatesTable = GatesTable()

    @property
    def output_location(self) -> Location:
        return Location.from_path(self.output.path, self.output.storage_options)

    def override_values(self, tables: dict[str, dict[str, Any]]) -> Job:
        """Return a copy with the values in `tables` that are not None."""
        updates = {}
        for name, keys in tables.items():
            overrides = {key: value for key, value in keys.items() if value is not None}
            updates[name] = getattr(self, name).model_copy(update=overrides)
        return self.model_copy(update=updates)

    def build_training_dataset(self, as_of: datetime.date) -> Dataset:
        if not (holdout := self.gates.holdout):
            return self.data.build_dataset(as_of)
        # A row whose hold-out condition is missing, as without an ID, is used for training.
        return self.data.build_dataset(as_of, f"is.na({holdout.where}) | !({holdout.where})")

    def build_holdout_dataset(self, as_of: datetime.date) -> Dataset:
        assert self.gates.holdout
        return self.data.build_dataset(as_of, self.model.where, self.gates.holdout.where)


def read_job(path: str) -> Job:
    location = Location.from_path(path)
    if location.is_remote:
        raise UsageError(f"The job file {location} is not a local file. Copy it here first.")
    with location.translate_errors("read"), open(location.address, "rb") as file:
        content = file.read(_MAX_FILE_BYTES + 1)
    if len(content) > _MAX_FILE_BYTES:
        raise UsageError(f"{location} is over 1 MB, the limit for a job file. Check the path.")
    try:
        tables = tomllib.loads(content.decode("utf-8-sig"))
        return Job.model_validate(tables, context=os.path.dirname(location.address))
    except pydantic.ValidationError as error:
        # A misspelled key is the likely cause of a missing one, so report it first.
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        lines = "".join(f"\n  {_format_problem(problem)}" for problem in problems[:10])
        raise UsageError(f"The job file {location} is not valid:{lines}") from None
    except (ValueError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise UsageError(f"The job file {location} is not valid TOML: {reason}.") from None


def _format_problem(problem: Any) -> str:
    """Format a validation error without the value, which may be a credential."""
    *parents, key = map(str, problem["loc"])
    name = ".".join([*parents, key])
    if problem["type"] == "missing":
        return f"{name} is missing."
    if problem["type"] == "model_type":
        return f"{name} must be a table."
    if problem["type"] != "extra_forbidden":
        return f"{name}: {problem['msg'].removeprefix('Value error, ').rstrip('.')}."
    tables = dict(_iterate_tables(Job))
    if valid_keys := [
        ".".join([*key_path, key])
        for key_path, table in tables.items()
        if key in table.model_fields
    ]:
        suggestions = format_list(valid_keys).replace(", ", " or ")
        return f"{name} is in the wrong table. Did you mean {suggestions}?"
    return f"Unknown key {name}. {format_suggestion(key, tables[tuple(parents)].model_fields)}"


def _iterate_tables(
    table: type[Table], *key_path: str
) -> typing.Iterator[tuple[tuple[str, ...], type[Table]]]:
    yield key_path, table
    for name, field in table.model_fields.items():
        for annotation in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(annotation, type(Table)) and issubclass(annotation, Table):
                yield from _iterate_tables(annotation, *key_path, name)
