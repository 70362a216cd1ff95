"""Serialize coefficients, covariances, statistics and hyperparameters.

Every key is a string literal, so that renaming a field cannot change the file format.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from bigglm.core.arrays import Array
from bigglm.design.design import Design
from bigglm.design.layout import Layout
from bigglm.design.matrix import DesignMatrix
from bigglm.fitting.result import Coefficients, FitResult, FitStatistics
from bigglm.fitting.solution import Hyperparameters, PenaltyPath
from bigglm.linalg.covariance import Covariance, NullSpace
from bigglm.linalg.estimability import NullBasis
from bigglm.linalg.information import Factorization
from bigglm.optimize.requests import Iteration
from bigglm.persistence.validation import get_array, require_valid


def encode_results(result: FitResult, arrays: dict[str, Array]) -> dict[str, Any]:
    """Return the document's entries for the results, and add their arrays to `arrays`."""
    arrays |= _encode_coefficients(result.coefficients)
    if path := result.hyperparameters.path:
        arrays |= _encode_path(path)
    return {
        "findings": _encode_hyperparameters(result.hyperparameters),
        "statistics": _encode_statistics(result.statistics),
        "history": [_encode_iteration(iteration) for iteration in result.history],
    }


def decode_results(
    document: dict[str, Any], arrays: dict[str, Array], design: Design, size: int
) -> tuple[Coefficients, FitStatistics, tuple[Iteration, ...], Hyperparameters]:
    """Invert `encode_results` for a model of `size` coefficients."""
    coefficients, hyperparameter_fields = _decode_coefficients(arrays, size), document["findings"]
    statistics = _decode_statistics(document["statistics"])
    if document["format_version"] == 2:
        coefficients = upgrade_coefficients(coefficients, arrays, design)
        hyperparameter_fields = upgrade_hyperparameters(hyperparameter_fields)
    return (
        coefficients,
        statistics,
        tuple(map(_decode_iteration, document["history"])),
        _decode_hyperparameters(hyperparameter_fields, design, _decode_path(arrays, size)),
    )


def upgrade_hyperparameters(fields: dict[str, Any]) -> dict[str, Any]:
    """Format 2 has one dispersion, which its covariance and its likelihood both use."""
    return fields | {"likelihood_dispersion": None}


def upgrade_coefficients(
    coefficients: Coefficients, arrays: dict[str, Array], design: Design
) -> Coefficients:
    """Recover the null basis, which format 2 lacks, if the file has the information matrix."""
    if not coefficients.aliased.any() or "model-core" not in arrays:
        return coefficients
    layout = Layout(design)
    empty = layout.create_empty_information()
    information = replace(
        empty,
        diagonal=get_array(arrays, "model-diagonal", *empty.diagonal.shape),
        border=get_array(arrays, "model-border", *empty.border.shape),
        core=get_array(arrays, "model-core", *empty.core.shape),
        residual_floor=get_array(arrays, "model-negligible", *empty.residual_floor.shape),
    )
    axes = coefficients.aliased & (information.get_diagonal() == 0)
    # Separated rows have no weight in the information, which then has spurious dependencies.
    pivots = np.flatnonzero(coefficients.aliased & ~axes & ~coefficients.separated.any())
    vectors = np.zeros((design.size, len(pivots)))
    vectors[pivots, np.arange(len(pivots))] = 1
    factorization = Factorization(information, coefficients.aliased)
    for vector in vectors.T:
        vector -= factorization.solve_system(information.multiply_vector(vector))
    if not (null_space := NullSpace(axes, pivots, vectors)):
        return coefficients
    # The intercept's entry, or the sum of the indicators' entries, is about the total weight.
    weight = information.get_diagonal()[layout.source_columns == -1].sum() or 1.0
    scales = information.compute_column_norms() / math.sqrt(abs(weight))
    centres = DesignMatrix(layout, coefficients.centres).coefficient_centres
    return replace(coefficients, null_basis=NullBasis.from_null_space(null_space, scales, centres))


def _encode_coefficients(coefficients: Coefficients) -> dict[str, Array]:
    arrays: dict[str, Array] = {
        "centred": coefficients.centred,
        "centres": coefficients.centres,
        "aliased": coefficients.aliased,
        "separated": coefficients.separated,
        **_encode_covariance(coefficients.covariance, ""),
    }
    if coefficients.bread:
        arrays |= _encode_covariance(coefficients.bread, "bread-")
    if null_basis := coefficients.null_basis:
        vectors = null_basis.vectors.tocoo()
        arrays["null-basis-values"] = vectors.data
        arrays["null-basis-indices"] = np.array(vectors.coords, np.int64)
        arrays["null-basis-scales"] = null_basis.scales
    return arrays


def _decode_coefficients(arrays: dict[str, Array], size: int) -> Coefficients:
    aliased, null_basis = get_array(arrays, "aliased", size, dtype=bool), None
    if "null-basis-values" in arrays:
        values = get_array(arrays, "null-basis-values", None)
        indices = get_array(arrays, "null-basis-indices", 2, len(values), dtype=np.int64)
        vectors = sparse.csc_array((values, tuple(indices)), (size, int(aliased.sum())))
        null_basis = NullBasis(vectors, get_array(arrays, "null-basis-scales", size))
    return Coefficients(
        centred=get_array(arrays, "centred", size),
        centres=get_array(arrays, "centres", None),
        aliased=aliased,
        separated=get_array(arrays, "separated", size, dtype=bool),
        covariance=_decode_covariance(arrays, "", size),
        bread=_decode_covariance(arrays, "bread-", size) if "bread-own" in arrays else None,
        null_basis=null_basis,
    )


