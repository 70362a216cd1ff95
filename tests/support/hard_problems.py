"""Seeded hard GLM problems, and a verifier that shares no code with bigglm.

`python tests/support/hard_problems.py 2000` fits 2000 problems and counts the outcomes.

Some of these likelihoods have several local maxima; the verifier accepts any of them.
"""

import sys
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, optimize, special

import bigglm

LINKS = {
    "gaussian": ["identity", "log", "inverse"],
    "binomial": ["logit", "logit", "probit", "cloglog", "loglog", "cauchit", "log", "identity"],
    "quasibinomial": ["logit", "log"],
    "poisson": ["log", "log", "identity", "sqrt", "power(0.3)"],
    "quasipoisson": ["log", "identity"],
    "negative_binomial(0.5)": ["log", "sqrt"],
    "negative_binomial(5.0)": ["log", "identity"],
    "tweedie(1.2)": ["log", "power(0.3)"],
    "tweedie(1.5)": ["log", "identity"],
    "tweedie(1.9)": ["log"],
    "tweedie(2.5)": ["log"],
    "gamma": ["inverse", "negative_inverse", "log", "identity", "sqrt"],
    "exponential": ["inverse", "log"],
    "inverse_gaussian": ["inverse_squared", "inverse", "log", "identity"],
}
FAMILY_LINK_PAIRS = [(family, link) for family, links in LINKS.items() for link in links]
PERTURBATION_PROBABILITIES = {  # probability of applying each
    "x outliers": 0.3,
    "y outliers": 0.3,
    "heavy tails": 0.3,
    "extreme weights": 0.25,
    "extreme offset": 0.25,
    "factor": 0.5,
    "rare levels": 0.25,
    "constant level": 0.15,
    "constant baseline": 0.1,
    "separation": 0.1,
    "near separation": 0.1,
    "no intercept": 0.15,
}
VARIANCE_POWERS = {
    "gaussian": 0,
    "poisson": 1,
    "quasipoisson": 1,
    "gamma": 2,
    "exponential": 2,
    "inverse_gaussian": 3,
}
LINK_POWERS = {
    "identity": 1,
    "sqrt": 0.5,
    "power(0.3)": 0.3,
    "inverse": -1,
    "negative_inverse": -1,
    "inverse_squared": -2,
}

NUMERICAL_SEPARATION = "separation to float64"
ACCEPTED_OUTCOMES = ("optimum", "separation", NUMERICAL_SEPARATION, "boundary")
RELATIVE_ROUNDING_ERROR = 64 * np.finfo(float).eps
DECREMENT_TOLERANCE = 1e-10  # in units of the dispersion: 1e-5 standard errors, squared
DEVIANCE_TOLERANCE = 1e-9  # relative
EXCESS_DEVIANCE_TOLERANCE = 1e-7  # maximum fraction of deviance lost by stopping before the limit
BOUNDARY_TOLERANCE = 1e-6  # relative distance within which a mean is on the boundary


def compute_log_probability(link, eta):
    """Return the log of a binomial mean and its derivative, stable in both tails."""
    if link == "logit":
        return special.log_expit(eta), special.expit(-eta)
    if link == "probit":
        return special.log_ndtr(eta), np.sqrt(2 / np.pi) / special.erfcx(-eta / np.sqrt(2))
    if link == "cauchit":
        angle = np.arctan2(1, -eta)
        return np.log(angle / np.pi), 1 / ((1 + eta**2) * angle)
    if link == "loglog":
        rate = np.exp(np.minimum(-eta, 700))
        return -rate, rate
    rate = np.exp(np.clip(eta, -700, 700))  # cloglog
    return np.where(eta < -40, eta, np.log(-np.expm1(-rate))), 1 / special.exprel(rate)


def compute_box_cox(power, log_ratio):
    return log_ratio * special.exprel(power * log_ratio)


