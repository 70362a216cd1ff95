"""Parsing of the fit's arguments, and the rules for combining features."""

import itertools

import pytest
from synthetic import make_policies

import bigglm
from bigglm.families.registry import resolve_family_and_link
from bigglm.spec.arguments import FitArguments
from bigglm.spec.features import Feature, reject_features, validate_features
from bigglm.spec.model_spec import build_spec


def build_arguments(formula="y ~ x", family="gaussian", **options):
    family, link = resolve_family_and_link(family, None)
    return FitArguments(formula=formula, family=family, link=link, **options)


@pytest.mark.parametrize(
    ("options", "expected", "is_plain"),
    [
        ({}, Feature(0), True),
        ({"cov": "HC3"}, Feature.ROBUST_ERRORS | Feature.LEVERAGE_CORRECTION, True),
        ({"family": "negative_binomial(2)"}, Feature(0), True),
        ({"family": "negative_binomial"}, Feature.FAMILY_PARAMETER, False),
        ({"family": "ordinal"}, Feature.CLASSES, False),
        ({"formula": "y ~ s(x) + (1 | g)"}, Feature.SMOOTHS | Feature.RANDOM_EFFECTS, False),
        ({"cluster": ("g",), "correlation": "independence"}, Feature.GEE | Feature.CLUSTERS, False),
    ],
)
def test_features_follow_from_the_arguments(options, expected, is_plain):
    spec = build_spec(build_arguments(**options))
    assert (spec.features, spec.is_plain) == (expected, is_plain)


def test_columns_include_weights_and_clusters_but_not_the_row_filter():
    arguments = build_arguments("y ~ . - z", weights="w", cluster=("g",), where="day > 3")
    assert build_spec(arguments, ["y", "x", "z"]).columns == ["y", "x", "w", "g"]


def test_each_feature_has_a_description():
    for feature in Feature:
        with pytest.raises(bigglm.UsageError, match=r"Scoring is not available .* with \w"):
            reject_features(feature, "Scoring", ~Feature(0), "")


def test_conflicts_are_between_pairs_of_features():
    def is_valid(features):
        try:
            validate_features(Feature(sum(feature.value for feature in features)))
        except bigglm.UsageError:
            return False
        return True

    assert not is_valid([Feature.FIRTH, Feature.PRIOR])
    for triple in itertools.combinations(Feature, 3):
        assert is_valid(triple) == all(map(is_valid, itertools.combinations(triple, 2)))


def test_estimated_theta_leaves_the_requested_family_unchanged(tmp_path):
    frame = make_policies(500).assign(count=lambda rows: rows.index % 3 * (rows.index % 7))
    model = bigglm.fit("count ~ 1", frame, family="negative_binomial")
    model.save(tmp_path / "model.bigglm")
    for spec in (model.result.spec, bigglm.load(tmp_path / "model.bigglm").result.spec):
        assert spec.arguments.family == bigglm.NegativeBinomial()
        assert spec.estimated_family_parameters == {"theta": model.family.theta}
