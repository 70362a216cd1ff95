"""Serialize what `refit` needs: the input files, the data profile and the information."""

import dataclasses
from collections import Counter
from typing import Any

import numpy as np

from bigglm.core.arrays import Array
from bigglm.design.data_profile import DataProfile
from bigglm.design.design import Design
from bigglm.design.factors import LevelCounts
from bigglm.design.layout import Layout
from bigglm.fitting.provenance import Changes, InputFile, Provenance
from bigglm.fitting.result import FitResult
from bigglm.formula.levels import find_level_indices
from bigglm.linalg.information import Information
from bigglm.persistence.validation import decode_levels, get_array


def encode_provenance(result: FitResult, arrays: dict[str, Array]) -> dict[str, Any]:
    """Return the document's "provenance" entry, and add its arrays to `arrays`."""
    provenance, orders = result.provenance, {}
    profile = provenance.profile
    arrays["null"] = provenance.null_coef
    arrays["totals"] = np.concatenate(
        [profile.totals, profile.response_range, [profile.loglik_constant]]
    )
    for index, counts in profile.level_counts.items():
        values = result.design.get_factor(index).values
        arrays[f"tally{index}"] = counts.sums[find_level_indices(values, counts.values)]
        orders[index] = (
            None if counts.order is None else [str(counts.order.type), counts.order.to_pylist()]
        )
    for role, information in zip(
        ("model", "null"), provenance.information_matrices or (), strict=False
    ):
        arrays[f"{role}-diagonal"] = information.diagonal
        arrays[f"{role}-border"] = information.border
        arrays[f"{role}-core"] = information.core
        arrays[f"{role}-negligible"] = information.residual_floor
    return {
        "reading": provenance.dataset_arguments,
        "inputs": [
            [entry.path, entry.size, entry.version, entry.is_used] for entry in provenance.inputs
        ],
        "counts": [
            profile.row_count,
            profile.n_dropped,
            profile.dropped_by_column,
            profile.beyond_knot_counts,
        ],
        "orders": orders,
        "has_current_sums": provenance.has_current_sums,
        "changes": provenance.changes and _encode_changes(provenance.changes),
    }


def decode_provenance(
    fields: dict[str, Any], arrays: dict[str, Array], design: Design
) -> Provenance:
    level_counts = {}
    for key, order in fields["orders"].items():
        index = int(key)
        name, values = design.formula.variables[index].text, design.get_factor(index).values
        sums = get_array(arrays, f"tally{index}", len(values), 4)
        level_counts[index] = LevelCounts(name, values, sums, order and decode_levels(*order))
    totals, (row_count, n_dropped, dropped_counts, beyond_knot_counts) = (
        get_array(arrays, "totals", 7),
        fields["counts"],
    )
    profile = DataProfile(
        row_count,
        n_dropped,
        _decode_counts(dropped_counts),
        totals[:4],
        float(totals[6]),
        level_counts,
        [],
        totals[4:6],
        _decode_counts(beyond_knot_counts),
    )

    def decode_information(role: str, role_design: Design) -> Information:
        empty = Layout(role_design).create_empty_information()
        return dataclasses.replace(
            empty,
            diagonal=get_array(arrays, f"{role}-diagonal", *empty.diagonal.shape),
            border=get_array(arrays, f"{role}-border", *empty.border.shape),
            core=get_array(arrays, f"{role}-core", *empty.core.shape),
            residual_floor=get_array(arrays, f"{role}-negligible", *empty.residual_floor.shape),
        )

    information_matrices = None
    if "model-core" in arrays:
        information_matrices = (
            decode_information("model", design),
            decode_information("null", design.build_null_design()),
        )
    return Provenance(
        fields["reading"],
        tuple(InputFile(*entry) for entry in fields["inputs"]),
        profile,
        get_array(arrays, "null", None),
        information_matrices,
        fields["changes"] and _decode_changes(fields["changes"]),
        # Format 2 lacks this entry.
        bool(fields.get("has_current_sums", False)),
    )


def _decode_counts(fields: dict[str, Any]) -> Counter[str]:
    return Counter({name: int(count) for name, count in fields.items()})


def _encode_changes(changes: Changes) -> dict[str, Any]:
    return {
        "new_files": changes.new_files,
        "changed_files": changes.changed_files,
        "gone_files": changes.gone_files,
        "new_levels": changes.new_levels,
        "gone_levels": changes.gone_levels,
        "replaced_baselines": changes.replaced_baselines,
        "beyond_knots": changes.beyond_knots,
    }


def _decode_changes(fields: dict[str, Any]) -> Changes:
    return Changes(
        new_files=fields["new_files"],
        changed_files=fields["changed_files"],
        gone_files=fields["gone_files"],
        new_levels=fields["new_levels"],
        gone_levels=fields["gone_levels"],
        replaced_baselines=fields["replaced_baselines"],
        beyond_knots=fields["beyond_knots"],
    )
