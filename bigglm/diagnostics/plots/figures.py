"""Figures composed of panels: one for each diagnostic table, and those of the report."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bigglm.diagnostics.plots import by_predictor, categorical, overall, penalties, style
from bigglm.diagnostics.plots.by_predictor import MAX_PLOTTED_LEVELS, PredictorAxis
from bigglm.diagnostics.predictors import FITTED
from bigglm.errors import UsageError, require_choice

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from bigglm.diagnostics.result import Diagnostics

_MODEL_PANELS = {
    "deviance": overall.plot_deviance,
    "qq": overall.plot_qq,
    "calibration": overall.plot_calibration,
    "lift": overall.plot_lift,
    "lorenz": overall.plot_lorenz,
    "roc": overall.plot_roc,
    "influence": overall.plot_influence,
    "path": penalties.plot_path,
    "cv": penalties.plot_cv,
}
_CLASS_PANELS = {
    "classes": categorical.plot_classes,
    "confusion": categorical.plot_confusion,
    "calibration": categorical.plot_calibration,
    "roc": categorical.plot_roc,
}
_BAND_PANELS = {
    "residuals": by_predictor.plot_residuals,
    "actual_vs_expected": by_predictor.plot_actual_vs_expected,
}
_MODEL_TABLES = tuple(_MODEL_PANELS | _CLASS_PANELS)
_PREDICTOR_TABLES = ("residuals", "actual_vs_expected", "effects", "smooths", "random_effects")
_MAX_GRID_PANELS, _PAGE_WIDTH = 12, 10.0
_MARGINS = {"left": 0.06, "right": 0.985, "bottom": 0.18, "top": 0.9, "wspace": 0.26}
_CAPTIONS = {
    "residuals": "Shaded: 95% limits.",
    "actual_vs_expected": "Orange: actual. Blue: expected, with 95% limits. Grey: exposure.",
    "effects": "With 95% intervals; the other predictors are at their baseline or median.",
    "smooths": "Shaded: 95% intervals.",
    "random_effects": "With 95% intervals, on the link's scale.",
}


def split_table(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Split by the first index level, dropping `attrs`, which pandas copies in every operation."""
    if table.empty:
        return {}
    table = pd.DataFrame(table)
    table.attrs = {}
    return {str(name): group.droplevel(0) for name, group in table.groupby(level=0, sort=False)}


def _mask_overflow(table: pd.DataFrame) -> pd.DataFrame:
    """Replace values too large for an axis, such as overflowed predictions, with NaN."""
    numbers = table.select_dtypes(float)
    table = table.copy()
    table[numbers.columns] = numbers.where(numbers.abs() < 1e100)
    return table


