"""`Model`: the public facade over a `FitResult`, which delegates to the other packages."""

import dataclasses
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from bigglm.core.arrays import Floats
from bigglm.core.control import Control
from bigglm.errors import BoundaryWarning, InferenceWarning, SeparationWarning, parse_names
from bigglm.execution.dataset import (
    Dataset,
    Window,
    dataset,
    resolve_control,
    restore_window,
    to_dataset,
)
from bigglm.families.base import Family
from bigglm.families.links import Link
from bigglm.fitting.provenance import Changes
from bigglm.fitting.result import FitResult
from bigglm.inference import hyperparameter_tables
from bigglm.inference.summary import Summary, build_summary
from bigglm.inference.summary_notes import PERFECT_FIT_MESSAGE, collect_warnings, select_names
from bigglm.inference.tables import (
    build_coefficient_table,
    build_covariance_block,
    compute_information_criterion,
)
from bigglm.io.storage import Location
from bigglm.persistence import model_file
from bigglm.prediction.evaluation import evaluate_model
from bigglm.prediction.predictions import apply_row_function, build_prediction_function
from bigglm.prediction.undefined_counts import emit_inference_warning
lazy from bigglm.diagnostics.diagnose import Diagnostics, diagnose_model
lazy from bigglm.diagnostics.report import write_report
lazy from bigglm.export.sql.generator import generate_sql
lazy from bigglm.fitting.refit import refit_model
lazy from bigglm.inference.anova import compute_anova
lazy from bigglm.inference.collinearity import compute_variance_inflation
lazy from bigglm.inference.dispersion import run_overdispersion_test
lazy from bigglm.inference.hypotheses import build_contrast_table, run_wald_test
lazy from bigglm.inference.marginal_effects import compute_marginal_effects
lazy from bigglm.inference.posterior import sample_posterior
lazy from bigglm.inference.rating_tables import (
    RatingTables,
    build_rating_tables,
    build_relativities,
)
lazy from bigglm.prediction.residuals import build_influence_function, build_residual_function

Path = str | os.PathLike[str]

_WARNING_CLASSES = {
    "separation": SeparationWarning,
    "boundary": BoundaryWarning,
    "limit": BoundaryWarning,
    "variance": InferenceWarning,
}


