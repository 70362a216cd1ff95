"""The commands `fit`, `summary` and `predict`."""

import dataclasses
import json
import math
from typing import Annotated, Any

import typer

import bigglm
from bigglm.cli import options as opt
from bigglm.cli.options import define_option
from bigglm.cli.streams import print_message, print_result
lazy from bigglm.io.storage import Location
lazy from bigglm.model import Model
lazy from bigglm.persistence.model_file import require_model_or_absent

_STATISTIC_NAMES = (
    "nobs n_dropped df_resid rank deviance null_deviance dispersion loglik aic bic passes"
)
_FAMILY_HELP = (
    "gaussian (the default), binomial, poisson, gamma, exponential, inverse_gaussian, "
    "quasipoisson, quasibinomial, 'quasi(1.3)', multinomial, ordinal, 'tweedie(1.5)' or "
    "'negative_binomial(2)'. The last two estimate their parameter if it is omitted."
)
_CORRELATION_HELP = (
    "GEE working correlation within --cluster: independence, exchangeable or 'ar1(TIME)'."
)
_PENALTY_HELP = "firth, 'lasso(0.01)', 'ridge(cv)' or 'elastic_net(cv, l1_ratio=0.5, folds=10)'."
_LINK_HELP = (
    "identity, log, logit, probit, cloglog, loglog, cauchit, inverse, negative_inverse, "
    "inverse_squared, sqrt or 'power(0.3)'. The default is the family's."
)
PREDICT_TYPE_HELP = (
    "'link' predicts the linear predictor rather than the 'response'. "
    "COLUMN=TYPE reads a column as that type."
)


@opt.flatten_option_groups
def fit(
    formula: Annotated[str, typer.Argument(help="Model formula in R syntax: 'y ~ x + g'.")],
    data: opt.Data,
    data_options: opt.DataOptions,
    execution_options: opt.ExecutionOptions,
    family: Annotated[str, define_option("Model", "NAME", _FAMILY_HELP)] = "gaussian",
    link: Annotated[str | None, define_option("Model", "NAME", _LINK_HELP)] = None,
    weights: Annotated[
        str | None, define_option("Model", "EXPR", "Prior weights, or binomial trials.")
    ] = None,
    freq_weights: Annotated[
        str | None, define_option("Model", "EXPR", "Frequency weights: the count of each row.")
    ] = None,
    offset: Annotated[
        str | None, define_option("Model", "EXPR", "Offset added to the linear predictor.")
    ] = None,
    where: opt.Where = None,
    missing: Annotated[
        str, define_option("Model", "drop|error", "Drop rows with missing values, or fail.")
    ] = "drop",
    cov: Annotated[
        str,
        define_option("Standard errors", "model|HC0..HC3", "Model-based, or robust (HC0 to HC3)."),
    ] = "model",
    cluster: Annotated[
        list[str] | None,
        define_option("Standard errors", "COLUMN", "Cluster by this column; twice for two-way."),
    ] = None,
    correlation: Annotated[
        str | None, define_option("Standard errors", "NAME", _CORRELATION_HELP)
    ] = None,
    penalty: Annotated[str | None, define_option("Penalties", "TEXT", _PENALTY_HELP)] = None,
    prior: Annotated[
        str | None, define_option("Penalties", "TEXT", "Coefficient prior, such as 'normal(2.5)'.")
    ] = None,
    bounds: Annotated[
        list[str] | None,
        define_option(
            "Penalties", "NAME=LOW:HIGH", "Coefficient bounds, such as 'age=0:'. Repeatable."
        ),
    ] = None,
    output: Annotated[
        str | None,
        define_option(None, "MODEL", "Save the model to this file or URL.", "--output", "-o"),
    ] = None,
    as_json: opt.Json = False,
    full: opt.Full = False,
    max_iterations: Annotated[
        int, define_option("Execution", "N", "Maximum Newton iterations (default 100).")
    ] = bigglm.Control.max_iterations,
    tolerance: Annotated[
        float,
        define_option("Execution", "X", "Convergence tolerance in standard errors (default 1e-7)."),
    ] = bigglm.Control.tolerance,
    checkpoint: Annotated[
        str | None,
        define_option(
            "Execution", "DIRECTORY", "Checkpoint directory for resuming an interrupted fit."
        ),
    ] = None,
) -> None:
    """Fit a model and print its summary.

    \b
    Example:
      bigglm fit "claims ~ region + bs(age, df=6) + offset(log(exposure))" \\
          s3://lake/policies/ --family poisson -o frequency.bigglm
    """
    storage = opt.parse_storage_options(data_options.storage)
    if output is not None:
        require_model_or_absent(Location.from_path(output, storage))
    model = bigglm.fit(
        formula,
        data_options.build_dataset(data),
        family=family,
        link=link,
        weights=weights,
        freq_weights=freq_weights,
        offset=offset,
        where=where,
        missing=missing,
        cov=cov,
        cluster=cluster,
        correlation=correlation,
        penalty=penalty,
        prior=prior,
        bounds=_parse_bounds(bounds or []),
        **execution_options.build_arguments(
            max_iterations=max_iterations,
            tolerance=tolerance,
            checkpoint=checkpoint and Location.from_path(checkpoint, storage),
        ),
    )
    # Print the summary even if saving fails, and save first in case stdout is closed.
    try:
        if output is not None:
            model.save(output, storage_options=storage)
            print_output_path("model", output, execution_options)
    finally:
        _print_model(model, as_json, full)


