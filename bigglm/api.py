"""The top-level functions that fit, load and compare models."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from bigglm.core.control import Control
from bigglm.errors import UsageError, parse_names
from bigglm.execution.dataset import resolve_control, to_dataset
from bigglm.families.base import Family
from bigglm.families.links import Link
from bigglm.families.registry import resolve_family_and_link
from bigglm.fitting.fit import fit_model
from bigglm.fitting.result import FitResult
from bigglm.io.storage import Location
from bigglm.model import Model, Path, create_model_with_warnings
from bigglm.persistence import model_file
from bigglm.persistence.version_store import resolve_model_location
from bigglm.spec.arguments import FitArguments
from bigglm.spec.model_spec import build_spec
from bigglm.spec.penalties import (
    Bounds,
    ElasticNet,
    NormalPrior,
    parse_bounds,
    parse_penalty,
    parse_prior,
)
lazy from bigglm.inference.comparison import compare_nested, rank_models
lazy from bigglm.inference.drift import build_drift_table


def fit(
    formula: str,
    data: Any,
    *,
    family: str | Family = "gaussian",
    link: str | Link | None = None,
    weights: str | None = None,
    freq_weights: str | None = None,
    offset: str | None = None,
    where: str | None = None,
    missing: str = "drop",
    cov: str = "model",
    cluster: str | Sequence[str] | None = None,
    correlation: str | None = None,
    penalty: ElasticNet | str | Mapping[str, Any] | None = None,
    prior: NormalPrior | str | Mapping[str, Any] | None = None,
    bounds: Bounds | None = None,
    client: Any = None,
    control: Control | None = None,
) -> Model:
    """Fit a generalized linear model to all rows of `data`.

    The data need not fit in memory. Statistical conventions follow R's ``glm``. `weights`,
    `freq_weights`, `offset` and `where` are expressions in the formula language, most often a
    column name.

    Parameters
    ----------
    formula : str
        Model formula in R's syntax, such as ``"claims ~ region + bs(age, df=6)"``.
    data : path-like, list, Dataset or data frame
        A path, glob pattern or URL, or a list of them; the result of `bigglm.dataset`; or a pandas,
        Polars, Arrow or Dask frame.
    family : str or Family, default "gaussian"
        Response distribution: ``gaussian``, ``binomial``, ``poisson``, ``gamma``, ``exponential``,
        ``inverse_gaussian``, ``quasipoisson``, ``quasibinomial``, ``quasi(1.3)``, ``tweedie(1.5)``,
        ``negative_binomial(2.0)``, ``multinomial``, ``ordinal``, or a `Family` instance. Without a
        value, ``tweedie`` and ``negative_binomial`` estimate their parameter.
    link : str or Link, optional
        Link function: ``identity``, ``log``, ``logit``, ``probit``, ``cloglog``, ``loglog``,
        ``cauchit``, ``inverse``, ``negative_inverse``, ``inverse_squared``, ``sqrt``,
        ``power(0.3)``, or a `Link` instance. The default is the family's.
    weights : str, optional
        Prior weights w: a row's variance is dispersion * V(mu) / w. For a binomial proportion, the
        number of trials. Rows of zero weight are treated as absent.
    freq_weights : str, optional
        Frequency weights: the number of identical rows that each row represents.
    offset : str, optional
        Added to the linear predictor, together with any ``offset()`` terms.
    where : str, optional
        Row filter, such as ``"year >= 2020"``. Only rows where it is true are fitted.
    missing : {"drop", "error"}, default "drop"
        Whether a row with a missing value is dropped or raises `DataError`.
    cov : {"model", "HC0", "HC1", "HC2", "HC3"}, default "model"
        Covariance estimator: model-based, or a heteroskedasticity-consistent sandwich.
    cluster : str or sequence of str, optional
        One or two columns that identify clusters, for cluster-robust standard errors.
    correlation : str, optional
        Fit generalized estimating equations (GEE) over `cluster` with this working correlation:
        ``"independence"``, ``"exchangeable"`` or ``"ar1(time_column)"``.
    penalty : ElasticNet, str or mapping, optional
        An `ElasticNet`, a mapping of its arguments, a string such as ``"lasso(0.01)"`` or
        ``"ridge(cv)"``, or ``"firth"`` for Firth's bias reduction.
    prior : NormalPrior, str or mapping, optional
        A `NormalPrior`, a mapping of its arguments, or a string such as ``"normal(2.5)"``. The
        coefficients are then the posterior mode.
    bounds : mapping, optional
        ``(lower, upper)`` by coefficient name or term label. None means unbounded.
    client : distributed.Client, str, False or None, default None
        Dask client or scheduler address. None uses the current client if one exists, and otherwise
        local threads. False always uses local threads.
    control : Control, optional
        Execution settings, such as the memory budget and the thread count.

    Returns
    -------
    Model
        The fitted model.

    Raises
    ------
    FormulaError
        If the formula or an expression is invalid.
    UsageError
        If an argument, path or column name is invalid, or two options are incompatible.
    DataError
        If a file or value cannot be used, no rows remain, or the model exceeds a size limit.
    ConvergenceError
        If the optimizer does not converge.
    StorageError
        If the storage fails, or a file changes during the fit.
    ClusterError
        If the Dask cluster fails or runs another version of bigglm.

    Warns
    -----
    SeparationWarning
        If some coefficients have no finite estimate.
    BoundaryWarning
        If a fitted mean, a family parameter or a variance is on the boundary of its range.
    InferenceWarning
        If some robust standard errors are undefined.
    """
    for component in (family, link):
        if isinstance(component, type):
            raise UsageError(
                f"{component.__name__} is a class. Pass an instance: {component.__name__}(...)."
            )
    requested_family, resolved_link = resolve_family_and_link(family, link)
    arguments = FitArguments(
        formula=formula,
        family=requested_family,
        link=resolved_link,
        weights=weights,
        freq_weights=freq_weights,
        offset=offset,
        where=where,
        missing=missing,
        cov=cov,
        cluster=() if cluster is None else tuple(parse_names("cluster", cluster)),
        correlation=correlation.strip() if isinstance(correlation, str) else correlation,
        penalty=parse_penalty(penalty),
        prior=parse_prior(prior),
        bounds=parse_bounds(bounds),
    )
    return create_model_with_warnings(
        fit_model(build_spec(arguments), to_dataset(data), client, resolve_control(control))
    )


def load(
    path: Path,
    *,
    storage_options: Mapping[str, Any] | None = None,
    family: Family | None = None,
    link: Link | None = None,
) -> Model:
    """Load a saved model, or the live version of a job.

    Loading runs no code from the file.

    Parameters
    ----------
    path : str or path-like
        Local path or URL of a model file, of a version directory, or of a job's output directory.
    storage_options : mapping, optional
        fsspec options for `path`, such as credentials.
    family : Family, optional
        The model's family. Required only if it is a user-defined class.
    link : Link, optional
        The model's link. Required only if it is a user-defined class.

    Returns
    -------
    Model
        The saved model.

    Raises
    ------
    UsageError
        If `path` does not exist or has no published model, or if a user-defined `family` or `link`
        is missing or differs from the saved one.
    DataError
        If the file is corrupt, is not a model, or has an unsupported format version.
    StorageError
        If the storage fails.
    """
    return Model(
        model_file.load_model(
            resolve_model_location(Location.from_path(path, storage_options)), family, link
        )
    )


def compare(
    *models: Model, data: Any = None, client: Any = None, control: Control | None = None
) -> pd.DataFrame:
    """Test nested models against each other, or rank any models on `data`.

    Without `data`, each model is tested against the preceding one and no rows are read. The test is
    a likelihood-ratio or F test, or a Wald test for models fitted with ``cluster=``. With `data`,
    all models are scored in one pass, on the rows that all of them can predict.

    Parameters
    ----------
    *models : Model
        The models. A test needs at least two, fitted to the same rows with the same family and
        link.
    data : path-like, list, Dataset or data frame
        Optional rows on which to rank the models. Accepts every form that `bigglm.fit` does.
    client : distributed.Client, str, False or None, default None
        Dask client or scheduler address. None uses the current client if one exists, and otherwise
        local threads. False always uses local threads.
    control : Control, optional
        Execution settings, such as the memory budget and the thread count.

    Returns
    -------
    pandas.DataFrame
        One row per model. Without `data`, the columns are ``df``, ``deviance``, ``statistic``,
        ``p_value``, ``df_resid``, ``residual_deviance`` and ``aic``; ``df`` and ``deviance`` are
        positive if the model is larger than the preceding one. With `data`, they are ``nobs``,
        ``deviance``, ``mean_deviance``, ``rank``, ``aic`` and ``aic_rank``. If the families differ,
        ``common_deviance`` is each model's deviance under the first model's family, and determines
        ``rank``.

    Raises
    ------
    UsageError
        If the models differ in response or weights. Without `data`, also if they are not nested,
        were fitted to different rows, or have a penalty, prior, bounds, smooths or a working
        correlation.
    DataError
        If `data` has no row that all the models can predict.
    """
    results = _get_results(models)
    if data is None:
        return compare_nested(results)
    return rank_models(results, to_dataset(data), client, resolve_control(control))


def drift(old: Model, new: Model) -> pd.DataFrame:
    """Compare the coefficients of two models, such as a model and its refit.

    If the baseline of a factor differs, both models are expressed relative to a common level.

    Parameters
    ----------
    old : Model
        The previous model.
    new : Model
        The current model.

    Returns
    -------
    pandas.DataFrame
        One row per coefficient of either model, followed by the standard deviations of random
        intercepts and the groups that were added or removed. ``old``, ``new`` and ``change`` are on
        the link scale. ``std_errors`` is the change divided by the new standard error; it is not a
        test statistic, because the fits usually share rows. ``status`` is ``kept`` or ``baseline``
        for rows that have a change, and otherwise ``new``, ``gone``, ``aliased``, ``separated`` or
        ``not_comparable``.

    Raises
    ------
    UsageError
        If the models differ in link, response or response levels, or if their families differ and
        one is multinomial or ordinal.
    """
    return build_drift_table(*_get_results((old, new)))


def _get_results(models: tuple[Model, ...]) -> list[FitResult]:
    for model in models:
        if not isinstance(model, Model):
            raise UsageError(f"Expected a fitted or loaded model, not {type(model).__name__}.")
    return [model.result for model in models]