@dataclass(frozen=True)
class Likelihood:
    """A family and a link, as functions of the linear predictor."""

    family: str
    link: str

    @property
    def is_binomial(self):
        return self.family in ("binomial", "quasibinomial")

    @property
    def parameter(self):
        return float(self.family.partition("(")[2].rstrip(")"))

    @property
    def power(self):
        """The exponent p of the variance function mu^p, or NaN."""
        if self.family.startswith("tweedie"):
            return self.parameter
        return VARIANCE_POWERS.get(self.family, np.nan)

    @property
    def has_zeros(self):
        return not (self.power == 0 or self.power >= 2)

    @property
    def has_fixed_dispersion(self):
        return self.family.startswith(("binomial", "poisson", "exponential", "negative"))

    @property
    def eta_bounds(self):
        """The lower and upper bounds of the linear predictor."""
        if self.is_binomial and self.link == "identity":
            return 0, 1
        if (self.is_binomial and self.link == "log") or self.link == "negative_inverse":
            return -np.inf, 0
        if self.link in LINK_POWERS and self.power != 0:
            return 0, np.inf
        return -np.inf, np.inf

    def compute_log_mean(self, eta):
        """Return log(mean) and its derivative in eta."""
        if self.link == "log":
            return eta, np.ones_like(eta)
        if self.link in LINK_POWERS:
            return np.log(np.abs(eta)) / LINK_POWERS[self.link], 1 / (LINK_POWERS[self.link] * eta)
        return compute_log_probability(self.link, eta)

    def compute_log_complement(self, eta):
        """Return log(1 - mean) and its derivative in eta."""
        if self.link == "log":
            return np.log(-np.expm1(eta)), -1 / np.expm1(-eta)
        if self.link == "identity":
            return np.log1p(-eta), -1 / (1 - eta)
        reflected_link = {"cloglog": "loglog", "loglog": "cloglog"}.get(self.link, self.link)
        value, derivative = compute_log_probability(reflected_link, -eta)
        return value, -derivative

    def compute_mean(self, eta):
        if self.link in ("identity", "inverse"):  # a Gaussian mean may be negative
            return eta ** LINK_POWERS[self.link]
        return np.exp(self.compute_log_mean(eta)[0])

    def compute_terms(self, y, eta):
        """Return each row's deviance, score and expected information, at unit weight."""
        if self.power == 0:
            mu = self.compute_mean(eta)
            derivative = {"identity": np.ones_like(mu), "log": mu, "inverse": -(mu**2)}[self.link]
            return (y - mu) ** 2, (y - mu) * derivative, derivative**2
        log_mu, derivative = self.compute_log_mean(eta)
        if self.is_binomial:
            log_complement, complement_derivative = self.compute_log_complement(eta)
            saturated = special.xlogy(y, y) + special.xlogy(1 - y, 1 - y)
            deviance = 2 * (saturated - y * log_mu - (1 - y) * log_complement)
            return (
                deviance,
                y * derivative + (1 - y) * complement_derivative,
                -derivative * complement_derivative,
            )
        if self.family.startswith("negative_binomial"):
            theta, mu = self.parameter, np.exp(log_mu)
            half_deviance = special.xlogy(y, y) - y * log_mu
            half_deviance -= (y + theta) * (np.log(y + theta) - np.logaddexp(log_mu, np.log(theta)))
            theta_fraction = theta / (theta + mu)
            return (
                2 * half_deviance,
                (y - mu) * theta_fraction * derivative,
                mu * theta_fraction * derivative**2,
            )
        p, log_y = self.power, np.log(y)
        scaled_mu = np.exp((2 - p) * log_mu)
        half_deviance = y ** (2 - p) * (
            compute_box_cox(2 - p, log_mu - log_y) - compute_box_cox(1 - p, log_mu - log_y)
        )
        if self.has_zeros:
            half_deviance = np.where(y == 0, scaled_mu / (2 - p), half_deviance)
        score = (np.exp(log_y + (1 - p) * log_mu) - scaled_mu) * derivative
        return 2 * half_deviance, score, scaled_mu * derivative**2

    def compute_observed_information(self, y, eta):
        """Return each row's observed information, by a central difference of its score."""
        lower, upper = self.eta_bounds
        scale = np.abs(eta) if self.link in LINK_POWERS else np.ones_like(eta)
        step = 1e-5 * np.minimum(scale, np.minimum(eta - lower, upper - eta))
        below, above = eta - step, eta + step
        score = self.compute_terms(y, below)[1]
        change = score - self.compute_terms(y, above)[1]
        # Near a boundary the step is so small that rounding error would appear as large curvature.
        return np.where(np.abs(change) > 1e-12 * np.abs(score), change / (above - below), 0)


