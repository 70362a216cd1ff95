"""The coefficients that an elastic net penalizes, which for a multinomial model are glmnet's.

glmnet gives each of the K classes its own coefficient beta_k for a column, and penalizes them
alike, so that the fit does not depend on which class is first. The likelihood sees only the
model's coefficients b_k = beta_k - beta_0. The optimizer's vector is beta_1, ..., beta_(K-1) in the
model's order, followed by the first class's beta_0.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from bigglm.core.arrays import Floats, Ints
from bigglm.design.data_profile import DataProfile
from bigglm.design.multi_predictor import MultiPredictorDesign
from bigglm.fitting.categorical_likelihood import CategoricalLikelihood, find_term_starts
from bigglm.fitting.passes import Accumulator, LikelihoodModel, PassRequest, PassResult
from bigglm.fitting.scalar_likelihood import ScalarLikelihood
from bigglm.fitting.solution import ModelSolution
from bigglm.linalg.basis import Basis
from bigglm.linalg.covariance import NullSpace
from bigglm.linalg.information import Information
from bigglm.optimize.penalties import BoxConstraint
from bigglm.optimize.requests import (
    DomainViolation,
    EvaluationRequest,
    EvaluationResponse,
    EvaluationResult,
    Problem,
)


@dataclass(frozen=True)
class Parameterization:
    """The map from the optimizer's coefficients to the model's.

    Attributes
    ----------
    model
        The likelihood in the model's coefficients.
    columns
        The design columns that have a beta_0. With none, the map is the identity.
    ridge_scale
        A multiplier of the ridge penalty, for each of the model's coefficients.
    """

    model: ScalarLikelihood | CategoricalLikelihood
    columns: Ints
    ridge_scale: Floats

    @classmethod
    def create(
        cls,
        model: ScalarLikelihood | CategoricalLikelihood,
        factors: Floats,
        bounds: BoxConstraint,
    ) -> Parameterization:
        """`factors` and `bounds` are by the model's coefficient.

        An unpenalized column needs no beta_0. A bounded one has none, because its bounds apply to
        the differences from the first class.
        """
        predictors_design, columns, ridge_scale = (
            model.predictors_design,
            np.empty(0, np.int64),
            np.ones(len(factors)),
        )
        if isinstance(model, CategoricalLikelihood) and not model.family.is_ordered:
            is_bounded = np.isfinite(bounds.lower) | np.isfinite(bounds.upper)
            is_symmetric = np.bincount(predictors_design.column_indices, factors) > 0
            is_symmetric &= np.bincount(predictors_design.column_indices, is_bounded) == 0
            if len(predictors_design.maps) > 1:
                columns = np.flatnonzero(is_symmetric)
            else:
                # Two classes have the closed form beta_1 = -beta_0 = b / 2.
                ridge_scale[is_symmetric] = 0.5
        return cls(model, columns, ridge_scale)

    @property
    def predictors_design(self) -> MultiPredictorDesign:
        return self.model.predictors_design

    @property
    def likelihood(self) -> LikelihoodModel:
        """The likelihood in the optimizer's coefficients."""
        return _SymmetricLikelihood(self) if len(self.columns) else self.model

    @property
    def column_indices(self) -> Ints:
        """The design column of each of the optimizer's coefficients."""
        return np.append(self.predictors_design.column_indices, self.columns)

    @functools.cached_property
    def incidence(self) -> Any:
        """Sparse, of shape (model's coefficients, beta_0s): 1 where both have the same column."""
        identity = sparse.eye_array(self.predictors_design.matrix.size, format="csr")
        return identity[self.predictors_design.column_indices][:, self.columns]

    def pad_values(self, values: Floats, fill_value: float = 0.0) -> Floats:
        """Append `fill_value` for each beta_0."""
        return np.append(values, np.full(len(self.columns), fill_value))

    def extend_by_mean(self, values: Floats) -> Floats:
        """Append, for each beta_0, the mean of `values` over the other classes."""
        return np.append(values, values @ self.incidence / len(self.predictors_design.maps))

    def extend_bounds(self, bounds: BoxConstraint) -> BoxConstraint:
        """Leave each beta_0 unbounded."""
        lower, upper = self.pad_values(bounds.lower, -np.inf), self.pad_values(bounds.upper, np.inf)
        return BoxConstraint(lower, upper)

    def to_model(self, coef: Floats) -> Floats:
        """Map a vector of the optimizer's coefficients, or columns of them, to the model's."""
        size = self.predictors_design.size
        return np.asarray(coef[:size] - self.incidence @ coef[size:])

    def reduce_solution(self, solution: ModelSolution) -> ModelSolution:
        """Express a converged fit in the model's coefficients."""
        main, size = solution.main, self.predictors_design.size
        assert main.covariance and main.aliased is not None and main.unbounded is not None
        assert not (
            main.column_norms is None
            or solution.coefficient_df is None
            or solution.untestable is None
        )
        diagonal, root = main.covariance.diagonal_part[:size], self.to_model(main.covariance.root)
        main = replace(
            main,
            coef=self.to_model(main.coef),
            covariance=replace(main.covariance, diagonal_part=diagonal, root=root),
            aliased=self._reduce_null_space(main.aliased),
            unbounded=self._reduce_null_space(main.unbounded),
            column_norms=main.column_norms[:size],
            basis=Basis.create_original(size),
            information=None,
        )
        shared_df = (
            self.incidence @ solution.coefficient_df[size:] / len(self.predictors_design.maps)
        )
        coefficient_df = solution.coefficient_df[:size] + shared_df
        return replace(
            solution,
            main=main,
            coefficient_df=coefficient_df,
            untestable=solution.untestable[:size],
        )

    def _reduce_null_space(self, space: NullSpace) -> NullSpace:
        """Every beta_0 is penalized, so the model's undetermined directions do not involve it."""
        size = self.predictors_design.size
        is_retained = space.pivots < size
        return NullSpace(
            space.axis_mask[:size], space.pivots[is_retained], space.vectors[:size, is_retained]
        )

    def extend_information(self, information: Information) -> Information:
        """Return T'HT for the information H, where T is the matrix of `to_model`."""
        cross = -information.multiply_vector(self.incidence.toarray())
        corner, dense_cross = -self.incidence.T @ cross, cross[information.dense_indices]
        return Information(
            information.eliminated_indices,
            information.diagonal,
            np.hstack([information.border, cross[information.eliminated_indices]]),
            np.append(
                information.dense_indices,
                self.predictors_design.size + np.arange(len(self.columns)),
            ),
            np.block([[information.core, dense_cross], [dense_cross.T, corner]]),
            information.numeric_count + len(self.columns),
            self.pad_values(information.residual_floor),
        )


