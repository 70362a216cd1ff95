"""Resolve the names of families and links, as used in the API, the CLI and model files."""

import re
from typing import Any

from bigglm.errors import UsageError, require_choice
from bigglm.families.base import Family
from bigglm.families.categorical import Multinomial, Ordinal
from bigglm.families.discrete import Binomial, NegativeBinomial, QuasiBinomial
from bigglm.families.links import NAMED_LINKS, Link, Log, Power
from bigglm.families.power import (
    Exponential,
    Gamma,
    Gaussian,
    InverseGaussian,
    Poisson,
    Quasi,
    QuasiPoisson,
    Tweedie,
)

_PARAMETERLESS = (Gaussian, Binomial, Poisson, Gamma, Exponential, InverseGaussian)
_FAMILIES = {
    family_type().name: family_type()
    for family_type in (*_PARAMETERLESS, QuasiPoisson, QuasiBinomial, Multinomial, Ordinal)
}
_PARAMETERIZED: dict[str, Any] = {
    "tweedie": Tweedie,
    "negative_binomial": NegativeBinomial,
    "quasi": Quasi,
}
_LINK_CALL = re.compile(
    r"(.+?)\s*\(\s*(?:(?:power|theta)\s*=\s*)?([-+]?\d*\.?\d+(?:e[-+]?\d+)?|inf)\s*\)"
)
_FAMILY_CALL = re.compile(r"([^()]+?)\s*\((.*)\)", re.DOTALL)
_NUMBER = re.compile(r"[-+]?(\d*\.?\d+|\d+\.)(e[-+]?\d+)?|inf")
_FAMILY_SYNONYMS = {"negativebinomial": "negative_binomial", "inversegaussian": "inverse_gaussian"}
_VARIANCE_POWERS = {"constant": "0", "mu": "1", "mu^2": "2", "mu^3": "3"}


def parse_family(family: str | Family) -> tuple[Family, Link | None]:
    """Return the family, and the link if the text names one, as in "binomial(link='probit')"."""
    if isinstance(family, Family):
        return family, None
    text = str(family).strip().lower()
    match = _FAMILY_CALL.fullmatch(text)
    name = re.sub(r"[-. ]", "_", re.sub(r"^\w+::", "", match[1] if match else text))
    name = _FAMILY_SYNONYMS.get(name, name)
    require_choice("family", name, [*_FAMILIES, *_PARAMETERIZED])
    arguments = _parse_arguments(text, name, match[2] if match else "")
    link = resolve_link(arguments["link"]) if "link" in arguments else None
    value = float(arguments["value"]) if "value" in arguments else None
    if name in _PARAMETERIZED:
        return _PARAMETERIZED[name](value), link
    if value is not None:
        raise UsageError(f"The {name} family takes no value. Write it as {name!r}.")
    return _FAMILIES[name], link


def _parse_arguments(text: str, name: str, arguments_text: str) -> dict[str, str]:
    """Return the text of the family's "value" and "link", where they are present."""
    arguments: dict[str, str] = {}
    for argument in filter(str.strip, arguments_text.split(",")):
        key, _, value = (token.strip().strip("'\"") for token in argument.rpartition("="))
        is_number = bool(_NUMBER.fullmatch(value))
        if key in ("", "power", "theta", "p", "var.power", "var_power") and is_number:
            role = "value"
        elif key == "link.power" and is_number:
            role, value = "link", f"power({value})"
        elif key == "variance" and name == "quasi" and value in _VARIANCE_POWERS:
            role, value = "value", _VARIANCE_POWERS[value]
            arguments["default_link"] = "identity"  # as in R
        else:
            role = "link" if key in ("", "link") else ""
        if not role or role in arguments:
            raise UsageError(
                f"Cannot read {argument.strip()!r} in the family {text!r}. Write it as in "
                "'binomial(link=probit)', 'tweedie(1.5)' or 'negative_binomial(theta=2, link=log)'."
            )
        arguments[role] = value
    if "default_link" in arguments:
        arguments.setdefault("link", arguments.pop("default_link"))
    return arguments


def resolve_family(specification: str | Family) -> Family:
    family, link = parse_family(specification)
    if link is not None:
        raise UsageError(f"Pass the link of {specification!r} separately, as link={link.name!r}.")
    return family


def resolve_family_and_link(family: str | Family, link: str | Link | None) -> tuple[Family, Link]:
    """Return the family with the link from `link`, from the family's text, or by default."""
    parsed_family, inline_link = parse_family(family)
    if link is None:
        return parsed_family, inline_link or resolve_link(parsed_family.default_link)
    parsed_link = resolve_link(link)
    if inline_link is not None and inline_link != parsed_link:
        raise UsageError(f"family={family!r} conflicts with link={link!r}. Name the link once.")
    return parsed_family, parsed_link


def resolve_link(link: str | Link) -> Link:
    if isinstance(link, Link):
        return link
    name, value = _parse_link_text("inverse_squared" if link == "1/mu^2" else link)
    if name == "power" and value is not None:
        return Power(value) if value else Log()
    require_choice("link", name if value is None else link, [*NAMED_LINKS, "power(0.3)"])
    return NAMED_LINKS[name]


def is_built_in(component: Family | Link) -> bool:
    return type(component).__module__.startswith(f"{__package__}.")


def _parse_link_text(link: object) -> tuple[str, float | None]:
    text = str(link).strip().lower()
    match = _LINK_CALL.fullmatch(text)
    name, value = (match[1], float(match[2])) if match else (text, None)
    return re.sub(r"[-. ]", "_", name), value