@dataclass(frozen=True)
class Problem:
    seed: int
    likelihood: Likelihood
    perturbations: tuple
    formula: str
    frame: pd.DataFrame
    design: pd.DataFrame  # of full rank, with bigglm's coefficient names
    valid_coef: np.ndarray  # puts every mean strictly inside its range

    def __str__(self):
        return (
            f"seed {self.seed}: {self.likelihood.family}, {self.likelihood.link}, "
            f"n={len(self.frame)}, {self.formula} [{', '.join(self.perturbations)}]"
        )

    def fit(self):
        return bigglm.fit(
            self.formula,
            self.frame,
            family=self.likelihood.family,
            link=self.likelihood.link,
            weights="w",
            offset="shift",
        )


def draw_predictors(rng, row_count, perturbations):
    """Return the predictor columns, the formula and its design matrix."""
    has_intercept = "no intercept" not in perturbations
    frame = pd.DataFrame(index=range(row_count))
    for column_number in range(1, 1 + rng.integers(1, 3 if row_count < 20 else 5)):
        x = rng.choice(
            [
                rng.normal(size=row_count),
                rng.lognormal(size=row_count),
                rng.standard_t(2, row_count),
            ]
        )
        if "x outliers" in perturbations and rng.random() < 0.7:
            x[rng.choice(row_count, rng.integers(1, 3))] *= 10 ** rng.uniform(1, 5)
        frame[f"x{column_number}"] = x * 10 ** rng.uniform(-2, 3)
    if not has_intercept:
        frame["x1"] = frame["x1"].abs() + frame["x1"].abs().median()  # so that valid means exist
    design = frame.copy()
    if has_intercept:
        design.insert(0, "Intercept", 1.0)
    if {"factor", "rare levels", "constant level", "constant baseline"} & set(perturbations):
        level_count = rng.integers(2, min(row_count // 5, 12) + 1)
        probabilities = rng.dirichlet(
            np.full(level_count, 0.3 if "rare levels" in perturbations else 5)
        )
        codes = np.concatenate(
            [
                np.arange(level_count),
                rng.choice(level_count, row_count - level_count, p=probabilities),
            ]
        )
        levels = list("abcdefghijkl"[:level_count])
        frame["g"] = np.array(levels)[rng.permutation(codes)]
        for level in levels[1:] if has_intercept else levels:
            design[f"g[{level}]"] = (frame["g"] == level).astype(float)
    return frame, "y ~ " + ("" if has_intercept else "0 + ") + " + ".join(frame.columns), design


def draw_coefficients(rng, likelihood, x, perturbations):
    """Return coefficients and an offset whose linear predictor is within the link's bounds."""
    lower, upper = likelihood.eta_bounds
    if likelihood.link == "inverse":
        lower = 0
    if upper - lower == np.inf and (lower == 0 or upper == 0):
        width = 10 ** rng.uniform(-0.5, 1)
        lower, upper = (0, width) if lower == 0 else (-width, 0)
    elif upper - lower == np.inf:
        lower, upper = -8, 8
    center = rng.uniform(0.3, 0.7) * (upper - lower) + lower
    coef = np.zeros(x.shape[1])
    coef[0] = center / x[:, 0].max()
    eta = x @ coef
    offset = np.zeros(len(x))
    if "extreme offset" in perturbations:
        offset = rng.uniform(0.98 * (lower - eta), 0.98 * (upper - eta))
    eta += offset

    direction = rng.normal(size=len(coef)) / np.abs(x).mean(axis=0)
    eta_direction = x @ direction
    max_step = np.min(np.where(eta_direction > 0, upper - eta, lower - eta) / eta_direction)
    return coef + direction * max_step * rng.uniform(0.5, 0.999), offset


def draw_response(rng, likelihood, mu, perturbations):
    """Return the response and its weights."""
    row_count, p, has_heavy_tails = len(mu), likelihood.power, "heavy tails" in perturbations
    weights = (
        10 ** rng.uniform(-3, 3, row_count)
        if "extreme weights" in perturbations
        else np.ones(row_count)
    )
    if likelihood.is_binomial:
        trials = rng.integers(1, 30, row_count) if rng.random() < 0.3 else np.ones(row_count, int)
        return rng.binomial(trials, mu) / trials, np.ceil(weights) * trials
    mu = np.minimum(mu, 1e9) * (0.3 + rng.pareto(1.2, row_count) if has_heavy_tails else 1)
    if likelihood.has_zeros:
        y = rng.poisson(mu * (rng.gamma(2, 0.5, row_count) if np.isnan(p) else 1)).astype(float)
        return (rng.gamma(2 * y, 0.5) if p > 1 else y), weights
    if p == 0 and likelihood.link == "identity":
        return mu + rng.normal(size=row_count) * 10 ** rng.uniform(-4, 1), weights
    shape = 10 ** rng.uniform(-0.4, 1.3)
    return mu * rng.gamma(shape, 1 / shape, row_count), weights


def perturb_response(rng, likelihood, frame, y, perturbations):
    """Add separation, near separation and outliers to `y`, in place."""
    if likelihood.has_zeros and {"separation", "near separation"} & set(perturbations):
        order = np.argsort(frame["x1"].to_numpy())
        split_index = rng.integers(2, len(y) - 2) if likelihood.is_binomial else len(y) - 1
        y[order[:split_index]], y[order[split_index:]] = 0, 1
        if "near separation" in perturbations:
            y[order[split_index - 2]] = 1
    if "y outliers" in perturbations:
        outlier_indices = rng.choice(len(y), rng.integers(1, 3))
        if likelihood.is_binomial:
            y[outlier_indices] = 1 - y[outlier_indices]
        elif likelihood.has_zeros:
            y[outlier_indices] = np.ceil((y[outlier_indices] + 1) * 10 ** rng.uniform(1, 5))
        else:
            y[outlier_indices] *= 10 ** rng.uniform(-4, 5, len(outlier_indices))
    for perturbation, level in (("constant baseline", "a"), ("constant level", "b")):
        if likelihood.has_zeros and perturbation in perturbations:
            y[frame["g"] == level] = rng.integers(2) if likelihood.is_binomial else 0


def make_problem(seed):
    """Return the problem for `seed`; consecutive seeds cycle through every family and link."""
    rng = np.random.default_rng(seed)
    likelihood = Likelihood(*FAMILY_LINK_PAIRS[seed % len(FAMILY_LINK_PAIRS)])
    while True:
        row_count = round(10 * 200 ** rng.random())
        perturbations = tuple(
            perturbation
            for perturbation, probability in PERTURBATION_PROBABILITIES.items()
            if rng.random() < probability
        )
        frame, formula, design = draw_predictors(rng, row_count, perturbations)
        x = design.to_numpy()
        coef, offset = draw_coefficients(rng, likelihood, x, perturbations)
        with np.errstate(all="ignore"):
            mu = likelihood.compute_mean(x @ coef + offset)
        y, weights = draw_response(rng, likelihood, mu, perturbations)
        perturb_response(rng, likelihood, frame, y, perturbations)
        if np.ptp(y) > 0 and not find_unidentified_coefficients(x).any():
            frame = frame.assign(y=y, w=weights, shift=offset)
            return Problem(seed, likelihood, perturbations, formula, frame, design, coef)


def equilibrate_matrix(x):
    """Rescale columns and rows to limit outliers; ranks and signs are preserved."""
    column_scales = [
        np.median(np.abs(column[column != 0])) if column.any() else 1 for column in x.T
    ]
    x = x / column_scales
    return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-300)


def find_unidentified_coefficients(x):
    """Return a mask of the coefficients that the rows of `x` do not identify."""
    if not len(x):
        return np.ones(x.shape[1], bool)
    triangular_factor = np.linalg.qr(equilibrate_matrix(x), mode="r")
    return np.linalg.norm(linalg.null_space(triangular_factor, rcond=1e-11), axis=1) > 1e-9


def find_separated_rows(likelihood, x, y):
    """Return a mask of the rows whose fit improves along a direction that worsens no other row."""
    is_separated = np.zeros(len(y), bool)
    if likelihood.link in LINK_POWERS or not likelihood.has_zeros:
        return is_separated
    sign = -1.0 * (y == 0)
    if likelihood.is_binomial and likelihood.link != "log":
        sign += y == 1
    x = equilibrate_matrix(x)
    # A separated row is no longer a constraint: a large enough step along its separating direction
    # offsets any later direction.
    while (pending := (sign != 0) & ~is_separated).any():
        gains, equality_rows = sign[pending, None] * x[pending], x[sign == 0]
        direction = optimize.linprog(
            -gains.sum(axis=0),
            A_ub=-gains,
            b_ub=np.zeros(len(gains)),
            A_eq=equality_rows,
            b_eq=np.zeros(len(equality_rows)),
            bounds=(-1e4, 1e4),  # wide, so that solver tolerance cannot cause separation
        ).x
        is_improved = gains @ direction > 1e-4
        if not is_improved.any():
            break
        is_separated[np.flatnonzero(pending)[is_improved]] = True
    return is_separated


class RowTerms:
    """The weighted likelihood terms of each row at `coef`."""

    def __init__(self, problem, coef):
        self.likelihood = likelihood = problem.likelihood
        self.x = problem.design.to_numpy()
        self.y, self.w, offset = problem.frame[["y", "w", "shift"]].to_numpy().T
        lower, upper = likelihood.eta_bounds
        eta = self.x @ coef + offset
        # Rounding error of eta in float64; every tolerance allows for its effect. The mean is
        # included because a solver that centers its columns mixes all rows.
        magnitude = np.abs(self.x) @ np.abs(coef) + np.abs(offset)
        self.eta_error = RELATIVE_ROUNDING_ERROR * (magnitude + magnitude.mean())
        self.is_valid = np.all((eta >= lower - self.eta_error) & (eta <= upper + self.eta_error))

        def clip_to_bounds(values):
            return np.clip(values, lower + 1e-100, min(upper - 1e-100, np.nextafter(upper, lower)))

        self.eta = clip_to_bounds(eta)
        self.deviance, self.score, self.expected_information = self.w * likelihood.compute_terms(
            self.y, self.eta
        )
        self.observed_information = self.w * likelihood.compute_observed_information(
            self.y, self.eta
        )
        deviance_bounds = [
            likelihood.compute_terms(self.y, clip_to_bounds(eta + sign * self.eta_error))[0]
            for sign in (-1, 1)
        ]
        self.deviance_error = self.w @ (
            np.abs(deviance_bounds[1] - deviance_bounds[0])
            + RELATIVE_ROUNDING_ERROR * (1 + abs(self.y))
        )
        self.inward = self.find_inward_directions()
        self.distance = np.minimum(self.eta - lower, upper - self.eta)

    def find_inward_directions(self):
        """Return the inward direction (+1 or -1) of rows on an attainable boundary, else 0."""
        likelihood, y = self.likelihood, self.y
        lower, upper = likelihood.eta_bounds
        mu = likelihood.compute_mean(self.eta)
        inward = np.zeros(len(y))
        if lower == 0 and likelihood.has_zeros:
            inward += (y == 0) & (mu < BOUNDARY_TOLERANCE * y.mean())
        if upper < np.inf and likelihood.is_binomial:
            inward -= (y == 1) & (mu > 1 - BOUNDARY_TOLERANCE)
        if likelihood.power == 3 and likelihood.link == "inverse":  # the mean may be infinite
            inward += self.eta < BOUNDARY_TOLERANCE * self.eta.max()
        return inward


def find_optimality_fault(terms, retained, on_boundary):
    """Return why the `retained` rows are not at a maximum, or None.

    Boundary constraints are active only if the model reported `on_boundary`.
    """
    x, score, observed_information = (
        terms.x[retained],
        terms.score[retained],
        terms.observed_information[retained],
    )
    inward = terms.inward[retained]
    is_boundary_row = inward != 0
    total_deviance = terms.deviance.sum()
    dispersion = (
        1
        if terms.likelihood.has_fixed_dispersion
        else total_deviance / (len(retained) - x.shape[1])
    )

    # The expected information diverges on the boundary, where it would mask a wrong estimate.
    curvature = np.where(
        is_boundary_row,
        np.maximum(observed_information, 0),
        np.abs(observed_information) + 1e-6 * terms.expected_information[retained],
    )
    # Allow no rounding error for a row close to a bound at which its deviance diverges.
    eta_error = np.minimum(terms.eta_error, terms.distance / 20)[retained]
    max_decrement = (
        DECREMENT_TOLERANCE * dispersion
        + curvature @ eta_error**2
        + terms.deviance[~retained].sum()
    )
    max_decrement = max(max_decrement, 1e-100)
    if on_boundary and not is_boundary_row.all():
        # The outward score of a Tweedie zero is unbounded; capping it only makes the test stricter.
        cap = 1e5 * np.abs(score[~is_boundary_row]).sum()
        score = np.where(score * inward < -cap, -cap * inward, score)

    # The ridge accounts for rounding error in the score, and regularizes flat directions.
    ridge = RELATIVE_ROUNDING_ERROR * (np.abs(score) @ np.abs(x)) / np.sqrt(max_decrement)
    weighted = np.sqrt(curvature)[:, None] * x
    ridge += 1e-13 * np.linalg.norm(weighted, axis=0) + 1e-100
    triangular_factor = np.linalg.qr(np.vstack([weighted, np.diag(ridge)]), mode="r")
    whitened = linalg.solve_triangular(triangular_factor, x.T, trans="T")
    gradient = linalg.solve_triangular(triangular_factor, score @ x, trans="T")

    if on_boundary and is_boundary_row.any():
        # Karush-Kuhn-Tucker conditions: multipliers >= 0 cancel the score. The last equation is
        # complementary slackness: only rows whose distance to the boundary costs negligible
        # deviance have a multiplier.
        slack = EXCESS_DEVIANCE_TOLERANCE * (total_deviance + terms.w.mean()) + terms.deviance_error
        cost = 2 * terms.distance[retained][is_boundary_row] * np.sqrt(max_decrement) / slack
        normals = np.vstack([whitened[:, is_boundary_row] * inward[is_boundary_row], cost])
        normals /= np.linalg.norm(normals, axis=0)
        decrement = optimize.nnls(normals, np.append(-gradient, 0), maxiter=10_000)[1] ** 2
    else:
        decrement = gradient @ gradient
    if not decrement <= max_decrement:
        return f"Newton decrement {decrement:.2g}, allowed {max_decrement:.2g}"

    if not is_boundary_row.any():
        if np.linalg.eigvalsh((whitened * observed_information) @ whitened.T)[0] < -1e-3:
            return "a saddle point"
        # These deviances are asymptotically constant far from y, where the score underflows.
        if terms.likelihood.power == 0 or terms.likelihood.power > 2:
            return (
                "stopped on a plateau of the deviance"
                if find_unidentified_coefficients(x[observed_information > 0]).any()
                else None
            )
    return None


def find_separation_fault(terms, separated, reported):
    """Return why the `reported` coefficients do not match the `separated` rows, or None."""
    if not separated.any():
        return "separation reported, but every estimate is finite" if reported.any() else None
    if not reported.any():
        return "separation not reported"
    if (reported & ~find_unidentified_coefficients(terms.x[~separated])).any():
        return "a coefficient with a finite estimate is reported as separated"
    if (find_separated_rows(terms.likelihood, terms.x[:, reported], terms.y) != separated).any():
        return "a coefficient that must diverge is not reported"
    excess_deviance = terms.deviance[separated].sum()
    if excess_deviance > EXCESS_DEVIANCE_TOLERANCE * (terms.deviance.sum() + terms.w.mean()):
        return f"the separated rows keep a deviance of {excess_deviance:.2g}"
    return None


def find_fault(problem, model):
    names = problem.design.columns
    if list(model.coef.index) != list(names) or not np.isfinite(model.coef).all():
        return f"coefficients are missing or not finite: {model.coef.to_dict()}"
    terms = RowTerms(problem, model.coef.to_numpy())
    deviance = terms.deviance.sum()
    if (
        not terms.is_valid
        or not np.isfinite([deviance, terms.score.sum(), terms.observed_information.sum()]).all()
    ):
        return "a fitted mean is out of range"
    if not abs(model.deviance - deviance) <= DEVIANCE_TOLERANCE * deviance + terms.deviance_error:
        return f"deviance {model.deviance:.12g}, but {deviance:.12g} at its coefficients"
    if model.on_boundary and not terms.inward.any():
        return "boundary reported, but no fitted mean is on the boundary"
    separated = find_separated_rows(problem.likelihood, terms.x, terms.y)
    reported = names.isin(list(model.separated))
    fault = find_separation_fault(terms, separated, reported)
    # An optimum can be finite in exact arithmetic, yet be identified only by rows that are fitted
    # perfectly in float64.
    is_fitted_perfectly = (terms.deviance < 1e-13 * terms.w) & np.isin(terms.y, (0, 1))
    identified_but_reported = reported & ~find_unidentified_coefficients(terms.x[~separated])
    if (
        fault
        and identified_but_reported.any()
        and not (reported & ~find_unidentified_coefficients(terms.x[~is_fitted_perfectly])).any()
    ):
        return (
            find_optimality_fault(terms, ~is_fitted_perfectly, model.on_boundary)
            or NUMERICAL_SEPARATION
        )
    if fault or separated.all():
        return fault
    return find_optimality_fault(terms, ~separated, model.on_boundary)


class Verdict(NamedTuple):
    outcome: str  # one of ACCEPTED_OUTCOMES, "no convergence" or "wrong"
    reason: str = ""


def verify_model(problem, model):
    """Return the verdict, using only the model's coef, deviance, separated and on_boundary."""
    with np.errstate(all="ignore"):
        fault = find_fault(problem, model)
    if fault:
        return (
            Verdict(NUMERICAL_SEPARATION)
            if fault == NUMERICAL_SEPARATION
            else Verdict("wrong", fault)
        )
    if len(model.separated):
        return Verdict("separation")
    return Verdict("boundary" if model.on_boundary else "optimum")


def solve_problem(problem):
    """Fit with bigglm and verify the result."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", bigglm.SeparationWarning)
        warnings.simplefilter("ignore", bigglm.BoundaryWarning)
        try:
            model = problem.fit()
        except bigglm.ConvergenceError as error:
            return Verdict("no convergence", str(error))
    return verify_model(problem, model)


def run_problems(problem_count, make_problem=make_problem, solve_problem=solve_problem):
    outcome_counts = Counter()
    for problem in map(make_problem, range(problem_count)):
        try:
            verdict = solve_problem(problem)
        except Exception as error:  # one crash should not hide the other seeds
            verdict = Verdict("wrong", repr(error))
        outcome_counts[verdict.outcome] += 1
        if verdict.outcome not in ACCEPTED_OUTCOMES:
            print(f"{problem}\n    {verdict.outcome}: {verdict.reason}", flush=True)
    for outcome in (*ACCEPTED_OUTCOMES, "no convergence", "wrong"):
        print(f"{outcome}: {outcome_counts[outcome]}")
    return all(outcome in ACCEPTED_OUTCOMES for outcome in outcome_counts)


if __name__ == "__main__":
    sys.exit(0 if run_problems(int(sys.argv[1]) if sys.argv[1:] else 2000) else 1)