@dataclass(frozen=True)
class _SymmetricLikelihood:
    """The `LikelihoodModel` in the optimizer's coefficients."""

    parameterization: Parameterization

    def describe_problem(self, profile: DataProfile) -> Problem:
        term_indices = self.parameterization.predictors_design.term_indices
        term_indices = np.append(term_indices, term_indices[self.parameterization.columns])
        problem = self.parameterization.model.describe_problem(profile)
        return replace(problem, size=len(term_indices), term_starts=find_term_starts(term_indices))

    def create_accumulator(self, request: PassRequest) -> Accumulator:
        request = replace(request, evaluation=self._convert_request(request.evaluation))
        return self.parameterization.model.create_accumulator(request)

    def build_response(self, request: EvaluationRequest, result: PassResult) -> EvaluationResponse:
        parameterization = self.parameterization
        response = parameterization.model.build_response(self._convert_request(request), result)
        if isinstance(response, DomainViolation):
            return response
        score = np.append(response.score, -response.score @ parameterization.incidence)
        if not isinstance(response, EvaluationResult):
            return replace(response, score=score)
        column_max_abs = parameterization.extend_by_mean(response.column_max_abs)
        response = replace(response, score=score, column_max_abs=column_max_abs)
        return response.map_information(parameterization.extend_information)

    def _convert_request(self, request: EvaluationRequest) -> EvaluationRequest:
        to_model, last_step = self.parameterization.to_model, request.last_step
        coef, last_step = (
            to_model(request.coef),
            last_step and (to_model(last_step[0]), last_step[1]),
        )
        return replace(
            request, coef=coef, basis=Basis.create_original(len(coef)), last_step=last_step
        )
