"""Panels of penalized estimates: random intercepts and elastic net coefficients."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bigglm.diagnostics.plots.by_predictor import MAX_PLOTTED_LEVELS
from bigglm.diagnostics.plots.style import (
    ACTUAL,
    LINE_COLOURS,
    MODEL,
    MUTED,
    format_label,
    limit_tick_count,
    set_level_ticks,
)

_MAX_PATHS = 200


def plot_random_effects(
    ax: Axes, name: str, table: pd.DataFrame, sd: float, group_count: int
) -> None:
    """Plot labeled intervals for a few groups, or a normal Q-Q plot for many."""
    effect, low, high = (table[column] for column in ("effect", "conf_low", "conf_high"))
    ax.set_title(f"{format_label(name, 24)}: {group_count:,} groups, standard deviation {sd:.3g}")
    if group_count <= MAX_PLOTTED_LEVELS:
        ax.hlines(range(group_count), low, high, color=MODEL, alpha=0.4)
        ax.plot(effect, range(group_count), "o", color=MODEL)
        ax.axvline(0, color=MUTED, linewidth=0.8)
        ax.set_xlabel("Predicted intercept")
        set_level_ticks(ax, table.index)
        return
    x = table["theoretical"]
    ax.vlines(x, low, high, color=MODEL, alpha=0.2, linewidth=1, label="95% interval")
    ax.plot(x, effect, "o", color=MODEL, markersize=2.5)
    ax.plot(x, sd * x, "--", color=ACTUAL, linewidth=1, label="Normal, before shrinkage")
    ax.set(xlabel="Normal quantile", ylabel="Predicted intercept")
    ax.legend(loc="upper left")


def plot_path(ax: Axes, table: pd.DataFrame) -> None:
    """Plot the coefficient paths, labeling those that become nonzero first."""
    nonzero = table.loc[:, (table != 0).any()]
    matrix = nonzero.to_numpy()
    order = np.lexsort([-np.abs(matrix).max(axis=0), (matrix != 0).argmax(axis=0)])
    labeled, others = (
        nonzero.iloc[:, order[: len(LINE_COLOURS)]],
        order[len(LINE_COLOURS) : _MAX_PATHS],
    )
    if len(others):
        ax.plot(table.index, nonzero.iloc[:, others], color="#c5ccd5", linewidth=0.7)
    for colour, (name, values) in zip(LINE_COLOURS, labeled.items(), strict=False):
        ax.plot(table.index, values, color=colour, label=f" {format_label(name, 22)}")
    suffix = f", the first {_MAX_PATHS} to enter" * (len(order) > _MAX_PATHS)
    ax.set(title=f"Coefficient path{suffix}", ylabel="Coefficient")
    _configure_alpha_axis(ax, table)
    if len(order):
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), handlelength=1)


def plot_cv(ax: Axes, table: pd.DataFrame) -> None:
    cv_deviance, error = table["cv_deviance"], table["cv_std_error"]
    ax.plot(table.index, table["mean_deviance"], color=MODEL, label="Fitted rows")
    if cv_deviance.notna().any():
        ax.fill_between(
            table.index, cv_deviance - error, cv_deviance + error, color=ACTUAL, alpha=0.15, lw=0
        )
        ax.plot(table.index, cv_deviance, color=ACTUAL, label="Held-out folds, ± 1 standard error")
    ax.set(title="Deviance along the path", ylabel="Mean deviance")
    _configure_alpha_axis(ax, table)
    ax.legend(loc="upper right")


def _configure_alpha_axis(ax: Axes, table: pd.DataFrame) -> None:
    alpha, positive = table.attrs["alpha"], table.index[table.index > 0]
    if len(positive) == len(table):
        ax.set_xscale("log")
        ax.xaxis.set_major_formatter("{x:g}")
        ax.xaxis.set_minor_formatter("")
    elif len(positive):
        ax.set_xscale("symlog", linthresh=positive.min())
        ax.xaxis.set_major_formatter("{x:g}")
    ax.axvline(alpha, color=MUTED, linestyle="--", linewidth=0.9)
    ax.set_xlabel(f"alpha (selected: {alpha:.3g})")
    ax.invert_xaxis()
    limit_tick_count(ax.yaxis)
