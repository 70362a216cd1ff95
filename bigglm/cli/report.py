"""The command `report`, which writes an HTML report."""

from typing import Annotated

import bigglm
from bigglm.cli import options as opt
from bigglm.cli.commands import print_output_path
from bigglm.cli.options import define_option


@opt.flatten_option_groups
def report(
    model: opt.ModelPath,
    data: opt.Data,
    data_options: opt.DataOptions,
    execution_options: opt.ExecutionOptions,
    output: Annotated[
        str, define_option(None, "FILE", "The HTML file to write.", "--output", "-o")
    ],
    title: Annotated[str | None, define_option(None, "TEXT", "The report's title.")] = None,
    unseen: Annotated[
        str,
        define_option(
            None, "error|nan|baseline", "'nan' skips levels absent from the training data."
        ),
    ] = "error",
    where: opt.Where = None,
) -> None:
    """Write a model's summary and diagnostics as one HTML page.

    The fit's own --where is not applied: pass a filter to this command.

    \b
    Example:
      bigglm report frequency.bigglm s3://lake/policies/ \\
          --where "year == 2025" -o report.html
    """
    storage = opt.parse_storage_options(data_options.storage)
    bigglm.load(model, storage_options=storage).report(
        data_options.build_dataset(data, where),
        output,
        title=title,
        unseen=unseen,
        storage_options=storage,
        **execution_options.build_arguments(),
    )
    print_output_path("report", output, execution_options)


COMMANDS = (report,)
