"""Relativities and rating tables of a multiplicative model."""

import html
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bigglm.core.control import Control
from bigglm.design.design import INTERCEPT
from bigglm.errors import BigGLMWarning, UsageError, escape_unprintable, format_suggestion
from bigglm.execution.dataset import Dataset
from bigglm.families.links import Log, Logit
from bigglm.fitting.result import FitResult
from bigglm.inference.coefficient_labels import build_coefficient_cells
from bigglm.inference.rating_axes import (
    LOOKUP_TOLERANCE,
    MAX_TABLE_ROWS,
)
from bigglm.inference.rating_cells import merge_cancelling_tables, tabulate_data, tabulate_terms
from bigglm.inference.tables import build_estimates_table
from bigglm.prediction.intervals import get_test_df
from bigglm.prediction.undefined_counts import UndefinedCounts, emit_warning
from bigglm.spec.features import Feature

_MAX_DISPLAY_ROWS = 20


def build_relativities(result: FitResult, level: float) -> pd.DataFrame:
    """Exponentiate the coefficients and their intervals. `std_error` uses the delta method."""
    if result.spec.link not in (Log(), Logit()):
        raise UsageError(
            f"Relativities need a log or logit link, not {result.spec.link}. "
            "Use marginal_effects(data), or fit with one of those links."
        )
    names, rows = build_coefficient_cells(result, includes_smooths=False)
    if result.spec.family.is_ordered:
        threshold_count = len(result.predictors_design.maps)
        names, rows = names[threshold_count:], rows[threshold_count:]
    values, std_errors = rows @ np.nan_to_num(result.coef), abs(rows) @ result.std_error
    # Under sum contrasts, the last level is a combination of several coefficients.
    counts = np.diff(rows.indptr)
    if len(combined_indices := np.flatnonzero(counts > 1)):
        std_errors[combined_indices] = np.sqrt(result.compute_variances(rows[combined_indices]))
    values[abs(rows) @ result.coefficients.aliased > 0] = np.nan
    table = build_estimates_table(names, values, std_errors, get_test_df(result), level)
    with np.errstate(over="ignore", invalid="ignore"):
        for name in ("estimate", "conf_low", "conf_high"):
            table[name] = np.exp(table[name].to_numpy())
        table["std_error"] *= table["estimate"].to_numpy()
    return table


