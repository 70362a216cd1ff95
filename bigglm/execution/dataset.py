"""`Dataset`, the common representation of every accepted form of `data`."""

import contextlib
import datetime as dt
import os
import traceback
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any

from bigglm.core.column_types import Types
from bigglm.core.columns import Batch
from bigglm.core.control import Control
from bigglm.errors import BigGLMError, UsageError, parse_names
from bigglm.execution.factory import choose_executor
from bigglm.execution.progress import report_progress
from bigglm.execution.reduction import Executor, Stage, UnitContext
from bigglm.formula.conditions import parse_condition
from bigglm.formula.nodes import Call, Literal, Node, build_column_node, get_column_names
from bigglm.io.csv import CsvOptions
from bigglm.io.csv_text import is_text_file
from bigglm.io.csv_types import ValueFormat
from bigglm.io.file_source import FileSource
from bigglm.io.frames import FrameSource, get_frame_library
from bigglm.io.listing import DataFile
from bigglm.io.parquet_metadata import read_index_names
from bigglm.io.partitions import ScanRequest, Source
from bigglm.io.schemas import is_generated_index_name, parse_types
from bigglm.io.storage import Location


@dataclass(frozen=True)
class _PersistedData:
    executor: Executor
    types: Types
    files: Mapping[DataFile, bool]
    index_names: Sequence[str]


@dataclass(frozen=True)
class Window:
    """An inclusive range of dates that selects rows.

    Parameters
    ----------
    column : str
        Name of a column of dates, timestamps or ISO 8601 text.
    first, last : datetime.date or str
        First and last day of the range, such as ``"2026-12-31"``.

    Raises
    ------
    UsageError
        If `first` or `last` is not a date, or `first` is after `last`.
    """

    column: str
    first: dt.date
    last: dt.date

    def __post_init__(self) -> None:
        for field_name in ("first", "last"):
            try:
                object.__setattr__(
                    self, field_name, dt.date.fromisoformat(str(getattr(self, field_name)))
                )
            except ValueError:
                raise UsageError(
                    f"A window's {field_name} day must be a date such as '2026-12-31', "
                    f"not {getattr(self, field_name)!r}."
                ) from None
        if self.first > self.last or self.last == dt.date.max:
            raise UsageError(f"A window cannot run from {self.first} to {self.last}.")

    @property
    def condition(self) -> Node | None:
        """The filter ``column >= first & column < last + 1 day``, as an expression tree."""

        def build_comparison(operator: str, day: dt.date) -> Node:
            operands = build_column_node(self.column), Literal(str(day))
            return Call(operator, operands, text=f'{self.column} {operator} "{day}"')

        return combine_conditions(
            build_comparison(">=", self.first),
            build_comparison("<", self.last + dt.timedelta(days=1)),
        )


def combine_conditions(first: Node | None, second: Node | None) -> Node | None:
    """Return the conjunction of two filters, either of which may be None."""
    if first is None or second is None:
        return first or second
    return Call("&", (first, second), text=f"({first.text}) & ({second.text})")


