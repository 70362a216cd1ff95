"""Panels along one predictor: numeric values on the x axis, factor levels on the y axis."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from bigglm.core.arrays import Floats
from bigglm.core.columns import SECONDS_PER_DAY
from bigglm.diagnostics.binned_tables import compute_linear_width
from bigglm.diagnostics.plots.overall import Z_95, plot_expected
from bigglm.diagnostics.plots.style import (
    ACTUAL,
    EXPOSURE,
    LINE_COLOURS,
    MODEL,
    MUTED,
    compute_log_ticks,
    format_label,
    limit_tick_count,
    set_level_ticks,
    set_log_scale,
)

MAX_PLOTTED_LEVELS = 30
_BAR_FRACTION = 0.25  # The fraction of the panel that the exposure bars occupy.


@dataclass(frozen=True)
class PredictorAxis:
    """The axis of one predictor, derived from its bands."""

    name: str
    bands: pd.DataFrame
    # Seconds per unit for a date or timestamp, else None.
    seconds: int | None = None

    @property
    def is_factor(self) -> bool:
        return bool(self.bands["low"].isna().all())

    @property
    def is_date(self) -> bool:
        """Whether to use a date axis. Matplotlib's dates, with margins, end at 9999-12-31."""
        days = self.to_coordinates(self.plotted_bands[["low", "high"]])
        return bool(self.seconds and np.abs(days).max() < 500 * 365)

    @property
    def is_truncated(self) -> bool:
        return self.is_factor and len(self.bands) > MAX_PLOTTED_LEVELS

    @functools.cached_property
    def plotted_bands(self) -> pd.DataFrame:
        if self.is_truncated:
            return self.bands.nlargest(MAX_PLOTTED_LEVELS, "exposure")
        return self.bands if self.is_factor else self.bands[np.isfinite(self.bands["centre"])]

    @property
    def height(self) -> float:
        return max(0.75 + 0.2 * len(self.plotted_bands), 1.4) if self.is_factor else 2.5

    @functools.cached_property
    def limits(self) -> tuple[float, float]:
        """The range of the data, without outliers that would compress the other values."""
        first, last = self.transform_values(self.plotted_bands["centre"].to_numpy()[[0, -1]])
        low, high = self.invert_transform(
            np.array([first, last]) + np.array([-1, 1]) * (last - first) / 3
        )
        return max(low, self.plotted_bands["low"].min()), min(
            high, self.plotted_bands["high"].max()
        )

    @functools.cached_property
    def linear_width(self) -> float:
        values, exposure = self.plotted_bands[["centre", "exposure"]].to_numpy().T
        return 0.0 if self.seconds else compute_linear_width(values, exposure)

    def transform_values(self, values: Floats) -> Floats:
        """Map values to the axis scale: asinh for long-tailed values, else the identity."""
        return np.arcsinh(values / self.linear_width) if self.linear_width else values

    def invert_transform(self, values: Floats) -> Floats:
        return np.sinh(values) * self.linear_width if self.linear_width else values

    def to_coordinates(self, values: Any) -> Floats:
        """Convert values to plot coordinates. Matplotlib represents dates in days."""
        return np.asarray(values * ((self.seconds or SECONDS_PER_DAY) / SECONDS_PER_DAY), float)

    def configure_axes(self, ax: Axes, title: str) -> None:
        ax.set_title(title)
        if self.is_factor:
            set_level_ticks(ax, self.plotted_bands.index)
            limit_tick_count(ax.xaxis)
            return
        ax.set_xlabel(format_label(self.name, 44))
        limit_tick_count(ax.yaxis)
        low, high = self.to_coordinates(np.array(self.limits))
        if self.linear_width:
            ax.set_xscale("function", functions=(self.transform_values, self.invert_transform))
            ticks = [0.0] * int(low < self.linear_width) + compute_log_ticks(
                max(low, 2 * self.linear_width), high
            )
            ax.set_xticks(ticks, [f"{tick:,g}" for tick in ticks])
        else:
            limit_tick_count(ax.xaxis)
        limits = self.transform_values(np.array([low, high]))
        if margin := np.ptp(limits) * max(0.04, 0.5 / len(self.plotted_bands)):
            ax.set_xlim(
                *self.invert_transform(limits + np.array([-margin, margin])).clip(-1e300, 1e300)
            )
        if self.is_date:
            ax.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=6))  # type: ignore[no-untyped-call]
            ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]


