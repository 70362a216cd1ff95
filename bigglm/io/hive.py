"""Hive partitioning: columns that are encoded in directory names, as in `year=2024/`."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from bigglm.core.column_types import Type, Types, to_column_type
from bigglm.core.columns import Column
from bigglm.formula.nodes import Node, get_column_names
from bigglm.io.arrow_conversion import cast_to_type, decode_column
from bigglm.io.listing import DataFile
from bigglm.io.partitions import ScanRequest
from bigglm.io.pruning import may_match_rows
from bigglm.io.redaction import redact_url
from bigglm.io.storage import is_http

_USER_INFORMATION = re.compile("://[^/]*@")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# Other writers' directory names for a missing number. In a text key they are ordinary values.
_NULL_NUMBER_NAMES = {"", "NULL", "null", "NaN", "nan", "None", "<NA>"}

# A key's name and its value as written in a directory name.
KeyValue = tuple[str, str | None]


class PartitionKeys:
    """The hive keys that a request uses, with types inferred from all files before pruning."""

    def __init__(self, files: Sequence[DataFile], request: ScanRequest, overrides: Types) -> None:
        self._keys_by_file = {file: parse_keys(file.location.address) for file in files}
        self.values_by_key: dict[str, set[str | None]] = {}
        for keys in self._keys_by_file.values():
            for name, text in keys.items():
                self.values_by_key.setdefault(name, set()).add(text)
        self._types: dict[str, Type] = {}
        self._parsed_values: dict[KeyValue, pa.ChunkedArray] = {}
        for name in self.values_by_key.keys() & request.names:
            inferred_type, expected = (
                _infer_key_type(self.values_by_key[name]),
                request.expected_types.get(name),
            )
            if (
                name in overrides
                or inferred_type is None
                or expected not in (None, "integer", "number")
            ):
                inferred_type = expected
            dtype = self._types[name] = inferred_type or "text"
            dtype = get_numeric_level_type(dtype) or dtype
            for text in self.values_by_key[name]:
                is_null = text in _NULL_NUMBER_NAMES and dtype not in ("text", "category")
                array = pa.chunked_array([[None if is_null else text]], pa.string())
                self._parsed_values[name, text] = cast_to_type(
                    array, dtype, name, f"the directory {name}={text}"
                )

    def get_key_type(self, file: DataFile, name: str) -> str | None:
        return self._types[name] if name in self._keys_by_file[file] else None

    def prune_files(
        self, files: Sequence[DataFile], where: Node | None, ignored_keys: Collection[str] = ()
    ) -> list[DataFile]:
        """Return the files whose partition keys may satisfy the filter `where`."""
        filter_keys = (self.values_by_key.keys() & get_column_names(where)) - {*ignored_keys}
        if where is None or not filter_keys:
            return list(files)
        pairs_by_file = {
            file: tuple(pair for pair in self._keys_by_file[file].items() if pair[0] in filter_keys)
            for file in files
        }
        may_match = {
            pairs: may_match_rows(where, {pair[0]: self._decode_key(pair) for pair in pairs}, {})
            for pairs in set(pairs_by_file.values())
        }
        return [file for file, pairs in pairs_by_file.items() if may_match[pairs]]

    def _decode_key(self, pair: KeyValue) -> Column:
        name, text = pair
        return decode_column(self._parsed_values[pair], self._types[name], name, f"{name}={text}")

    def get_key_values(self, file: DataFile, stored_names: Collection[str]) -> dict[str, Any]:
        """Return the file's keys as Arrow scalars, except those that it stores as columns."""
        scalars = {}
        for name, text in self._keys_by_file[file].items():
            if name in self._types and name not in stored_names:
                value = self._parsed_values[name, text][0]
                is_text = pa.types.is_dictionary(value.type)
                scalars[name] = pa.scalar(text, pa.string()) if is_text else value
        return scalars


def get_numeric_level_type(dtype: Type) -> Type | None:
    """Return the type to parse text as, if `dtype` is a category of numbers or booleans."""
    storage = to_column_type(dtype).storage
    return storage if dtype == "category" and storage != "text" else None


def parse_keys(address: str) -> dict[str, str | None]:
    # The query and the user information of a URL are credentials, not directories.
    if is_http(address):
        address = redact_url(address)
    directories = _USER_INFORMATION.sub("://", address).split("/")[:-1]
    pairs = (directory.partition("=") for directory in directories if "=" in directory)
    return {
        unquote(key): None if value == _NULL_PARTITION else unquote(value)
        for key, _, value in pairs
    }


def _infer_key_type(values: Iterable[str | None]) -> Type | None:
    """Infer a key's type. It is numeric only if each value round-trips, so `01` stays text."""
    texts = {value for value in values if value is not None} - _NULL_NUMBER_NAMES
    if not texts:
        return None
    if texts <= {"true", "false"} or texts <= {"True", "False"}:
        return "boolean"
    numbers = {_parse_number(text) for text in texts}
    if None in numbers or len(numbers) < len(texts):
        return "text"
    return "integer" if all(isinstance(number, int) for number in numbers) else "number"


def _parse_number(text: str) -> float | None:
    try:
        number = int(text) if text.lstrip("-").isdigit() else float(text)
    except ValueError:
        return None
    return number if abs(number) < 2**63 and repr(number) == text else None


def append_key_columns(table: pa.Table, keys: Mapping[str, Any]) -> pa.Table:
    """Append a constant column for each Arrow scalar in `keys`."""
    for name, value in keys.items():
        if pa.types.is_string(value.type):
            codes = pa.repeat(pa.scalar(0 if value.is_valid else None, pa.int8()), table.num_rows)
            levels = pa.array([value.as_py() or ""])
            table = table.append_column(name, pa.DictionaryArray.from_arrays(codes, levels))
        else:
            table = table.append_column(name, pa.repeat(value, table.num_rows))
    return table
