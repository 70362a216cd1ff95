"""The features that a model may have beyond a plain fit, and which of them can be combined."""

import enum

from bigglm.errors import UsageError


class Feature(enum.Flag):
    """The options of a model that decide how it is fitted and which operations support it."""

    CLASSES = enum.auto()
    FAMILY_PARAMETER = enum.auto()
    ELASTIC_NET = enum.auto()
    PENALTY_PATH = enum.auto()
    FIRTH = enum.auto()
    PRIOR = enum.auto()
    BOUNDS = enum.auto()
    SMOOTHS = enum.auto()
    RANDOM_EFFECTS = enum.auto()
    GEE = enum.auto()
    CORRELATED_ROWS = enum.auto()
    ROBUST_ERRORS = enum.auto()
    LEVERAGE_CORRECTION = enum.auto()
    CLUSTERS = enum.auto()
    FREQUENCY_WEIGHTS = enum.auto()


# These leave the estimates those of maximum likelihood.
PLAIN_FEATURES = (
    Feature.ROBUST_ERRORS
    | Feature.LEVERAGE_CORRECTION
    | Feature.CLUSTERS
    | Feature.FREQUENCY_WEIGHTS
)

_DESCRIPTIONS = {
    Feature.CLASSES: "a multinomial or ordinal family",
    Feature.FAMILY_PARAMETER: "an estimated theta or power",
    Feature.ELASTIC_NET: "an elastic net",
    Feature.PENALTY_PATH: "a path of penalties",
    Feature.FIRTH: "Firth's penalty",
    Feature.PRIOR: "a prior",
    Feature.BOUNDS: "bounds",
    Feature.SMOOTHS: "smooths",
    Feature.RANDOM_EFFECTS: "random intercepts",
    Feature.GEE: "a working correlation",
    Feature.CORRELATED_ROWS: "an exchangeable or AR(1) correlation",
    Feature.ROBUST_ERRORS: "robust errors",
    Feature.LEVERAGE_CORRECTION: "HC2 or HC3",
    Feature.CLUSTERS: "clustered errors",
    Feature.FREQUENCY_WEIGHTS: "frequency weights",
}
_ONE_PENALTY_REMEDY = "Each defines a separate penalty. Choose one."
_SPLINE_REMEDY = "Use bs() or ns() in place of s()."
_PENALIZED_TERMS = Feature.SMOOTHS | Feature.RANDOM_EFFECTS
_SANDWICH_ERRORS = Feature.ROBUST_ERRORS | Feature.CLUSTERS
# (feature, the features that it excludes, remedy)
_CONFLICTS = (
    (Feature.ELASTIC_NET, Feature.PRIOR | _PENALIZED_TERMS, _ONE_PENALTY_REMEDY),
    (Feature.FIRTH, Feature.PRIOR | _PENALIZED_TERMS, _ONE_PENALTY_REMEDY),
    (Feature.PRIOR, _PENALIZED_TERMS, _ONE_PENALTY_REMEDY),
    (
        Feature.ELASTIC_NET,
        _SANDWICH_ERRORS,
        "Its estimates are biased by the penalty, and have no standard errors.",
    ),
    (
        Feature.FAMILY_PARAMETER,
        Feature.PENALTY_PATH | Feature.FIRTH | Feature.RANDOM_EFFECTS | Feature.GEE,
        "Estimate it in a simpler model and pass its value, as in negative_binomial(2).",
    ),
    (
        Feature.CLASSES,
        Feature.FIRTH,
        "Use a prior, as in NormalPrior(2.5), to keep the estimates finite.",
    ),
    (Feature.CLASSES, Feature.SMOOTHS, _SPLINE_REMEDY),
    (
        Feature.CLASSES,
        Feature.RANDOM_EFFECTS | Feature.GEE,
        "Use cluster= alone for errors that allow for the groups.",
    ),
    (Feature.CLASSES, Feature.LEVERAGE_CORRECTION, "Use cov='HC1'."),
    (Feature.BOUNDS, _PENALIZED_TERMS | Feature.GEE, "Remove the bounds."),
    (
        Feature.RANDOM_EFFECTS,
        _SANDWICH_ERRORS,
        "The random intercepts already model the groups. Choose one.",
    ),
    (
        Feature.GEE,
        Feature.FIRTH | Feature.PRIOR,
        "Estimating equations have no likelihood to add it to.",
    ),
    (Feature.GEE, Feature.SMOOTHS, _SPLINE_REMEDY),
    (Feature.GEE, Feature.ROBUST_ERRORS, "GEE always gives Huber-White errors. Remove cov."),
    (Feature.CLUSTERS, Feature.LEVERAGE_CORRECTION, "Use cov='HC1', the default."),
    (Feature.CORRELATED_ROWS, Feature.FREQUENCY_WEIGHTS, "Repeat the rows, or use weights."),
)


def validate_features(features: Feature) -> None:
    """Raise `UsageError` for the first pair of `features` that cannot be combined."""
    for feature, excluded, remedy in _CONFLICTS:
        if feature in features:
            for other in features & excluded:
                raise UsageError(
                    f"A model cannot have both {_DESCRIPTIONS[feature]} and "
                    f"{_DESCRIPTIONS[other]}. {remedy}"
                )


def reject_features(features: Feature, operation: str, unsupported: Feature, remedy: str) -> None:
    """Raise `UsageError` if one of `features` is `unsupported` by `operation`."""
    for feature in features & unsupported:
        raise UsageError(
            f"{operation} is not available for a model with {_DESCRIPTIONS[feature]}. {remedy}"
        )
