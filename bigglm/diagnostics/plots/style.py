"""The common figure style, and escaping of labels from the data. Does not use pyplot."""

import contextlib
import functools
import io
import re
import textwrap
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib
from matplotlib import font_manager, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from bigglm.errors import escape_unprintable

MODEL, ACTUAL, EXPOSURE, MUTED = "#1f62a8", "#d9601a", "#dde2e8", "#66707c"
LINE_COLOURS = (MODEL, ACTUAL, "#1b9273", "#9a4fa8", "#b8920a", "#4aa8d8", "#c23a5a", "#555555")
# Matplotlib's default font covers Latin, Greek, Cyrillic, Hebrew and Arabic. These add CJK.
_FALLBACK_FONTS = ("Noto Sans CJK JP", "Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic")
_STYLE: dict[Any, Any] = {
    "font.size": 8.5,
    "figure.autolayout": False,
    "figure.constrained_layout.wspace": 0.05,
    "axes.formatter.limits": (-4, 7),
    "axes.formatter.use_mathtext": False,
    "text.usetex": False,
    "text.parse_math": True,
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#aab2bc",
    "axes.labelcolor": "#3c4450",
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.color": "#eef0f3",
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "lines.markersize": 4,
    "lines.linewidth": 1.4,
}


class NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        """Render a PNG: notebooks automatically display only pyplot's figures."""
        self.savefig(content := io.BytesIO(), format="png")
        return content.getvalue()


@functools.cache
def _find_fonts() -> list[str]:
    installed = font_manager.fontManager.get_font_names()
    return ["DejaVu Sans", *(name for name in _FALLBACK_FONTS if name in installed), "sans-serif"]


@contextlib.contextmanager
def apply_style() -> Iterator[None]:
    with matplotlib.rc_context({**_STYLE, "font.family": _find_fonts()}):
        yield


def create_panels(
    row_count: int, column_count: int, width: float, height: float, note: str = "", **options: Any
) -> tuple[Figure, list[Axes]]:
    # Explicit margins avoid the layout engine, which takes most of a figure's rendering time.
    figure = NotebookFigure(
        (width, height), layout=None if "gridspec_kw" in options else "constrained"
    )

    if note:
        wrapped = textwrap.fill(note, int(17 * width))
        figure.supxlabel(wrapped, x=0.01, ha="left", fontsize=7, color=MUTED)
    return figure, list(figure.subplots(row_count, column_count, squeeze=False, **options).flat)


def format_label(name: object, max_length: int = 32) -> str:
    """Escape mathtext, and truncate in the middle, since long names often differ at an end."""
    label = escape_unprintable(str(name))
    # CJK characters are about twice as wide.
    max_length = (
        max_length // 2 if any(character >= "\u2e80" for character in label) else max_length
    )
    if len(label) > max_length:
        label = f"{label[: max_length // 2]}…{label[1 - max_length // 2 :]}"
    return label.replace("$", r"\$")


def compute_log_ticks(low: float, high: float) -> list[float]:
    steps = (1, 2, 5) if high < 100 * low else (1,)
    ticks = ticker.LogLocator(subs=steps, numticks=6).tick_values(low, high)
    return [tick for tick in ticks if 0.99 * low <= tick <= 1.01 * high]


def set_log_scale(axis: Axis, low: float, high: float) -> None:
    """Set a log scale with tick labels in decimal notation."""
    getattr(axis.axes, f"set_{axis.axis_name}scale")("log")  # type: ignore[attr-defined]
    axis.set_major_locator(ticker.FixedLocator(compute_log_ticks(low, high)))
    axis.set_major_formatter(lambda value, _: f"{value:,g}")
    axis.set_minor_locator(ticker.NullLocator())


def set_level_ticks(ax: Axes, labels: Any) -> None:
    """Label the y axis with levels, from top to bottom."""
    ax.set_yticks(range(len(labels)), [format_label(label, 26) for label in labels])
    ax.set_ylim(len(labels) - 0.4, -0.6)
    ax.tick_params("y", length=0, labelcolor="black")
    ax.yaxis.grid(False)


def limit_tick_count(axis: Axis) -> None:
    axis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))


def render_svg(figure: Figure) -> str:
    """Return a reproducible SVG whose text is rendered with the browser's fonts."""
    content, settings = io.StringIO(), {"svg.fonttype": "none", "svg.hashsalt": "bigglm"}
    with apply_style(), matplotlib.rc_context(settings), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        figure.savefig(content, format="svg", dpi=120, metadata=metadata)
    svg = content.getvalue()
    return re.sub(r"(?:(?<=>)\s+)?<[^>]*>", _minify_tag, svg[svg.index("<svg") :])


def _minify_tag(tag: re.Match[str]) -> str:
    """Remove indentation, excess digits, unused ids and fonts that the reader may not have."""
    compact = re.sub(r'(?<=\.\d\d)\d+|(?<=<g) id="[^"]*"', "", " ".join(tag[0].split()))
    return re.sub(r"'DejaVu Sans'[^;\"]*", "'DejaVu Sans',Verdana,sans-serif", compact)
