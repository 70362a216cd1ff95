"""Refit a model on current data with its previous encoding, reading as few rows as possible."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bigglm.core.column_types import Type
from bigglm.core.control import Control
from bigglm.design.data_profile import ProfilingPass, merge_profiles
from bigglm.design.embedding import Embedding
from bigglm.design.factors import Factor
from bigglm.design.layout import Layout
from bigglm.design.model_frame import ModelFrameBuilder
from bigglm.design.transform_fitting import fit_response_levels
from bigglm.errors import DataError, UsageError
from bigglm.execution.dataset import Dataset, restore_dataset
from bigglm.execution.scan import Scan
from bigglm.fitting.context import FitContext
from bigglm.fitting.fit import build_result, fit_model, fit_scan, open_model_scan
from bigglm.fitting.initialization import compute_warm_starts
from bigglm.fitting.objective import Objective
from bigglm.fitting.pass_generators import combine_generators
from bigglm.fitting.provenance import Changes, InputFile, Provenance, Secrets, describe_inputs
from bigglm.fitting.result import FitResult
from bigglm.fitting.solution import ModelSolution
from bigglm.fitting.speculative_start import WarmStart
from bigglm.linalg.information import Factorization, Information
from bigglm.optimize.penalties import QuadraticApproximation
from bigglm.optimize.requests import Solution, SolveTarget
from bigglm.spec.model_spec import build_spec

# Changed files are fitted before the others only if they are at most this fraction of the bytes.
_MAX_CHANGED_FRACTION = 0.5
# A column may change between the types of a pair. The second is the wider.
_COMPATIBLE_TYPES: tuple[tuple[Type, Type], ...] = (("integer", "number"), ("category", "text"))


def refit_model(
    previous: FitResult,
    data: Dataset | None,
    relearn: bool,
    storage_options: Mapping[str, Any] | None,
    client: Any,
    control: Control,
) -> FitResult:
    """Implement `Model.refit`. Without `data`, the previous source is listed again."""
    data = data or _reopen_source(previous.provenance, storage_options)
    if relearn:
        spec = build_spec(previous.spec.arguments, family=previous.spec.family)
        result = fit_model(spec, data, client, control)
    else:
        result = _Refit(previous, data.pin_listing(), client, control).run_refit()
    changes = _describe_changes(previous, result)
    return replace(result, provenance=replace(result.provenance, changes=changes))


def _reopen_source(provenance: Provenance, storage_options: Mapping[str, Any] | None) -> Dataset:
    arguments, remedy = provenance.dataset_arguments, "Pass the data, as in model.refit(data)."
    if not arguments["paths"]:
        raise UsageError(f"The model was fitted to a frame, which it does not store. {remedy}")
    if any("***" in path for path in arguments["paths"]):
        raise UsageError(f"The data's URL contained a secret, which was not stored. {remedy}")
    if storage_options is None:
        storage_options = provenance.secrets.options
    if storage_options is None and arguments["storage_options"]:
        raise UsageError(
            f"The data was read with storage_options ({', '.join(arguments['storage_options'])}), "
            "which a saved model never stores. Pass them to refit(storage_options=...)."
        )
    return restore_dataset(arguments, storage_options)


class _Refit:
    def __init__(self, previous: FitResult, data: Dataset, client: Any, control: Control) -> None:
        self._previous, self._data, self._client, self._control = previous, data, client, control
        self._spec = previous.spec
        self._frame_builder = ModelFrameBuilder(
            self._spec, previous.design.transform_states, previous.response_levels
        )
        self._types = dict(previous.types)
        provenance = previous.provenance
        # A file without a version may have changed, whatever its size.
        versioned = [entry for entry in provenance.inputs if entry.version]
        previous_keys = {entry[:3] for entry in versioned}
        files = {(str(file), file.size, file.version): file for file in data.listing or ()}
        self._changed_files = [file for key, file in files.items() if key not in previous_keys]
        self._unchanged_inputs = [entry for entry in versioned if entry[:3] in files]
        # Whether every previous row still exists, and is read in the same way.
        self._is_append_only = (
            bool(files)
            and provenance.has_current_sums
            and all(entry[:3] in files for entry in provenance.inputs if entry.is_used)
            and len(files) == len(data.listing or ())
            and 0 < len(versioned) == len(provenance.inputs)
            and _get_row_options(provenance.dataset_arguments) == _get_row_options(data.description)
        )

    def run_refit(self) -> FitResult:
        previous, provenance = self._previous, self._previous.provenance
        if self._is_append_only and not self._changed_files:
            return self._update_listing(previous, ())
        warm_start = WarmStart(
            previous.matrix, previous.coefficients.centred, provenance.null_coef, provenance.profile
        )
        if self._should_fit_changed_files():
            outcome: WarmStart | FitResult = warm_start
            # Files that are empty, all null or pruned may seem to have wrong columns by themselves.
            # A real error occurs again when all files are read.
            with (
                contextlib.suppress(DataError, UsageError),
                self._open_scan(self._data.select_files(self._changed_files), 3) as scan,
            ):
                self._update_types(scan)
                outcome = self._fit_changed_files(scan, warm_start)
            if isinstance(outcome, FitResult):
                return self._update_listing(outcome, describe_inputs(scan.files))
            warm_start = outcome
        with self._open_scan(self._data) as scan:
            self._require_ordinal_classes(scan)
            self._update_types(scan)
            # Separated coefficients would hide the rank in a model that does not clip its weights.
            is_usable = previous.spec.is_plain or not previous.coefficients.separated.any()
            # On the boundary of the means' range, short steps would look like convergence.
            is_usable = is_usable and not previous.statistics.on_boundary
            start = warm_start if is_usable else None
            return fit_scan(scan, self._frame_builder, self._control, start, previous)

    def _should_fit_changed_files(self) -> bool:
        previous = self._previous
        total_bytes = sum(file.size for file in self._data.listing or ())
        changed_bytes = sum(file.size for file in self._changed_files)
        is_minor = self._is_append_only or changed_bytes <= _MAX_CHANGED_FRACTION * total_bytes
        has_sums = previous.spec.is_plain and previous.provenance.has_current_sums
        return bool(self._changed_files) and is_minor and has_sums

    def _open_scan(
        self, data: Dataset, extra_pass_count: int = 0
    ) -> contextlib.AbstractContextManager[Scan]:
        return open_model_scan(
            self._spec, data, self._client, self._control, extra_pass_count, self._previous
        )

    def _update_listing(self, result: FitResult, new_inputs: tuple[InputFile, ...]) -> FitResult:
        """Record the current files in a `result` that needed no pass over all rows."""
        inputs = {entry.path: entry for entry in (*self._unchanged_inputs, *new_inputs)}
        provenance = replace(
            result.provenance,
            dataset_arguments=self._data.description,
            inputs=tuple(inputs[str(file)] for file in self._data.listing or ()),
            secrets=Secrets(self._data.storage_options),
        )
        statistics = replace(result.statistics, pass_count=0)
        return replace(result, types=self._types, statistics=statistics, provenance=provenance)

    def _update_types(self, scan: Scan) -> None:
        for name, current in scan.types.items():
            fitted = self._types.get(name, current)
            pair = next((p for p in _COMPATIBLE_TYPES if {fitted, current} == set(p)), None)
            if fitted != current and pair is None:
                raise DataError(
                    f"Column {name!r} was of type {fitted} when the model was fitted, and is now "
                    f"{current}. Convert it with dataset(..., types=), or refit with relearn=True."
                )
            self._types[name] = fitted if pair and fitted == pair[1] else current

    def _require_ordinal_classes(self, scan: Scan) -> None:
        """Without the rows of an inner class, the thresholds around it could cross."""
        fitted, family = self._previous.response_levels, self._previous.spec.family
        if fitted is None or self._is_append_only or not family.is_ordered:
            return
        current = fit_response_levels(scan, self._spec, self._frame_builder.transform_states)
        assert current is not None
        if missing := [label for label in fitted.labels[1:-1] if label not in current.labels]:
            raise DataError(
                f"The class {missing[0]!r} of the response has no rows left, so the thresholds "
                "around it cannot be estimated. Refit with relearn=True (--relearn) to omit it."
            )

    def _fit_changed_files(self, scan: Scan, warm_start: WarmStart) -> WarmStart | FitResult:
        """Fit the rows of `scan` plus a quadratic approximation of the previous rows.

        Returns the final result if that is exact, and otherwise the best available start.
        """
        previous, provenance = self._previous, self._previous.provenance
        profiling_pass = ProfilingPass.from_frame_builder(scan.filter, self._frame_builder)
        new_profile = scan.reduce(profiling_pass, "new rows")
        profile = merge_profiles([provenance.profile, new_profile])
        if not new_profile.row_count:
            if not self._is_append_only:
                return warm_start
            statistics = replace(
                previous.statistics,
                n_dropped=profile.n_dropped,
                dropped_by_column=profile.sorted_dropped_counts,
            )
            provenance = replace(provenance, profile=profile)
            return replace(previous, statistics=statistics, provenance=provenance)
        context = FitContext.from_profile(
            scan, self._frame_builder, profile, self._control, previous, previous.matrix.centres
        )
        embedding = Embedding.from_designs(previous.design, context.design)
        start = warm_start.embed_in(context.matrix)
        if start is None or embedding is None:
            return warm_start
        start = replace(start, profile=profile, has_complete_profile=self._is_append_only)
        matrices = provenance.information_matrices
        information = matrices and _embed_information(matrices[0], embedding, context.matrix.layout)
        if not (matrices and information):
            return start
        approximations = (
            QuadraticApproximation(start.coef, previous.statistics.deviance, information),
            QuadraticApproximation(start.null_coef, previous.statistics.null_deviance, matrices[1]),
        )
        is_final = context.spec.is_quadratic and self._is_append_only and not context.spec.is_robust
        target: SolveTarget = "estimates" if is_final else "deviance"
        generators = [
            context.minimize_objective(
                Objective(likelihood, (approximation,)),
                replace(model_start, third_order_correction=None),
                target,
            )
            for likelihood, approximation, model_start in zip(
                (context.likelihood, context.null_likelihood),
                approximations,
                compute_warm_starts(context, start.coef, start.null_coef, False),
                strict=True,
            )
        ]
        main, null = context.runner.run_passes(combine_generators(generators))
        if main.failure or null.failure:
            return start
        if is_final and _is_within_tolerance(approximations[0], main, profile.nobs):
            return build_result(context, ModelSolution(previous.spec, main, null, main.deviance))
        return replace(
            start, coef=main.coef, null_coef=null.coef, is_near_optimum=self._is_append_only
        )


def _get_row_options(dataset_arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that decide which rows one file yields."""
    listing_options = ("paths", "storage_options", "require")
    return {name: value for name, value in dataset_arguments.items() if name not in listing_options}