def _encode_covariance(covariance: Covariance, prefix: str) -> dict[str, Array]:
    components: dict[str, Array | None] = {
        "own": covariance.diagonal_part,
        "root": covariance.root,
        "signs": covariance.signs,
        "weights": covariance.weights,
    }
    if covariance.cluster_loadings is not None:
        links = covariance.cluster_loadings.tocoo()
        components |= {"links": links.data, "link-places": np.array(links.coords, np.int64)}
    if covariance.is_partial:
        components["partial"] = np.array(True)
    return {prefix + name: values for name, values in components.items() if values is not None}


def _decode_covariance(arrays: dict[str, Array], prefix: str, size: int) -> Covariance:
    components = {
        name.removeprefix(prefix): array
        for name, array in arrays.items()
        if name.startswith(prefix)
    }
    root, signs, links, weights = get_array(components, "root", size, None), None, None, None
    if "signs" in components:
        signs = get_array(components, "signs", root.shape[1])
    if "links" in components:
        weights = get_array(components, "weights", None)
        links = sparse.csr_array(
            (components["links"], tuple(components["link-places"])), (size, len(weights))
        )
    return Covariance(
        get_array(components, "own", size), root, signs, links, weights, "partial" in components
    )


def _encode_path(path: PenaltyPath) -> dict[str, Array]:
    return {
        "path-alphas": path.alphas,
        "path-coef": path.coef,
        "path-deviance": path.deviance,
        "path-cv_deviance": path.cv_deviance,
        "path-cv_std_error": path.cv_std_error,
    }


def _decode_path(arrays: dict[str, Array], size: int) -> PenaltyPath | None:
    if "path-alphas" not in arrays:
        return None
    alphas = get_array(arrays, "path-alphas", None)
    return PenaltyPath(
        alphas=alphas,
        coef=get_array(arrays, "path-coef", len(alphas), size),
        deviance=get_array(arrays, "path-deviance", len(alphas)),
        cv_deviance=get_array(arrays, "path-cv_deviance", len(alphas)),
        cv_std_error=get_array(arrays, "path-cv_std_error", len(alphas)),
    )


def _encode_hyperparameters(hyperparameters: Hyperparameters) -> dict[str, Any]:
    return {
        "freedom": hyperparameters.effective_df,
        "alpha": hyperparameters.alpha,
        "strengths": hyperparameters.smoothing_parameters,
        "edf": hyperparameters.edf,
        "random_sd": hyperparameters.random_sd,
        "working_correlation": hyperparameters.working_correlation,
        "likelihood_dispersion": hyperparameters.likelihood_dispersion,
    }


def _decode_hyperparameters(
    fields: dict[str, Any], design: Design, path: PenaltyPath | None
) -> Hyperparameters:
    def decode_optional(key: str) -> float | None:
        return None if fields[key] is None else float(fields[key])

    def decode_mapping(key: str) -> dict[str, float]:
        return {str(label): float(value) for label, value in fields[key].items()}

    groups = [term.label for term in design.terms if design.is_random(term)]
    require_valid(
        list(fields["random_sd"]) == groups, "the random effects do not match the formula"
    )
    return Hyperparameters(
        effective_df=decode_optional("freedom"),
        alpha=decode_optional("alpha"),
        path=path,
        smoothing_parameters=decode_mapping("strengths"),
        edf=decode_mapping("edf"),
        random_sd=decode_mapping("random_sd"),
        working_correlation=decode_optional("working_correlation"),
        likelihood_dispersion=decode_optional("likelihood_dispersion"),
    )


def _encode_statistics(statistics: FitStatistics) -> dict[str, Any]:
    return {
        "nobs": statistics.nobs,
        "rows": statistics.row_count,
        "n_dropped": statistics.n_dropped,
        "dropped": dict(statistics.dropped_by_column),
        "deviance": _encode_number(statistics.deviance),
        "null_deviance": _encode_number(statistics.null_deviance),
        "dispersion": _encode_number(statistics.dispersion),
        "loglik": _encode_number(statistics.loglik),
        "passes": statistics.pass_count,
        "on_boundary": statistics.on_boundary,
        "clusters": list(statistics.cluster_counts),
    }


def _decode_statistics(fields: dict[str, Any]) -> FitStatistics:
    return FitStatistics(
        nobs=_decode_number(fields["nobs"]),
        row_count=_decode_number(fields["rows"]),
        n_dropped=_decode_number(fields["n_dropped"]),
        dropped_by_column={
            name: _decode_number(count) for name, count in fields["dropped"].items()
        },
        deviance=_decode_number(fields["deviance"]),
        null_deviance=_decode_number(fields["null_deviance"]),
        dispersion=_decode_number(fields["dispersion"]),
        loglik=_decode_number(fields["loglik"]),
        pass_count=_decode_number(fields["passes"]),
        on_boundary=_decode_number(fields["on_boundary"]),
        cluster_counts=[_decode_number(count) for count in fields["clusters"]],
    )


def _encode_iteration(iteration: Iteration) -> dict[str, Any]:
    return {
        "deviance": _encode_number(iteration.deviance),
        "decrement": _encode_number(iteration.decrement),
        "step_size": _encode_number(iteration.step_size),
    }


def _decode_iteration(fields: dict[str, Any]) -> Iteration:
    return Iteration(
        deviance=_decode_number(fields["deviance"]),
        decrement=_decode_number(fields["decrement"]),
        step_size=_decode_number(fields["step_size"]),
    )


def _encode_number(value: float) -> float | str:
    """JSON has no NaN or infinity, so those are written as text."""
    return value if math.isfinite(value) else repr(float(value))


def _decode_number(value: Any) -> Any:
    """Invert `_encode_number`. An integer or a boolean keeps its type."""
    require_valid(isinstance(value, str | int | float), f"{value!r:.40} is not a number")
    return float(value) if isinstance(value, str) else value
