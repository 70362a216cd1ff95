"""The arguments that define a model, with formulas and expressions still as text."""

from dataclasses import dataclass, field

from bigglm.errors import UsageError, require_choice
from bigglm.families.base import Family
from bigglm.families.links import Link
from bigglm.formula.parser import parse_formula
from bigglm.spec.penalties import Bounds, ElasticNet, NormalPrior


@dataclass(frozen=True, kw_only=True)
class FitArguments:
    """What the user requested; see `bigglm.fit`. `family` lacks a parameter that is estimated."""

    formula: str
    family: Family
    link: Link
    weights: str | None = None
    freq_weights: str | None = None
    offset: str | None = None
    where: str | None = None
    missing: str = "drop"
    cov: str = "model"
    cluster: tuple[str, ...] = ()
    correlation: str | None = None
    penalty: ElasticNet | str | None = None
    prior: NormalPrior | None = None
    bounds: Bounds = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_choice("value for missing:", self.missing, ("drop", "error"))
        require_choice("value for cov:", self.cov, ("model", "HC0", "HC1", "HC2", "HC3"))
        if len(self.cluster) > 2 or len(set(self.cluster)) < len(self.cluster):
            raise UsageError(f"cluster takes one column or two different ones, not {self.cluster}.")
        if self.correlation is not None and len(self.cluster) != 1:
            raise UsageError("A correlation needs one cluster column, as in cluster='subject'.")
        if not isinstance(self.formula, str):
            parse_formula(self.formula)  # raises an error that names the type
