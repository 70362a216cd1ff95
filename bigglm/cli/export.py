"""The command `export`, which writes a model as SQL or CSV."""

import dataclasses
from typing import Annotated

import typer

import bigglm
from bigglm.cli import options as opt
from bigglm.cli.commands import PREDICT_TYPE_HELP, print_output_path
from bigglm.cli.options import define_option
from bigglm.cli.streams import write_export
from bigglm.errors import UsageError, require_choice
lazy from bigglm.export.csv import format_coefficients_csv, format_csv
lazy from bigglm.export.sql.generator import generate_sql
lazy from bigglm.io.overwrite_checks import require_extension, require_replaceable
lazy from bigglm.io.storage import Location, write_atomically

_FORMAT_HELP = "SQL scoring expression, coefficient table as CSV, or rating tables as CSV."
_DIALECT_HELP = "duckdb (the default), postgres, spark, bigquery or snowflake."
_DATA_HELP = "With --to tables: the data from which level weights are computed."
_OUTCOME_HELP = "The class to score, in a multinomial or ordinal model."
# The magic bytes of a model file and a Parquet file, which an export must not overwrite.
_PROTECTED_MAGIC_BYTES = (b"PK\x03\x04", b"PAR1")


@opt.flatten_option_groups
def export(
    model: opt.ModelPath,
    data_options: opt.DataOptions,
    execution_options: opt.ExecutionOptions,
    to: Annotated[str, define_option(None, "sql|csv|tables", _FORMAT_HELP)],
    data: Annotated[list[str] | None, typer.Argument(help=_DATA_HELP, show_default=False)] = None,
    output: Annotated[
        str | None, define_option(None, "FILE", "Write to this file or URL.", "--output", "-o")
    ] = None,
    dialect: Annotated[str | None, define_option("SQL", "NAME", _DIALECT_HELP)] = None,
    offset: Annotated[
        bool, define_option("SQL", None, "--no-offset scores per unit of exposure.")
    ] = True,
    outcome: Annotated[str | None, define_option("SQL", "CLASS", _OUTCOME_HELP)] = None,
    types: Annotated[
        list[str] | None, define_option("SQL", "link|COLUMN=TYPE", PREDICT_TYPE_HELP, "--type")
    ] = None,
) -> None:
    """Print a model as SQL or CSV.

    \b
    Example:
      bigglm export frequency.bigglm --to sql --dialect postgres -o score.sql
    """
    require_choice("value for --to:", to, ("sql", "csv", "tables"))
    scales = [item for item in types or () if "=" not in item]
    data_options = dataclasses.replace(
        data_options, types=[item for item in types or () if item not in scales]
    )
    if data and to != "tables":
        raise UsageError("Only --to tables reads data. To name the output, put -o before it.")
    if to != "sql" and (dialect is not None or outcome is not None or scales or not offset):
        raise UsageError("--dialect, --outcome, --no-offset and --type link go only with --to sql.")
    storage = opt.parse_storage_options(data_options.storage)
    target = None if output is None else Location.from_path(output, storage)
    if target:
        inputs = [Location.from_path(path, storage) for path in (model, *(data or ()))]
        require_replaceable(
            target,
            "an export",
            lambda header: not header.startswith(_PROTECTED_MAGIC_BYTES),
            inputs,
        )
        format_name = "SQL" if to == "sql" else "CSV"
        require_extension(target, format_name, (f".{format_name.lower()}", ".txt"))
    fitted_model = bigglm.load(model, storage_options=storage)
    if to == "sql":
        scale = ["response", *scales][-1]
        text = generate_sql(fitted_model.result, dialect or "duckdb", offset, scale, outcome) + "\n"
    elif to == "csv":
        text = format_coefficients_csv(fitted_model.result)
    else:
        dataset = data_options.build_dataset(data) if data else None
        text = format_csv(
            fitted_model.rating_tables(dataset, **execution_options.build_arguments()).to_frame()
        )
    if target:
        write_atomically(target, text.encode())
        print_output_path("export", target.address, execution_options)
    else:
        write_export(text)


COMMANDS = (export,)
