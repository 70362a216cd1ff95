"""The gates that a new model must pass to be published. A NaN metric fails its gate."""

import datetime
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigglm.api import drift
from bigglm.core.control import Control
from bigglm.errors import DataError, UsageError, format_list, format_suggestion
from bigglm.execution.dataset import Dataset
from bigglm.fitting.result import FitResult
from bigglm.inference.drift import format_sd_name
from bigglm.io.listing import DataFile
from bigglm.jobs.config import HoldoutTable, Job, WindowTable
from bigglm.jobs.metrics import Score, find_last_row_date, find_last_write_date, score_models
from bigglm.jobs.run_record import GateResult, RowCounts, RunRecord
from bigglm.model import Model

_NO_LIVE_MODEL = "there is no live model to compare with"


@dataclass(frozen=True)
class LiveVersion:
    model: Model
    record: RunRecord


def _check_limit(
    gate: str, value: float, limit: float, message: str, is_fraction: bool = False
) -> GateResult:
    passed = math.isfinite(value) and value <= limit
    return GateResult(
        gate=gate,
        result="passed" if passed else "failed",
        message=f"{message} (limit {100 * limit:g}%)"
        if is_fraction
        else f"{message} (limit {limit:g})",
        value=value if math.isfinite(value) else None,
        limit=limit,
    )


def _skip_gate(gate: str, reason: str) -> GateResult:
    return GateResult(gate=gate, result="skipped", message=reason)


