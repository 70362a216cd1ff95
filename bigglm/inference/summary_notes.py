"""The title, notes and warnings of a model summary."""

import math
from collections.abc import Iterator

import numpy as np

from bigglm.core.arrays import Mask
from bigglm.errors import format_list
from bigglm.families.parameters import POWER_RANGE
from bigglm.fitting.result import FitResult
from bigglm.prediction.intervals import get_test_df
from bigglm.spec.features import Feature
from bigglm.spec.penalties import ElasticNet

PERFECT_FIT_MESSAGE = (
    "Perfect fit: the residuals are rounding error, so standard errors, tests and intervals are "
    "NaN. Check whether a predictor is computed from the response."
)


def format_title(result: FitResult) -> str:
    spec, features = result.spec, result.spec.features
    model_type = (
        "GEE" if spec.arguments.correlation else ("GAM" if Feature.SMOOTHS in features else "GLM")
    )
    model_type += "M" * (Feature.RANDOM_EFFECTS in features)
    return f"{model_type}: {spec.arguments.family.name} family, {spec.link} link"


def select_names(result: FitResult, mask: Mask) -> list[str]:
    return [result.names[index] for index in np.flatnonzero(mask[: len(result.names)])]


def build_notes(result: FitResult) -> list[str]:
    statistics, design, coefficients = result.statistics, result.design, result.coefficients
    lines = list(_iterate_method_notes(result))
    if cluster := result.spec.arguments.cluster:
        descriptions = (
            f"{name} ({cluster_count:,} clusters)"
            for name, cluster_count in zip(cluster, statistics.cluster_counts, strict=False)
        )
        lines.append(f"Standard errors are clustered by {' and '.join(descriptions)}.")
        if df := get_test_df(result):
            lines.append(f"Tests and intervals use t with {df:,} degrees of freedom.")
    elif result.spec.is_robust:
        lines.append(f"Standard errors are robust ({result.spec.arguments.cov}).")
    if statistics.n_dropped:
        causes = format_list(
            [f"{name} {count:,}" for name, count in statistics.dropped_by_column.items()]
        )
        lines.append(f"Rows dropped for missing values: {statistics.n_dropped:,} ({causes}).")
    if empty_terms := [term.label for term in design.terms if not term.size]:
        lines.append(
            f"No coefficients, because a factor has only one level: {format_list(empty_terms)}."
        )
    if coefficients.aliased.any():
        aliased = select_names(result, coefficients.aliased)
        lines.append(f"Aliased with earlier columns, so not estimated: {format_list(aliased)}.")
    if changes := result.provenance.changes:
        for name, (old, new) in changes.replaced_baselines.items():
            lines.append(f"The baseline of {name} is now {new!r}, and was {old!r}.")
    if beyond_knot_counts := result.provenance.profile.beyond_knot_counts:
        splines = format_list([f"{name} {count:,}" for name, count in beyond_knot_counts.items()])
        lines.append(f"Rows beyond the boundary knots, where a spline extrapolates: {splines}.")
    return lines + list(collect_warnings(result).values())


def collect_warnings(result: FitResult) -> dict[str, str]:
    """Return the warning messages for a fit, keyed by category."""
    messages = {}
    if names := select_names(result, result.coefficients.separated):
        messages["separation"] = (
            f"Separation: no finite estimate for {format_list(names)}. Some rows are fitted "
            "perfectly, as in a level with no events. Predictions and the other coefficients are "
            "valid; to estimate these, pool such levels with C(x, min_count=)."
        )
    if result.statistics.on_boundary:
        messages["boundary"] = (
            "The optimum lies on the boundary: some fitted means are at a limit of their range, "
            f"so the standard errors are not reliable. The {result.spec.link} link allows this; "
            "the family's default link avoids it."
        )
    if boundary_notes := " ".join(_iterate_boundary_notes(result)):
        messages["limit"] = boundary_notes
    if result.is_perfect_fit:
        messages["perfect_fit"] = PERFECT_FIT_MESSAGE
    elif message := _describe_undefined_variances(result):
        messages["variance"] = message
    return messages


