"""Panels of a multinomial or ordinal model. Each class has the same colour in all of them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from bigglm.diagnostics.plots.by_predictor import PredictorAxis
from bigglm.diagnostics.plots.overall import Z_95, format_fraction_axes
from bigglm.diagnostics.plots.style import ACTUAL, EXPOSURE, MODEL, format_label, set_level_ticks

# The colour of each plotted class.
Colours = Mapping[str, str]


def plot_classes(ax: Axes, table: pd.DataFrame, colours: Colours) -> None:
    table = table.loc[list(colours)]
    ax.barh(range(len(table)), table["actual"], color=ACTUAL, alpha=0.55, label="Actual")
    ax.plot(table["expected"], range(len(table)), "o", color=MODEL, label="Expected")
    ax.set_title("Total of each class")
    set_level_ticks(ax, table.index)
    ax.legend()


def plot_confusion(ax: Axes, table: pd.DataFrame, colours: Colours) -> None:
    fractions = table.div(table.sum(axis=1), axis=0).loc[list(colours), list(colours)].fillna(0)
    ax.pcolormesh(*[np.arange(len(fractions))] * 2, fractions, cmap="Blues", vmin=0, vmax=1)
    for (row, column), fraction in np.ndenumerate(fractions.to_numpy()):
        text_colour = "white" if fraction > 0.6 else "black"
        ax.text(column, row, f"{fraction:.0%}", ha="center", va="center", size=8, color=text_colour)
    set_level_ticks(ax, fractions.index)
    ax.set_xticks(
        range(len(fractions)),
        [format_label(label, 48 // len(fractions)) for label in fractions],
        color="black",
    )
    ax.set(title="Confusion matrix, as fractions of each actual class", xlabel="Predicted class")
    ax.grid(False)


def plot_calibration(ax: Axes, table: pd.DataFrame, colours: Colours) -> None:
    plotted = table.loc[list(colours), ["expected_rate", "actual_rate"]]
    for label, colour in colours.items():
        x, y = plotted.loc[label].to_numpy().T
        ax.plot(x, y, "o", color=colour, markersize=3.5, alpha=0.8)
    ax.set(title="Calibration", xlabel="Predicted probability", ylabel="Actual proportion")
    format_fraction_axes(ax, plotted.max().max())
    _add_legend(ax, colours, loc="upper left")


def plot_roc(ax: Axes, table: pd.DataFrame, colours: Colours) -> None:
    for label, colour in colours.items():
        ax.plot(*table.loc[label].to_numpy().T, color=colour)
    ax.set(title="ROC, each class against the rest", xlabel="False positive rate")
    ax.set(ylabel="True positive rate")
    format_fraction_axes(ax)
    _add_legend(ax, colours, loc="lower right")


def plot_actual_vs_expected(
    ax: Axes, predictor_axis: PredictorAxis, table: pd.DataFrame, colours: Colours
) -> None:
    predictor_axis.configure_axes(ax, "Actual and expected proportion")
    for class_index, (label, colour) in enumerate(colours.items()):
        bands = table.loc[label].loc[predictor_axis.plotted_bands.index]
        actual, expected, margin = (
            bands["actual_rate"],
            bands["expected_rate"],
            Z_95 * bands["std_error"],
        )
        low, high = (expected - margin).clip(0), (expected + margin).clip(upper=1)
        if predictor_axis.is_factor:
            y = np.arange(len(bands)) + 0.7 * ((class_index + 0.5) / len(colours) - 0.5)
            ax.hlines(y, low, high, color=colour, alpha=0.22, linewidth=5)
            ax.plot(expected, y, "|", color=colour, markersize=6)
            ax.plot(actual, y, "o", color=colour, markersize=3)
        else:
            x = predictor_axis.to_coordinates(bands["centre"])
            ax.fill_between(x, low, high, color=colour, alpha=0.12, lw=0)
            ax.plot(x, expected, color=colour)
            ax.plot(x, actual, "o", color=colour, markersize=3)
    for edge in range(1, len(predictor_axis.plotted_bands)) if predictor_axis.is_factor else ():
        ax.axhline(edge - 0.5, color=EXPOSURE, linewidth=0.6)
    axis = ax.xaxis if predictor_axis.is_factor else ax.yaxis
    axis.set_major_formatter(lambda fraction, _: f"{round(100 * fraction, 6):zg}%")
    _add_legend(ax, colours, loc="upper left", bbox_to_anchor=(1, 1))


def _add_legend(ax: Axes, colours: Colours, **options: Any) -> None:
    handles = [Line2D([], [], color=colour) for colour in colours.values()]
    ax.legend(
        handles, [f" {format_label(label, 20)}" for label in colours], handlelength=1, **options
    )