def create_model_with_warnings(result: FitResult) -> Model:
    """Wrap a new fit result, and emit its warnings at the caller of `fit` or `refit`."""
    for category, message in collect_warnings(result).items():
        # The coefficients of a perfect fit are valid; as in R, only its tests warn.
        if category in _WARNING_CLASSES:
            warnings.warn(message, _WARNING_CLASSES[category], stacklevel=3)
    return Model(result)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A fitted generalized linear model.

    Instances are returned by `bigglm.fit`, `bigglm.load` and `Model.refit`. A model is immutable
    and picklable, and stores no rows, so methods that need rows take a `data` argument.
    """

    # Internal: not part of the public interface.
    result: FitResult

    def __repr__(self) -> str:
        size_text = f"{len(self.result.names):,} coefficients, {self.nobs:,} rows"
        return f"<bigglm.Model {self.formula!r}: {self.family}, {self.link} link, {size_text}>"

    @property
    def formula(self) -> str:
        """str: The model formula."""
        return self.result.spec.arguments.formula

    @property
    def family(self) -> Family:
        """Family: The response distribution, with any estimated ``theta`` or ``power``."""
        return self.result.spec.family

    @property
    def link(self) -> Link:
        """Link: The link function."""
        return self.result.spec.link

    @property
    def coef(self) -> pd.Series:
        """pandas.Series: The coefficients by name. NaN for an aliased column."""
        return self._build_series(self.result.coef, "estimate")

    @property
    def std_error(self) -> pd.Series:
        """pandas.Series: The standard errors by name. NaN if aliased or undefined."""
        return self._build_series(self.result.std_error, "std_error")

    @property
    def cov(self) -> pd.DataFrame:
        """pandas.DataFrame: The covariance matrix of the coefficients.

        Raises
        ------
        UsageError
            If there are more than 10,000 coefficients. Use `cov_of` instead.
        """
        return self.cov_of(self.result.names)

    def cov_of(self, names: str | Sequence[str]) -> pd.DataFrame:
        """Return a block of the covariance matrix.

        Parameters
        ----------
        names : str or sequence of str
            Up to 10,000 coefficient names, as in the index of `coef`.

        Returns
        -------
        pandas.DataFrame
            The square block in the order of `names`. NaN for aliased coefficients.

        Raises
        ------
        UsageError
            If a name is unknown, or there are too many names.
        """
        return build_covariance_block(self.result, parse_names("names", names))

    @property
    def aliased(self) -> list[str]:
        """list of str: The columns that are linear combinations of earlier columns."""
        return select_names(self.result, self.result.coefficients.aliased)

    @property
    def separated(self) -> list[str]:
        """list of str: The coefficients that have no finite estimate, due to separation.

        Their entries in `coef` are large finite values, so predictions remain valid.
        """
        return select_names(self.result, self.result.coefficients.separated)

    @property
    def on_boundary(self) -> bool:
        """bool: Whether any fitted mean is on the boundary of the family's range."""
        return self.result.statistics.on_boundary

    @property
    def deviance(self) -> float:
        """float: The residual deviance, excluding any penalty."""
        return self.result.statistics.deviance

    @property
    def null_deviance(self) -> float:
        """float: The deviance of the model with only the offset and any intercept."""
        return self.result.statistics.null_deviance

    @property
    def deviance_explained(self) -> float:
        """float: ``1 - deviance / null_deviance``. NaN if the null deviance is zero."""
        return self.result.deviance_explained

    @property
    def r_squared(self) -> float:
        """float: R². NaN unless the family is Gaussian and the link is the identity."""
        return self.result.compute_r_squared()

    @property
    def adj_r_squared(self) -> float:
        """float: `r_squared` adjusted for the residual degrees of freedom."""
        return self.result.compute_r_squared(adjusted=True)

    @property
    def dispersion(self) -> float:
        """float: The dispersion: the family's fixed value, or else the Pearson estimate.

        With an estimated Tweedie power, it is the maximum-likelihood estimate.
        """
        return self.result.likelihood_dispersion

    @property
    def loglik(self) -> float:
        """float: The log-likelihood; for a Gaussian mixed model, the restricted one.

        NaN for quasi families, for GEE, and for a Tweedie family with a fixed power.
        """
        return self.result.statistics.loglik

    @property
    def aic(self) -> float:
        """float: Akaike's information criterion, ``-2 * loglik + 2 * k``.

        The parameter count k includes an estimated dispersion, theta or power.
        """
        return compute_information_criterion(self.result, 2)

    @property
    def bic(self) -> float:
        """float: The Bayesian information criterion, ``-2 * loglik + log(nobs) * k``."""
        return compute_information_criterion(self.result, math.log(self.nobs))

    @property
    def nobs(self) -> float:
        """float: The number of fitted rows, each counted by its frequency weight."""
        return self.result.statistics.nobs

    @property
    def n_dropped(self) -> int:
        """int: The number of rows dropped because of a missing value."""
        return self.result.statistics.n_dropped

    @property
    def df_resid(self) -> float:
        """float: The residual degrees of freedom: `nobs` minus the effective rank."""
        return self.result.df_resid

    @property
    def rank(self) -> int:
        """int: The number of coefficients that are not aliased."""
        return self.result.rank

    @property
    def passes(self) -> int:
        """int: The number of full passes over the data, including the profiling pass."""
        return self.result.statistics.pass_count

    @property
    def history(self) -> pd.DataFrame:
        """pandas.DataFrame: The optimizer's progress, with one row per iteration.

        The columns are ``deviance``, ``decrement`` (the decrease in deviance that a full Newton
        step predicts) and ``step_size``.
        """
        steps = [dataclasses.asdict(step) for step in self.result.history]
        return pd.DataFrame(steps, index=pd.RangeIndex(1, len(steps) + 1, name="iteration"))

    @property
    def classes(self) -> list[str] | None:
        """list of str or None: The levels of a categorical response, in order."""
        return list(self.result.response_levels.labels) if self.result.response_levels else None

    @property
    def alpha(self) -> float | None:
        """float or None: The elastic net's penalty weight, as specified or selected."""
        return self.result.hyperparameters.alpha

    @property
    def path(self) -> pd.DataFrame:
        """pandas.DataFrame: The elastic net's coefficients, with one row per alpha.

        Raises
        ------
        UsageError
            If the model was not fitted with ``ElasticNet("cv")`` or ``ElasticNet("path")``.
        """
        return hyperparameter_tables.build_path_table(self.result)

    @property
    def cv(self) -> pd.DataFrame:
        """pandas.DataFrame: The elastic net's cross-validation results, with one row per alpha.

        The columns are ``nonzero`` (the count of nonzero slopes), ``mean_deviance`` (in sample),
        ``cv_deviance`` (out of sample) and ``cv_std_error``. Deviances are per unit of weight.

        Raises
        ------
        UsageError
            If the model was not fitted with ``ElasticNet("cv")`` or ``ElasticNet("path")``.
        """
        return hyperparameter_tables.build_validation_table(self.result)

    @property
    def edf(self) -> pd.Series:
        """pandas.Series: The effective degrees of freedom of each smooth."""
        return pd.Series(self.result.hyperparameters.edf, name="edf", dtype=float)

    @property
    def working_correlation(self) -> float | None:
        """float or None: The estimated parameter of a GEE's working correlation."""
        return self.result.hyperparameters.working_correlation

    @property
    def random_sd(self) -> pd.Series:
        """pandas.Series: The standard deviation of each random intercept, on the link scale."""
        return pd.Series(self.result.hyperparameters.random_sd, name="random_sd", dtype=float)

    @property
    def random_effects(self) -> dict[str, pd.Series]:
        """dict of pandas.Series: The predicted random intercepts, by grouping factor and level."""
        return hyperparameter_tables.build_random_effects(self.result)

    @property
    def inputs(self) -> pd.DataFrame:
        """pandas.DataFrame: The ``path``, ``size`` and ``version`` of each fitted file."""
        used_files = [entry[:3] for entry in self.result.provenance.inputs if entry.is_used]
        return pd.DataFrame(used_files, columns=["path", "size", "version"])

    @property
    def window(self) -> Window | None:
        """Window or None: The date range of the fitted dataset, if it had one."""
        return restore_window(self.result.provenance.dataset_arguments)

    @property
    def changes(self) -> Changes | None:
        """Changes or None: The differences that `refit` found. None for an initial fit.

        Its attributes are ``new_files``, ``changed_files`` and ``gone_files``; by factor,
        ``new_levels``, ``gone_levels`` and ``replaced_baselines``; and by spline, ``beyond_knots``.
        """
        return self.result.provenance.changes

    def refit(
        self,
        data: Any = None,
        relearn: bool = False,
        *,
        storage_options: Mapping[str, Any] | None = None,
        client: Any = None,
        control: Control | None = None,
    ) -> Model:
        """Fit the same specification to updated data, starting from this model.

        The result is the exact fit under this model's baselines, knots and scalings. Stored sums
        are reused for unchanged files where possible.

        Parameters
        ----------
        data : path-like, list, Dataset or data frame
            The new rows. The default is the original source, listed again. Accepts every form that
            `bigglm.fit` does.
        relearn : bool, default False
            Whether to estimate baselines, knots and scalings again, as `bigglm.fit` does.
        storage_options : mapping, optional
            fsspec options for the data. A saved model does not store them.
        client : distributed.Client, str, False or None, default None
            Dask client or scheduler address. None uses the current client if one exists, and
            otherwise local threads. False always uses local threads.
        control : Control, optional
            Execution settings, such as the memory budget and the thread count.

        Returns
        -------
        Model
            A new model, whose `changes` describes the differences in the data.

        Raises
        ------
        UsageError
            If `data` is omitted and this model was fitted to a data frame.
        DataError
            If a file or value cannot be used, a column has changed type, or the response has a new
            class.
        ConvergenceError
            If the optimizer does not converge.
        """
        if data is not None:
            data = dataset(data, storage_options=storage_options) if storage_options else data
        resolved_data, control = (
            None if data is None else to_dataset(data),
            resolve_control(control),
        )
        return create_model_with_warnings(
            refit_model(self.result, resolved_data, relearn, storage_options, client, control)
        )

    def table(self, level: float = 0.95) -> pd.DataFrame:
        """Return the coefficients with their tests and Wald confidence intervals.

        The tests use t if the dispersion is estimated or the errors are clustered, and otherwise z.
        GEE uses z.

        Parameters
        ----------
        level : float, default 0.95
            Confidence level, strictly between 0 and 1.

        Returns
        -------
        pandas.DataFrame
            One row per coefficient, with the columns ``estimate``, ``std_error``, ``statistic``,
            ``p_value``, ``conf_low`` and ``conf_high``.

        Raises
        ------
        UsageError
            If `level` is out of range.

        Warns
        -----
        InferenceWarning
            If the fit is perfect, so that the standard errors are NaN.
        """
        if self.result.is_perfect_fit:
            emit_inference_warning(PERFECT_FIT_MESSAGE)
        return build_coefficient_table(self.result, level)

    def summary(self, full: bool = False) -> Summary:
        """Return a printable summary of the coefficients and the fit statistics.

        Parameters
        ----------
        full : bool, default False
            Whether to list every coefficient. By default, smooths and the long terms of a large
            model are abbreviated.

        Returns
        -------
        Summary
            Displays as text in a terminal and as HTML in a notebook.
        """
        return build_summary(self.result, full)

    def predict(
        self,
        data: Any,
        type: str = "response",
        unseen: str = "error",
        offset: bool = True,
        interval: str | None = None,
        *,
        level: float = 0.95,
        output: Path | None = None,
        keep: str | Sequence[str] = (),
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        client: Any = None,
        control: Control | None = None,
    ) -> Any:
        """Predict each row of `data`, in input order.

        The `where` filter of the fit is not applied. A row with a missing predictor gives NaN.

        Parameters
        ----------
        data : path-like, list, Dataset or data frame
            Rows with the model's predictors. Accepts every form that `bigglm.fit` does.
        type : {"response", "link"}, default "response"
            Whether to return the mean or the linear predictor.
        unseen : {"error", "nan", "baseline"}, default "error"
            Handling of a factor level that was absent from the fit: raise `DataError`, treat the
            value as missing, or use the baseline level.
        offset : bool, default True
            Whether to include the offset. False predicts per unit of exposure, and does not need
            the offset's columns.
        interval : {"confidence", "prediction"}, optional
            Add the columns ``conf_low`` and ``conf_high``, which bound the mean or, for the
            Gaussian family only, a new response.
        level : float, default 0.95
            Confidence level, strictly between 0 and 1.
        output : str or path-like, optional
            Local or remote directory to which the workers write the result as Parquet files. It
            must not overlap the input.
        keep : str or sequence of str, default ()
            Input columns to copy to `output`.
        overwrite : bool, default False
            Whether to replace an `output` directory that contains only earlier results.
        storage_options : mapping, optional
            fsspec options for `output`. The default is those of `data`, if both use the same type
            of storage.
        client : distributed.Client, str, False or None, default None
            Dask client or scheduler address. None uses the current client if one exists, and
            otherwise local threads. False always uses local threads.
        control : Control, optional
            Execution settings, such as the memory budget and the thread count.

        Returns
        -------
        pandas.Series, pandas.DataFrame or None
            A Series named ``prediction``. A DataFrame with `interval`, or for a multinomial or
            ordinal model, which has a column per class. The result has the index of a pandas input
            and is lazy for a Dask input. None if `output` is specified.

        Raises
        ------
        UsageError
            If an argument is invalid, a column is absent, `output` cannot be replaced, or the model
            has no standard errors for `interval`.
        DataError
            If a file or value cannot be used, or a level is unseen and ``unseen="error"``.

        Warns
        -----
        InferenceWarning
            If some rows are NaN because they are not estimable, as in an empty cell of an
            interaction.
        """
        function = build_prediction_function(self.result, type, unseen, offset, interval, level)
        return apply_row_function(
            function, data, output, keep, overwrite, storage_options, client, control
        )

    def residuals(
        self,
        data: Any,
        type: str = "deviance",
        *,
        unseen: str = "error",
        output: Path | None = None,
        keep: str | Sequence[str] = (),
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        client: Any = None,
        control: Control | None = None,
    ) -> Any:
        """Compute the residual of each row of `data`, in input order.

        A row with a missing value gives NaN. With frequency weights, the value is that of one copy
        of the row. The `where` filter of the fit is not applied.

        Parameters
        ----------
        data : path-like, list, Dataset or data frame
            Rows with the model's predictors and response. Accepts every form that `bigglm.fit`
            does.
        type : {"deviance", "pearson", "response", "working"}, default "deviance"
            Type of residual. Multinomial and ordinal models have no working residuals.
        unseen : {"error", "nan", "baseline"}, default "error"
            Handling of a factor level that was absent from the fit: raise `DataError`, treat the
            value as missing, or use the baseline level.
        output : str or path-like, optional
            Local or remote directory to which the workers write the result as Parquet files. It
            must not overlap the input.
        keep : str or sequence of str, default ()
            Input columns to copy to `output`.
        overwrite : bool, default False
            Whether to replace an `output` directory that contains only earlier results.
        storage_options : mapping, optional
            fsspec options for `output`. The default is those of `data`, if both use the same type
            of storage.
        client : distributed.Client, str, False or None, default None
            Dask client or scheduler address. None uses the current client if one exists, and
            otherwise local threads. False always uses local threads.
        control : Control, optional
            Execution settings, such as the memory budget and the thread count.

        Returns
        -------
        pandas.Series, pandas.DataFrame or None
            A Series named ``residual``, indexed as by `predict`. The Pearson and response residuals
            of a multinomial or ordinal model have a column per class. None if `output` is
            specified.

        Raises
        ------
        UsageError
            If an argument is invalid, a column is absent, or `output` cannot be replaced.
        DataError
            If a file or value cannot be used, or a level is unseen and ``unseen="error"``.
        """
        function = build_residual_function(self.result, type, unseen)
        return apply_row_function(
            function, data, output, keep, overwrite, storage_options, client, control
        )

    def influence(
        self,
        data: Any,
        *,
        unseen: str = "error",
        output: Path | None = None,
        keep: str | Sequence[str] = (),
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        client: Any = None,
        control: Control | None = None,
    ) -> Any:
        """Compute the leverage and Cook's distance of each row of `data`, in input order.

        Both use the model-based covariance. Cook's distance is NaN at a leverage of 1 or more.

        Parameters
        ----------
        data : path-like, list, Dataset or data frame
            Rows with the model's predictors and response. Accepts every form that `bigglm.fit`
            does.
        unseen : {"error", "nan", "baseline"}, default "error"
            Handling of a factor level that was absent from the fit: raise `DataError`, treat the
            value as missing, or use the baseline level.
        output : str or path-like, optional
            Local or remote directory to which the workers write the result as Parquet files. It
            must not overlap the input.
        keep : str or sequence of str, default ()
            Input columns to copy to `output`.
        overwrite : bool, default False
            Whether to replace an `output` directory that contains only earlier results.
        storage_options : mapping, optional
            fsspec options for `output`. The default is those of `data`, if both use the same type
            of storage.
        client : distributed.Client, str, False or None, default None
            Dask client or scheduler address. None uses the current client if one exists, and
            otherwise local threads. False always uses local threads.
        control : Control, optional
            Execution settings, such as the memory budget and the thread count.

        Returns
        -------
        pandas.DataFrame or None
            The columns ``leverage`` and ``cooks_distance``, indexed as by `predict`. None if
            `output` is specified.

        Raises
        ------
        UsageError
            If the model is multinomial, ordinal or a GEE with correlated rows, or if an argument is
            invalid.
        DataError
            If a file or value cannot be used, or a level is unseen and ``unseen="error"``.
        """
        function = build_influence_function(self.result, unseen)
        return apply_row_function(
            function, data, output, keep, overwrite, storage_options, client, control
        )

    def evaluate(
        self,
        data: Any,
        *,
        unseen: str = "error",
        client: Any = None,
        control: Control | None = None,
    ) -> pd.Series:
        """Compute goodness-of-fit statistics on training or hold-out rows, in one pass.

        The `where` filter of the fit is not applied.

        Parameters
        ----------
        data : path-like, list, Dataset or data frame
            Rows with the model's predictors and response. Accepts every form that `bigglm.fit`
            does.
        unseen : {"error", "nan", "baseline"}, default "error"
            Handling of a factor level that was absent from the fit: raise `DataError`, treat the
            value as missing, or use the baseline level.
        client : distributed.Client, str, False or None, default None
            Dask client or scheduler address. None uses the current client if one exists, and
            otherwise local threads. False always uses local threads.
        control : Control, optional
            Execution settings, such as the memory budget and the thread count.

        Returns
        -------
        pandas.Series
            ``nobs``, ``deviance``, ``mean_deviance`` (per observation), ``actual`` and ``expected``
            (the weighted totals of the response and of the mean), and ``gini``. Multinomial and
            ordinal models add ``accuracy``; with more than two classes, ``actual``, ``expected``
            and ``gini`` are NaN.

        Raises
        ------
        DataError
            If no usable row remains, a value is invalid, or a level is unseen and
            ``unseen="error"``.
        """
        return evaluate_model(self.result, unseen, *_resolve_scan_arguments(data, client, control))

    def anova(
        self, data: Any, type: int = 2, *, client: Any = None, control: Control | None = None
    ) -> pd.DataFrame:
        """Test each term by analysis of deviance.

        The test is chi-square if the dispersion is fixed, and otherwise F. With ``cluster=``, it is
        a Wald F test.

        Parameters
        ----------
        data : path-like, list, Dataset or data frame
            The rows that were fitted; the `where` filter of the fit is applied. Accepts every form
            that `bigglm.fit` does.
        type : {1, 2, 3}, default 2
            Adjust each term for the preceding terms (1), for all terms that do not contain it (2),
            or for all other terms (3).
        client : distributed.Client, str, False or None, default None
            Dask client or scheduler address. None uses the current client if one exists, and
            otherwise local threads. False always uses local threads.
        control : Control, optional
            Execution settings, such as the memory budget and the thread count.

        Returns
        -------
        pandas.DataFrame
            One row per term, with the columns ``df``, ``deviance``, ``statistic`` and ``p_value``.

        Raises
        ------
        UsageError
            If `type` is invalid, or the model has a penalty, prior, bounds, smooths, random
            intercepts or a working correlation.
        DataError
            If `data` differs from the fitted rows.
        """
        return compute_anova(self.result, type, *_resolve_scan_arguments(data, client, control))

    def posterior(
        self,
        data: Any,
        draws: int = 4000,
        seed: int | None = None,
        *,
        client: Any = None,
        control: Control | None = None,
    ) -> pd.DataFrame:
        """Sample the posterior distribution of the coefficients by Metropolis-Hastings.

        A model without a prior uses a flat one. An estimated dispersion, theta or power is fixed at
        its estimate.

        Parameters
        ----------
        data : path-like, list, Dataset or data frame
            The rows that were fitted. Accepts every form that `bigglm.fit` does.
        draws : int, default 4000
            Number of draws. Draws times coefficients must not exceed 50 million.
        seed : int, optional
            Seed of the random number generator.
        client : distributed.Client, str, False or None, default None
            Dask client or scheduler address. None uses the current client if one exists, and
            otherwise local threads. False always uses local threads.
        control : Control, optional
            Execution settings, such as the memory budget and the thread count.

        Returns
        -------
        pandas.DataFrame
            One row per draw and one column per coefficient. ``attrs`` contains ``acceptance_rate``,
            ``effective_sample_sizes`` by coefficient, and their minimum, ``effective_sample_size``.

        Raises
        ------
        UsageError
            If `draws` is out of range, or the model has a penalty, bounds, smooths, random
            intercepts, a working correlation, separation or a boundary optimum.
        DataError
            If `data` differs from the fitted rows.

        Warns
        -----
        BigGLMWarning
            If the effective sample size remains below half of `draws`.
        """
        return sample_posterior(
            self.result, draws, seed, *_resolve_scan_arguments(data, client, control)
        )

    def contrast(self, c: Any, level: float = 0.95) -> pd.DataFrame:
        """Estimate and test linear combinations of the coefficients, one at a time.

        Parameters
        ----------
        c : str, mapping, pandas.Series, pandas.DataFrame, array-like or list
            Expressions or equations such as ``"g[north] - g[west]"``, separated by commas;
            multipliers by coefficient name; a vector or matrix with one column per entry of `coef`;
            or a list of these. A baseline level has the value zero.
        level : float, default 0.95
            Confidence level, strictly between 0 and 1.

        Returns
        -------
        pandas.DataFrame
            One row per combination, with the columns of `table`. The estimate of an equation is its
            left side minus its right side.

        Raises
        ------
        UsageError
            If `c` is not linear, or names a coefficient that is unknown, is aliased or has no
            standard error.

        Warns
        -----
        InferenceWarning
            If a combination is not estimable, or its variance is undefined.
        """
        return build_contrast_table(self.result, c, level)

    def wald_test(self, L: Any) -> pd.Series:
        """Test linear hypotheses jointly.

        Parameters
        ----------
        L : str, mapping, pandas.Series, pandas.DataFrame, array-like or list
            Equations, or combinations that are zero under the null hypothesis, in any form that
            `contrast` accepts. A term label tests all the term's coefficients.

        Returns
        -------
        pandas.Series
            ``statistic``, ``df`` and ``p_value``. The statistic is the Wald chi-square W, or F = W
            / df if `table` uses t. ``df`` excludes redundant equations.

        Raises
        ------
        UsageError
            If `L` is invalid as for `contrast`, the equations are inconsistent, or their covariance
            is singular.

        Warns
        -----
        InferenceWarning
            If an equation is not estimable, or its variance is undefined.
        """
        return run_wald_test(self.result, L)

    def marginal_effects(
        self,
        data: Any,
        at: str = "average",
        level: float = 0.95,
        *,
        variables: str | Sequence[str] | None = None,
        client: Any = None,
        control: Control | None = None,
    ) -> pd.DataFrame:
        """Compute each variable's effect on the mean, with delta-method standard errors.

        The effect of a numeric variable is the derivative through all terms and offsets that use
        it. The effect of a factor level is the difference from the baseline.

        Parameters
        ----------
        data : path-like, list, Dataset or data frame
            Rows with the model's predictors; the `where` filter of the fit is applied. Accepts
            every form that `bigglm.fit` does.
        at : {"average", "means"}, default "average"
            Average the effects over the rows, or evaluate them at one reference row with each
            numeric column at its mean and each factor at its most frequent level.
        level : float, default 0.95
            Confidence level, strictly between 0 and 1.
        variables : str or sequence of str, optional
            Variables or columns to include. The default is all.
        client : distributed.Client, str, False or None, default None
            Dask client or scheduler address. None uses the current client if one exists, and
            otherwise local threads. False always uses local threads.
        control : Control, optional
            Execution settings, such as the memory budget and the thread count.

        Returns
        -------
        pandas.DataFrame
            One row per numeric variable and non-baseline level, with the columns of `table`. With
            ``at="means"``, ``attrs["at"]`` contains the reference row.

        Raises
        ------
        UsageError
            If an argument is invalid, or the effects need more than 25 million partial sums.
        DataError
            If no usable row remains, a value is invalid, or a level is unseen.
        """
        return compute_marginal_effects(
            self.result, at, level, *_resolve_scan_arguments(data, client, control), variables
        )

    def relativities(self, level: float = 0.95) -> pd.DataFrame:
        """Return exponentiated coefficients: rate ratios (log link) or odds ratios (logit).

        Parameters
        ----------
        level : float, default 0.95
            Confidence level, strictly between 0 and 1.

        Returns
        -------
        pandas.DataFrame
            The columns of `table`, including a row of 1 for each baseline and excluding smooths and
            random intercepts. Tests are those of the coefficients, intervals are exponentiated, and
            ``std_error`` uses the delta method.

        Raises
        ------
        UsageError
            If the link is not log or logit, or `level` is out of range.
        """
        return build_relativities(self.result, level)

    def rating_tables(
        self, data: Any = None, *, client: Any = None, control: Control | None = None
    ) -> RatingTables:
        """Express a log-link model as a base rate and one table of relativities per term.

        The base rate times one relativity from each table is ``predict(offset=False)``. Continuous
        variables are divided into bands, with a target relative error of 0.1%.

        Parameters
        ----------
        data : path-like, list, Dataset or data frame
            Optional rows that determine the weights and the values of numeric variables. Without
            them, splines and polynomials span their fitted range, and other numeric terms have one
            relativity per unit. Accepts every form that `bigglm.fit` does.
        client : distributed.Client, str, False or None, default None
            Dask client or scheduler address. None uses the current client if one exists, and
            otherwise local threads. False always uses local threads.
        control : Control, optional
            Execution settings, such as the memory budget and the thread count.

        Returns
        -------
        RatingTables
            The base rate and the tables.

        Raises
        ------
        UsageError
            If the link is not log, or the model is multinomial or ordinal.
        DataError
            If no usable row remains, a value is invalid, or a level is unseen.

        Warns
        -----
        BigGLMWarning
            If the lookup error exceeds the target, or some cells are not estimable.
        """
        resolved_data = None if data is None else to_dataset(data)
        return build_rating_tables(self.result, resolved_data, client, resolve_control(control))

    def vif(self) -> pd.DataFrame:
        """Return the generalized variance inflation factor of each fixed term.

        Returns
        -------
        pandas.DataFrame
            One row per term, with the columns ``gvif``, ``df`` and ``gvif_adjusted``, which is
            ``gvif ** (1 / (2 * df))``. It uses the model-based covariance.

        Raises
        ------
        UsageError
            If some coefficients have no standard errors, or the covariance is nearly singular or
            too large.
        """
        return compute_variance_inflation(self.result)

    def overdispersion_test(
        self, data: Any, *, client: Any = None, control: Control | None = None
    ) -> pd.Series:
        """Test whether the variance exceeds that of a family with a fixed dispersion.

        This is the one-sided test of Cameron and Trivedi (1990).

        Parameters
        ----------
        data : path-like, list, Dataset or data frame
            The rows that were fitted; the `where` filter of the fit is applied. Accepts every form
            that `bigglm.fit` does.
        client : distributed.Client, str, False or None, default None
            Dask client or scheduler address. None uses the current client if one exists, and
            otherwise local threads. False always uses local threads.
        control : Control, optional
            Execution settings, such as the memory budget and the thread count.

        Returns
        -------
        pandas.Series
            The estimated ``dispersion``, the z ``statistic`` and its ``p_value``, and
            ``pearson_chi2``, ``df`` and their ratio ``pearson_dispersion``.

        Raises
        ------
        UsageError
            If the model estimates its dispersion or theta, is multinomial, ordinal or a GEE, or has
            random intercepts.
        DataError
            If fewer than two rows are usable. A binomial row needs more than one trial.
        """
        return run_overdispersion_test(self.result, *_resolve_scan_arguments(data, client, control))

    def diagnose(
        self,
        data: Any,
        *,
        unseen: str = "error",
        client: Any = None,
        control: Control | None = None,
    ) -> Diagnostics:
        """Compute diagnostic tables on training or hold-out rows, in at most two passes.

        The `where` filter of the fit is not applied.

        Parameters
        ----------
        data : path-like, list, Dataset or data frame
            Rows with the model's predictors and response. Accepts every form that `bigglm.fit`
            does.
        unseen : {"error", "nan", "baseline"}, default "error"
            Handling of a factor level that was absent from the fit: raise `DataError`, treat the
            value as missing, or use the baseline level.
        client : distributed.Client, str, False or None, default None
            Dask client or scheduler address. None uses the current client if one exists, and
            otherwise local threads. False always uses local threads.
        control : Control, optional
            Execution settings, such as the memory budget and the thread count.

        Returns
        -------
        Diagnostics
            The tables, and a ``plot`` method that draws them.

        Raises
        ------
        DataError
            If no usable row remains, a value is invalid, or a level is unseen and
            ``unseen="error"``.
        """
        return diagnose_model(self.result, unseen, *_resolve_scan_arguments(data, client, control))

    def report(
        self,
        data: Any,
        path: Path,
        *,
        title: str | None = None,
        unseen: str = "error",
        storage_options: Mapping[str, Any] | None = None,
        client: Any = None,
        control: Control | None = None,
    ) -> None:
        """Write the summary and the diagnostics to a self-contained HTML file.

        Parameters
        ----------
        data : path-like, list, Dataset or data frame
            Rows with the model's predictors and response. Accepts every form that `bigglm.fit`
            does.
        path : str or path-like
            Local path or URL of the HTML file.
        title : str, optional
            Title of the report.
        unseen : {"error", "nan", "baseline"}, default "error"
            Handling of a factor level that was absent from the fit: raise `DataError`, treat the
            value as missing, or use the baseline level.
        storage_options : mapping, optional
            fsspec options for `path`, such as credentials.
        client : distributed.Client, str, False or None, default None
            Dask client or scheduler address. None uses the current client if one exists, and
            otherwise local threads. False always uses local threads.
        control : Control, optional
            Execution settings, such as the memory budget and the thread count.

        Raises
        ------
        UsageError
            If the ``plot`` extra is not installed, or `path` cannot be replaced.
        DataError
            As for `diagnose`.
        """
        target = Location.from_path(path, storage_options)
        write_report(
            self.result, target, title, unseen, *_resolve_scan_arguments(data, client, control)
        )

    def to_sql(
        self, dialect: str, offset: bool = True, type: str = "response", outcome: object = None
    ) -> str:
        """Return a SQL expression that computes ``predict(unseen="nan")`` from the raw columns.

        Parameters
        ----------
        dialect : {"duckdb", "postgres", "spark", "bigquery", "snowflake"}
            SQL dialect.
        offset : bool, default True
            Whether to include the offset.
        type : {"response", "link"}, default "response"
            Whether to compute the mean or the linear predictor.
        outcome : object, optional
            For a multinomial or ordinal model, the class whose probability to compute.

        Returns
        -------
        str
            The expression, for use in a ``SELECT`` list.

        Raises
        ------
        UsageError
            If an argument is invalid, the ``sql`` extra is not installed, or the model cannot be
            expressed in SQL.
        """
        return generate_sql(self.result, dialect, offset, type, outcome)

    def save(self, path: Path, *, storage_options: Mapping[str, Any] | None = None) -> None:
        """Save the model to one file, which `bigglm.load` reads.

        An existing file is replaced atomically. The file contains no code, rows or credentials, but
        does contain the data's paths, the factor levels and each level's totals.

        Parameters
        ----------
        path : str or path-like
            Local path or URL.
        storage_options : mapping, optional
            fsspec options for `path`, such as credentials.

        Raises
        ------
        UsageError
            If `path` or the credentials are invalid.
        StorageError
            If the storage fails.
        """
        model_file.save_model(self.result, Location.from_path(path, storage_options))

    def _build_series(self, values: Floats, name: str) -> pd.Series:
        index = pd.Index(self.result.names, name="term")
        return pd.Series(values[: len(index)], index=index, name=name)


def _resolve_scan_arguments(
    data: Any, client: Any, control: Control | None
) -> tuple[Dataset, Any, Control]:
    return to_dataset(data), client, resolve_control(control)
