"""The scikit-learn adapters."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.linear_model import Lasso, LogisticRegression, PoissonRegressor
from sklearn.metrics import d2_tweedie_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from synthetic import make_policies

import bigglm
from bigglm.sklearn import GLMClassifier, GLMRegressor

pytestmark = pytest.mark.filterwarnings("ignore::bigglm.SeparationWarning")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 4))
ETA = X @ [0.8, -0.5, 0, 0]
WEIGHTS = RNG.uniform(0.5, 2, 300)
COUNTS = RNG.poisson(np.exp(ETA))
LABELS = np.array(["low", "mid", "high"])[np.digitize(ETA + RNG.logistic(size=300), [-1, 1])]


@parametrize_with_checks([GLMRegressor(client=False), GLMClassifier(client=False)])
# Some checks fit more features than rows, so that new rows are not estimable.
@pytest.mark.filterwarnings("ignore::bigglm.InferenceWarning")
def test_estimator_checks(estimator, check):
    if "sample_weight_equivalence" in check.func.__name__ and is_classifier(estimator):
        # Its classes are completely separated, so only a penalised fit has a unique answer.
        estimator = clone(estimator).set_params(alpha=0.01, l1_ratio=0.5)
    check(estimator)


@pytest.mark.parametrize(
    ("estimator", "reference"),
    [
        (GLMRegressor(alpha=0.1, standardize=False), Lasso(0.1, tol=1e-12)),
        (
            GLMRegressor("poisson", alpha=0.1, l1_ratio=0, standardize=False, fit_intercept=False),
            PoissonRegressor(alpha=0.1, solver="newton-cholesky", tol=1e-12, fit_intercept=False),
        ),
    ],
)
def test_regressor_agrees_with_scikit_learn(estimator, reference):
    for model in (estimator, reference):
        model.fit(X, COUNTS, sample_weight=WEIGHTS)
    np.testing.assert_allclose(estimator.coef_, reference.coef_, atol=1e-7)
    assert estimator.intercept_ == pytest.approx(reference.intercept_, abs=1e-7)
    np.testing.assert_allclose(estimator.predict(X), reference.predict(X), atol=1e-6)


@pytest.mark.parametrize("y", [LABELS, LABELS == "low"])
def test_classifier_agrees_with_scikit_learn(y):
    estimator = GLMClassifier().fit(X, y, WEIGHTS)
    reference = LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-12).fit(X, y, WEIGHTS)
    np.testing.assert_allclose(estimator.predict_proba(X), reference.predict_proba(X), atol=1e-7)
    np.testing.assert_array_equal(estimator.predict(X), reference.predict(X))


def test_ordinal_classes_keep_their_declared_order():
    y = pd.Series(pd.Categorical(LABELS, ["low", "mid", "high"], ordered=True))
    fitted = GLMClassifier("ordinal").fit(X, y)
    frame = pd.DataFrame(X).add_prefix("x").assign(y=y)
    expected = bigglm.fit("y ~ .", frame, family="ordinal").predict(frame)
    np.testing.assert_allclose(fitted.predict_proba(X), expected[fitted.classes_], atol=1e-9)
    with pytest.raises(ValueError, match="ordered"):
        GLMClassifier("ordinal").fit(X, LABELS)


def test_data_frame_supports_factors_and_a_formula():
    frame, terms = make_policies(2000), "region + log(power) + offset(log(exposure))"
    features = frame.drop(columns="claims").set_axis(frame.index[::-1])
    fitted = GLMRegressor("poisson", formula=terms).fit(features, frame.claims)
    expected = bigglm.fit(f"claims ~ {terms}", frame, family="poisson")
    np.testing.assert_allclose([fitted.intercept_, *fitted.coef_], expected.coef, rtol=1e-9)
    np.testing.assert_allclose(fitted.predict(features), expected.predict(frame), rtol=1e-9)


def test_grid_search_over_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), GLMClassifier())
    grid = {"glmclassifier__alpha": [0.01, 10]}
    search = GridSearchCV(pipeline, grid, cv=3, scoring="neg_log_loss", error_score="raise")
    assert search.fit(X, LABELS).best_params_ == {"glmclassifier__alpha": 0.01}


def test_missing_scikit_learn_error_names_the_extra():
    code = "import sys, bigglm; sys.modules['sklearn'] = None; bigglm.sklearn.GLMRegressor"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "[sklearn] extra" in process.stderr


@pytest.mark.parametrize(
    ("family", "power"), [("gaussian", 0), ("poisson", 1), ("tweedie(1.4)", 1.4), ("gamma", 2)]
)
def test_score_is_the_explained_deviance(family, power):
    response = np.random.default_rng(0).gamma(2, np.exp(0.3 * X[:, 0]))
    regressor = GLMRegressor(family, "log").fit(X, response)
    expected = d2_tweedie_score(response, regressor.predict(X), sample_weight=WEIGHTS, power=power)
    assert regressor.score(X, response, WEIGHTS) == pytest.approx(expected)


def test_score_rejects_a_response_outside_the_support():
    response = np.exp(X[:, 0]).round()
    with pytest.raises(ValueError, match="y >= 0"):
        GLMRegressor("poisson").fit(X, response).score(X, -response)


@pytest.mark.parametrize("family", ["tweedie", "negative_binomial"])
def test_family_parameter_is_estimated(family):
    rng = np.random.default_rng(1)
    response = rng.negative_binomial(2, 2 / (2 + np.exp(0.3 * X[:, 0])))
    response = rng.gamma(2.0 * response) if family == "tweedie" else response
    frame = pd.DataFrame({"x0": X[:, 0], "y": response})
    expected = bigglm.fit("y ~ x0", frame, family=family)
    regressor = GLMRegressor(family).fit(X[:, :1], response)
    np.testing.assert_allclose(regressor.predict(X[:, :1]), expected.predict(frame))
    assert regressor.score(X[:, :1], response) == pytest.approx(expected.deviance_explained)


@pytest.mark.parametrize("features", [1.0 * (X > 0), X * (X > 0)], ids=["indicator", "real"])
@pytest.mark.parametrize(
    "convert",
    [sparse.csr_matrix, sparse.coo_array, lambda x: pd.DataFrame(x).astype("Sparse[float]")],
)
def test_sparse_features_equal_dense_features(features, convert):
    expected = GLMClassifier().fit(features, LABELS).predict_proba(features)
    classifier = GLMClassifier().fit(convert(features), LABELS)
    np.testing.assert_allclose(classifier.predict_proba(convert(features)), expected)


def test_family_text_may_name_the_link():
    expected = GLMClassifier("binomial", "probit").fit(X, LABELS == "low")
    classifier = GLMClassifier("binomial(link='probit')").fit(X, LABELS == "low")
    np.testing.assert_array_equal(classifier.coef_, expected.coef_)
