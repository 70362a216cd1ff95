"""Select the likelihood model for a family: scalar, or categorical."""

from bigglm.design.data_profile import DataProfile
from bigglm.design.design import Design
from bigglm.design.factors import Factor
from bigglm.design.matrix import DesignMatrix
from bigglm.families.categorical import CategoricalFamily
from bigglm.fitting.categorical_likelihood import CategoricalLikelihood
from bigglm.fitting.scalar_likelihood import ScalarLikelihood
from bigglm.spec.model_spec import ModelSpec


def build_likelihood_model(
    spec: ModelSpec, matrix: DesignMatrix, profile: DataProfile, response_levels: Factor | None
) -> ScalarLikelihood | CategoricalLikelihood:
    """Combine the family, the link and `matrix` into a scalar or categorical likelihood."""
    if isinstance(spec.family, CategoricalFamily):
        assert response_levels is not None
        return CategoricalLikelihood.from_matrix(
            matrix, spec.family, spec.link, response_levels.size
        )
    return ScalarLikelihood(matrix, profile.build_response_model(spec))


def get_coefficient_names(
    spec: ModelSpec, design: Design, response_levels: Factor | None
) -> list[str]:
    """Return the names of the fixed coefficients, which precede any random effects."""
    labels = response_levels.labels if response_levels else ()
    return spec.family.get_coefficient_names(design.fixed_names, labels)
