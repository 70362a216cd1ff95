"""The predictors that diagnostics are reported by: each factor, and age rather than bs(age)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bigglm.core.arrays import Array, Floats, Ints
from bigglm.core.columns import SECONDS_PER_DAY, Batch
from bigglm.design.design import Design
from bigglm.design.factors import Factor
from bigglm.design.reference_grid import evaluate_variable
from bigglm.fitting.result import FitResult
from bigglm.formula.evaluation import TransformStates, apply_transform, evaluate_expression
from bigglm.formula.nodes import Call, Name, Node
from bigglm.formula.operators import to_floats
from bigglm.inference.rating_axes import get_curve_argument

_MAX_CELLS = 250_000
FITTED = "(fitted)"
_SECONDS_PER_UNIT = {"date": SECONDS_PER_DAY, "timestamp": 1}


@dataclass(frozen=True)
class PredictorVariable:
    node: Node
    # Indices of the design variables that are functions of this predictor alone.
    variables: tuple[int, ...]
    factor: Factor | None
    # Seconds per unit for a date or timestamp, else None.
    seconds: int | None

    @property
    def name(self) -> str:
        """The name in formula syntax, so that a column is distinct from a call or interaction."""
        if not isinstance(self.node, Name):
            return self.node.text
        name = self.node.name
        return name if name.replace(".", "_").isidentifier() else f"`{name}`"

    def evaluate_batch(self, batch: Batch, transform_states: TransformStates) -> Floats:
        """Return the values, with NaN where missing (the design variables may not be missing)."""
        column = evaluate_expression(self.node, batch, transform_states)
        values = to_floats(column)
        return values if column.missing is None else np.where(column.missing, np.nan, values)

    def evaluate_design_variable(self, design: Design, variable: int, values: Array) -> Array:
        """Evaluate design variable `variable` at these predictor values or level codes."""
        node = design.formula.variables[variable]
        if node == self.node:
            return values
        if isinstance(self.node, Name):
            return evaluate_variable(design, node, {self.node.name: values})
        return apply_transform(_unwrap_transform(node), values, design.transform_states)

    def format_value(self, value: float) -> str:
        if self.seconds is None:
            return format_number(value)
        return str(pd.Timestamp(round(value * self.seconds), unit="s")).removesuffix(" 00:00:00")


def _unwrap_transform(node: Node) -> Call:
    """Return the stateful call inside any enclosing I()."""
    assert isinstance(node, Call)
    return _unwrap_transform(node.args[0]) if node.function == "I" else node


def format_number(value: float) -> str:
    return f"{value:.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:z.6g}"


@dataclass(frozen=True)
class FactorInteraction:
    """The cells of an interaction of factors, with the first factor varying slowest."""

    predictor_indices: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def compute_cell_indices(self, levels: Sequence[Ints]) -> Ints:
        """Return each row's cell index, or -1 if one of its levels is unseen."""
        factor_levels = [levels[index] for index in self.predictor_indices]
        cells = np.ravel_multi_index(factor_levels, self.shape, mode="clip")
        return np.where(np.min(factor_levels, axis=0) < 0, -1, cells)


def find_factor_interactions(
    design: Design, predictors: Sequence[PredictorVariable]
) -> list[FactorInteraction]:
    indices = {
        predictor.variables[0]: index
        for index, predictor in enumerate(predictors)
        if predictor.factor
    }
    return [
        FactorInteraction(
            tuple(indices[variable] for variable in term.variables),
            tuple(design.get_factor(variable).size for variable in term.variables),
        )
        for term in design.terms
        if len(term.variables) > 1
        and 0 < term.size <= _MAX_CELLS
        and design.get_factor_indices(term) == term.variables
    ]


def find_predictor_variables(result: FitResult) -> list[PredictorVariable]:
    design, types = result.design, result.types
    predictors: dict[Node, PredictorVariable] = {}
    for index, variable in enumerate(design.variables):
        node = design.formula.variables[index]
        if isinstance(variable, Factor):
            # Grouping factors may have millions of levels, and have a separate table.
            if variable.contrast != "random":
                predictors[node] = PredictorVariable(node, (index,), variable, None)
            continue
        node = get_curve_argument(design, index, types)
        if variable.width and node == design.formula.variables[index]:
            node = _unwrap_transform(node).args[0]
        seconds = _SECONDS_PER_UNIT.get(types[node.name]) if isinstance(node, Name) else None
        earlier = predictors.get(node, PredictorVariable(node, (), None, seconds))
        predictors[node] = replace(earlier, variables=(*earlier.variables, index))
    return list(predictors.values())