@dataclass(frozen=True)
class Dataset:
    """A data source with its filter and read options.

    Create it with `bigglm.dataset`, and pass it to any function that takes `data`.
    """

    source: Source = field(repr=False)
    # The row filter, including the window's condition.
    where: Node | None = None
    # The arguments of `dataset` as JSON values without credentials; see `restore_dataset`.
    description: Mapping[str, Any] = field(default_factory=dict, repr=False)
    cached: _PersistedData | None = field(default=None, repr=False)

    @property
    def locations(self) -> tuple[Location, ...]:
        """The paths, globs and URLs of a file source; empty for a frame."""
        return self.source.roots if isinstance(self.source, FileSource) else ()

    @property
    def filter_columns(self) -> list[str]:
        """The names of the columns that the filter uses."""
        return get_column_names(self.where)

    @property
    def storage_options(self) -> Mapping[str, Any] | None:
        """The fsspec options of the first location that has any, or None."""
        return next((root.options for root in self.locations if root.options), None)

    @property
    def listing(self) -> Sequence[DataFile] | None:
        """The files recorded by `pin_listing`, or None."""
        return self.source.listing if isinstance(self.source, FileSource) else None

    def pin_listing(self) -> Dataset:
        """List the files now, and use that listing for all later reads.

        Returns
        -------
        Dataset
            A copy with a fixed listing, or this dataset if it is a frame or is persisted.

        Raises
        ------
        UsageError
            If no data files are found.
        """
        if self.cached or not isinstance(self.source, FileSource):
            return self
        return replace(self, source=replace(self.source, listing=tuple(self.source.list_files())))

    def select_files(self, files: Sequence[DataFile]) -> Dataset:
        """Restrict a file source to some of its files.

        Parameters
        ----------
        files : sequence of DataFile
            Entries of `listing`.

        Returns
        -------
        Dataset
            A copy that reads only `files`.
        """
        assert isinstance(self.source, FileSource)
        return replace(self, source=replace(self.source, selected_files=frozenset(files)))

    def get_column_names(self) -> list[str]:
        """Return the columns that ``.`` expands to in a formula.

        Returns
        -------
        list of str
            Column names, excluding stored indexes and constant partition keys.
        """
        if self.cached:
            return [name for name in self.cached.types if name not in self.cached.index_names]
        return [
            name for name in self.source.get_column_names() if not is_generated_index_name(name)
        ]

    def get_index_names(self) -> Sequence[str]:
        """Return the columns that contain a stored pandas or Dask index.

        Returns
        -------
        sequence of str
            Column names; empty if there is no stored index.
        """
        if self.cached:
            return self.cached.index_names
        if isinstance(self.source, FrameSource):
            return self.source.get_index_names()
        assert isinstance(self.source, FileSource)
        file = self.source.list_files()[0]
        if is_text_file(file):
            return list(filter(is_generated_index_name, self.source.get_column_names()))
        return read_index_names(file)

    def persist(
        self,
        columns: str | Sequence[str] | None = None,
        *,
        client: Any = None,
        control: Control | None = None,
    ) -> Dataset:
        """Read columns once, and cache them decoded for later fits and predictions.

        The cache stays in this process or on the workers until the result is garbage-collected.
        Data that exceeds the memory budget is spilled to local disk.

        Parameters
        ----------
        columns : str or sequence of str, optional
            Columns to cache, in addition to those of the filter. The default is all columns.
        client : distributed.Client, str or False, optional
            Dask client or scheduler address. False uses threads in this process. The default is the
            current client if there is one, and otherwise threads.
        control : Control, optional
            Memory budget, thread count and progress reporting.

        Returns
        -------
        Dataset
            A dataset that reads from the cache.

        Raises
        ------
        UsageError
            If a column or path does not exist.
        DataError
            If a file is corrupt or a value cannot be converted.
        StorageError
            If storage fails or a file changes during the read.
        ClusterError
            If the Dask cluster fails.
        """
        control = resolve_control(control)
        source, index_names = self.source, self.get_index_names()
        if isinstance(source, FrameSource):
            source = source.copy_frame()
        if columns is None:
            # pandas and Dask name an unnamed index like __index_level_0__.
            columns = [
                *self.get_column_names(),
                *(name for name in index_names if name and not name.startswith("__")),
            ]
        names = [*parse_names("columns", columns), *self.filter_columns]
        request = ScanRequest(list(dict.fromkeys(names)), self.where, is_persisted=True)
        executor = choose_executor(client, control)
        try:
            with clear_frames_on_error(), report_progress(control.progress) as progress:
                plan = source.plan_scan(request, executor.map)
                executor.open(plan, reread_count=1)
                executor.reduce(
                    _RowCountReduction(), lambda done, total: progress("persist", done, total)
                )
            plan.require_unchanged()
        except BaseException:
            executor.close()
            raise
        persisted = _PersistedData(executor, plan.types, plan.files, index_names)
        weakref.finalize(persisted, executor.release_cache).atexit = False
        return replace(self, source=source, cached=persisted)