class Plotter:
    captions = _CAPTIONS

    def __init__(self, diagnostics: Diagnostics) -> None:
        self.diagnostics = diagnostics
        self.effects, self.smooths = (
            split_table(diagnostics.effects),
            split_table(diagnostics.smooths),
        )
        self.groups = split_table(diagnostics.random_effects)
        self.measure = diagnostics.effects.attrs["measure"]

    @functools.cached_property
    def predictor_axes(self) -> dict[str, PredictorAxis]:
        rates, dates = (
            split_table(self.diagnostics.actual_vs_expected),
            self.diagnostics.actual_vs_expected.attrs["dates"],
        )
        return {
            name: PredictorAxis(
                "Fitted mean" if name == FITTED else name,
                rates[name].assign(z=bands["z"].to_numpy()) if name in rates else bands,
                dates.get(name),
            )
            for name, bands in split_table(self.diagnostics.residuals).items()
        }

    def get_axis(self, table: str, name: str) -> PredictorAxis:
        curves = {"effects": self.effects, "smooths": self.smooths}.get(table)
        return self.predictor_axes[curves[name]["along"].iloc[0] if curves else name]

    def compute_height(self, table: str, name: str) -> float:
        if table == "random_effects":
            count = len(self.groups[name])
            return max(0.9 + 0.15 * count, 2.9) if count <= MAX_PLOTTED_LEVELS else 2.9
        predictor_axis = self.get_axis(table, name)
        return predictor_axis.height * (
            min(max(self.count_lines(table, name) / 2.5, 1), 2) if predictor_axis.is_factor else 1
        )

    def count_lines(self, table: str, name: str) -> int:
        return self.effects[name]["by"].nunique() if table == "effects" else 1

    @np.errstate(all="ignore")
    def draw_panel(self, ax: Axes, table: str, name: str = FITTED) -> None:
        if table in _MODEL_PANELS:
            _MODEL_PANELS[table](ax, _mask_overflow(getattr(self.diagnostics, table)))
        elif table == "random_effects":
            attributes = self.diagnostics.random_effects.attrs
            penalties.plot_random_effects(
                ax, name, self.groups[name], attributes["sd"][name], attributes["groups"][name]
            )
        elif (predictor_axis := self.get_axis(table, name)).plotted_bands.empty:
            ax.set_title("No finite values")
        elif table == "effects":
            by_predictor.plot_effects(ax, predictor_axis, self.effects[name], self.measure)
        elif table == "smooths":
            self._draw_smooth(ax, predictor_axis, name)
        else:
            _BAND_PANELS[table](ax, predictor_axis)

    def _draw_smooth(self, ax: Axes, predictor_axis: PredictorAxis, name: str) -> None:
        curves, title = self.smooths[name], style.format_label(name, 44)
        edf, count = curves["edf"].map("edf {:.1f}".format), curves["by"].nunique()
        if curves["by"].iloc[0]:
            curves = curves.assign(by=curves["by"] + ", " + edf)
            title += f", {len(style.LINE_COLOURS)} of {count:,} curves" * (
                count > len(style.LINE_COLOURS)
            )
        else:
            title += f", {edf.iloc[0]}"
        by_predictor.plot_effects(ax, predictor_axis, curves, title)
        ax.set_ylabel(self.measure)

    def create_panel_figure(self, table: str, name: str = FITTED) -> Figure:
        """Return a figure of one panel, half as wide as the report."""
        height = self.compute_height(table, name) if table == "random_effects" else 2.9
        with style.apply_style():
            figure, (ax,) = style.create_panels(1, 1, _PAGE_WIDTH / 2, height)
            self.draw_panel(ax, table, name)
        return figure

    def create_row_figure(
        self, tables: Sequence[str], name: str = FITTED, height: float = 3.1
    ) -> Figure:
        """Return a figure of panels side by side, as wide as the report."""
        options: dict[str, Any] = {}
        if name != FITTED:
            height = max(self.compute_height(table, name) for table in tables)
            options["sharey"] = self.get_axis(tables[0], name).is_factor
            if not options["sharey"] and all(
                self.count_lines(table, name) == 1 for table in tables
            ):
                options["gridspec_kw"] = _MARGINS
        with style.apply_style():
            figure, axes = style.create_panels(1, len(tables), _PAGE_WIDTH, height, **options)
            for ax, table in zip(axes, tables, strict=True):
                self.draw_panel(ax, table, name)
        return figure

    def create_all_levels_figure(self, name: str) -> Figure:
        effects = self.effects.get(name)
        effects = None if effects is None or effects["by"].iloc[0] else effects
        with style.apply_style(), np.errstate(all="ignore"):
            figure, (left, right) = style.create_panels(1, 2, _PAGE_WIDTH, 2.8)
            by_predictor.plot_all_levels(
                left, right, self.predictor_axes[name], effects, self.measure
            )
        return figure


