"""Serialize the model specification. Every key is a literal, and is part of the file format."""

from typing import Any

from bigglm.errors import UsageError
from bigglm.families.base import Family
from bigglm.families.links import Link
from bigglm.families.registry import is_built_in, resolve_family, resolve_link
from bigglm.spec.arguments import FitArguments
from bigglm.spec.features import Feature
from bigglm.spec.model_spec import ModelSpec, build_spec
from bigglm.spec.penalties import ElasticNet, parse_bounds, parse_penalty, parse_prior


def encode_spec(spec: ModelSpec) -> dict[str, Any]:
    """Return the document's entries "spec" and "custom"."""
    components: dict[str, Family | Link] = {"family": spec.family, "link": spec.link}
    arguments, penalty = spec.arguments, spec.arguments.penalty
    return {
        "spec": {
            "formula": arguments.formula,
            "family": spec.family.name,
            "link": spec.link.name,
            "weights": arguments.weights,
            "freq_weights": arguments.freq_weights,
            "offset": arguments.offset,
            "where": arguments.where,
            "missing": arguments.missing,
            "dot": spec.data_columns,
            "cov": arguments.cov,
            "cluster": arguments.cluster,
            "correlation": arguments.correlation,
            "penalty": _encode_elastic_net(penalty) if isinstance(penalty, ElasticNet) else penalty,
            "prior": arguments.prior and {"scale": arguments.prior.scale},
            "bounds": arguments.bounds,
            "estimates_shape": Feature.FAMILY_PARAMETER in spec.features,
        },
        "custom": [role for role, component in components.items() if not is_built_in(component)],
    }


def _encode_elastic_net(penalty: ElasticNet) -> dict[str, Any]:
    """The keys are those of the dict that `fit(penalty=)` accepts."""
    return {
        "alpha": penalty.alpha,
        "l1_ratio": penalty.l1_ratio,
        "standardize": penalty.standardize,
        "factors": penalty.factors,
        "alphas": penalty.alphas,
        "folds": penalty.folds,
        "seed": penalty.seed,
        "fold_by": penalty.fold_by,
        "rule": penalty.rule,
    }


def decode_spec(document: dict[str, Any], family: Family | None, link: Link | None) -> ModelSpec:
    """Invert `encode_spec`. `family` and `link` supply instances of user-defined classes."""
    fields = document["spec"]
    for role, component in (("family", family), ("link", link)):
        if component is None and role in document["custom"]:
            raise UsageError(
                f"The model's {role}, {fields[role]!r}, is a user-defined class, and a model file "
                f"contains no code. Pass an instance, as in bigglm.load(path, {role}=...)."
            )
        if component is not None and getattr(component, "name", None) != fields[role]:
            raise UsageError(
                f"The model's {role} is {fields[role]!r}, not {component}. Pass the {role} that "
                "it was fitted with."
            )
    family = family or resolve_family(fields["family"])
    arguments = FitArguments(
        formula=fields["formula"],
        # The file has the estimate of theta or the power, which the request left out.
        family=resolve_family(family.name.partition("(")[0])
        if fields["estimates_shape"]
        else family,
        link=link or resolve_link(fields["link"]),
        weights=fields["weights"],
        freq_weights=fields["freq_weights"],
        offset=fields["offset"],
        where=fields["where"],
        missing=fields["missing"],
        cov=fields["cov"],
        cluster=tuple(fields["cluster"]),
        correlation=fields["correlation"],
        penalty=parse_penalty(fields["penalty"]),
        prior=parse_prior(fields["prior"]),
        bounds=parse_bounds(fields["bounds"]),
    )
    return build_spec(arguments, fields["dot"], family)
