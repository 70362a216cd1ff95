"""Multinomial and ordinal likelihoods: derivatives, probit quadrature and separation."""

import numpy as np
import pytest
from scipy import optimize, special
from synthetic import make_responses

import bigglm
from bigglm.families.registry import resolve_family, resolve_link

FAMILY_LINK_PAIRS = [("multinomial", "logit"), ("multinomial", "probit")]
FAMILY_LINK_PAIRS += [("ordinal", link) for link in ("logit", "probit", "cloglog", "cauchit")]
parametrize_family_and_link = pytest.mark.parametrize(("family", "link"), FAMILY_LINK_PAIRS)


def compute_log_probability(differences, point_count=4001, half_width=40):
    """Return the log-probability that a class has the largest normal utility.

    `differences` holds its mean utility minus that of each other class. The integral is evaluated
    by the trapezoid rule on [-half_width, half_width].
    """
    t, step = np.linspace(-half_width, half_width, point_count, retstep=True)
    log_integrand = special.log_ndtr(np.add.outer(differences, t)).sum(axis=0) - t**2 / 2
    return special.logsumexp(log_integrand, axis=-1) + np.log(step / np.sqrt(2 * np.pi))


@parametrize_family_and_link
@pytest.mark.parametrize("label", range(4))
def test_derivatives_match_finite_differences(family, link, label):
    family, link = resolve_family(family), resolve_link(link)
    eta = np.sort(np.random.default_rng(0).normal(0, 2, (3, 50)), axis=0) + np.arange(3)[:, None]
    eta = eta[max(label - 1, 0) : label + 1] if family.is_ordered else eta

    def compute_terms(eta):
        if family.is_ordered:
            return family.compute_class_terms(link, label, eta)
        return family.compute_terms(link, np.full(50, label), eta)

    center = compute_terms(eta)
    for (j, k), curvature in center.curvature.items():
        step = 1e-5 * np.eye(len(eta))[:, [j]]
        above, below = compute_terms(eta + step), compute_terms(eta - step)
        np.testing.assert_allclose(
            (below.deviance - above.deviance) / 4e-5, center.score[j], 1e-6, 1e-7
        )
        np.testing.assert_allclose((below.score[k] - above.score[k]) / 2e-5, curvature, 1e-5, 1e-6)


@pytest.mark.parametrize("class_count", [2, 3, 5, 10, 25])
@pytest.mark.parametrize("scale", [0, 1, 3, 10])
def test_probit_quadrature(class_count, scale):
    eta = np.random.default_rng(class_count).normal(0, scale, (class_count - 1, 40)).clip(-30, 30)
    actual = (
        bigglm.Multinomial().compute_terms(resolve_link("probit"), np.zeros(40, int), eta).deviance
    )
    np.testing.assert_allclose(
        actual, -2 * compute_log_probability(-eta, 1601), rtol=1e-10, atol=1e-9
    )


def test_probit_matches_direct_maximization():
    frame = make_responses(150)
    model = bigglm.fit("kind ~ x", frame, family="multinomial", link="probit", weights="w")
    y, row_indices = frame.kind.to_numpy(), np.arange(150)

    def compute_loss(coef):
        utility = np.vstack([0 * row_indices, coef.reshape(2, 2) @ [np.ones(150), frame.x]])
        differences = np.stack(
            [utility[y, row_indices] - utility[(y + k) % 3, row_indices] for k in (1, 2)]
        )
        return -compute_log_probability(differences, 61, 9) @ frame.w

    optimum = optimize.minimize(compute_loss, np.zeros(4), jac="3-point", options={"gtol": 1e-7})
    np.testing.assert_allclose(model.coef, optimum.x, atol=1e-6)
    assert model.loglik == pytest.approx(-optimum.fun, rel=1e-10)
    steps = 1e-3 * np.eye(4)
    second_differences = [
        [compute_loss(optimum.x + a + b) + compute_loss(optimum.x - a - b) for a in steps]
        for b in steps
    ]
    second_differences -= np.array(
        [
            [compute_loss(optimum.x + a - b) + compute_loss(optimum.x - a + b) for a in steps]
            for b in steps
        ]
    )
    np.testing.assert_allclose(
        model.cov, np.linalg.inv(second_differences / 4e-6), rtol=1e-4, atol=1e-7
    )


@parametrize_family_and_link
def test_single_class_level_is_separated_in_few_passes(family, link):
    frame = make_responses(400)
    frame.loc[frame.g == "g002", "grade"] = 3
    options = {"family": family, "link": link}
    with pytest.warns(bigglm.SeparationWarning):
        model = bigglm.fit("grade ~ x + I(2 * x) + g", frame, **options)
    unseparated = bigglm.fit("grade ~ x + g", frame[frame.g != "g002"], **options)
    assert model.separated == [name for name in model.coef.index if "g002" in name]
    assert model.aliased == [name for name in model.coef.index if "I(" in name]
    np.testing.assert_allclose(
        model.table().loc[unseparated.coef.index], unseparated.table(), 1e-4, 1e-6
    )
    assert model.passes <= 10


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_class_missing_from_one_level_is_separated(link):
    frame = make_responses(400)
    frame.loc[(frame.g == "g001") & (frame.kind == 2), "kind"] = 1
    with pytest.warns(bigglm.SeparationWarning):
        model = bigglm.fit("kind ~ g", frame, family="multinomial", link=link)
    assert model.separated == ["2:g[g001]"]
    proportions = np.stack(
        [(frame.kind == k).groupby(frame.g).transform("mean") for k in range(3)], 1
    )
    np.testing.assert_allclose(model.predict(frame), proportions, atol=1e-7)


@parametrize_family_and_link
def test_complete_separation(family, link):
    frame = make_responses(150)
    frame["grade"] = np.digitize(frame.x, [-0.5, 0.5])
    with pytest.warns(bigglm.SeparationWarning):
        model = bigglm.fit("grade ~ x + z", frame, family=family, link=link)
    assert model.separated == list(model.coef.index)
    assert model.deviance < 1e-4
    with_prior = bigglm.fit("grade ~ x + z", frame, family=family, link=link, prior="normal(2.5)")
    assert not with_prior.separated + with_prior.aliased
    assert with_prior.deviance < with_prior.null_deviance / 2


def test_ordinal_rejects_unordered_string_response():
    with pytest.raises(bigglm.BigGLMError, match="order"):
        bigglm.fit("g ~ x", make_responses(50), family="ordinal")


def test_multinomial_without_an_intercept():
    frame = make_responses(200)
    model, with_intercept = (
        bigglm.fit(f"kind ~ {intercept} + g + x", frame, family="multinomial") for intercept in "01"
    )
    np.testing.assert_allclose(model.predict(frame), with_intercept.predict(frame), atol=1e-8)
    assert model.null_deviance == pytest.approx(400 * np.log(3))
