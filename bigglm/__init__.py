"""Exact generalized linear models on data larger than memory."""

from bigglm.core.control import Control
from bigglm.errors import (
    BigGLMError,
    BigGLMWarning,
    BoundaryWarning,
    ClusterError,
    ConvergenceError,
    DataError,
    FormulaError,
    GateError,
    InferenceWarning,
    SeparationWarning,
    StorageError,
    UsageError,
)
from bigglm.version import __version__

# NumPy, pandas and Arrow take half a second to import, so these are imported on first use.
lazy import bigglm.sklearn as sklearn  # noqa: F401
lazy from bigglm.api import compare, drift, fit, load
lazy from bigglm.execution.dataset import Dataset, Window, dataset
lazy from bigglm.families.base import Family, Support
lazy from bigglm.families.categorical import Multinomial, Ordinal
lazy from bigglm.families.discrete import Binomial, NegativeBinomial, QuasiBinomial
lazy from bigglm.families.links import Link
lazy from bigglm.families.power import (
    Exponential,
    Gamma,
    Gaussian,
    InverseGaussian,
    Poisson,
    Quasi,
    QuasiPoisson,
    Tweedie,
)
lazy from bigglm.model import Model
lazy from bigglm.spec.penalties import ElasticNet, NormalPrior

__all__ = [
    "BigGLMError", "BigGLMWarning", "Binomial", "BoundaryWarning", "ClusterError", "Control",
    "ConvergenceError", "DataError", "Dataset", "ElasticNet", "Exponential", "Family",
    "FormulaError", "Gamma", "GateError", "Gaussian", "InferenceWarning", "InverseGaussian",
    "Link", "Model", "Multinomial", "NegativeBinomial", "NormalPrior", "Ordinal", "Poisson",
    "Quasi", "QuasiBinomial", "QuasiPoisson", "SeparationWarning", "StorageError", "Support",
    "Tweedie", "UsageError", "Window", "__version__", "compare", "dataset", "drift", "fit",
    "load",
]  # fmt: skip


def __dir__() -> list[str]:
    return __all__