def _embed_information(
    previous: Information, embedding: Embedding, layout: Layout
) -> Information | None:
    """Pad `previous` with zeros for new levels, or return None if its block structure changed."""
    eliminated = embedding.indices[previous.eliminated_indices]
    dense = embedding.indices[previous.dense_indices]
    if not (
        embedding.preserves_columns
        and np.isin(eliminated, layout.eliminated_indices).all()
        and np.isin(dense, layout.dense_indices).all()
    ):
        return None
    padded = layout.create_empty_information()
    positions = padded.merge_rows(
        np.arange(len(padded.eliminated_indices)), np.arange(len(padded.dense_indices))
    )
    rows, columns = positions[eliminated], positions[dense]
    padded.diagonal[rows] = previous.diagonal
    padded.residual_floor[columns] = previous.residual_floor
    padded.border[np.ix_(rows, columns)] = previous.border
    padded.core[np.ix_(columns, columns)] = previous.core
    return padded


def _is_within_tolerance(
    approximation: QuadraticApproximation, solution: Solution, nobs: float
) -> bool:
    """Bound the rounding error of the stored sums, which no further pass would correct."""
    if solution.information is None:
        return False
    deviance_change = max(approximation.compute_value(solution.coef) - approximation.deviance, 0.0)
    distance = math.sqrt(deviance_change * nobs / max(solution.deviance, 1e-300))
    inflation = Factorization(solution.information).max_variance_inflation
    return distance * (1e-11 + 1e-15 * inflation) < 1e-7


def _describe_changes(previous: FitResult, current: FitResult) -> Changes:
    old_files, new_files = (
        {entry.path: entry for entry in result.provenance.inputs if entry.is_used}
        for result in (previous, current)
    )
    changes = Changes(
        [path for path in new_files if path not in old_files],
        [path for path in new_files if path in old_files and new_files[path] != old_files[path]],
        [path for path in old_files if path not in new_files],
        beyond_knots=dict(current.provenance.profile.beyond_knot_counts),
    )
    old_design, new_design = previous.design, current.design
    old_variables = dict(zip(old_design.formula.variables, old_design.variables, strict=True))
    for node, new in zip(new_design.formula.variables, new_design.variables, strict=True):
        if not (isinstance(old := old_variables.get(node), Factor) and isinstance(new, Factor)):
            continue
        for levels, factor, other in (
            (changes.new_levels, new, old),
            (changes.gone_levels, old, new),
        ):
            if len(indices := np.flatnonzero(factor.match_levels(other) < 0)):
                levels[node.text] = [factor.labels[index] for index in indices]
        if old.labels[0] != new.labels[0] and new.contrast != "random":
            changes.replaced_baselines[node.text] = [old.labels[0], new.labels[0]]
    return changes
