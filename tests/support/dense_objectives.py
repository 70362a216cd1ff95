"""Small objectives on dense matrices, which answer an optimizer's requests without a scan."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from bigglm.linalg.information import ALIASING_TOLERANCE, Information
from bigglm.optimize.requests import EvaluationResult, Problem, ScoreResult


def build_information(matrix, original_diagonal=None):
    """Wrap a dense symmetric matrix as an `Information` with no eliminated block.

    Aliasing is relative to `original_diagonal`, the diagonal before any change of basis.
    """
    size = len(matrix)
    return Information(
        np.empty(0, np.int64),
        np.empty(0),
        np.empty((0, size)),
        np.arange(size),
        np.array(matrix, float),
        size,
        ALIASING_TOLERANCE**2
        * (np.diag(matrix) if original_diagonal is None else original_diagonal),
    )


def make_positive_definite(size, seed):
    root = np.random.default_rng(seed).normal(size=(2 * size, size))
    return root.T @ root


def run_optimizer(generator, evaluate):
    """Answer each request of `generator` with `evaluate`. Return the result and the requests."""
    requests, response = [], None
    while True:
        try:
            requests.append(generator.send(response))
        except StopIteration as stop:
            return stop.value, requests
        response = evaluate(requests[-1])


# Each returns the rows' deviances, scores and weights for a canonical link.
def compute_gaussian_terms(y, eta):
    return (y - eta) ** 2, y - eta, np.ones(len(y))


def compute_logistic_terms(y, eta):
    sign = 2 * y - 1
    weight = special.expit(eta) * special.expit(-eta)
    return -2 * special.log_expit(sign * eta), sign * special.expit(-sign * eta), weight


def compute_poisson_terms(y, eta):
    mu = np.exp(eta.clip(max=300))
    return 2 * (special.xlogy(y, y) - y * eta - y + mu), y - mu, mu


@dataclass
class DenseGlm:
    x: np.ndarray
    y: np.ndarray
    compute_terms: Callable

    def build_problem(self):
        row_count, size = self.x.shape
        return Problem(
            size=size,
            term_starts=np.arange(size),
            nobs=row_count,
            link_scale=1.0,
            deviance_scale=row_count,
            is_quadratic=self.compute_terms is compute_gaussian_terms,
            estimates_dispersion=False,
            allows_boundary_optimum=False,
        )

    def compute_deviance(self, coef):
        return self.compute_terms(self.y, self.x @ coef)[0].sum()

    def compute_gradient(self, coef):
        return -2 * self.compute_terms(self.y, self.x @ coef)[1] @ self.x

    def compute_information(self, coef):
        return self.x.T * self.compute_terms(self.y, self.x @ coef)[2] @ self.x

    def evaluate_request(self, request):
        deviances, scores, weights = self.compute_terms(self.y, self.x @ request.coef)
        columns = self.x @ request.basis.to_original(np.eye(self.x.shape[1]))
        # The optimizers use the Pearson statistic only to estimate a dispersion.
        sums = deviances.sum(), deviances.sum(), scores @ columns
        if request.is_score_only:
            return ScoreResult(*sums)
        information = build_information(columns.T * weights @ columns, weights @ self.x**2)
        return EvaluationResult(
            *sums,
            information=information,
            column_max_abs=np.abs(columns).max(axis=0),
            total_weight=weights.sum(),
            expected_information=information,
        )


def make_glm(family, row_count=200, seed=0):
    """Simulate a GLM with an intercept and three standard normal predictors."""
    rng = np.random.default_rng(seed)
    x = np.column_stack([np.ones(row_count), rng.normal(size=(row_count, 3))])
    eta = x @ [0.5, 0.8, -0.4, 0.0]
    if family == "gaussian":
        return DenseGlm(x, rng.normal(eta), compute_gaussian_terms)
    if family == "logistic":
        return DenseGlm(x, rng.binomial(1, special.expit(eta)) * 1.0, compute_logistic_terms)
    return DenseGlm(x, rng.poisson(np.exp(eta)) * 1.0, compute_poisson_terms)