class CategoricalPlotter(Plotter):
    """Plots the most frequent classes of a multinomial or ordinal model."""

    captions = _CAPTIONS | {"actual_vs_expected": "Dots: actual. Lines: expected, with 95% limits."}

    def __init__(self, diagnostics: Diagnostics) -> None:
        super().__init__(diagnostics)
        actual = diagnostics.classes["actual"]
        plotted = actual.index[actual.index.isin(actual.nlargest(len(style.LINE_COLOURS)).index)]
        self.colours = dict(zip(plotted, style.LINE_COLOURS, strict=False))
        self.class_bands = split_table(diagnostics.actual_vs_expected)

    @functools.cached_property
    def predictor_axes(self) -> dict[str, PredictorAxis]:
        first, dates = (
            self.diagnostics.classes.index[0],
            self.diagnostics.actual_vs_expected.attrs["dates"],
        )
        return {
            name: PredictorAxis(name, rows.loc[first], dates.get(name))
            for name, rows in self.class_bands.items()
        }

    def count_lines(self, table: str, name: str) -> int:
        return max(super().count_lines(table, name), len(self.colours))

    @np.errstate(all="ignore")
    def draw_panel(self, ax: Axes, table: str, name: str = FITTED) -> None:
        if table in _CLASS_PANELS:
            _CLASS_PANELS[table](ax, getattr(self.diagnostics, table), self.colours)
        elif table == "actual_vs_expected":
            categorical.plot_actual_vs_expected(
                ax, self.predictor_axes[name], self.class_bands[name], self.colours
            )
        elif table == "effects" and "class" in self.effects[name]:
            rows = self.effects[name][self.effects[name]["class"].isin(self.colours)]
            colours = [self.colours[label] for label in rows["class"].unique()]
            is_interaction = bool(rows["by"].iloc[0])
            rows = rows.assign(
                by=rows["class"] + ", " + rows["by"] if is_interaction else rows["class"]
            )
            by_predictor.plot_effects(
                ax,
                self.get_axis(table, name),
                rows,
                self._contrast_title,
                style.LINE_COLOURS if is_interaction else colours,
            )
        else:
            super().draw_panel(ax, table, name)

    @property
    def _contrast_title(self) -> str:
        return f"{self.measure} against {style.format_label(self.diagnostics.classes.index[0], 16)}"

    def create_interaction_figures(self, name: str) -> list[Figure]:
        """Return one figure per class for a multinomial model, else a single figure."""
        effects, figures = self.effects[name], []
        if "class" not in effects:
            return [self.create_row_figure(["effects"], name)]
        for label, rows in effects[effects["class"].isin(self.colours)].groupby(
            "class", sort=False
        ):
            with style.apply_style(), np.errstate(all="ignore"):
                figure, (ax,) = style.create_panels(
                    1, 1, _PAGE_WIDTH / 2, self.compute_height("effects", name)
                )
                title = f"{style.format_label(label, 16)}: {self._contrast_title}"
                by_predictor.plot_effects(ax, self.get_axis("effects", name), rows, title)
            figures.append(figure)
        return figures


def create_plotter(diagnostics: Diagnostics) -> Plotter:
    return Plotter(diagnostics) if diagnostics.classes.empty else CategoricalPlotter(diagnostics)


def plot_table(diagnostics: Diagnostics, table: str, of: str | None) -> Figure:
    require_choice("table", table, _MODEL_TABLES + _PREDICTOR_TABLES)
    frame, plotter = getattr(diagnostics, table), create_plotter(diagnostics)
    if frame.empty:
        raise UsageError(
            f"There is nothing to plot: {table} has no rows for this model. "
            f"Choose from: {', '.join(diagnostics.tables)}."
        )
    notes = [frame.attrs["approximate"]]
    if len(diagnostics.classes) > len(style.LINE_COLOURS):
        notes.append(
            f"The {len(style.LINE_COLOURS)} most common of {len(diagnostics.classes):,} classes."
        )
    if table == "effects" and "class" in frame and frame["by"].any():
        notes.append(f"An interaction shows its first {len(style.LINE_COLOURS)} lines.")
    if table in _MODEL_TABLES:
        if of is not None:
            raise UsageError(f"{table} is about the whole model. Omit of={of!r}.")
        with style.apply_style():
            figure, (ax,) = style.create_panels(
                1, 1, 6.5 if table in ("influence", "path") else 5, 4, " ".join(notes).strip()
            )
            plotter.draw_panel(ax, table)
        return figure
    names = list(frame.index.unique(0))
    if of is not None:
        require_choice("predictor" if table in _PREDICTOR_TABLES[:2] else "term", of, names)
        names = [of]
    if len(names) > _MAX_GRID_PANELS:
        notes.append(f"The first {_MAX_GRID_PANELS} of {len(names):,}; name any other to see it.")
    names, has_titles = names[:_MAX_GRID_PANELS], table in ("smooths", "random_effects")
    if not has_titles and any(
        plotter.get_axis(table, panel_name).is_truncated for panel_name in names
    ):
        notes.append(
            f"Large factors show their {MAX_PLOTTED_LEVELS} levels with the largest exposure."
        )
    column_count = min(len(names), 2)
    heights = [plotter.compute_height(table, panel_name) for panel_name in names]
    heights = [
        max(heights[start : start + column_count]) for start in range(0, len(names), column_count)
    ]
    with style.apply_style():
        figure, axes = style.create_panels(
            len(heights), column_count, 5.5 * column_count, sum(heights) + 0.4,
            " ".join([plotter.captions[table], *notes]), height_ratios=heights,
        )  # fmt: skip
        for ax, panel_name in zip(axes, names, strict=False):
            plotter.draw_panel(ax, table, panel_name)
            if not has_titles:
                ax.set_title(f"{ax.get_title('left')}: {style.format_label(panel_name, 26)}")
        for ax in axes[len(names) :]:
            ax.remove()
    return figure
