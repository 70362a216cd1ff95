"""One run of a job: read the pointer, list the data, fit, evaluate gates, update the pointer.

The update is a compare-and-swap against the pointer as it was before the data was listed. A
published model was therefore compared with the model that it replaces, and never uses older data,
regardless of clock skew. If another run publishes first, this run retries from that run's model.
"""

import contextlib
import datetime
import functools
import hashlib
import itertools
import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from bigglm.api import fit
from bigglm.core.control import Control, ProgressCallback
from bigglm.errors import StorageError, UsageError
from bigglm.io.listing import overlaps_directory
from bigglm.jobs.config import Job
from bigglm.jobs.gates import GateEvaluator, LiveVersion
from bigglm.jobs.run_record import (
    GateResult,
    RowCounts,
    RunRecord,
    describe_hyperparameters,
    get_library_versions,
)
from bigglm.jobs.versions import (
    find_rolled_back_versions,
    load_version,
    read_live_record,
    read_records,
    write_version,
)
from bigglm.model import Model
from bigglm.persistence.version_store import (
    PointerUpdate,
    VersionStore,
    create_version_name,
    format_current_time,
)

_MAX_ATTEMPTS = 5
_MIN_AS_OF = datetime.date(1900, 1, 1)


@dataclass(frozen=True)
class Outcome:
    # "published", "unchanged", "superseded" or "gated". In a dry run, the status of a real run.
    status: str
    reason: str
    # The version that contains this run's model, if any, and the live version after the run.
    version: str | None
    live: str | None
    gates: Sequence[GateResult] = ()


def run_job(
    job: Job,
    as_of: datetime.date | None = None,
    *,
    dry_run: bool = False,
    relearn: bool = False,
    progress: bool | ProgressCallback = False,
) -> Outcome:
    today = datetime.datetime.now(datetime.UTC).date()
    as_of = as_of or today
    # East of UTC it can already be tomorrow. A later date would supersede all runs until then.
    if not _MIN_AS_OF <= as_of <= today + datetime.timedelta(1):
        raise UsageError(f"--as-of {as_of} is in the future or before 1900. Today is {today}.")
    data, store = job.data.build_dataset(as_of), VersionStore(job.output_location)
    for root in data.locations:
        if overlaps_directory(root, store.root):
            raise UsageError(
                f"The output {store.root} overlaps the input {root}. "
                "Choose a directory outside the input."
            )
    initial_sequence = pointer_sequence = store.get_last_update_number()
    if not dry_run:
        store.require_exclusive_writes()
    checkpoint = None if dry_run else store.root / "checkpoints"
    control = Control(**job.control.get_explicit_values(), progress=progress, checkpoint=checkpoint)
    live = read_live_record(store, pointer_sequence) if pointer_sequence else None
    for _ in range(_MAX_ATTEMPTS):
        evaluator = GateEvaluator(
            job, as_of, data.pin_listing(), job.cluster.scheduler or False, control
        )
        attempt = _Attempt(evaluator, store, pointer_sequence, live, dry_run, relearn)
        if outcome := attempt.try_publish():
            return outcome
        pointer_sequence = store.get_last_update_number()
        live = read_live_record(store, pointer_sequence)
        updates = map(store.read_update, range(initial_sequence + 1, pointer_sequence + 1))
        if any(update and update.by == "promote" for update in updates):
            reason = "A version was promoted while this ran."
            return Outcome("superseded", reason, attempt.version, live.version)
        if live.as_of > as_of:
            reason = f"A run as of {live.as_of} finished first."
            return Outcome("superseded", reason, attempt.version, live.version)
    raise StorageError(
        f"Other runs published to {store.root} {_MAX_ATTEMPTS} times while this one ran. "
        "Check that only one job writes there, and try again."
    )


