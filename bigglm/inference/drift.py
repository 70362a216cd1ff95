"""Coefficient changes between two models, expressed relative to common baselines."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bigglm.core.arrays import Floats, Mask
from bigglm.design.design import Design, Term
from bigglm.design.factors import Factor
from bigglm.design.layout import cross_codings
from bigglm.errors import UsageError
from bigglm.fitting.result import FitResult
from bigglm.formula.contrasts import DENSE_CONTRASTS
from bigglm.formula.evaluation import find_stateful_calls
from bigglm.formula.nodes import Node, get_column_names
from bigglm.inference.hyperparameter_tables import build_random_effects

# Identifies a term in both models by its variables. The empty set is the intercept.
TermKey = frozenset[Node]
# For each factor whose reference differs: the levels whose mean effect is 0 in both models.
Origins = Mapping[Node, frozenset[str]]


def build_drift_table(old: FitResult, new: FitResult) -> pd.DataFrame:
    """Return a row for each coefficient of `new`, then for each that only `old` has.

    Rows for random intercepts follow. `bigglm.drift` documents the columns.
    """
    _require_same_scale(old, new)
    origins = dict(_iterate_origins(old.design, new.design))
    rebased_models = _RebasedCoefficients(old, origins), _RebasedCoefficients(new, origins)
    incomparable = (
        _find_incomparable_terms(old, new, origins)
        | rebased_models[0].unsupported_terms
        | rebased_models[1].unsupported_terms
    )
    before, after = (rebased.build_frame(incomparable) for rebased in rebased_models)
    names = after.index.append(before.index.difference(after.index, sort=False))
    is_added, is_removed = ~names.isin(before.index), ~names.isin(after.index)
    before, after = before.reindex(names), after.reindex(names)
    status_masks = {"new": is_added, "gone": is_removed}
    for flag in ("not_comparable", "aliased", "separated"):
        status_masks[flag] = (before[flag].eq(True) | after[flag].eq(True)).to_numpy()
    change = (after["value"] - before["value"]).mask(np.any(list(status_masks.values()), axis=0))
    status_masks["baseline"] = after["baseline"].eq(True).to_numpy()
    columns = {
        "old": before["value"],
        "new": after["value"],
        "change": change,
        "std_errors": change / after["error"],
        "status": np.select(list(status_masks.values()), list(status_masks), "kept"),
    }
    return pd.concat(
        [pd.DataFrame(columns, index=names), *_iterate_random_effect_rows(old, new)]
    ).rename_axis("term")


def format_sd_name(label: str) -> str:
    """Return the row label for the standard deviation of a random intercept."""
    return f"sd(1 | {label})"


def _iterate_random_effect_rows(old: FitResult, new: FitResult) -> Iterator[pd.DataFrame]:
    old_sds, new_sds = old.hyperparameters.random_sd, new.hyperparameters.random_sd
    for label in {**new_sds, **old_sds}:
        before, after = old_sds.get(label, np.nan), new_sds.get(label, np.nan)
        status = "new" if label not in old_sds else "kept" if label in new_sds else "gone"
        row = {"old": before, "new": after, "change": after - before, "status": status}
        yield pd.DataFrame(row, [format_sd_name(label)])
    effects = {"old": build_random_effects(old), "new": build_random_effects(new)}
    for label in filter(old_sds.__contains__, new_sds):
        for side, other, status in (("new", "old", "new"), ("old", "new", "gone")):
            group_effects = effects[side][label]
            if len(
                group_effects := group_effects[
                    ~group_effects.index.isin(effects[other][label].index)
                ]
            ):
                names = [f"(1 | {label})[{group}]" for group in group_effects.index]
                yield pd.DataFrame({side: group_effects.to_numpy(), "status": status}, names)


def _require_same_scale(old: FitResult, new: FitResult) -> None:
    families = old.spec.family, new.spec.family
    if families[0] != families[1] and any(family.has_classes for family in families):
        difference = f"families, {families[0]} and {families[1]}"
    elif old.spec.link != new.spec.link:
        difference = f"links, {old.spec.link} and {new.spec.link}"
    elif old.design.formula.response != new.design.formula.response:
        difference = "responses, " + " and ".join(
            result.design.formula.response.text for result in (old, new)
        )
    elif (
        old.response_levels
        and new.response_levels
        and old.response_levels.labels != new.response_levels.labels
    ):
        difference = (
            f"response levels, {old.response_levels.labels} and {new.response_levels.labels}"
        )
    else:
        return
    raise UsageError(
        f"The models have different {difference}, so their coefficients are not comparable. "
        "Compare their predictions instead."
    )


def _iterate_origins(old: Design, new: Design) -> Iterator[tuple[Node, frozenset[str]]]:
    old_variables = dict(zip(old.formula.variables, old.variables, strict=True))
    for node, new_variable in zip(new.formula.variables, new.variables, strict=True):
        old_variable = old_variables.get(node)
        if (
            not (isinstance(old_variable, Factor) and isinstance(new_variable, Factor))
            or new_variable.contrast == "random"
        ):
            continue
        common = frozenset(old_variable.labels).intersection(new_variable.labels)
        if new_variable.contrast != "treatment":
            if old_variable.labels != new_variable.labels:
                yield node, common
        elif old_variable.labels[0] != new_variable.labels[0]:
            candidates = (new_variable.labels[0], old_variable.labels[0], *new_variable.labels)
            yield node, frozenset(itertools.islice(filter(common.__contains__, candidates), 1))


def _get_term_key(design: Design, term: Term) -> TermKey:
    return frozenset(design.formula.variables[index] for index in term.variables)


def _find_incomparable_terms(old: FitResult, new: FitResult, origins: Origins) -> set[TermKey]:
    """Return the terms whose coefficients have different meanings in the two models."""

    def has_changed_state(*nodes: Node) -> bool:
        return any(
            old.design.transform_states.get(call) != new.design.transform_states.get(call)
            for call in find_stateful_calls(*nodes)
        )

    def get_codings(design: Design) -> dict[TermKey, TermKey]:
        nodes = design.formula.variables
        return {
            _get_term_key(design, term): frozenset(
                nodes[i] for i in itertools.compress(term.variables, term.uses_all_levels)
            )
            for term in design.terms
        }

    old_codings, new_codings = get_codings(old.design), get_codings(new.design)
    keys, shared = old_codings.keys() | new_codings.keys(), old_codings.keys() & new_codings.keys()
    nodes = set(old.design.formula.variables).intersection(new.design.formula.variables)
    # A new centre for x also moves the coefficients of every other function of x.
    columns = set(get_column_names(*filter(has_changed_state, nodes)))
    # Dates are in days, and timestamps are in seconds.
    time_types = {"date", "timestamp"}
    columns |= {
        name
        for name in get_column_names(*nodes)
        if {old.types[name], new.types[name]} == time_types
    }
    changed = {node for node in nodes if columns.intersection(get_column_names(node))}
    incomparable = {key for key in shared if old_codings[key] != new_codings[key]}
    for key in keys:
        # A factor with no level common to both models has no common reference.
        without_origin = {
            node
            for node in key - (old_codings | new_codings)[key]
            if node in origins and not origins[node]
        }
        if affected := (key & changed) | without_origin:
            incomparable |= {
                key,
                *(key - set(subset) for subset in _iterate_subsets(list(affected))),
            }
        if key not in shared:
            # With an interaction, a main effect applies only where the other variable is zero.
            incomparable |= {other for other in shared if other < key}
    offsets = new.spec.offsets
    if set(old.spec.offsets) != set(offsets) or has_changed_state(*offsets):
        incomparable.add(frozenset())
    return incomparable


def _iterate_subsets(items: list[Any]) -> Iterator[tuple[Any, ...]]:
    sizes = range(len(items) + 1)
    return itertools.chain.from_iterable(itertools.combinations(items, size) for size in sizes)


@dataclass(frozen=True)
class _FullyCodedDesign(Design):
    """A design in which some factors have a column for every level, in every term."""

    fully_coded_indices: Collection[int]

    def _get_width(self, index: int, uses_all_levels: bool) -> int:
        return super()._get_width(index, uses_all_levels or index in self.fully_coded_indices)

    def get_column_names(self, index: int, full: bool) -> list[str]:
        return super().get_column_names(index, full or index in self.fully_coded_indices)


class _RebasedCoefficients:
    """A model's coefficients relative to `origins`, as the sparse linear map `map @ coef`."""

    def __init__(self, result: FitResult, origins: Origins) -> None:
        self.result, design = result, result.design
        self.weights = {
            index: np.array([label in origins[node] for label in design.get_factor(index).labels])
            / max(len(origins[node]), 1)
            for index, node in enumerate(design.formula.variables)
            if node in origins
        }
        fixed = [term for term in design.terms if not design.is_random(term)]
        formula = replace(design.formula, terms=tuple(term.variables for term in fixed))
        self.design = _FullyCodedDesign(
            formula, design.transform_states, design.variables, self.weights
        )
        self.terms = {_get_term_key(design, term): term for term in self.design.terms}
        self.slices = {key: term.coefficient_slice for key, term in self.terms.items()}
        if constant := self.design.get_constant_slice():
            self.slices[frozenset()] = constant
        # Terms affected by a change of origin that needs a marginal term which the model lacks.
        self.unsupported_terms: set[TermKey] = set()
        intercept = np.arange(int(design.formula.has_intercept))
        entries = [(np.ones(len(intercept)), intercept, intercept)]
        entries += [entry for term in fixed for entry in self._iterate_map_entries(term)]
        values, rows, columns = map(np.concatenate, zip(*entries, strict=True))
        self.map = sparse.csr_array((values, (rows, columns)), (self.design.size, design.size))

    def _iterate_map_entries(self, term: Term) -> Iterator[tuple[Any, Any, Any]]:
        factors = self.design.get_factor_indices(term)
        axes = {
            index: self.design.get_factor(index).build_coding_matrix(full)
            if index in factors
            else sparse.eye(width)
            for index, full, width in zip(
                term.variables, term.uses_all_levels, term.widths, strict=True
            )
        }
        for target_key, codings in self._split_effects(axes, frozenset(factors)):
            if target_key not in self.slices:
                key = _get_term_key(self.design, term)
                self.unsupported_terms |= {
                    other for other in self.slices if other >= target_key or other <= key
                }
                continue
            indices = self.slices[target_key]
            if not target_key:
                codings.append(np.ones((indices.stop - indices.start, 1)))
            block = cross_codings(codings)
            yield block.data, block.row + indices.start, block.col + term.start

    def _split_effects(
        self,
        axes: dict[int, Any],
        pending: frozenset[int],
        fixed_at_origin: frozenset[int] = frozenset(),
    ) -> Iterator[tuple[TermKey, list[Any]]]:
        """Distribute per-level effects over terms: the effect at an origin goes to the margin.

        `pending` has the factors that are not yet relative to their origins, and `fixed_at_origin`
        those that are marginalized out.
        """
        key = frozenset(self.design.formula.variables[i] for i in axes.keys() - fixed_at_origin)
        term = self.terms.get(key)
        coded = (
            {
                i
                for i, uses_all_levels in zip(term.variables, term.uses_all_levels, strict=True)
                if not uses_all_levels
            }
            if term
            else ()
        )
        for index in sorted(pending.intersection(coded))[:1]:
            factor, effects = self.design.get_factor(index), axes[index]
            default_weights = (
                np.ones(factor.size)
                if factor.contrast != "treatment"
                else np.eye(1, factor.size)[0]
            )
            origin = sparse.csr_array(
                (self.weights.get(index, default_weights / default_weights.sum()) @ effects)[None]
            )
            centred = effects - sparse.csr_array(np.ones((factor.size, 1))) @ origin
            yield from self._split_effects(
                axes | {index: centred}, pending - {index}, fixed_at_origin
            )
            if origin.nnz:
                yield from self._split_effects(
                    axes | {index: origin}, pending - {index}, fixed_at_origin | {index}
                )
            return
        for index in set(self.design.get_factor_indices(term) if term else ()).intersection(coded):
            if index not in self.weights:
                factor = self.design.get_factor(index)
                if factor.contrast in DENSE_CONTRASTS:
                    projection = sparse.csr_array(
                        np.linalg.pinv(factor.build_coding_matrix(False).toarray())
                    )
                    axes = axes | {index: projection @ axes[index]}
                    continue
                coded_rows = slice(-1) if factor.contrast == "sum" else slice(1, None)
                axes = axes | {index: axes[index][coded_rows]}
        yield key, list(axes.values())

    def build_frame(self, incomparable: set[TermKey]) -> pd.DataFrame:
        result, family, names = self.result, self.result.spec.family, self.design.names
        rebased, not_comparable = self.map, np.zeros(len(names), bool)
        for key in incomparable & self.slices.keys():
            not_comparable[self.slices[key]] = True
        if family.has_classes and result.response_levels:
            # Every linear predictor has the same map. Ordinal predictors share their slopes.
            maps = family.build_coefficient_maps(len(names), result.response_levels.size)
            usage = abs(sparse.vstack(maps)).T
            pairs = zip(maps, result.predictors_design.maps, strict=True)
            total = sum(new_map.T @ self.map @ old_map for new_map, old_map in pairs)
            rebased = sparse.csr_array(sparse.diags_array(1 / usage.sum(axis=1)) @ total)
            not_comparable = usage @ np.tile(not_comparable, len(maps)) > 0
            names = family.get_coefficient_names(names, result.response_levels.labels)
        coefficients, magnitudes = result.coefficients, abs(rebased)
        aliased: Mask = magnitudes @ coefficients.aliased > 0
        values: Floats = rebased @ np.nan_to_num(result.coef)
        columns = {
            "value": np.where(aliased, np.nan, values),
            "error": np.sqrt(coefficients.covariance.compute_variances(rebased)),
            "not_comparable": not_comparable,
            "aliased": aliased,
            "separated": magnitudes @ coefficients.separated > 0,
            "baseline": magnitudes.sum(axis=1) == 0,
        }
        return pd.DataFrame(columns, index=names)
