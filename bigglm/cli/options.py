"""Options that several commands share, and their conversion to library objects."""

import contextlib
import dataclasses
import functools
import inspect
import json
from collections.abc import Callable
from typing import Annotated, Any

import typer

import bigglm
from bigglm.errors import UsageError


def define_option(panel: str | None, metavar: str | None, help_text: str, *names: str) -> Any:
    # Without a blank metavar, a boolean flag would be shown as taking a <bool>.
    return typer.Option(
        *names, metavar=metavar or " ", help=help_text, rich_help_panel=panel, show_default=False
    )


def flatten_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Expose the fields of each dataclass parameter as options, which Typer does not support.

    A parameter of the command overrides a field of the same name.
    """

    def get_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
        parameters = inspect.signature(function, eval_str=True).parameters
        return {
            name: parameter.replace(kind=parameter.KEYWORD_ONLY)
            for name, parameter in parameters.items()
        }

    command_parameters = get_parameters(command)
    groups: dict[str, Any] = {
        name: parameter.annotation
        for name, parameter in command_parameters.items()
        if dataclasses.is_dataclass(parameter.annotation)
    }
    fields = {name: get_parameters(group) for name, group in groups.items()}
    scalar_parameters = {
        name: parameter for name, parameter in command_parameters.items() if name not in groups
    }
    all_parameters = scalar_parameters | {
        name: parameter
        for group in fields.values()
        for name, parameter in group.items()
        if name not in command_parameters
    }

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        group_values = {
            name: group(**{key: arguments[key] for key in fields[name]})
            for name, group in groups.items()
        }
        command(**{name: arguments[name] for name in scalar_parameters}, **group_values)

    run_command.__signature__ = inspect.Signature(list(all_parameters.values()))  # type: ignore[attr-defined]
    run_command.__annotations__ = {
        name: parameter.annotation for name, parameter in all_parameters.items()
    }
    return run_command


Data = Annotated[
    list[str], typer.Argument(help="Parquet or CSV files, directories, globs or URLs.")
]
ModelPath = Annotated[
    str, typer.Argument(help="A model file from fit -o, or a job's output directory.")
]
Json = Annotated[bool, define_option(None, None, "Print one JSON object.", "--json")]
Full = Annotated[
    bool, define_option(None, None, "Print every coefficient of a large model.", "--full")
]
Where = Annotated[str | None, define_option("Data", "EXPR", "Row filter, such as 'year >= 2020'.")]

_STORAGE_HELP = "An fsspec option, such as anon=true. Keep secrets in the environment."
_TYPE_HELP = "Read a column as text, category, number, integer, boolean, date or timestamp."
_NULL_VALUE_HELP = "A value that means missing, replacing NA, NULL etc. Repeatable."
Storage = Annotated[
    list[str] | None, define_option("Data", "KEY=VALUE", _STORAGE_HELP, "--storage-option")
]


@dataclasses.dataclass(frozen=True)
class DataOptions:
    types: Annotated[
        list[str] | None, define_option("Data", "COLUMN=TYPE", _TYPE_HELP, "--type")
    ] = None
    require: Annotated[
        str | None,
        define_option(
            "Data", "NAME", "Skip directories without this marker file, such as _SUCCESS."
        ),
    ] = None
    window: Annotated[
        str | None,
        define_option("Data", "COLUMN:FIRST:LAST", "Use only the rows in this date range."),
    ] = None
    storage: Storage = None
    encoding: Annotated[str, define_option("CSV", "NAME", "Text encoding (default UTF-8).")] = (
        "utf-8"
    )
    delimiter: Annotated[
        str | None, define_option("CSV", "CHAR", "Field delimiter (default: detected).")
    ] = None
    decimal: Annotated[str, define_option("CSV", "CHAR", "Decimal separator (default '.').")] = "."
    thousands: Annotated[str | None, define_option("CSV", "CHAR", "Thousands separator.")] = None
    null_values: Annotated[
        list[str] | None, define_option("CSV", "TEXT", _NULL_VALUE_HELP, "--null-value")
    ] = None

    def build_dataset(self, data: list[str], where: str | None = None) -> bigglm.Dataset:
        window_fields = None if self.window is None else self.window.rsplit(":", 2)
        if window_fields is not None and len(window_fields) != 3:
            raise UsageError(
                "--window takes COLUMN:FIRST:LAST, such as day:2026-01-01:2026-12-31, "
                f"not {self.window!r}."
            )
        return bigglm.dataset(
            data,
            where=where,
            window=bigglm.Window(*window_fields) if window_fields else None,  # type: ignore[arg-type]
            storage_options=parse_storage_options(self.storage),
            types=_parse_pairs("--type", "COLUMN=TYPE", self.types),
            require=self.require,
            encoding=self.encoding,
            delimiter="\t" if self.delimiter == "\\t" else self.delimiter,
            decimal=self.decimal,
            thousands=self.thousands,
            null_values=self.null_values or None,
        )


@dataclasses.dataclass(frozen=True)
class ExecutionOptions:
    scheduler: Annotated[
        str | None,
        define_option("Execution", "ADDRESS", "Dask scheduler address, such as tcp://HOST:8786."),
    ] = None
    memory: Annotated[
        str | None, define_option("Execution", "SIZE", "Memory budget per process, such as 4GB.")
    ] = None
    threads: Annotated[
        int | None, define_option("Execution", "N", "Number of threads without a cluster.")
    ] = None
    quiet: Annotated[
        bool, define_option("Execution", None, "Do not report progress.", "--quiet", "-q")
    ] = False

    def build_arguments(self, **settings: Any) -> dict[str, Any]:
        """Return the `client` and `control` arguments for a library call that reads data."""
        settings |= {"memory": self.memory, "threads": self.threads, "progress": not self.quiet}
        return {"client": self.scheduler or False, "control": bigglm.Control(**settings)}


def parse_storage_options(items: list[str] | None) -> dict[str, Any]:
    options: dict[str, Any] = _parse_pairs("--storage-option", "KEY=VALUE", items)
    for key, value in options.items():
        # Keys and tokens may be all digits, so only booleans and objects are parsed as JSON.
        if value.lower() in ("true", "false"):
            options[key] = value.lower() == "true"
        elif value.startswith("{"):
            with contextlib.suppress(ValueError):
                options[key] = json.loads(value)
    return options


def _parse_pairs(flag: str, metavar: str, items: list[str] | None) -> dict[str, str]:
    # The message omits the item, since it may contain a secret.
    if any("=" not in item for item in items or ()):
        raise UsageError(f"{flag} takes {metavar}, with an equals sign.")
    return dict(item.split("=", 1) for item in items or ())
