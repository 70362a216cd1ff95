"""Compare models: tests between nested models, and a ranking of any models on common rows."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bigglm.core.arrays import Floats
from bigglm.core.columns import Batch
from bigglm.core.control import Control
from bigglm.design.factors import OFFSET
from bigglm.errors import DataError, UsageError
from bigglm.execution.dataset import Dataset
from bigglm.execution.reduction import Stage, UnitContext
from bigglm.execution.scan import open_scan
from bigglm.fitting.result import FitResult
from bigglm.formula.nodes import get_column_names
from bigglm.inference.anova import compute_deviance_tests, substitute_clustered_tests
from bigglm.inference.hypotheses import compute_submodel_test
from bigglm.inference.tables import compute_information_criterion
from bigglm.prediction.labeled_rows import LabeledRowBuilder, LabeledRows
from bigglm.prediction.undefined_counts import UndefinedCounts
from bigglm.spec.features import Feature

_RANKING_HINT = "To rank any models on hold-out rows, pass data=."


def compare_nested(results: Sequence[FitResult]) -> pd.DataFrame:
    if len(results) < 2:
        raise UsageError(
            f"compare needs at least 2 models, as in compare(smaller, larger), not {len(results)}."
        )
    for number, pair in enumerate(itertools.pairwise(results), 2):
        _require_comparable(*pair, f"Models {number - 1} and {number}")
    parameter_counts = np.array([result.parameter_count for result in results], float)
    # An estimated family parameter or variance changes the scale of the deviance.
    is_plain = all(result.spec.is_plain for result in results)
    fit_statistics = [result.statistics for result in results]
    deviances = np.array(
        [
            statistics.deviance if is_plain else -2 * statistics.loglik
            for statistics in fit_statistics
        ]
    )
    if np.isnan(deviances).any():
        raise UsageError(
            f"The {results[0].spec.family} family has no likelihood here, which a test between "
            f"such models needs. Test a term with wald_test(term). {_RANKING_HINT}"
        )
    df = np.diff(parameter_counts, prepend=np.nan)
    deviance_changes = -np.diff(deviances, prepend=np.nan)
    for index in np.flatnonzero(deviance_changes * np.sign(df) < -1e-7 * np.abs(deviances) - 1e-9):
        raise UsageError(
            f"Models {index} and {index + 1} are not nested: the larger fits worse. {_RANKING_HINT}"
        )
    largest = results[int(parameter_counts.argmax())]
    table = compute_deviance_tests(df, deviance_changes, largest, is_scaled=not is_plain)
    if largest.spec.arguments.cluster:
        tests = itertools.starmap(_compute_clustered_test, itertools.pairwise(results))
        table = substitute_clustered_tests(table, [(np.nan, np.nan), *tests])
    table["df_resid"] = [result.df_resid for result in results]
    table["residual_deviance"] = [statistics.deviance for statistics in fit_statistics]
    table["aic"] = [compute_information_criterion(result, 2) for result in results]
    return table.set_axis(_build_model_index(results))


def _compute_clustered_test(first: FitResult, second: FitResult) -> tuple[float, float]:
    """Return the Wald test of the coefficients that only the larger model has, or NaN."""
    smaller, larger = sorted((first, second), key=lambda result: result.rank)
    has_same_offsets = smaller.spec.offsets == larger.spec.offsets
    if not (
        larger.spec.arguments.cluster
        and has_same_offsets
        and set(smaller.names) <= set(larger.names)
    ):
        return np.nan, np.nan
    is_tested = ~np.isin(larger.names, smaller.names)
    return compute_submodel_test(
        larger, is_tested, np.zeros_like(is_tested), larger.rank - smaller.rank
    )


def _build_model_index(results: Sequence[FitResult]) -> pd.Index:
    labels = [" ".join(result.spec.arguments.formula.split()) for result in results]
    if len(set(labels)) < len(labels):
        labels = [f"{number}: {label}" for number, label in enumerate(labels, 1)]
    return pd.Index(labels, name="model")


def _get_reml_coefficients(result: FitResult) -> tuple[str, ...] | None:
    """Return the fixed coefficients that REML integrates out, or None without REML."""
    is_reml = result.spec.is_quadratic and result.hyperparameters.random_sd
    return tuple(sorted(result.names)) if is_reml else None


def _get_class_labels(result: FitResult) -> tuple[str, ...]:
    has_classes = result.spec.family.has_classes
    return (
        tuple(sorted(result.response_levels.labels))
        if result.response_levels and has_classes
        else ()
    )


def _require_comparable(first: FitResult, second: FitResult, pair_label: str) -> None:
    for result in (first, second):
        result.reject_features(
            "A likelihood-ratio test",
            Feature.ELASTIC_NET
            | Feature.FIRTH
            | Feature.PRIOR
            | Feature.BOUNDS
            | Feature.SMOOTHS
            | Feature.GEE,
            _RANKING_HINT,
        )
    if _get_reml_coefficients(first) != _get_reml_coefficients(second):
        raise UsageError(
            f"{pair_label} are not comparable: restricted likelihoods (REML) are comparable only "
            "between mixed models with the same fixed terms. Test those with wald_test(term)."
        )
    if (
        len(
            {
                (result.spec.arguments.family.name, result.spec.link.name)
                for result in (first, second)
            }
        )
        > 1
    ):
        raise UsageError(
            f"{pair_label} differ in family or link, so they are not nested. {_RANKING_HINT}"
        )
    if _get_class_labels(first) != _get_class_labels(second):
        raise UsageError(f"{pair_label} have different classes. Fit both to the same response.")
    first_profile, second_profile = first.provenance.profile, second.provenance.profile
    scale = first_profile.weight * np.abs(first_profile.response_range).max()
    has_same_totals = np.allclose(
        first_profile.totals[:OFFSET], second_profile.totals[:OFFSET], 1e-11, 1e-13 * scale
    )
    # Equal counts of dropped rows do not imply that the same rows were dropped.
    has_nested_drops = (
        first_profile.dropped_by_column <= second_profile.dropped_by_column
        or second_profile.dropped_by_column <= first_profile.dropped_by_column
    )
    if not (
        has_same_totals
        and (has_nested_drops or first_profile.n_dropped != second_profile.n_dropped)
        and _has_same_rows(first, second)
    ):
        counts = [
            f"{profile.nobs:,.0f} rows, {profile.n_dropped:,} dropped"
            for profile in (first_profile, second_profile)
        ]
        raise UsageError(
            f"{pair_label} were fitted to different rows, responses or weights "
            f"({'; '.join(counts)}). Fit both to the same rows, as with where='!is.na(x)'. "
            f"{_RANKING_HINT}"
        )


def _has_same_rows(first: FitResult, second: FitResult) -> bool:
    """Compare responses, filters and level sums, since a matched design fixes the totals."""
    if set(get_column_names(*first.spec.response)) != set(get_column_names(*second.spec.response)):
        return False
    first_profile, second_profile = first.provenance.profile, second.provenance.profile
    # Two filters can select the same rows if one of them replaces the dropping of missing values.
    conditions = {first.spec.where, second.spec.where} - {None}
    if len(conditions) == 2 and first_profile.n_dropped == second_profile.n_dropped:
        return False
    sums = [
        {
            counts.name: np.sort(counts.sums[:, :OFFSET], axis=0)
            for counts in profile.level_counts.values()
        }
        for profile in (first_profile, second_profile)
    ]
    scale = first_profile.weight * np.abs(first_profile.response_range).max()
    common_sums = [
        (level_sums, sums[1][name]) for name, level_sums in sums[0].items() if name in sums[1]
    ]
    return all(
        first_sums.shape == second_sums.shape
        and np.allclose(first_sums, second_sums, 1e-9, 1e-12 * scale)
        for first_sums, second_sums in common_sums
    )


def rank_models(
    results: Sequence[FitResult], data: Dataset, client: Any, control: Control
) -> pd.DataFrame:
    if not results:
        raise UsageError("compare needs at least 1 model, as in compare(first, second, data=rows).")
    if len(set(map(_get_class_labels, results))) > 1:
        raise UsageError(
            "A multinomial or ordinal model is comparable only with models of the same classes. "
            "Use each model's evaluate(data)."
        )
    columns = list(
        dict.fromkeys(name for result in results for name in result.scoring_spec.columns)
    )
    types = {name: dtype for result in results for name, dtype in result.types.items()}
    row_builders = [LabeledRowBuilder.from_result(result, "nan") for result in results]
    with open_scan(data, columns, expected_types=types, client=client, control=control) as scan:
        totals = scan.reduce(_DeviancePass([scan.filter], row_builders), "compare")
    nobs, deviance, common_deviance, non_estimable = totals.T
    UndefinedCounts(int(non_estimable.max())).emit_warnings("row", "The comparison leaves out")
    if not nobs[0]:
        raise DataError("No rows are left that all the models can score. Check levels and filters.")
    table = pd.DataFrame({"nobs": nobs, "deviance": deviance, "mean_deviance": deviance / nobs})
    if len({result.spec.family.name for result in results}) > 1:
        table["common_deviance"] = common_deviance
    table["rank"] = pd.Series(common_deviance).rank(method="min").astype("Int64")
    table["aic"] = [compute_information_criterion(result, 2) for result in results]
    # AICs are not comparable across different rows, or between REML and maximum likelihood.
    is_aic_comparable = (
        len({(result.statistics.nobs, _get_reml_coefficients(result)) for result in results}) == 1
    )
    table["aic_rank"] = (
        table["aic"]
        .where(np.full(len(table), is_aic_comparable))
        .rank(method="min")
        .astype("Int64")
    )
    return table.set_axis(_build_model_index(results))


def _get_response_and_weights(
    row_builder: LabeledRowBuilder, labeled_rows: LabeledRows
) -> list[Floats]:
    """Return the response and the weights, with class codes in sorted label order."""
    response_levels = row_builder.frame_builder.response_levels
    if row_builder.predictor.categorical_likelihood is None or response_levels is None:
        return [labeled_rows.y, labeled_rows.weight]
    class_codes = np.unique(response_levels.labels, return_inverse=True)[1]
    return [class_codes[labeled_rows.y.astype(np.int64)].astype(float), labeled_rows.weight]


@dataclass(frozen=True)
class _DeviancePass:
    """Sums deviances on the rows that every model can predict.

    The result is (models, 4): nobs, the deviance in the model's family, the deviance in the first
    model's family, and the count of non-estimable rows.
    """

    stages: Sequence[Stage]
    row_builders: Sequence[LabeledRowBuilder]

    def map_unit(self, items: Iterator[Batch], context: UnitContext) -> Floats:
        totals = np.zeros((len(self.row_builders), 4))
        for batch in items:
            rows_by_model = self._build_labeled_rows(batch)
            totals[:, 3] += [
                labeled_rows.undefined_counts.non_estimable for labeled_rows in rows_by_model
            ]
            if retained_indices := [
                labeled_rows.retained_indices
                for labeled_rows in rows_by_model
                if labeled_rows.retained_indices is not None
            ]:
                rows_by_model = self._build_labeled_rows(
                    batch.take(functools.reduce(np.intersect1d, retained_indices))
                )
            first = rows_by_model[0]
            responses = list(
                map(_get_response_and_weights, self.row_builders, rows_by_model, strict=True)
            )
            for model_totals, labeled_rows, response in zip(
                totals, rows_by_model, responses, strict=True
            ):
                if not np.allclose(response, responses[0], 1e-12, 0):
                    raise UsageError(
                        "The models differ in their response or weights, so their deviances are "
                        "not comparable. Use each model's evaluate(data), or diagnose(data) for "
                        "lift."
                    )
                deviance = common_deviance = labeled_rows.terms.deviance @ labeled_rows.weight
                family = first.spec.family
                if labeled_rows.spec.family.name != family.name and not family.has_classes:
                    with np.errstate(all="ignore"):
                        eta = first.spec.link.link(labeled_rows.mean)
                    common_deviance = replace(first, eta=eta).terms.deviance @ labeled_rows.weight
                model_totals[:3] += np.array(
                    [labeled_rows.frequency.sum(), deviance, common_deviance]
                )
        return totals

    def _build_labeled_rows(self, batch: Batch) -> list[LabeledRows]:
        return [
            row_builder(
                replace(
                    batch,
                    columns={
                        name: batch.columns[name] for name in row_builder.frame_builder.spec.columns
                    },
                )
            )
            for row_builder in self.row_builders
        ]

    def merge(self, left: Floats, right: Floats) -> Floats:
        return left + right
