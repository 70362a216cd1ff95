"""The two passes of `Model.diagnose`, and the assembly of their tables."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bigglm.core.arrays import Floats
from bigglm.core.control import Control
from bigglm.diagnostics import aggregation, binned_tables
from bigglm.diagnostics.effects import build_effects_table, build_smooths_table
from bigglm.diagnostics.influence import build_influence_table
from bigglm.diagnostics.penalty_tables import build_penalty_tables
from bigglm.diagnostics.predictors import FITTED, find_factor_interactions, find_predictor_variables
from bigglm.diagnostics.result import Diagnostics, mark_approximate
from bigglm.diagnostics.sampling import SAMPLE_ROWS, SamplingPass, build_qq_table
from bigglm.execution.dataset import Dataset
from bigglm.execution.scan import open_scan
from bigglm.fitting.result import FitResult
from bigglm.prediction.evaluation import require_evaluated_rows
from bigglm.prediction.histogram import BinSketch
from bigglm.prediction.labeled_rows import LabeledRowBuilder
from bigglm.prediction.ranking import (
    BoundedValue,
    compute_concordance,
    compute_gini,
    is_offset_exposure,
)
from bigglm.prediction.residuals import Influence
from bigglm.prediction.undefined_counts import UndefinedCounts
from bigglm.spec.features import Feature

__all__ = ["Diagnostics", "diagnose_model"]

_STATISTIC_LABELS = {"gini": "Gini", "auc": "AUC"}
_BAND_COLUMNS = ["low", "high", "centre", "rows"]
_RATE_COLUMNS = [
    "exposure",
    "actual",
    "expected",
    "actual_rate",
    "expected_rate",
    "ratio",
    "std_error",
]
_NORMAL_NOTE = (
    "Limits use the normal approximation, which is inaccurate where few events are expected."
)
_BINNING_NOTE = "Similar predictions were binned; a bin on an edge is split proportionally."
_NEW_ROWS_NOTE = (
    "These are not just the rows that were fitted, so Cook's distance is how far one Newton step "
    "would move the fit if the row were added to it."
)


def diagnose_model(
    result: FitResult, unseen: str, data: Dataset, client: Any, control: Control
) -> Diagnostics:
    row_builder, predictors = (
        LabeledRowBuilder.from_result(result, unseen),
        find_predictor_variables(result),
    )
    interactions, features = (
        find_factor_interactions(result.design, predictors),
        result.spec.features,
    )
    has_leverage = not features & (Feature.CLASSES | Feature.CORRELATED_ROWS)
    influence = Influence.from_result(result) if has_leverage else None
    is_categorical, null_intercepts = Feature.CLASSES in features, result.provenance.null_coef
    with open_scan(
        data,
        result.scoring_spec.columns,
        expected_types=result.types,
        reread_count=int(not is_categorical),
        client=client,
        control=control,
    ) as scan:
        aggregation_pass = aggregation.AggregationPass(
            [scan.filter], row_builder, predictors, interactions, influence, null_intercepts
        )
        sums = scan.reduce(aggregation_pass, "diagnose")
        undefined = UndefinedCounts(int(sums.counts[aggregation.NON_ESTIMABLE]))
        undefined.emit_warnings("row", "The diagnostics leave out")
        require_evaluated_rows(nobs := sums.binned_sums[0].totals[aggregation.ROWS])
        if not is_categorical:
            starts, stride = np.cumsum([0, *sums.copies]), max(nobs / SAMPLE_ROWS, 1)
            sample = scan.reduce(SamplingPass([scan.filter], row_builder, starts, stride), "sample")

    fit_statistics, predictor_sums = result.statistics, sums.binned_sums[0].predictors
    deviance = sum(binned_sums.totals[aggregation.DEVIANCE] for binned_sums in sums.binned_sums)
    # The deviance of a perfect fit is only rounding error.
    rounding_error = 1e-20 * np.nan_to_num(fit_statistics.null_deviance, posinf=0)
    on_fitted_rows = bool(
        np.allclose(
            [nobs, deviance], [fit_statistics.nobs, fit_statistics.deviance], 1e-8, rounding_error
        )
    )
    with np.errstate(all="ignore"):
        common_statistics = {
            "nobs": nobs,
            "n_unused": sums.counts[aggregation.UNUSED],
            "exposure": sums.binned_sums[0].totals[aggregation.EXPOSURE],
            "deviance": deviance,
            "mean_deviance": deviance / nobs,
            "null_deviance": (null_deviance := sums.counts[aggregation.NULL_DEVIANCE]),
            "deviance_explained": 1 - deviance / null_deviance if null_deviance else math.nan,
        }
        if is_categorical:
            statistics, tables = _build_class_tables(
                result, aggregation_pass, sums, common_statistics
            )
        else:
            statistics, tables = _build_mean_tables(
                result, aggregation_pass, sums, common_statistics
            )
            dispersion = result.likelihood_dispersion
            tables["qq"] = build_qq_table(sample, result.spec.family, dispersion, stride == 1)
        tables["effects"] = mark_approximate(
            build_effects_table(result, predictors, predictor_sums), ""
        )
        if Feature.SMOOTHS in features:
            tables["smooths"] = build_smooths_table(result, predictors, predictor_sums)
    tables["actual_vs_expected"].attrs["dates"] = {
        predictor.name: predictor.seconds for predictor in predictors if predictor.seconds
    }
    if influence:
        influential_rows = (
            sums.influential_rows.removed if on_fitted_rows else sums.influential_rows.added
        )
        tables["influence"] = mark_approximate(
            build_influence_table(influential_rows), "" if on_fitted_rows else _NEW_ROWS_NOTE
        )
    return Diagnostics(
        statistics, on_fitted_rows, scan.pass_count, **tables, **build_penalty_tables(result)
    )


def _tabulate_predictors(
    aggregation_pass: aggregation.AggregationPass,
    binned_sums: aggregation.BinnedSums,
    dispersion: float,
) -> dict[str, pd.DataFrame]:
    tables = {
        predictor.name: binned_tables.tabulate_predictor(predictor, table_sums, dispersion)
        for predictor, table_sums in zip(
            aggregation_pass.predictors, binned_sums.predictors, strict=True
        )
    }
    for interaction, table_sums in zip(
        aggregation_pass.interactions, binned_sums.interactions, strict=True
    ):
        factors = [aggregation_pass.predictors[index] for index in interaction.predictor_indices]
        tables[":".join(predictor.name for predictor in factors)] = binned_tables.tabulate_levels(
            factors, table_sums, dispersion
        )
    return tables


def _build_mean_tables(
    result: FitResult,
    aggregation_pass: aggregation.AggregationPass,
    sums: aggregation.DiagnosticSums,
    common_statistics: Mapping[str, float],
) -> tuple[pd.Series, dict[str, pd.DataFrame]]:
    (binned_sums,), dispersion = sums.binned_sums, result.statistics.dispersion
    fitted, is_binomial = binned_sums.fitted, result.spec.family.counts_trials
    rates = binned_sums.rates if is_offset_exposure(result.scoring_spec) else fitted
    exposure, actual = rates.sums.T[[aggregation.EXPOSURE, aggregation.ACTUAL]]
    ranking_statistics = {
        "gini": compute_gini(rates, exposure, actual, sums.counts[aggregation.NEGATIVE])
    }
    ranking_statistics |= {"auc": _compute_auc(fitted)} if is_binomial else {}
    totals = {
        "actual": binned_sums.totals[aggregation.ACTUAL],
        "expected": binned_sums.totals[aggregation.EXPECTED],
        "dispersion": binned_sums.totals[aggregation.PEARSON] / common_statistics["nobs"],
    }
    by_mean, by_rate = (
        binned_tables.tabulate_bands(sketch, dispersion) for sketch in (fitted, rates)
    )
    tables = {FITTED: by_mean} | _tabulate_predictors(aggregation_pass, binned_sums, dispersion)
    stacked = pd.concat(tables, names=["predictor"])
    lift, lorenz = binned_tables.build_lift_table(rates), binned_tables.build_lorenz_table(rates)
    if math.isnan(ranking_statistics["gini"].value):
        lift, lorenz = lift.assign(lift=np.nan), lorenz[:0]
    binning_note = _get_binning_note([rates])
    deviance_table = by_mean[[*_BAND_COLUMNS, "deviance", "mean_deviance", "dispersion"]]
    return _build_statistics({**common_statistics, **totals}, ranking_statistics), {
        "deviance": mark_approximate(deviance_table, "", dispersion=dispersion),
        "residuals": mark_approximate(
            stacked[[*_BAND_COLUMNS, "exposure", "residual", "std_error", "z"]], _NORMAL_NOTE
        ),
        "actual_vs_expected": mark_approximate(
            stacked[len(by_mean) :][_BAND_COLUMNS + _RATE_COLUMNS], _NORMAL_NOTE
        ),
        "calibration": mark_approximate(by_rate[_BAND_COLUMNS + _RATE_COLUMNS], _NORMAL_NOTE),
        "lift": mark_approximate(lift, binning_note),
        "lorenz": mark_approximate(lorenz, binning_note),
        "roc": mark_approximate(
            binned_tables.build_roc_table(fitted)[: None if is_binomial else 0], binning_note
        ),
    }


def _build_class_tables(
    result: FitResult,
    aggregation_pass: aggregation.AggregationPass,
    sums: aggregation.DiagnosticSums,
    common_statistics: Mapping[str, float],
) -> tuple[pd.Series, dict[str, pd.DataFrame]]:
    """Tabulate each class against the rest, as a binomial response."""
    assert result.response_levels
    labels = pd.Index(result.response_levels.labels, name="class")
    sums_by_class, confusion = dict(zip(labels, sums.binned_sums, strict=True)), sums.confusion
    totals: Floats = np.stack([class_sums.totals for class_sums in sums.binned_sums], axis=1)
    areas, actual, expected = (
        [_compute_auc(class_sums.fitted) for class_sums in sums.binned_sums],
        *totals[[aggregation.ACTUAL, aggregation.EXPECTED]],
    )
    columns = {
        "actual": actual,
        "expected": expected,
        "ratio": actual / expected,
        "z": (actual - expected) / np.sqrt(totals[aggregation.VARIANCE]),
        "deviance": totals[aggregation.DEVIANCE],
        "recall": confusion.diagonal() / confusion.sum(axis=1),
        "precision": confusion.diagonal() / confusion.sum(axis=0),
        "auc": [area.value for area in areas],
    }
    defined_areas = pd.DataFrame(areas).dropna()
    ranking_statistics = {
        "auc": BoundedValue(defined_areas["value"].mean(), defined_areas["error"].max())
    }
    calibration = pd.concat(
        {
            label: binned_tables.tabulate_bands(class_sums.fitted, 1)
            for label, class_sums in sums_by_class.items()
        },
        names=["class"],
    )
    tables = {
        label: _tabulate_predictors(aggregation_pass, class_sums, 1)
        for label, class_sums in sums_by_class.items()
    }
    class_tables = {
        (name, label): tables[label][name] for name in tables[labels[0]] for label in labels
    }
    stacked = pd.concat(
        class_tables or {("", ""): calibration.droplevel(0)[:0]}, names=["predictor", "class"]
    )
    curves = {
        label: binned_tables.build_roc_table(class_sums.fitted)
        for label, class_sums in sums_by_class.items()
    }
    binning_note = _get_binning_note([class_sums.fitted for class_sums in sums.binned_sums])
    return _build_statistics(
        {**common_statistics, "accuracy": confusion.trace() / confusion.sum()}, ranking_statistics
    ), {
        "classes": mark_approximate(pd.DataFrame(columns, labels), ""),
        "confusion": mark_approximate(
            pd.DataFrame(confusion, labels.rename("actual"), labels.rename("likeliest")), ""
        ),
        "actual_vs_expected": mark_approximate(
            stacked[[*_BAND_COLUMNS, *_RATE_COLUMNS, "z"]], _NORMAL_NOTE
        ),
        "calibration": mark_approximate(calibration[_BAND_COLUMNS + _RATE_COLUMNS], _NORMAL_NOTE),
        "roc": mark_approximate(pd.concat(curves, names=["class", "point"]), binning_note),
    }


def _get_binning_note(sketches: Sequence[BinSketch]) -> str:
    return _BINNING_NOTE if any((sketch.low < sketch.high).any() for sketch in sketches) else ""


def _compute_auc(fitted: BinSketch) -> BoundedValue:
    trials, successes = fitted.sums.T[[aggregation.WEIGHT, aggregation.ACTUAL]]
    return compute_concordance(fitted, trials - successes, successes)


def _build_statistics(
    common_statistics: Mapping[str, float], ranking_statistics: Mapping[str, BoundedValue]
) -> pd.Series:
    errors = {
        name: statistic.error
        for name, statistic in ranking_statistics.items()
        if not math.isnan(statistic.error)
    }
    bounds = [
        f"The {_STATISTIC_LABELS[name]} is within {_format_upper_bound(error)} of its exact value."
        for name, error in errors.items()
        if error
    ]
    statistics = pd.Series(
        {
            **common_statistics,
            **{name: statistic.value for name, statistic in ranking_statistics.items()},
        }
    )
    statistics.attrs = {"approximate": " ".join(bounds), "errors": errors}
    return statistics


def _format_upper_bound(bound: float) -> str:
    """Round `bound` up to one significant digit."""
    unit = 10.0 ** math.floor(math.log10(bound))
    return f"{math.ceil(bound / unit) * unit:.1g}"