@dataclass
class _Attempt:
    evaluator: GateEvaluator
    store: VersionStore
    pointer_sequence: int
    live: RunRecord | None
    dry_run: bool
    relearn: bool
    version: str | None = None
    started: str = field(default_factory=format_current_time)
    seconds: dict[str, float] = field(default_factory=dict)

    def try_publish(self) -> Outcome | None:
        """Return the outcome, or None if the pointer was updated concurrently."""
        if not self.relearn and (outcome := self._check_unchanged()):
            return outcome
        record = self._find_reusable_version() or self._create_version()
        live = self._previous
        if record.failures:
            reason = "The model failed " + ", ".join(gate.gate for gate in record.failures) + "."
            outcome = Outcome("gated", reason, self.version, live, record.gates)
        elif self.live and self._is_backfill:
            reason = f"The live version is as of a later day, {self.live.as_of}."
            outcome = Outcome("superseded", reason, self.version, live, record.gates)
        else:
            reason = f"A {record.method} of {record.rows.fitted:,} rows passed the gates."
            outcome = Outcome("published", reason, self.version, self.version or live, record.gates)
        if self.dry_run:
            return outcome
        if outcome.status == "published":
            return (
                outcome
                if self.store.advance_pointer(
                    self.pointer_sequence, PointerUpdate(record.version, "run")
                )
                else None
            )
        return outcome if self.store.get_last_update_number() == self.pointer_sequence else None

    @property
    def _is_backfill(self) -> bool:
        return self.live is not None and self.evaluator.as_of < self.live.as_of

    @property
    def _previous(self) -> str | None:
        return self.live.version if self.live else None

    @property
    def _method(self) -> Literal["fit", "refit"]:
        is_same_model = (
            self.live and self.live.job["model"] == self.evaluator.job.model.get_explicit_values()
        )
        return "refit" if is_same_model and not self.relearn else "fit"

    @functools.cached_property
    def _fingerprint(self) -> str:
        job, as_of = self.evaluator.job, self.evaluator.as_of
        components = (
            # A file without a version identifier counts as changed on every run.
            [(str(file), file.size, file.version or self.started) for file in self.evaluator.files],
            job.data.model_dump(exclude_defaults=True, exclude={"path"}),
            job.data.window and job.data.window.build_window(as_of).last.isoformat(),
            job.model.get_explicit_values(),
            job.gates.holdout and job.gates.holdout.where,
        )
        return hashlib.sha256(json.dumps(components, sort_keys=True).encode()).hexdigest()

    def _check_unchanged(self) -> Outcome | None:
        """Return an outcome if an identical fit is live or was rolled back, else None."""
        if not self.live:
            return None
        candidates = itertools.chain(
            [self.live], find_rolled_back_versions(self.store, self.pointer_sequence, self.live)
        )
        if not (
            record := next(
                (
                    candidate
                    for candidate in candidates
                    if candidate.fingerprint == self._fingerprint
                ),
                None,
            )
        ):
            return None
        gates = self.evaluator.check_freshness()
        summary = f"Neither the data nor the model has changed since {record.version}"
        if any(gate.result == "failed" for gate in gates):
            return Outcome(
                "gated", f"{summary}, and the data is stale.", None, self._previous, gates
            )
        reason = f"{summary}." if record is self.live else f"{summary}, which was rolled back."
        return Outcome("unchanged", reason, None, self._previous, gates)

    def _find_reusable_version(self) -> RunRecord | None:
        """Find an identical version that was gated, or interrupted before it was published."""
        expected = (
            self._fingerprint,
            self._previous,
            self._method,
            self.evaluator.job.gates.get_explicit_values(),
        )
        for record in read_records(self.store, str(self.evaluator.as_of)):
            if (
                record.fingerprint,
                record.previous,
                record.method,
                record.job["gates"],
            ) == expected:
                self.version = record.version
                return record
        return None

    def _create_version(self) -> RunRecord:
        evaluator, job = self.evaluator, self.evaluator.job
        live = (
            LiveVersion(load_version(self.store, self.live.version), self.live)
            if self.live
            else None
        )
        with self._time_stage("gates"):
            gates = evaluator.check_freshness()
        with self._time_stage("fit"):
            model = self._fit_model(live)
        statistics = model.result.statistics
        rows = RowCounts(
            fitted=statistics.row_count,
            dropped=statistics.n_dropped,
            dropped_by_column=dict(statistics.dropped_by_column),
        )
        with self._time_stage("gates"):
            # A backfill cannot replace the live model, so it is not compared with it.
            gates += evaluator.check_model(model, rows, None if self._is_backfill else live)
        inputs: Any = model.inputs.to_dict("records")
        record = RunRecord(
            version=create_version_name(evaluator.as_of),
            as_of=evaluator.as_of,
            started=self.started,
            previous=self._previous,
            method=self._method,
            fingerprint=self._fingerprint,
            job={
                name: getattr(job, name).get_explicit_values()
                for name in ("data", "model", "gates")
            },
            window=model.window,
            rows=rows,
            deviance=model.deviance,
            estimates=describe_hyperparameters(model.result),
            passes=model.passes,
            seconds=self.seconds,
            libraries=get_library_versions(),
            gates=gates,
            changes=model.changes,
            inputs=inputs,
        )
        if not self.dry_run:
            write_version(self.store, model, record)
            self.version = record.version
        return record

    def _fit_model(self, live: LiveVersion | None) -> Model:
        evaluator, job = self.evaluator, self.evaluator.job
        data = evaluator.pin_dataset(job.build_training_dataset(evaluator.as_of))
        if live and self._method == "refit":
            return live.model.refit(data, client=evaluator.client, control=evaluator.control)
        return fit(
            **job.model.get_explicit_values(),
            data=data,
            client=evaluator.client,
            control=evaluator.control,
        )

    @contextlib.contextmanager
    def _time_stage(self, stage: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.seconds[stage] = round(self.seconds.get(stage, 0) + time.monotonic() - start, 3)