def summary(
    model: opt.ModelPath,
    as_json: opt.Json = False,
    full: opt.Full = False,
    storage: opt.Storage = None,
) -> None:
    """Print the summary of a saved model."""
    _print_model(
        bigglm.load(model, storage_options=opt.parse_storage_options(storage)), as_json, full
    )


@opt.flatten_option_groups
def predict(
    model: opt.ModelPath,
    data: opt.Data,
    data_options: opt.DataOptions,
    execution_options: opt.ExecutionOptions,
    output: Annotated[
        str,
        define_option(
            None, "DIRECTORY", "Output directory for the Parquet files.", "--output", "-o"
        ),
    ],
    keep: Annotated[
        list[str] | None,
        define_option(None, "COLUMN", "Copy this column to the output. Repeatable."),
    ] = None,
    unseen: Annotated[
        str,
        define_option(
            None, "error|nan|baseline", "How to handle levels absent from the training data."
        ),
    ] = "error",
    offset: Annotated[
        bool, define_option(None, None, "--no-offset predicts per unit of exposure.")
    ] = True,
    interval: Annotated[
        str | None,
        define_option(None, "confidence|prediction", "Add the columns conf_low and conf_high."),
    ] = None,
    level: Annotated[
        float, define_option(None, "X", "Confidence level of the interval (default 0.95).")
    ] = 0.95,
    overwrite: Annotated[
        bool, define_option(None, None, "Replace existing predictions.", "--overwrite")
    ] = False,
    types: Annotated[
        list[str] | None, define_option(None, "link|COLUMN=TYPE", PREDICT_TYPE_HELP, "--type")
    ] = None,
    where: opt.Where = None,
) -> None:
    """Write a prediction for each row, in order, as Parquet.

    \b
    Example:
      bigglm predict frequency.bigglm s3://lake/quotes/ \\
          -o s3://lake/scores/ --keep quote_id
    """
    scales = ["response", *(item for item in types or () if "=" not in item)]
    data_options = dataclasses.replace(
        data_options, types=[item for item in types or () if "=" in item]
    )
    storage = opt.parse_storage_options(data_options.storage)
    bigglm.load(model, storage_options=storage).predict(
        data_options.build_dataset(data, where),
        scales[-1],
        unseen,
        offset,
        interval,
        level=level,
        output=output,
        keep=keep or (),
        overwrite=overwrite,
        storage_options=storage,
        **execution_options.build_arguments(),
    )
    print_output_path("predictions", output, execution_options)


def print_output_path(description: str, path: str, execution_options: opt.ExecutionOptions) -> None:
    if not execution_options.quiet:
        print_message(f"Wrote the {description} to {Location.from_path(path)}")


def _parse_bounds(items: list[str]) -> dict[str, Any]:
    pairs = (item.rpartition("=") for item in items)
    return {name: [limit or None for limit in limits.split(":")] for name, _, limits in pairs}


def _print_model(model: Model, as_json: bool, full: bool) -> None:
    if not as_json:
        print_result(str(model.summary(full)))
        return
    rows = model.table().reset_index().to_dict("records")
    document = {
        "formula": model.formula,
        "family": str(model.family),
        "link": str(model.link),
        "coefficients": [
            {key: _replace_non_finite(value) for key, value in row.items()} for row in rows
        ],
        **{name: _replace_non_finite(getattr(model, name)) for name in _STATISTIC_NAMES.split()},
        **{name: getattr(model, name) for name in ("alpha", "working_correlation", "classes")},
        "edf": model.edf.to_dict(),
        "random_sd": model.random_sd.to_dict(),
        "aliased": model.aliased,
        "separated": model.separated,
        "on_boundary": model.on_boundary,
    }
    print_result(json.dumps(document, indent=1))


def _replace_non_finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON cannot represent, with None."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


COMMANDS = (fit, summary, predict)
