"""The Typer application. Commands import the library lazily, so that --help is fast."""

from typing import Annotated

import typer

import bigglm
from bigglm.cli import commands, export, jobs, report

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="rich",
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit codes: 2 usage error, 3 invalid data, 4 no convergence, 5 failed gate, "
    "75 transient failure.",
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"bigglm {bigglm.__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", metavar=" ", callback=_print_version, help="Print the version."),
    ] = False,
) -> None:
    """Fit generalized linear models exactly, on data larger than memory."""


for module in (commands, report, export, jobs):
    for command in module.COMMANDS:
        app.command()(command)