@dataclass(frozen=True)
class GateEvaluator:
    """Evaluates the gates that a job's new model must pass to be published."""

    job: Job
    as_of: datetime.date
    # The job's data, with its file listing pinned.
    pinned_data: Dataset
    client: Any
    control: Control

    @property
    def files(self) -> Sequence[DataFile]:
        return self.pinned_data.listing or ()

    def pin_dataset(self, data: Dataset) -> Dataset:
        """Use the pinned listing, so that the fit, the gates and the record see the same files."""
        return replace(data, source=self.pinned_data.source)

    def check_freshness(self) -> list[GateResult]:
        """Check max_age_days, the only gate that can fail when the data is unchanged."""
        limit, window = self.job.gates.max_age_days, self.job.data.window
        if limit is None:
            return []
        column = self.job.gates.date_column or (window.column if window else None)
        if column is None:
            age = max((self.as_of - (last := find_last_write_date(self.files))).days, 0)
            return [
                _check_limit(
                    "max_age_days", age, limit, f"the newest file is dated {last}, age {age}"
                )
            ]
        # Read only the recent rows, so that a future date cannot make stale data pass.
        lag = window.lag if window and window.column == column else 0
        recent = WindowTable.model_construct(column=column, days=limit + 1, lag=lag)
        table = self.job.data.model_copy(update={"window": recent})
        recent_rows, recent_window = (
            table.build_dataset(self.as_of, self.job.model.where),
            recent.build_window(self.as_of),
        )
        if not (
            newest := find_last_row_date(
                self.pin_dataset(recent_rows), column, self.client, self.control
            )
        ):
            message = f"no row has a {column} from {recent_window.first} to {recent_window.last}"
            return [_check_limit("max_age_days", math.nan, limit, message)]
        age = (recent_window.last - newest).days
        return [
            _check_limit("max_age_days", age, limit, f"the newest row is dated {newest}, age {age}")
        ]

    def check_model(
        self, model: Model, rows: RowCounts, live: LiveVersion | None
    ) -> list[GateResult]:
        # Coefficients are comparable only under the same encoding, which only a refit retains.
        parent = live.model if live and model.changes is not None else None
        return [
            *self._check_row_counts(rows, live),
            *self._check_separation(model, live),
            *self._check_drift(model, parent, "this is a fresh fit" if live else _NO_LIVE_MODEL),
            *self._check_holdout(model, live),
        ]

    def _check_row_counts(self, rows: RowCounts, live: LiveVersion | None) -> Iterator[GateResult]:
        gates, fraction = self.job.gates, rows.dropped_fraction
        if gates.min_rows is not None:
            yield GateResult(
                gate="min_rows",
                result="passed" if rows.fitted >= gates.min_rows else "failed",
                message=f"{rows.fitted:,} rows were fitted (limit {gates.min_rows:,})",
                value=rows.fitted,
                limit=gates.min_rows,
            )
        causes = sorted(rows.dropped_by_column, key=lambda name: -rows.dropped_by_column[name])
        dropped = f"{fraction:.2%} of the rows were dropped"
        dropped += f" for a missing {format_list(causes, 3)}" if causes else ""
        if gates.max_dropped is not None:
            yield _check_limit(
                "max_dropped", fraction, gates.max_dropped, dropped, is_fraction=True
            )
        if not live:
            yield _skip_gate("max_dropped_increase", _NO_LIVE_MODEL)
            return
        live_fraction = live.record.rows.dropped_fraction
        message = f"{dropped}, {fraction - live_fraction:+.2%} from the live model"
        limit = gates.max_dropped_increase
        yield _check_limit(
            "max_dropped_increase", fraction - live_fraction, limit, message, is_fraction=True
        )

    def _check_separation(self, model: Model, live: LiveVersion | None) -> Iterator[GateResult]:
        if not self.job.gates.separation:
            return
        # Separation that the live model also has was accepted when it was published.
        accepted = set(live.model.separated if live else ())
        if names := [name for name in model.separated if name not in accepted]:
            message = f"no finite estimate for {format_list(names)}"
        else:
            message = "only as in the live model" if model.separated else "none"
        yield GateResult(gate="separation", result="failed" if names else "passed", message=message)

    def _check_drift(
        self, model: Model, parent: Model | None, skip_reason: str
    ) -> Iterator[GateResult]:
        gates, terms = self.job.gates, _group_names_by_term(model.result)
        sd_names = {
            name: [name] for name in map(format_sd_name, model.result.hyperparameters.random_sd)
        }
        limits = {}
        for label, limit in gates.max_drift_by_term.items():
            gate = f"max_drift_by_term.{label}"
            if label in terms or label in sd_names:
                limits[gate] = limit, sd_names.get(label) or terms.pop(label)
            else:
                message = (
                    f"the model has no such term. {format_suggestion(label, terms | sd_names)}"
                )
                yield GateResult(gate=gate, result="failed", message=message)
        if gates.max_drift is not None:
            limits["max_drift"] = (
                gates.max_drift,
                [name for names in terms.values() for name in names],
            )
        if not (parent and limits):
            yield from (_skip_gate(gate, skip_reason) for gate in limits)
            return
        table = drift(parent, model)
        # Drift is defined only for coefficients that had a finite estimate.
        table = table[table["status"] != "new"].drop(
            [*parent.aliased, *parent.separated], errors="ignore"
        )
        for gate, (limit, names) in limits.items():
            gate_rows = table[table.index.isin(names)]
            if len(unmeasured := gate_rows[gate_rows["change"].isna()]):
                states = [f"{name} ({status})" for name, status in unmeasured["status"].items()]
                yield _check_limit(
                    gate, math.nan, limit, f"cannot be measured for {format_list(states)}"
                )
            elif len(gate_rows):
                worst = gate_rows.iloc[int(gate_rows["change"].abs().argmax())]
                message = f"the largest change is {worst['change']:+.3g}, in {worst.name}"
                yield _check_limit(gate, abs(worst["change"]), limit, message)
            elif names and gate == "max_drift" and not len(table[table["change"].notna()]):
                yield _check_limit(
                    gate, math.nan, limit, "no coefficient is shared with the live model"
                )
            else:
                yield _skip_gate(gate, "none of its coefficients had a value in the live model")

    def _check_holdout(self, model: Model, live: LiveVersion | None) -> Iterator[GateResult]:
        if not (gates := self.job.gates.holdout):
            return
        skip_reason = _find_incomparability(model, live, gates) if live else _NO_LIVE_MODEL
        new, old, error_message = self._score_holdout(
            model, live if live and not skip_reason else None
        )
        ratio, classes = new.actual_over_expected, _get_classes(model)
        class_suffixes = [f" of {label!r}" for label in classes] or [""]
        row_description = f"on {new.row_count:,} rows"
        row_description += (
            f", leaving out {new.excluded_row_count:,} that the live model cannot score"
            * bool(new.excluded_row_count)
        )
        if gates.max_ae_error is not None:
            worst_index = int(np.argmax(errors := abs(ratio - 1)))
            message = (
                f"actual/expected{class_suffixes[worst_index]} is "
                f"{ratio[worst_index]:.4f} {row_description}"
            )
            yield _check_limit(
                "holdout.max_ae_error", errors[worst_index], gates.max_ae_error, message
            )
        for name in ("max_deviance_increase", "max_ae_change"):
            gate, limit = f"holdout.{name}", getattr(gates, name)
            if limit is None:
                continue
            if skip_reason:
                yield _skip_gate(gate, skip_reason)
            elif not old:
                yield _check_limit(gate, math.nan, limit, error_message)
            elif name == "max_ae_change":
                live_ratio = old.actual_over_expected
                worst_index = int(np.argmax(changes := abs(ratio - live_ratio)))
                message = (
                    f"actual/expected{class_suffixes[worst_index]} is "
                    f"{ratio[worst_index]:.4f} against {live_ratio[worst_index]:.4f}"
                )
                yield _check_limit(
                    gate, changes[worst_index], limit, f"{message} live, {row_description}"
                )
            elif live and not _has_same_family(model, live.model):
                yield _skip_gate(gate, "the live model has a different family")
            else:
                increase = new.deviance / old.deviance - 1 if old.deviance > 0 else math.nan
                message = f"deviance is {increase:+.3%} from the live model's {row_description}"
                yield _check_limit(gate, increase, limit, message, is_fraction=True)

    def _score_holdout(
        self, model: Model, live: LiveVersion | None
    ) -> tuple[Score, Score | None, str]:
        """Return the new model's score, and the live model's score or its error message."""
        scan_arguments = (
            self.pin_dataset(self.job.build_holdout_dataset(self.as_of)),
            self.client,
            self.control,
        )
        error_message = ""
        if live:
            try:
                result = model.result
                if _has_same_family(model, live.model):
                    # Deviances are comparable only at the same theta or power; use the live one.
                    spec = replace(result.spec, family=live.model.family)
                    result = replace(result, spec=spec)
                new, old = score_models([result, live.model.result], *scan_arguments)
                return new, old, error_message
            except (DataError, UsageError) as error:
                # For example, a column is missing. An error in the rows is raised again below.
                error_message = f"the live model cannot score the hold-out: {error}"
        return score_models([model.result], *scan_arguments)[0], None, error_message


