"""A model's summary, as plain text and as HTML."""

import html
import math
from dataclasses import dataclass

import numpy as np

from bigglm.errors import escape_unprintable
from bigglm.fitting.result import FitResult
from bigglm.inference.summary_notes import build_notes, format_title
from bigglm.inference.tables import build_coefficient_table, compute_information_criterion
from bigglm.prediction.intervals import get_test_df

# In a model with more coefficients than this, each long term shows only its first rows.
_MAX_UNABBREVIATED_COEFFICIENTS, _ROWS_PER_TERM = 100, 10
# A model with very many short terms is truncated at this row.
_MAX_ROWS = 200


@dataclass(frozen=True, repr=False)
class Summary:
    """A formatted model summary, which `Model.summary` returns.

    It displays as text in a terminal and as HTML in a notebook. For numeric values, use
    `Model.table` and the model's attributes.

    Attributes
    ----------
    title : str
        The model type, family and link.
    formula : str
        The formula, followed by any weights, offset and filter.
    facts : list of tuple of str
        The label and formatted value of each fit statistic.
    rows : list of tuple of str
        The header, then one row per coefficient. A row with one cell replaces omitted rows.
    notes : list of str
        Notes on the method and the data, and any warnings.
    """

    title: str
    formula: str
    facts: list[tuple[str, str]]
    rows: list[tuple[str, ...]]
    notes: list[str]

    def __repr__(self) -> str:
        coefficient_rows = [row for row in self.rows if len(row) > 1]
        widths = [max(map(len, column)) for column in zip(*coefficient_rows, strict=True)]
        table = [
            "  ".join(
                [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=False)]
            ).rstrip()
            for row in self.rows
        ]
        table.insert(1, "-" * len(table[0]))
        label_width, value_width = (max(map(len, side)) for side in zip(*self.facts, strict=True))
        cells = [f"{name:<{label_width}}  {text:>{value_width}}" for name, text in self.facts]
        line_count = (len(cells) + 1) // 2
        facts = ["     ".join(cells[row::line_count]) for row in range(line_count)]
        notes = ["", *self.notes] if self.notes else []
        return "\n".join([self.title, self.formula, "", *table, "", *facts, *notes])

    def _repr_html_(self) -> str:
        def render_row(cells: tuple[str, ...], tag: str = "td") -> str:
            span = f' colspan="{len(self.rows[0])}"' if len(cells) == 1 else ""
            first_cell = f'<{tag}{span} style="text-align:left">{html.escape(cells[0])}</{tag}>'
            other_cells = (
                f'<{tag} style="text-align:right">{html.escape(cell)}</{tag}>' for cell in cells[1:]
            )
            return f"<tr>{first_cell}{''.join(other_cells)}</tr>"

        return (
            f"<p><b>{html.escape(self.title)}</b><br><code>{html.escape(self.formula)}</code></p>"
            f"<table><thead>{render_row(self.rows[0], 'th')}</thead>"
            f"<tbody>{''.join(map(render_row, self.rows[1:]))}</tbody></table>"
            f"<table>{''.join(map(render_row, self.facts))}</table>"
            + "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        )


def build_summary(result: FitResult, full: bool) -> Summary:
    spec, statistics = result.spec, result.statistics
    settings = {
        "weights": spec.arguments.weights,
        "freq_weights": spec.arguments.freq_weights,
        "offset": spec.arguments.offset,
        "where": spec.arguments.where,
    }
    settings_text = "".join(f"; {name}: {value}" for name, value in settings.items() if value)
    facts = [
        ("Observations", _format_statistic(statistics.nobs)),
        ("Residual df", _format_statistic(result.df_resid)),
        ("Dispersion", f"{statistics.dispersion:.6g}"),
        ("Passes", str(statistics.pass_count)),
        (
            "R²" if spec.is_quadratic else "Explained",
            _format_statistic(round(result.deviance_explained, 4)),
        ),
        ("Deviance", _format_statistic(statistics.deviance)),
        ("Null deviance", _format_statistic(statistics.null_deviance)),
        ("Log-likelihood", _format_statistic(statistics.loglik)),
        ("AIC", _format_statistic(compute_information_criterion(result, 2))),
        (
            "BIC",
            _format_statistic(compute_information_criterion(result, math.log(statistics.nobs))),
        ),
    ]
    formula = " ".join(spec.arguments.formula.split()) + settings_text
    notes = list(map(escape_unprintable, build_notes(result)))
    rows = _build_rows(result, full)
    if any(len(row) == 1 for row in rows):
        notes.append("To see every coefficient, use summary(full=True) (--full) or table().")
    return Summary(
        escape_unprintable(format_title(result)), escape_unprintable(formula), facts, rows, notes
    )


def _build_rows(result: FitResult, full: bool) -> list[tuple[str, ...]]:
    table, design = build_coefficient_table(result, 0.95).to_numpy(), result.design
    statistic_name = "z" if get_test_df(result) is None else "t"
    rows: list[tuple[str, ...]] = [
        ("", "estimate", "std_error", statistic_name, "p_value", "2.5%", "97.5%")
    ]
    term_indices, size = result.predictors_design.term_indices[: len(table)], len(table)
    for indices in (
        np.split(np.arange(size), np.flatnonzero(np.diff(term_indices)) + 1) if size else ()
    ):
        term = design.terms[term_indices[indices[0]]] if term_indices[indices[0]] >= 0 else None
        label = term.label if term else "the thresholds"
        if not full and len(rows) > _MAX_ROWS:
            return [*rows, (f"... {size - indices[0]:,} more coefficients",)]
        if not full and term and design.find_smooth(term):
            rows.append((f"... {len(indices):,} of {escape_unprintable(label)}",))
            continue
        shows_all = (
            full or size <= _MAX_UNABBREVIATED_COEFFICIENTS or len(indices) <= 2 * _ROWS_PER_TERM
        )
        for index in indices if shows_all else indices[:_ROWS_PER_TERM]:
            value, std_error, statistic, p_value, low, high = table[index]
            cells = [
                *map(_format_estimate, (value, std_error)),
                f"{statistic:.2f}",
                _format_p_value(p_value),
            ]
            cells += map(_format_estimate, (low, high))
            if result.coefficients.aliased[index]:
                cells = ["aliased", *[""] * 5]
            elif result.coefficients.separated[index]:
                cells[1:] = ["separated", *[""] * 4]
            elif math.isnan(std_error):
                cells[1:] = [""] * 5
            rows.append((escape_unprintable(result.names[index]), *cells))
        if not shows_all:
            rows.append(
                (f"... {len(indices) - _ROWS_PER_TERM:,} more of {escape_unprintable(label)}",)
            )
    return rows


# Names come from the data, and must not be able to send control sequences to a terminal.


def _format_estimate(value: float) -> str:
    if 1e-3 <= abs(value) < 1e4 or value == 0:
        return f"{value:.5f}"
    return f"{value:.4e}"


def _format_p_value(p_value: float) -> str:
    return "<1e-16" if p_value < 1e-16 else f"{p_value:.1e}" if p_value < 1e-4 else f"{p_value:.4f}"


def _format_statistic(value: float) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    if math.isnan(value):
        return "n/a"
    return f"{value:,.2f}" if 100 <= abs(value) < 1e15 else f"{value:.6g}"
