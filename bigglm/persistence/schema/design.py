"""Serialize the design: factors, bases and the state of fitted transforms."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bigglm.design.design import Design, NumericVariable, build_numeric_variable
from bigglm.design.factors import Factor
from bigglm.fitting.result import FitResult
from bigglm.formula.evaluation import apply_transform, find_stateful_calls
from bigglm.formula.nodes import Call, Node
from bigglm.formula.registry import LEVELS, is_aggregate
from bigglm.formula.smooths import MAX_SMOOTH_BASIS, Smooth
from bigglm.formula.transforms import build_b_spline_pieces, compute_natural_rotation
from bigglm.persistence.validation import decode_levels, require_valid
from bigglm.spec.model_spec import ModelSpec

# The keys of each transform's state in a model file: required, then optional.
_AFFINE_KEYS = ("shift", "spread"), ()
_SPLINE_KEYS = ("knots", "degree", "intercept", "natural"), ("reflections",)
_AGGREGATE_KEYS = ("values",), ()
_STATE_KEYS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "scale": _AFFINE_KEYS,
    "center": _AFFINE_KEYS,
    "standardize": _AFFINE_KEYS,
    "poly": (("degree",), ("centres", "scales")),
    "bs": _SPLINE_KEYS,
    "ns": _SPLINE_KEYS,
    "s": (("knots", "k", "cyclic", "means"), ()),
}
_REFLECTIONS = ([1, 1], [1, -1], [-1, 1], [-1, -1])


def _select_state(call: Call, state: Mapping[str, Any]) -> dict[str, Any]:
    required, optional = _AGGREGATE_KEYS if is_aggregate(call) else _STATE_KEYS[call.function]
    keys = (*required, *(key for key in optional if key in state))
    require_valid(state.keys() == set(keys), f"the state of {call.text} has the wrong keys")
    return {key: state[key] for key in keys}


def upgrade_natural_spline(state: dict[str, Any]) -> dict[str, Any]:
    """Add the Householder signs that reproduce the basis of a format 2 `ns`.

    Format 2 left the signs to LAPACK, where rounding error decided that of a zero pivot.
    """
    pieces = build_b_spline_pieces(state["knots"], state["degree"], state["intercept"])[1]
    saved_rotation = np.linalg.qr(pieces[[0, -1], :, 2].T, mode="complete").Q[:, 2:]
    for reflections in _REFLECTIONS:
        if np.allclose(compute_natural_rotation(pieces, reflections), saved_rotation, 0, 1e-8):
            return state if reflections == [1, 1] else state | {"reflections": reflections}
    raise ValueError("the basis of a natural spline cannot be reproduced")


def encode_design(result: FitResult) -> dict[str, Any]:
    design = result.design
    return {
        "lessons": [
            _select_state(call, design.transform_states[call])
            for call in find_stateful_calls(*result.scoring_spec.expressions)
        ],
        "variables": [_encode_variable(variable) for variable in design.variables],
        "outcomes": result.response_levels and _encode_variable(result.response_levels),
    }


def _encode_variable(variable: Factor | NumericVariable | Smooth) -> dict[str, Any]:
    if not isinstance(variable, Factor):
        return {"width": variable.width if isinstance(variable, NumericVariable) else None}
    return {
        "labels": variable.labels,
        "contrast": variable.contrast,
        "pooled": variable.pooled_level,
        "values": variable.values.to_pylist(),
        "type": str(variable.values.type),
        "slots": variable.level_codes.tolist(),
    }


def decode_factor(fields: dict[str, Any]) -> Factor:
    values = decode_levels(fields["type"], fields["values"])
    level_codes, labels = np.array(fields["slots"], np.int64), tuple(map(str, fields["labels"]))
    factor = Factor(values, level_codes, labels, fields["contrast"], fields["pooled"])
    # The kernels do not bounds-check these indices.
    indices = np.append(level_codes, 0 if factor.pooled_level is None else factor.pooled_level)
    is_in_range = indices.dtype == np.int64 and indices.min() >= 0 and indices.max() < factor.size
    require_valid(
        is_in_range and level_codes.shape == (len(values),),
        "a factor's levels do not match its values",
    )
    require_valid(
        factor.contrast in ("treatment", "sum", "random", "poly", "helmert"),
        "a factor has an unknown contrast",
    )
    return factor


def decode_design(document: dict[str, Any], spec: ModelSpec) -> Design:
    """Invert `encode_design`. Each transform is applied once, to detect invalid state early."""
    calls = find_stateful_calls(*spec.expressions)
    transform_states: dict[Node, Any] = dict(zip(calls, document["lessons"], strict=True))
    widths: dict[Node, int] = {}
    for call in calls:
        state = transform_states[call] = _select_state(call, transform_states[call])
        if call.function == "ns" and document["format_version"] == 2:
            transform_states[call] = upgrade_natural_spline(state)
        require_valid(
            state.get("reflections", [1, 1]) in _REFLECTIONS, f"{call.text} cannot be computed"
        )
        if is_aggregate(call):
            types = (str, int, float) if call.function == LEVELS else (int, float)
            values = state["values"]
            is_valid = isinstance(values, list) and all(
                isinstance(value, types) for value in values
            )
            require_valid(is_valid and values, f"{call.text} cannot be computed")
            continue
        with np.errstate(all="ignore"):
            trial_values = apply_transform(call, np.zeros(2), transform_states)
        require_valid(
            trial_values.dtype == float and trial_values.shape[-1] == 2,
            f"{call.text} cannot be computed",
        )
        if trial_values.ndim > 1:
            widths[call] = len(trial_values)
    variables: list[Factor | NumericVariable | Smooth] = []
    for node, fields in zip(spec.formula.variables, document["variables"], strict=True):
        while isinstance(node, Call) and node.function == "I":
            node = node.args[0]
        width = widths.get(node)
        require_valid(fields.get("width") == width, f"{node.text} has the wrong number of columns")
        variables.append(
            decode_factor(fields)
            if "labels" in fields
            else build_numeric_variable(node, transform_states, width)
        )
        if isinstance(smooth := variables[-1], Smooth):
            is_valid = 4 <= smooth.k <= MAX_SMOOTH_BASIS and smooth.knot_spacing > 0
            require_valid(
                is_valid and np.isfinite(smooth.pieces).all(), f"{node.text} cannot be computed"
            )
    return Design(spec.formula, transform_states, tuple(variables))
