"""Rendering of the summary and diagnostics as one self-contained HTML page without scripts."""

import base64
import datetime
import math
import numbers
from collections.abc import Iterator
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from bigglm.diagnostics.alerts import ALERT_THRESHOLD, build_alerts, select_testable_bands
from bigglm.diagnostics.penalty_tables import EXTREME_COUNT
from bigglm.diagnostics.plots.by_predictor import MAX_PLOTTED_LEVELS, PredictorAxis
from bigglm.diagnostics.plots.figures import CategoricalPlotter, Plotter, create_plotter
from bigglm.diagnostics.plots.overall import Z_95, strip_common_directory
from bigglm.diagnostics.plots.style import render_svg
from bigglm.diagnostics.predictors import FITTED, format_number
from bigglm.diagnostics.result import Diagnostics
from bigglm.errors import escape_unprintable
from bigglm.execution.dataset import Dataset, restore_window
from bigglm.fitting.result import FitResult
from bigglm.formula.nodes import Call
from bigglm.inference.summary import build_summary
from bigglm.inference.summary_notes import collect_warnings
from bigglm.prediction.ranking import is_offset_exposure
from bigglm.spec.features import Feature
from bigglm.version import __version__

# Size limits. The report states what it omits beyond them.
_MAX_FIGURES, _MAX_TABLE_ROWS, _MAX_OUTLYING_LEVELS, _MAX_FULL_COEFFICIENTS = 120, 100, 10, 300


# Up to this many terms are in formula order, and listed in the table of contents.
_MAX_UNSORTED_TERMS = 25
_NON_FINITE_SYMBOLS = {"nan": "–", "inf": "∞", "-inf": "−∞"}


@np.errstate(all="ignore")
def render_report(
    result: FitResult, diagnostics: Diagnostics, data: Dataset, title: str | None
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bigglm.diagnostics", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {
        "format_number": _format_significant,
        "format_cell": _format_cell,
        "format_non_finite": lambda text: _NON_FINITE_SYMBOLS.get(text, text),
        "escape_unprintable": escape_unprintable,
        "format_percent": lambda fraction: f"{fraction:z.1%}" if abs(fraction) < 1e4 else "–",
        "encode_figure": _encode_figure,
    }
    plotter, fit_warnings = create_plotter(diagnostics), list(collect_warnings(result).values())
    summary = build_summary(
        result, len(result.names) <= _MAX_FULL_COEFFICIENTS and not diagnostics.smooths.size
    )
    terms = list(_describe_terms(result, plotter))
    if len(terms) > _MAX_UNSORTED_TERMS:
        terms.sort(key=lambda term: (-term["alert_count"], -term["effect_sd"]))
    return environment.get_template("page.html").render(
        title=title or f"Model report: {result.spec.formula.response.text}",
        version=__version__,
        today=datetime.date.today().isoformat(),
        result=result,
        spec=result.spec,
        features=result.spec.features,
        Feature=Feature,
        summary=summary,
        notes=[note for note in summary.notes if note not in map(escape_unprintable, fit_warnings)],
        warnings=fit_warnings + build_alerts(result, diagnostics),
        sources=[str(location) for location in data.locations],
        where=data.where and data.where.text,
        exposure=_describe_exposure(result),
        **_describe_fitted_data(result),
        diagnostics=diagnostics,
        statistics=diagnostics.statistics.to_dict(),
        plotter=plotter,
        terms=terms,
        is_multiplicative="relativity" in diagnostics.effects,
        files=strip_common_directory([file for file, _ in diagnostics.influence.index]),
        extreme_count=EXTREME_COUNT,
        limits={
            "levels": MAX_PLOTTED_LEVELS,
            "figures": _MAX_FIGURES,
            "terms": _MAX_UNSORTED_TERMS,
            "z": ALERT_THRESHOLD,
        },
    )


def _describe_fitted_data(result: FitResult) -> dict[str, Any]:
    arguments, files = (
        result.provenance.dataset_arguments,
        [file for file in result.provenance.inputs if file.is_used],
    )
    window = restore_window(arguments)
    filters = [
        arguments["where"],
        result.spec.arguments.where,
        window and window.condition and window.condition.text,
    ]
    return {
        "fit_sources": arguments["paths"],
        "fit_files": len(files),
        "fit_filters": [condition for condition in filters if condition],
    }


