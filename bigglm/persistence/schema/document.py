"""Convert a `FitResult` to and from a JSON document and named arrays."""

import re
from typing import Any

from bigglm.core.arrays import Array
from bigglm.families.base import Family
from bigglm.families.links import Link
from bigglm.fitting.result import FitResult
from bigglm.formula.nodes import RANDOM_INTERCEPT, Call, get_column_names
from bigglm.persistence.schema.coefficients import decode_results, encode_results
from bigglm.persistence.schema.column_types import decode_types, encode_types
from bigglm.persistence.schema.design import decode_design, decode_factor, encode_design
from bigglm.persistence.schema.provenance import decode_provenance, encode_provenance
from bigglm.persistence.schema.spec import decode_spec, encode_spec
from bigglm.persistence.validation import require_valid
from bigglm.spec.model_spec import ModelSpec


def encode_model(result: FitResult, arrays: dict[str, Array]) -> dict[str, Any]:
    """Return the document's entries, and add the model's arrays to `arrays`."""
    return {
        **encode_spec(result.spec),
        "provenance": encode_provenance(result, arrays),
        **encode_types(result.types),
        **encode_design(result),
        **encode_results(result, arrays),
    }


def decode_model(
    document: dict[str, Any], arrays: dict[str, Array], family: Family | None, link: Link | None
) -> FitResult:
    spec = decode_spec(document, family, link)
    if document["format_version"] == 2:
        upgrade_group_names(document, spec)
    design, types = decode_design(document, spec), decode_types(document)
    require_valid(types.keys() >= set(spec.columns), "the columns' types are incomplete")

    response_levels = None if document["outcomes"] is None else decode_factor(document["outcomes"])
    class_count = 2 if response_levels is None else response_levels.size
    if spec.family.has_classes:
        require_valid(response_levels and class_count >= 2, "the classes are missing")
    else:
        require_valid(class_count == 2, "the response does not have two levels")
    size = spec.family.build_coefficient_maps(design.size, class_count)[0].shape[1]
    coefficients, statistics, history, hyperparameters = decode_results(
        document, arrays, design, size
    )
    result = FitResult(
        spec,
        design,
        types,
        response_levels,
        coefficients,
        statistics,
        history,
        decode_provenance(document["provenance"], arrays, design),
        hyperparameters,
    )
    has_valid_centres = len(coefficients.centres) == len(result.matrix.layout.dense)
    require_valid(has_valid_centres, "the array centres does not match the formula")
    require_valid(result.statistics.nobs > 0, "it was fitted to no rows")
    return result


def upgrade_group_names(document: dict[str, Any], spec: ModelSpec) -> None:
    """Format 2 wrote a float ID of 1e10 or more with an exponent in a group such as "1e+10:3"."""
    exponent_form = re.compile(r"(?<![^:])-?\d(\.\d+)?e\+1[0-8](?![^:])")
    for node, fields in zip(spec.formula.variables, document["variables"], strict=True):
        is_nested = (
            isinstance(node, Call) and node.function == RANDOM_INTERCEPT and len(node.args) > 1
        )
        if is_nested and any(
            document["types"][name] == "number" for name in get_column_names(node)
        ):
            fields["values"] = [
                exponent_form.sub(lambda match: str(int(float(match[0]))), value)
                for value in fields["values"]
            ]