def _group_names_by_term(result: FitResult) -> dict[str, list[str]]:
    """Group coefficient names by term: thresholds as the intercept, no random effects."""
    design = result.design
    labels = [*(term.label for term in design.terms if not design.is_random(term)), "Intercept"]
    terms: dict[str, list[str]] = {
        label: [] for label in labels[: None if design.formula.has_intercept else -1]
    }
    for name, term in zip(result.names, result.predictors_design.term_indices, strict=False):
        terms[labels[term]].append(name)
    return terms


def _get_classes(model: Model) -> list[str]:
    return (model.classes or []) if model.family.has_classes else []


def _has_same_family(model: Model, live: Model) -> bool:
    return model.result.spec.arguments.family.name == live.result.spec.arguments.family.name


def _find_incomparability(model: Model, live: LiveVersion, gates: HoldoutTable) -> str | None:
    """Return why the two models' hold-out scores are not comparable, or None."""
    if live.record.job["gates"].get("holdout", {}).get("where") != gates.where:
        return "the live model was fitted with another hold-out, so it may have seen these rows"
    new, old = model.result.scoring_spec, live.model.result.scoring_spec
    if (new.response, new.weight_expressions) != (old.response, old.weight_expressions):
        return "the live model has another response or other weights"
    if _get_classes(model) != _get_classes(live.model):
        return "the live model has other classes"
    return None