def _describe_exposure(result: FitResult) -> str:
    spec = result.scoring_spec
    factors = [node.text for node in spec.weight_expressions]
    if len(spec.response) > 1:
        factors.append("the number of trials")
    if is_offset_exposure(spec):
        for node in spec.offsets:
            is_log = isinstance(node, Call) and node.function == "log"
            factors.append(
                node.args[0].text if isinstance(node, Call) and is_log else f"exp({node.text})"
            )
    return " × ".join(factors) or "1 for each row"


def _describe_terms(result: FitResult, plotter: Plotter) -> Iterator[dict[str, Any]]:
    """Yield the template's context for each predictor, then for each interaction."""
    scale = np.exp if "relativity" in plotter.diagnostics.effects else np.positive
    for name in dict.fromkeys([*plotter.predictor_axes, *plotter.effects]):
        if name == FITTED:
            continue
        axis, effects = plotter.predictor_axes.get(name), plotter.effects.get(name)
        term: dict[str, Any] = {
            "name": name,
            "axis": axis,
            "effects": effects,
            "alert_count": 0,
        }
        is_interaction = effects is not None and bool(effects["by"].iloc[0])
        term |= {"is_interaction": is_interaction, "range": None, "effect_sd": 0}
        if effects is not None and len(
            finite := effects["effect"][~np.isinf(effects["std_error"])]
        ):
            term |= {"range": scale([finite.min(), finite.max()]), "effect_sd": finite.std(ddof=0)}
        if axis is not None:
            is_categorical = isinstance(plotter, CategoricalPlotter)
            bands = (
                plotter.class_bands[name] if isinstance(plotter, CategoricalPlotter) else axis.bands
            )
            z = select_testable_bands(result, bands)["z"].abs()
            term |= {
                "tested_count": len(z),
                "outside_count": (z > Z_95).sum(),
                "alert_count": (z > ALERT_THRESHOLD).sum(),
            }
            term |= {"max_abs_z": z.max()}
            term["bands"] = (
                bands
                if is_categorical
                else _select_table_rows(axis, None if is_interaction else effects, z)
            )
        yield term


def _select_table_rows(
    axis: PredictorAxis, effects: pd.DataFrame | None, z: pd.Series
) -> pd.DataFrame:
    """Join a factor's effects; of many levels, select the largest and the worst-fitting."""
    bands = axis.bands
    if axis.is_factor and effects is not None:
        scale = np.exp if "relativity" in effects else np.positive
        bands = bands.join(effects[["effect", "conf_low", "conf_high"]].apply(scale))
        bands["is_unbounded"] = np.isinf(effects["std_error"])
    if len(bands) > _MAX_TABLE_ROWS:
        largest = bands["exposure"].nlargest(_MAX_TABLE_ROWS).index
        bands = bands.loc[largest.append(z[z > Z_95].nlargest(_MAX_OUTLYING_LEVELS).index).unique()]
    return bands


def _encode_figure(figure: Any) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(render_svg(figure).encode()).decode()}"


def _format_cell(value: Any) -> str:
    """Format a data value in the form that a user would search for."""
    if pd.isna(value):
        return "–"
    if isinstance(value, pd.Timestamp):
        return str(value).removesuffix(" 00:00:00")
    return format_number(value) if isinstance(value, float) else escape_unprintable(str(value))


def _format_significant(value: Any, digits: int = 4) -> str:
    """Format `value` with at least `digits` significant digits."""
    number = float(value)
    if not math.isfinite(number):
        return _NON_FINITE_SYMBOLS[str(number)]
    if isinstance(value, numbers.Integral):
        return f"{value:,}"
    if number and not 1e-4 <= abs(number) < 1e15:
        return f"{number:.{digits - 1}e}"
    decimals = digits - 1 - math.floor(math.log10(abs(number))) if number % 1 else 0
    return f"{number:,.{max(decimals, 0)}f}"