def plot_actual_vs_expected(ax: Axes, predictor_axis: PredictorAxis) -> None:
    bands = predictor_axis.plotted_bands
    actual, expected, margin = (
        bands["actual_rate"],
        bands["expected_rate"],
        Z_95 * bands["std_error"],
    )
    predictor_axis.configure_axes(ax, "Actual and expected rate")
    if predictor_axis.is_factor:
        y, fraction = (
            np.arange(len(bands)),
            bands["exposure"] / predictor_axis.bands["exposure"].sum(),
        )
        ax.barh(y, 2 * margin, 0.5, expected - margin, color=MODEL, alpha=0.18)
        ax.plot(expected, y, "|", color=MODEL, markersize=9, markeredgewidth=1.6)
        ax.plot(actual, y, "o", color=ACTUAL)
        widths = 0.7 * _BAR_FRACTION * fraction / fraction.max()
        ax.barh(y, widths, 0.7, color=EXPOSURE, transform=ax.get_yaxis_transform())
        for position, value in enumerate(fraction):
            label = f"{value:.0%}" if value >= 0.095 else f"{100 * value:.2g}%"
            ax.text(0.01, position, label, size=7, va="center", transform=ax.get_yaxis_transform())
        ax.set_xlim(*_compute_limits_with_bars(ax.xaxis, [actual, expected], margin))
        return
    x = predictor_axis.to_coordinates(bands["centre"])
    _plot_exposure_bars(ax, predictor_axis)
    plot_expected(ax, x, expected, margin)
    ax.plot(x, actual, "o", color=ACTUAL)
    ax.set_ylim(*_compute_limits_with_bars(ax.yaxis, [actual, expected], margin))


def _plot_exposure_bars(ax: Axes, predictor_axis: PredictorAxis) -> None:
    """Plot bars whose areas (heights, for single values) are proportional to exposure."""
    bands = predictor_axis.plotted_bands
    low, high = predictor_axis.transform_values(
        predictor_axis.to_coordinates(bands[["low", "high"]])
    ).T
    gaps = low[1:] - high[:-1]
    min_gap = gaps.min() if len(gaps) else 1.0
    if (low == high).all():
        left, right = low - min_gap / 4, high + min_gap / 4
    else:
        edges = np.concatenate(
            [low[:1] - min_gap / 2, high[:-1] + gaps / 2, high[-1:] + min_gap / 2]
        )
        left, right = edges[:-1], edges[1:]
    # A point mass would otherwise be too narrow to see, and flatten the other bars.
    padding = (
        np.ptp(
            predictor_axis.transform_values(
                predictor_axis.to_coordinates(np.array(predictor_axis.limits))
            )
        )
        / 30
        - (right - left)
    ).clip(0) / 2
    left, right = left - padding, right + padding
    density = bands["exposure"].to_numpy() / (right - left)
    x = predictor_axis.invert_transform(np.stack([left, left, right, right], axis=1).ravel())
    y = np.outer(0.9 * _BAR_FRACTION * density / density.max(), [0, 1, 1, 0]).ravel()
    ax.fill(x, y, color=EXPOSURE, lw=0, transform=ax.get_xaxis_transform(), zorder=0.6)


def _compute_limits(values: Sequence[Any], margin: Any) -> tuple[float, float]:
    """Return axis limits for the values and their margins, clipping very large margins."""
    stacked = np.array(values, float)
    finite, margins = (
        stacked[np.isfinite(stacked)],
        np.nan_to_num(np.array(margin, float), posinf=0),
    )
    if not len(finite):
        return -1.0, 1.0
    max_margin = max(np.ptp(finite) / 2, 2.5 * np.median(margins))
    limits = np.append(finite, stacked[-1] + np.outer([-1, 1], margins.clip(0, max_margin)))
    low, high = limits[np.isfinite(limits)].min(), limits[np.isfinite(limits)].max()
    padding = max(0.06 * (high - low), 1e-6 * abs(high)) or 0.1
    return low - padding, high + padding


def _compute_limits_with_bars(
    axis: Axis, values: Sequence[Any], margin: Any
) -> tuple[float, float]:
    """Return axis limits with space, free of ticks, for the exposure bars."""
    low, high = _compute_limits(values, margin)
    ticks = np.asarray(axis.get_major_locator().tick_values(low, high))
    axis.set_ticks(ticks[(ticks >= low) & (ticks <= high)])
    return low - (high - low) * _BAR_FRACTION / (1 - _BAR_FRACTION), high


def plot_residuals(ax: Axes, predictor_axis: PredictorAxis) -> None:
    z = predictor_axis.plotted_bands["z"].to_numpy()
    half_width = 1.1 * np.abs(z[np.isfinite(z)]).max(initial=3)
    predictor_axis.configure_axes(ax, "Binned residuals, standardised")
    if predictor_axis.is_factor:
        ax.axvspan(-Z_95, Z_95, color=MODEL, alpha=0.1, lw=0)
        ax.plot(z, range(len(z)), "o", color=ACTUAL)
        ax.set_xlim(-half_width, half_width)
    else:
        ax.axhspan(-Z_95, Z_95, color=MODEL, alpha=0.1, lw=0)
        ax.plot(
            predictor_axis.to_coordinates(predictor_axis.plotted_bands["centre"]),
            z,
            "o",
            color=ACTUAL,
        )
        ax.set_ylim(-half_width, half_width)


