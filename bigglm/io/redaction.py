"""Removal of credentials from URLs and from the error messages of storage clients."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

MASK = "***"
_MIN_SECRET_LENGTH = 4
_SECRET_OPTION = re.compile(
    "key|secret|token|passw|credential|connection|sas|auth|cookie|header|signature|params",
    re.IGNORECASE,
)
_SECRET_VARIABLES = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_ACCESS_KEY_ID")
# These schemes have no globs, and a user name without a password is a token in them.
_NETWORK_SCHEME = re.compile(r"\b(?:https?|tcp|tls|wss?)://", re.IGNORECASE)
# A path parameter, such as `;jsessionid=...`, is treated as the start of the query.
_NETWORK_QUERY = re.compile(r"[?#]|;(?=[^/=]*=)")
# In other schemes `?` is a wildcard, unless it follows a file extension or precedes `name=`.
_STORAGE_QUERY = re.compile(
    r"\?(?=[^/]*=)|(?:(?<=\.parquet)|(?<=\.[ct]sv)|(?<=\.gz))\?", re.IGNORECASE
)
_URL_IN_TEXT = re.compile(r"\w+://\S*[^\s'\".,)]")


def redact_url(address: str) -> str:
    """Replace the user information, path parameters, query and fragment of one URL with `MASK`."""
    return _split_credentials(address)[0]


def _split_credentials(address: str) -> tuple[str, list[str]]:
    """Return the redacted address and the substrings that were removed from it."""
    scheme, separator, remainder = address.partition("://")
    if not separator:
        return address, []
    is_network = bool(_NETWORK_SCHEME.search(address))
    query_pattern = _NETWORK_QUERY if is_network else _STORAGE_QUERY
    prefix, secrets = f"{scheme}://", []
    # An unescaped password can contain any character, so it extends to the last `@`.
    authority = remainder.partition("/")[0]
    if "@" in remainder and (":" in authority or (is_network and "@" in authority)):
        user_information, _, remainder = remainder.rpartition("@")
        secrets += [user_information, user_information.partition(":")[2]]
        if query := query_pattern.search(user_information):
            # The `@` may belong to the query, in which case the remainder is secret too.
            query_text = f"{user_information[query.end() :]}@{remainder}"
            return prefix + MASK, [*secrets, *_split_query(query_text)]
        prefix += f"{MASK}@"
    if query := query_pattern.search(remainder):
        secrets += _split_query(remainder[query.end() :])
        remainder = remainder[: query.end()] + MASK
    return prefix + remainder, secrets


def _split_query(query: str) -> list[str]:
    """Return the query and its values, which a client's message may quote separately."""
    values = [*re.findall("=([^&]*)", query), *re.findall("=([^&;/?#]*)", query)]
    return [query, query.partition("=")[2], *values]


def redact_message(message: str, address: str, options: Mapping[str, Any]) -> str:
    """Remove the credentials of `address`, `options`, the environment and any other URL."""
    redacted_address, secrets = _split_credentials(address)
    secrets += [*_find_secrets(options), *(os.environ.get(name, "") for name in _SECRET_VARIABLES)]
    encodings = {
        encoded
        for secret in secrets
        for encoded in (secret, unquote(secret), quote(secret, safe=""))
        if len(encoded) >= _MIN_SECRET_LENGTH
    }
    message = message.replace(address, redacted_address)
    message = _URL_IN_TEXT.sub(lambda url: redact_url(url[0]), message)
    for secret in sorted(encodings, key=len, reverse=True):
        message = message.replace(secret, MASK)
    return message


def _find_secrets(value: object, is_secret: bool = False) -> Iterator[str]:
    """Yield the strings nested below a secret option's name, and the credentials of URLs."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _find_secrets(item, is_secret or bool(_SECRET_OPTION.search(str(name))))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _find_secrets(item, is_secret)
    elif isinstance(value, str):
        yield from _split_credentials(value)[1]
        if is_secret:
            yield from (value, value.removeprefix("Bearer "))