@dataclass(frozen=True, eq=False, repr=False)
class RatingTables(Mapping[str, pd.DataFrame]):
    """A base rate and a read-only mapping from each term's label to its rating table.

    `Model.rating_tables` returns it. `base` times one relativity from each table is the prediction
    per unit of exposure. It displays as text in a terminal and as HTML in a notebook.

    Attributes
    ----------
    base : float
        The base rate.
    tables : dict of pandas.DataFrame
        The table of each term, indexed by level or value, with one index level per variable. The
        columns are ``relativity``; ``weight`` (the exposure) if data was passed; and for bands
        ``low`` and ``high``, prefixed with the variable's name in an interaction. A value belongs
        to the first band whose ``high`` is not less than it.
    notes : dict of str
        Instructions for each term whose table is not a direct lookup.
    max_error : float or None
        The maximum of ``abs(lookup / prediction - 1)`` over the rows of the data, or None if no
        data was passed.
    """

    base: float
    tables: dict[str, pd.DataFrame]
    notes: dict[str, str]
    max_error: float | None = None

    __eq__ = object.__eq__

    def __getitem__(self, term: str) -> pd.DataFrame:
        """Return the table of one term.

        Parameters
        ----------
        term : str
            The term's label.

        Returns
        -------
        pandas.DataFrame
            The entry of `tables`.

        Raises
        ------
        KeyError
            If the model has no such term.
        """
        if term not in self.tables:
            raise KeyError(
                f"There is no term {term!r}. {format_suggestion(str(term), self.tables)}"
            )
        return self.tables[term]

    def __iter__(self) -> Iterator[str]:
        return iter(self.tables)

    def __len__(self) -> int:
        return len(self.tables)

    def to_frame(self) -> pd.DataFrame:
        """Concatenate the base rate and all the tables.

        Returns
        -------
        pandas.DataFrame
            The columns ``term``, ``level``, ``low``, ``high``, ``weight``, ``relativity`` and
            ``note``, followed by the band edges of interactions. The first row is the base rate.
            The levels of an interaction are joined by colons.
        """
        base_row = {"term": INTERCEPT, "level": "", "relativity": self.base, "note": ""}
        frames = [pd.DataFrame([base_row])]
        for term, table in self.tables.items():
            keys = [
                ":".join(map(str, key)) if isinstance(key, tuple) else str(key)
                for key in table.index
            ]
            frames.append(table.assign(term=term, level=keys, note=self.notes.get(term, "")))
        columns = ["term", "level", "low", "high", "weight", "relativity", "note"]
        frame = pd.concat(frames, ignore_index=True)
        # The other columns are the band edges of interactions, such as "age low".
        return frame.reindex(columns=list(dict.fromkeys([*columns, *frame.columns])))

    def __repr__(self) -> str:
        sections = [self._format_title()]
        for term, table in self.tables.items():
            text = table.to_string(max_rows=_MAX_DISPLAY_ROWS, float_format=_format_number)
            lines = [self._format_heading(term), *text.split("\n")]
            sections.append("\n".join(map(escape_unprintable, lines)))
        return "\n\n".join(sections)

    def _repr_html_(self) -> str:
        return f"<p><b>{self._format_title()}</b></p>" + "".join(
            f"<p><b>{html.escape(self._format_heading(term))}</b></p>"
            + table.to_html(max_rows=_MAX_DISPLAY_ROWS, float_format=_format_number)
            for term, table in self.tables.items()
        )

    def _format_title(self) -> str:
        error = "" if self.max_error is None else f". Maximum lookup error: {self.max_error:.3%}"
        return f"Base rate: {self.base:.6g}{error}"

    def _format_heading(self, term: str) -> str:
        row_count = len(self.tables[term])
        note = self.notes.get(term, "")
        return f"{term} ({row_count:,} row{'s' * (row_count != 1)}). {note}".rstrip()


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:.6g}"


def build_rating_tables(
    result: FitResult, data: Dataset | None, client: Any, control: Control
) -> RatingTables:
    remedy = "Use relativities() or marginal_effects(data)."
    result.reject_features("A rating table", Feature.CLASSES, remedy)
    if result.spec.link != Log():
        raise UsageError(
            f"Rating tables are multiplicative, so they need a log link, not {result.spec.link}. "
            "Fit with link='log'."
        )
    if data is None:
        intercept, tables, is_limited = tabulate_terms(result, None)
        max_error = None
    else:
        intercept, tables, is_limited, max_error = tabulate_data(result, data, client, control)
    merge_cancelling_tables(tables)
    for table in tables:
        intercept += table.normalize_effects(intercept)
    if abs(intercept) > np.log(np.finfo(float).max):
        raise UsageError(
            f"The base rate exp({intercept:.6g}) is outside the range of float64. "
            "Pass data to rating_tables, or centre the numeric variables."
        )
    if is_limited if max_error is None else max_error > LOOKUP_TOLERANCE:
        _emit_lookup_warning(max_error, is_limited)
    UndefinedCounts(sum(int(table.is_non_estimable.sum()) for table in tables)).emit_warnings(
        "cell"
    )
    frames = {table.label: table.build_frame() for table in tables}
    notes = {table.label: " ".join(table.notes) for table in tables if table.notes}
    return RatingTables(float(np.exp(intercept)), frames, notes, max_error)


def _emit_lookup_warning(max_error: float | None, is_limited: bool) -> None:
    size = f"more than {LOOKUP_TOLERANCE:.1%} (pass data to measure the error)"
    if max_error is not None:
        size = f"up to {100 * max_error:.3g}% on these rows (target: {LOOKUP_TOLERANCE:.1%})"
    cause = "a term changes too rapidly to be tabulated"
    if is_limited:
        cause = f"a table is limited to {MAX_TABLE_ROWS:,} rows"
    emit_warning(
        f"A lookup in the rating tables differs from predict by {size}, because {cause}. "
        "Round or cut() the numeric variables in the data or formula, or score with to_sql().",
        BigGLMWarning,
    )