def plot_effects(
    ax: Axes,
    predictor_axis: PredictorAxis,
    table: pd.DataFrame,
    measure: str,
    colours: Sequence[str] = LINE_COLOURS,
) -> None:
    """Plot at most one line for each of `colours`."""
    is_multiplicative = "relativity" in table
    scale = np.exp if is_multiplicative else np.positive
    predictor_axis.configure_axes(ax, measure)
    lines, plotted, handles = list(table.groupby("by", sort=False))[: len(colours)], [], []
    for line_index, (_, line) in enumerate(lines):
        colour = colours[line_index]
        line = (
            line.reindex(predictor_axis.plotted_bands.index) if predictor_axis.is_factor else line
        )
        is_unbounded = np.isinf(line["std_error"].to_numpy(float))
        effect, low, high = (
            np.where(is_unbounded, np.nan, line[name])
            for name in ("effect", "conf_low", "conf_high")
        )
        is_visible = np.ones(len(line), bool)
        if predictor_axis.is_factor:
            y = np.arange(len(line)) + 0.7 * ((line_index + 0.5) / len(lines) - 0.5)
            ax.hlines(y, scale(low), scale(high), color=colour, alpha=0.6)
            handles += ax.plot(scale(effect), y, "o", color=colour)
            for position in y[is_unbounded]:
                text_style = {"transform": ax.get_yaxis_transform(), "size": 7, "va": "center"}
                ax.text(0.01, position, "no finite estimate", text_style, color=colour)
        else:
            x, is_visible = (
                predictor_axis.to_coordinates(line["value"]),
                line["value"].between(*predictor_axis.limits).to_numpy(),
            )
            alpha = 0.18 if len(lines) < 4 else 0.08
            ax.fill_between(x, scale(low), scale(high), color=colour, alpha=alpha, lw=0)
            handles += ax.plot(x, scale(effect), "o-" if len(x) < 8 else "-", color=colour)
        plotted.append(np.stack([effect, (high - low) / 2])[:, is_visible])
    values, margins = np.hstack(plotted)
    _scale_effects(
        ax, predictor_axis.is_factor, is_multiplicative, *scale(_compute_limits([values], margins))
    )
    if lines[0][0]:
        labels = [f" {format_label(by, 40)}" for by, _ in lines]  # Matplotlib hides "_..." labels
        ax.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1), handlelength=1)


def _scale_effects(
    ax: Axes, is_horizontal: bool, is_multiplicative: bool, low: float, high: float
) -> None:
    (ax.axvline if is_horizontal else ax.axhline)(
        int(is_multiplicative), color=MUTED, linewidth=0.8, zorder=1
    )
    if is_multiplicative:
        low, high = np.clip([low, high], 1e-100, 1e100)
        if high > 8 * low:
            set_log_scale(ax.xaxis if is_horizontal else ax.yaxis, low, high)
    (ax.set_xlim if is_horizontal else ax.set_ylim)(low, high)


def plot_all_levels(
    left: Axes, right: Axes, predictor_axis: PredictorAxis, table: pd.DataFrame | None, measure: str
) -> None:
    """Plot each level of a high-cardinality factor against its exposure."""
    bands, x = predictor_axis.bands, predictor_axis.bands["exposure"]
    marker_style: dict[str, Any] = (
        {"ms": 2.5, "alpha": 0.4, "mew": 0, "rasterized": True} if len(x) > 300 else {}
    )
    if table is not None:
        is_multiplicative = "relativity" in table
        scale = np.exp if is_multiplicative else np.positive
        effect = table["effect"].where(~np.isinf(table["std_error"])).reindex(bands.index)
        left.plot(x, scale(effect), "o", color=MODEL, **marker_style)
        _scale_effects(
            left, False, is_multiplicative, *scale(_compute_limits([effect], np.zeros(len(x))))
        )
        unbounded_count = int(effect.isna().sum())
        left.set_title(
            f"{measure} of every level"
            + f" ({unbounded_count:,} not finite)" * bool(unbounded_count)
        )
    else:
        left.plot(x, bands["actual_rate"], "o", color=ACTUAL, **marker_style)
        left.set_title("Actual rate of every level")
    right.axhspan(-Z_95, Z_95, color=MODEL, alpha=0.1, lw=0)
    right.plot(x, bands["z"], "o", color=ACTUAL, **marker_style)
    right.set_ylim(min(right.get_ylim()[0], -3), max(right.get_ylim()[1], 3))
    right.set_title("Standardised residual of every level")
    for ax in (left, right):
        if x.max() > 10 * x.min():
            set_log_scale(ax.xaxis, x.min(), x.max())
        ax.set_xlabel("Exposure")
