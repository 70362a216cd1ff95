"""The result of `Model.diagnose`."""

import importlib.util
from dataclasses import dataclass, field, fields
from typing import Any

import pandas as pd
lazy from matplotlib.figure import Figure

from bigglm.errors import UsageError, escape_unprintable
lazy from bigglm.diagnostics.plots.figures import plot_table


@dataclass(frozen=True, eq=False, repr=False)
class Diagnostics:
    """Goodness-of-fit tables of a model on a dataset, as returned by `Model.diagnose`.

    A table that does not apply to the model is empty. Each other table describes its
    approximations, if any, in ``attrs["approximate"]``. A band is a factor level or an interval of
    a numeric value.

    Attributes
    ----------
    statistics : pandas.Series
        Overall statistics, such as ``nobs``, ``deviance``, ``deviance_explained``, ``gini`` and
        ``auc``. ``attrs["errors"]`` has error bounds for the last two.
    on_fitted_rows : bool
        Whether the rows have the same count and deviance as the fitted rows.
    passes : int
        Number of passes over the data.
    deviance : pandas.DataFrame
        Deviance and Pearson dispersion by band of the fitted mean.
    residuals : pandas.DataFrame
        Binned residuals by predictor and band. The first predictor is "(fitted)".
    qq : pandas.DataFrame
        Sorted residuals against normal quantiles, with pointwise 95% limits.
    actual_vs_expected : pandas.DataFrame
        Actual and expected totals and rates by predictor and band.
    calibration : pandas.DataFrame
        Actual and expected totals and rates by band of the predicted rate.
    lift : pandas.DataFrame
        Actual and expected rates by decile of exposure, ordered by predicted rate.
    lorenz : pandas.DataFrame
        Cumulative fractions of the exposure and of the actual and expected totals.
    roc : pandas.DataFrame
        False and true positive rates of a binomial model, or of each class.
    effects : pandas.DataFrame
        Each term's partial effect on the linear predictor, with 95% confidence intervals.
    influence : pandas.DataFrame
        The 20 rows with the largest Cook's distance, indexed by file and row.
    smooths : pandas.DataFrame
        Each smooth's curve, with 95% intervals and effective degrees of freedom.
    random_effects : pandas.DataFrame
        Predicted random intercepts of up to about 200 groups per grouping factor.
    path : pandas.DataFrame
        Elastic net coefficients at each alpha of the regularization path.
    cv : pandas.DataFrame
        Training and cross-validated deviance at each alpha.
    classes : pandas.DataFrame
        Totals, recall, precision and AUC by class of a multinomial or ordinal model.
    confusion : pandas.DataFrame
        Total weight by actual class (rows) and most probable class (columns).
    """

    statistics: pd.Series
    on_fitted_rows: bool
    passes: int
    deviance: pd.DataFrame = field(default_factory=pd.DataFrame)
    residuals: pd.DataFrame = field(default_factory=pd.DataFrame)
    qq: pd.DataFrame = field(default_factory=pd.DataFrame)
    actual_vs_expected: pd.DataFrame = field(default_factory=pd.DataFrame)
    calibration: pd.DataFrame = field(default_factory=pd.DataFrame)
    lift: pd.DataFrame = field(default_factory=pd.DataFrame)
    lorenz: pd.DataFrame = field(default_factory=pd.DataFrame)
    roc: pd.DataFrame = field(default_factory=pd.DataFrame)
    effects: pd.DataFrame = field(default_factory=pd.DataFrame)
    influence: pd.DataFrame = field(default_factory=pd.DataFrame)
    smooths: pd.DataFrame = field(default_factory=pd.DataFrame)
    random_effects: pd.DataFrame = field(default_factory=pd.DataFrame)
    path: pd.DataFrame = field(default_factory=pd.DataFrame)
    cv: pd.DataFrame = field(default_factory=pd.DataFrame)
    classes: pd.DataFrame = field(default_factory=pd.DataFrame)
    confusion: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def tables(self) -> list[str]:
        """The names of the non-empty tables, as a list of str."""
        values = {table_field.name: getattr(self, table_field.name) for table_field in fields(self)}
        return [
            name
            for name, value in values.items()
            if isinstance(value, pd.DataFrame) and not value.empty
        ]

    def plot(self, table: str, of: str | None = None) -> Figure:
        """Plot one table.

        Parameters
        ----------
        table : str
            One of the names in `tables`.
        of : str, optional
            One predictor or term of "residuals", "actual_vs_expected", "effects", "smooths" or
            "random_effects". By default the first 12 are plotted in a grid.

        Returns
        -------
        matplotlib.figure.Figure
            A new figure, which is not registered with pyplot.

        Raises
        ------
        UsageError
            If matplotlib is not installed, `table` is unknown or empty, or `of` is unknown or does
            not apply to `table`.
        """
        require_matplotlib()
        return plot_table(self, table, of)

    def __repr__(self) -> str:
        formatted = self.statistics.map(lambda value: f"{value:,.8g}")
        statistics = escape_unprintable(formatted.to_string(), keep="\n")
        return f"{statistics}\n\nTables, each drawn by plot(name): {', '.join(self.tables)}"


def mark_approximate(table: pd.DataFrame, approximate: str, **attributes: Any) -> pd.DataFrame:
    table.attrs.update(approximate=approximate, **attributes)
    return table


def require_matplotlib() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise UsageError("Plots and reports need matplotlib. Install bigglm with its [plot] extra.")
