"""The commands `run`, `versions` and `promote`, which operate on jobs."""

import dataclasses
import datetime
import json
from typing import Annotated, Any

import typer

from bigglm.cli import options as opt
from bigglm.cli.options import define_option
from bigglm.cli.streams import print_result
from bigglm.errors import GateError
lazy from bigglm.io.storage import Location
lazy from bigglm.jobs.config import read_job
lazy from bigglm.jobs.runner import Outcome, run_job
lazy from bigglm.jobs.versions import list_versions, promote_version
lazy from bigglm.persistence.version_store import VersionStore

JobDirectory = Annotated[str, typer.Argument(help="A job's output directory or URL.")]
AsOf = Annotated[
    datetime.datetime | None,
    typer.Option(
        formats=["%Y-%m-%d"],
        metavar="DATE",
        help="The logical date of the run. The default is today, in UTC.",
        show_default=False,
    ),
]


@opt.flatten_option_groups
def run(
    job: Annotated[str, typer.Argument(help="The job's TOML file.")],
    execution_options: opt.ExecutionOptions,
    as_of: AsOf = None,
    dry_run: Annotated[
        bool, define_option(None, None, "Fit and evaluate the gates without writing.", "--dry-run")
    ] = False,
    relearn: Annotated[
        bool, define_option(None, None, "Re-estimate the baseline levels and knots.", "--relearn")
    ] = False,
    as_json: opt.Json = False,
) -> None:
    """Refit on the current data, and publish the model if it passes the gates.

    \b
    Example:
      bigglm run frequency.toml --as-of 2025-06-30
    """
    overrides: dict[str, dict[str, Any]] = {
        "cluster": {"scheduler": execution_options.scheduler},
        "control": {"memory": execution_options.memory, "threads": execution_options.threads},
    }
    outcome = run_job(
        read_job(job).override_values(overrides),
        as_of.date() if as_of else None,
        dry_run=dry_run,
        relearn=relearn,
        progress=not execution_options.quiet,
    )
    if as_json:
        gates = [gate.model_dump() for gate in outcome.gates]
        print_result(json.dumps(vars(outcome) | {"gates": gates, "dry_run": dry_run}, indent=1))
    else:
        print_result(_format_outcome(outcome, dry_run))
    if outcome.status == "gated":
        failures = "".join(f"\n  {gate}" for gate in outcome.gates if gate.result == "failed")
        remedy = ", or accept this version with `bigglm promote`" if outcome.version else ""
        raise GateError(f"Stopped by a gate:{failures}\nCorrect the data and run again{remedy}.")


def _format_outcome(outcome: Outcome, dry_run: bool) -> str:
    lines = [f"{gate.result:<8} {gate}" for gate in outcome.gates]
    if dry_run:
        lines.append(f"Dry run: would be {outcome.status}. {outcome.reason}")
    else:
        title = " ".join(filter(None, [outcome.status.title(), outcome.version]))
        lines += [f"{title}. {outcome.reason}", f"Live: {outcome.live or 'nothing'}"]
    return "\n".join(lines)


def versions(
    directory: JobDirectory, as_json: opt.Json = False, storage: opt.Storage = None
) -> None:
    """List a job's versions, oldest first."""
    job_versions = list_versions(_open_version_store(directory, storage))
    if as_json:
        live = next(
            (version.record.version for version in job_versions if version.status == "live"), None
        )
        documents = [
            version.record.model_dump(mode="json", exclude={"inputs", "changes"})
            | {
                "status": version.status,
                "went_live": list(map(dataclasses.asdict, version.pointer_updates)),
            }
            for version in job_versions
        ]
        print_result(json.dumps({"live": live, "versions": documents}, indent=1))
        return
    format_row = "{:<19}  {:<11}  {:<6}  {:>13}  {:>7}  {:>6}  {}".format
    print_result(
        format_row("version", "status", "method", "rows", "dropped", "passes", "failed gates")
    )
    for version in job_versions:
        record, rows = version.record, version.record.rows
        counts = f"{rows.fitted:,}", f"{rows.dropped_fraction:.2%}", record.passes
        failed_gates = ", ".join(gate.gate for gate in record.failures)
        print_result(
            format_row(
                record.version, version.status, record.method, *counts, failed_gates
            ).rstrip()
        )


def promote(
    directory: JobDirectory,
    version: Annotated[str, typer.Argument(help="Version name, or a date with one version.")],
    storage: opt.Storage = None,
) -> None:
    """Make a version live: accept one that failed a gate, or roll back to an earlier one."""
    store = _open_version_store(directory, storage)
    print_result(f"Live: {promote_version(store, version).version}")


def _open_version_store(directory: str, storage: list[str] | None) -> VersionStore:
    return VersionStore(Location.from_path(directory, opt.parse_storage_options(storage)))


COMMANDS = (run, versions, promote)
