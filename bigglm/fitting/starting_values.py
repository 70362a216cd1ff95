"""Closed-form starting values, from the data profile and the pilot sample."""

import numpy as np

from bigglm.core.arrays import Floats
from bigglm.design.blocks import Block
from bigglm.design.data_profile import DataProfile
from bigglm.design.design import Design
from bigglm.design.factors import COUNT, OFFSET, RESPONSE, WEIGHT, sum_by_level
from bigglm.design.matrix import DesignMatrix
from bigglm.families.likelihood import ResponseModel
from bigglm.fitting.categorical_likelihood import CategoricalLikelihood
from bigglm.optimize.penalties import RidgePenalty

# Prior standard deviations for a fit to the pilot, in units of the link scale: of a level around
# its one-way effect, of any other indicator, and of a numeric effect per standard deviation.
_LEVEL_PRIOR_SCALE, _INDICATOR_PRIOR_SCALE, _NUMERIC_PRIOR_SCALE = 0.15, 0.5, 2.0


def compute_dense_centres(design: Design, pilot: Block, column_count: int) -> Floats:
    """Return the pilot's means of the dense columns, or zeros in a model without an intercept."""
    if not design.formula.has_intercept:
        return np.zeros(column_count)
    columns = pilot.columns.numbers[:column_count]
    return np.array([column.mean(dtype=np.float64) for column in columns])


def compute_intercept(model: ResponseModel, profile: DataProfile, pilot: Block) -> float:
    """Return a constant that, with the offsets, puts the means in range and near their average."""
    if pilot.offset is None:
        return model.eta
    intercept = model.eta - profile.totals[OFFSET] / profile.weight
    if not model.boundaries:
        return float(intercept)
    min_offset, max_offset = float(pilot.offset.min()), float(pilot.offset.max())
    bounds = [b.eta - (min_offset if b.side > 0 else max_offset) for b in model.boundaries]
    if len(bounds) == 2:
        return sum(bounds) / 2
    (boundary,) = model.boundaries
    side = boundary.side
    return float(side * max(side * intercept, side * bounds[0] + abs(model.eta - boundary.eta)))


def compute_class_predictors(
    likelihood: CategoricalLikelihood, profile: DataProfile, pilot: Block
) -> Floats:
    """Return constant linear predictors that reproduce the pilot's class frequencies."""
    class_count = len(likelihood.predictors_design.maps) + 1
    class_weights = np.bincount(pilot.y, pilot.weight, class_count).astype(float)
    class_weights += 0.5 * profile.weight / profile.nobs
    predictors = likelihood.family.compute_constant_predictors(likelihood.link, class_weights)
    if pilot.offset is None:
        return predictors
    return np.asarray(predictors + profile.totals[OFFSET] / profile.weight)


def compute_prior_scales(matrix: DesignMatrix, pilot: Block) -> Floats:
    """Return a prior standard deviation for each coefficient, infinite for the intercept."""
    layout, design = matrix.layout, matrix.layout.design
    centres = np.concatenate([matrix.centres, np.zeros(len(layout.multipliers))])
    deviations = [
        np.sqrt(np.mean((column - centre) ** 2)) or 1.0
        for column, centre in zip(pilot.columns.numbers, centres, strict=True)
    ]
    indices, scales = layout.get_numeric_indices(), np.full(design.size, _INDICATOR_PRIOR_SCALE)
    scales[indices >= 0] = _NUMERIC_PRIOR_SCALE / np.array(deviations)[indices[indices >= 0]]
    scales[: design.formula.has_intercept] = np.inf
    return scales


def build_pilot_ridge(
    matrix: DesignMatrix,
    model: ResponseModel,
    profile: DataProfile,
    pilot: Block,
    origin: Floats,
    variance_scale: float,
) -> RidgePenalty:
    """Return a prior for the pilot's fit, centred on each level's one-way effect in all rows.

    `origin` has the constant coefficients. `variance_scale` is the dispersion times the number of
    rows that one pilot row represents.
    """
    design, centre = matrix.layout.design, origin.copy()
    scales = compute_prior_scales(matrix, pilot)
    for term in design.terms:
        index = term.variables[0]
        if len(term.variables) > 1 or index not in profile.level_counts or model.boundaries:
            continue
        factor, counts = design.get_factor(index), profile.level_counts[index]
        if factor.contrast != "treatment":
            continue
        sums = sum_by_level(factor.lookup_levels(counts.values), counts.sums)
        effects = _compute_one_way_effects(sums, model, profile, pilot.offset is not None)
        if np.isfinite(effects).all():
            if term.uses_all_levels[0]:
                centre[term.coefficient_slice] += effects
            else:
                centre[term.coefficient_slice] += effects[1:] - effects[0]
                centre[design.get_constant_slice()] += effects[0]
            scales[term.coefficient_slice] = _LEVEL_PRIOR_SCALE
    link_scale = model.link_scale
    if model.is_quadratic:  # The identity link has no scale other than the response's.
        link_scale = max(link_scale, 10 * np.std(pilot.y))
    return RidgePenalty(variance_scale / (scales * link_scale) ** 2, centre)


def _compute_one_way_effects(
    sums: Floats, model: ResponseModel, profile: DataProfile, has_offset: bool
) -> Floats:
    """Return each level's linear predictor minus the overall one, ignoring the other terms."""
    totals = profile.totals
    # Shrinking towards the overall mean keeps a level without events finite.
    prior_weight = 0.3 * totals[WEIGHT] / totals[COUNT]
    if model.has_asymptotes:
        prior_weight = max(prior_weight, min(0.3 / model.weight, 100 * prior_weight))
    means = (sums[:, RESPONSE] + prior_weight * model.mean) / (sums[:, WEIGHT] + prior_weight)
    offsets = sums[:, OFFSET] / sums[:, WEIGHT] - totals[OFFSET] / totals[WEIGHT]
    with np.errstate(all="ignore"):
        return np.asarray(model.link.link(means) - model.eta - has_offset * offsets)