def _describe_undefined_variances(result: FitResult) -> str | None:
    spec, coefficients = result.spec, result.coefficients
    if not spec.is_robust:
        return None
    is_withheld = np.isnan(coefficients.covariance.diagonal_part)
    if spec.arguments.cov in ("HC2", "HC3") and is_withheld.all():
        return (
            f"{spec.arguments.cov} standard errors are NaN: a row has leverage one, as the only "
            "row of a level does. Pool such levels with C(x, min_count=), or use cov='HC1'."
        )
    names = select_names(result, np.isnan(result.std_error) & ~coefficients.aliased & ~is_withheld)
    if not names:
        return None
    return (
        f"The robust variance is zero or negative for {format_list(names)}, so standard errors "
        "and tests are NaN. Each depends on too few clusters or rows, as when a term has a "
        "coefficient for each cluster. Remove that term, or cluster by another column."
    )


def _iterate_method_notes(result: FitResult) -> Iterator[str]:
    spec, hyperparameters, family = result.spec, result.hyperparameters, result.spec.family
    if result.response_levels is not None:
        labels = result.response_levels.labels
        if not family.has_classes:
            yield f"Success is {labels[1]!r}, and failure {labels[0]!r}."
        elif family.is_ordered:
            yield (
                "P(Y <= k) = F(threshold - x·b), with the classes in the order "
                f"{format_list(labels)}."
            )
        else:
            yield f"The reference class is {labels[0]!r}."
    if theta := spec.estimated_family_parameters.get("theta"):
        yield f"Theta is estimated as {theta:.6g}, and the standard errors treat it as known."
    if power := spec.estimated_family_parameters.get("power"):
        yield f"The power is estimated as {power:.6g}, jointly with the dispersion."
        if hyperparameters.likelihood_dispersion:
            yield (
                "Standard errors use Pearson's dispersion; loglik and model.dispersion have its "
                f"maximum-likelihood estimate, {hyperparameters.likelihood_dispersion:.6g}."
            )
    if isinstance(penalty := spec.arguments.penalty, ElasticNet):
        selection_notes = {
            "cv": f", chosen by {penalty.folds}-fold cross-validation",
            "path": ", the path's last",
        }
        slopes = result.coefficients.centred[result.predictors_design.term_indices >= 0]
        yield (
            f"Penalty: {penalty.name} with alpha {hyperparameters.alpha:.6g}"
            f"{selection_notes.get(str(penalty.alpha), '')}; "
            f"{np.count_nonzero(slopes):,} of {len(slopes):,} coefficients are nonzero."
        )
        if hyperparameters.alpha:
            yield (
                "Penalized estimates are biased by design, so they have no standard errors or "
                "p-values."
            )
    if spec.arguments.bounds and not hyperparameters.alpha:
        active_names = select_names(result, np.isnan(result.coefficients.covariance.diagonal_part))
        yield (
            f"At a bound, and treated as fixed: {format_list(active_names)}."
            if active_names
            else "No bound is active."
        )
    if spec.arguments.penalty == "firth":
        yield "Firth's penalty keeps the estimates finite. The deviance excludes the penalty."
    if prior := spec.arguments.prior:
        yield f"Posterior modes and curvature, under normal priors of scale {prior.scale:g}."
    if hyperparameters.edf:
        edf_list = format_list(
            [f"{label} {edf:.2f}" for label, edf in hyperparameters.edf.items()], 30
        )
        yield f"Effective degrees of freedom: {edf_list}."
    design = result.design
    for term in filter(design.is_random, design.terms):
        yield (
            f"Random intercepts of {term.label}: {term.size - 1:,} groups, "
            f"standard deviation {hyperparameters.random_sd[term.label]:.6g}."
        )
    if hyperparameters.random_sd and spec.is_quadratic:
        yield "The variances and the log-likelihood are those of REML."
    if Feature.CORRELATED_ROWS in spec.features:
        correlation = hyperparameters.working_correlation
        yield f"Working correlation: {spec.arguments.correlation}, {correlation:.6g}."


def _iterate_boundary_notes(result: FitResult) -> Iterator[str]:
    parameters = result.spec.estimated_family_parameters
    if parameters.get("theta") == math.inf:
        yield "No overdispersion: theta is infinite, so this is the Poisson fit."
    if (power := parameters.get("power")) in POWER_RANGE:
        suggested_family = "gamma" if power == POWER_RANGE[1] else "quasipoisson"
        yield f"The power is at the end of its range, {power}. Try the {suggested_family} family."
    if zero_variance_labels := [
        label for label, sd in result.hyperparameters.random_sd.items() if not sd
    ]:
        yield (
            f"The variance of {format_list(zero_variance_labels)} is zero: its groups differ no "
            "more than sampling error explains."
        )