def dataset(
    data: Any,
    *,
    where: str | None = None,
    window: Window | None = None,
    storage_options: Mapping[str, Any] | None = None,
    types: Mapping[str, Any] | None = None,
    require: str | None = None,
    encoding: str = "utf-8",
    delimiter: str | None = None,
    decimal: str = ".",
    thousands: str | None = None,
    null_values: Sequence[str] | None = None,
) -> Dataset:
    """Describe a data source and its read options, without reading it.

    Parameters
    ----------
    data : str, path-like, list or frame
        A file, directory, glob or URL, a list of these, or a pandas, Polars, Arrow or Dask frame.
    where : str, optional
        Filter expression. Fits and predictions use only the rows where it is true.
    window : Window, optional
        Date range of the rows to use. A fitted model records it.
    storage_options : mapping, optional
        Options for fsspec. Their values are never written to a message or a model file.
    types : mapping, optional
        Type to read each named column as: ``"text"``, ``"category"``, ``"number"``, ``"integer"``,
        ``"boolean"``, ``"date"``, ``"timestamp"``, or a timestamp with a time zone, such as
        ``"timestamp[Europe/Paris]"``.
    require : str, optional
        Name of a marker file, such as ``"_SUCCESS"``. Directories without it are skipped.
    encoding : str, default "utf-8"
        Text encoding of CSV files.
    delimiter : str, optional
        Field delimiter of CSV files. By default it is detected.
    decimal : {".", ","}, default "."
        Decimal separator in CSV files.
    thousands : str, optional
        Thousands separator in CSV files.
    null_values : sequence of str, optional
        CSV values that mean missing, replacing the defaults (``NA``, ``NULL`` and similar). An
        empty field is always missing.

    Returns
    -------
    Dataset
        An object that any function accepts as `data`.

    Raises
    ------
    UsageError
        If `data` has an unsupported type, or an option is invalid.
    FormulaError
        If `where` cannot be parsed.
    """
    if window is not None and not isinstance(window, Window):
        raise UsageError(f"window must be a bigglm.Window(column, first, last), not {window!r}.")
    condition, parsed_types = (
        combine_conditions(parse_condition(where), window.condition if window else None),
        parse_types(types),
    )
    description: dict[str, Any] = {"paths": [], "storage_options": []}
    description["types"] = {name: dtype.format_option() for name, dtype in parsed_types.items()}
    description |= {"where": where, "window": window and list(map(str, astuple(window)))}
    if get_frame_library(data):
        return Dataset(FrameSource(data, parsed_types), condition, description)
    paths = list(data) if isinstance(data, list | tuple) else [data]
    invalid_types = [
        type(path).__name__ for path in paths if not isinstance(path, str | os.PathLike)
    ]
    if invalid_types or not paths:
        raise UsageError(
            "data must be a path, a glob, a URL, a list of these, or a pandas, Polars, Arrow or "
            f"Dask frame, not {invalid_types[0] if invalid_types else 'an empty list'}."
        )
    nulls = (null_values,) if isinstance(null_values, str) else null_values
    value_format = ValueFormat(
        decimal, thousands, None if nulls is None else tuple(map(str, nulls))
    )
    roots = tuple(Location.from_path(path, storage_options) for path in paths)
    description |= {
        "paths": list(map(str, roots)),
        "storage_options": sorted({name for root in roots for name in root.options}),
        "require": require,
        "encoding": encoding,
        "delimiter": delimiter,
        "decimal": decimal,
        "thousands": thousands,
        "null_values": None if nulls is None else list(map(str, nulls)),
    }
    source = FileSource(roots, parsed_types, require, CsvOptions(value_format, encoding, delimiter))
    return Dataset(source, condition, description)


def restore_dataset(description: Mapping[str, Any], options: Mapping[str, Any] | None) -> Dataset:
    """Rebuild a file dataset from `Dataset.description` and the storage options that it omits."""
    arguments = {**description, "storage_options": options, "window": restore_window(description)}
    return dataset(arguments.pop("paths"), **arguments)


def restore_window(description: Mapping[str, Any]) -> Window | None:
    return Window(*description["window"]) if description["window"] else None


def to_dataset(data: Any) -> Dataset:
    return data if isinstance(data, Dataset) else dataset(data)


def resolve_control(control: Control | None) -> Control:
    if control is not None and not isinstance(control, Control):
        raise UsageError(f"control must be a bigglm.Control, not {type(control).__name__}.")
    return control or Control()


class _RowCountReduction:
    stages: Sequence[Stage] = ()

    def map_unit(self, items: Iterator[Batch], context: UnitContext) -> int:
        return sum(batch.row_count for batch in items)

    def merge(self, left: int, right: int) -> int:
        return left + right


@contextlib.contextmanager
def clear_frames_on_error() -> Iterator[None]:
    """Clear an error's traceback frames, which would keep rows and spill files alive.

    A notebook retains the last traceback indefinitely.
    """
    try:
        yield
    except (BigGLMError, KeyboardInterrupt) as error:
        traceback.clear_frames(error.__traceback__)
        raise
