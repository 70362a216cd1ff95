"""Panels for the model as a whole. Each function draws one table on one Axes."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from bigglm.diagnostics.binned_tables import is_skewed
from bigglm.diagnostics.plots.style import (
    ACTUAL,
    EXPOSURE,
    MODEL,
    MUTED,
    format_label,
    limit_tick_count,
    set_log_scale,
)

Z_95 = 1.959964


def plot_expected(ax: Axes, x: Any, expected: pd.Series, margin: pd.Series) -> None:
    low, high, is_single_point = expected - margin, expected + margin, len(x) == 1
    plot_limits: Any = ax.vlines if is_single_point else ax.fill_between
    plot_limits(x, low, high, color=MODEL, alpha=0.18, lw=8 * is_single_point, label="95% limits")
    ax.plot(
        x, expected, color=MODEL, marker="_" * is_single_point, markersize=12, label="Predicted"
    )


def plot_calibration(ax: Axes, table: pd.DataFrame) -> None:
    x, y, margin = table["expected_rate"], table["actual_rate"], Z_95 * table["std_error"]
    plot_expected(ax, x, x, margin)
    ax.plot(x, y, "o", color=ACTUAL, label="Actual")
    limit_tick_count(ax.xaxis)
    if is_skewed(x.min(), x.median(), x.max()) and y.min() > 0:
        set_log_scale(ax.xaxis, x.min(), x.max())
        set_log_scale(ax.yaxis, x.min(), x.max())
        ax.set_ylim(bottom=0.7 * min(x.min(), y.min()))
    ax.set(title="Calibration", xlabel="Predicted rate", ylabel="Actual rate")
    ax.legend(loc="upper left")


def plot_lift(ax: Axes, table: pd.DataFrame) -> None:
    ax.bar(table.index, table["actual_rate"], color=ACTUAL, alpha=0.55, label="Actual")
    ax.plot(table.index, table["expected_rate"], "o-", color=MODEL, label="Predicted")
    ax.axhline(table["actual_rate"].mean(), label="Overall", color=MUTED, lw=0.9, ls="--")
    ax.set(title="Lift", xlabel="Decile of exposure, by predicted rate", ylabel="Rate")
    ax.set_xticks(table.index)
    ax.legend(loc="upper left")
    ax.margins(y=0.35 if table["lift"].iloc[:4].max() > 0.7 * table["lift"].max() else 0.05)


def plot_lorenz(ax: Axes, table: pd.DataFrame) -> None:
    ax.plot(table["exposure"], table["expected"], color=MODEL, label="Predicted")
    ax.plot(table["exposure"], table["actual"], color=ACTUAL, label="Actual")
    ax.set(title="Lorenz curve", xlabel="Exposure, from the lowest predicted rate")
    ax.set(ylabel="Cumulative fraction of the total")
    ax.legend(loc="upper left")
    format_fraction_axes(ax)


def plot_roc(ax: Axes, table: pd.DataFrame) -> None:
    ax.plot(table["false_positive_rate"], table["true_positive_rate"], color=ACTUAL)
    ax.set(title="ROC curve", xlabel="False positive rate", ylabel="True positive rate")
    format_fraction_axes(ax)


def format_fraction_axes(ax: Axes, maximum: float = 1) -> None:
    ax.plot([0, maximum], [0, maximum], "--", color=MUTED, linewidth=0.9)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1, 0))


def plot_qq(ax: Axes, table: pd.DataFrame) -> None:
    x, residual_type = table["theoretical"], table.attrs["residuals"]
    ax.fill_between(x, table["low"], table["high"], color=MODEL, alpha=0.15, lw=0)
    ax.plot(x, x, color=MODEL)
    ax.plot(x, table["residual"], "o", color=ACTUAL, markersize=2.5)
    ax.set(
        title=f"Q-Q plot of {residual_type} residuals", xlabel="Normal quantile", ylabel="Residual"
    )


def plot_deviance(ax: Axes, table: pd.DataFrame) -> None:
    x = table["centre"]
    ax.axhline(table.attrs["dispersion"], color=MODEL, label="The model's dispersion")
    ax.plot(x, table["dispersion"], "o", color=ACTUAL, label="Pearson")
    ax.plot(x, table["mean_deviance"], "s", color=MUTED, fillstyle="none", label="Deviance")
    limit_tick_count(ax.xaxis)
    if is_skewed(x.min(), x.median(), x.max()):
        set_log_scale(ax.xaxis, x.min(), x.max())
    ax.set_ylim(0, 1.45 * ax.get_ylim()[1])
    ax.set(title="Mean squared residuals", xlabel="Fitted mean")
    ax.legend(loc="upper left", ncols=2, columnspacing=0.8, handlelength=1.2)


def plot_influence(ax: Axes, table: pd.DataFrame) -> None:
    indices = np.arange(len(table))
    ax.barh(indices, table["cooks_distance"], color=EXPOSURE, ec=MUTED, lw=0.4)
    files = strip_common_directory([file for file, _ in table.index])
    ax.set_yticks(
        indices, [f"{format_label(files[file])}, row {row:,}" for file, row in table.index]
    )
    ax.set(title="The most influential rows", xlabel="Cook's distance")
    ax.set_ylim(len(table) - 0.3, -0.7)
    ax.yaxis.grid(False)


def strip_common_directory(files: list[str]) -> dict[str, str]:
    """Map each path to the path without the directories that all have in common."""
    directories = [file.split("/")[:-1] for file in files]
    common_depth = next(
        (
            depth
            for depth, names in enumerate(zip(*directories, strict=False))
            if len(set(names)) > 1
        ),
        min(map(len, directories), default=0),
    )
    return {file: file.split("/", common_depth)[-1] for file in files}
