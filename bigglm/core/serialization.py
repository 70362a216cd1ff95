"""Serialization to a zip archive of one JSON document and arrays. Loading executes no code."""

import collections
import dataclasses
import io
import json
import zipfile
from collections.abc import Mapping
from typing import IO, Any, ClassVar

import numpy as np
import pyarrow as pa

from bigglm.core.arrays import Array

MAX_DOCUMENT_BYTES = 1_000_000_000


def pack_archive(document_name: str, document: Any, arrays: Mapping[str, Array]) -> bytes:
    """Return an uncompressed, reproducible archive of `document` and one .npy file per array."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        text = json.dumps(document, ensure_ascii=False, allow_nan=False)
        archive.writestr(zipfile.ZipInfo(document_name), text.encode(errors="backslashreplace"))
        for key, values in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{key}.npy"), "w", force_zip64=True) as member:
                np.save(member, values, allow_pickle=False)
    return content.getvalue()


def unpack_archive(document_name: str, source: IO[bytes]) -> tuple[Any, dict[str, Array]]:
    """Invert `pack_archive`. A file with no central directory fails before any member is read."""
    with zipfile.ZipFile(source) as archive:
        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
            raise ValueError("it has compressed members")
        if archive.getinfo(document_name).file_size > MAX_DOCUMENT_BYTES:
            raise ValueError(f"{document_name} has more than {MAX_DOCUMENT_BYTES:,} bytes")
        document, arrays = json.loads(archive.read(document_name)), {}
        for member in archive.namelist():
            if member.endswith(".npy"):
                with archive.open(member) as stream:
                    arrays[member.removesuffix(".npy")] = np.lib.format.read_array(stream)
                    # Reading to the end is what verifies the checksum.
                    if stream.read(1):
                        raise ValueError(f"{member} has trailing bytes")
        return document, arrays


class Record:
    """Base class of the dataclasses that a pass may return and a checkpoint may store.

    Records are serialized by class name and field position, so subclass names must be unique.
    """

    __slots__ = ()
    subclasses: ClassVar[dict[str, type]] = {}

    def __init_subclass__(cls) -> None:
        Record.subclasses[cls.__name__] = cls


_CONTAINER_TYPES = {cls.__name__: cls for cls in (list, tuple, dict, collections.Counter)}


def serialize_value(value: Any) -> bytes:
    """Serialize records, containers, scalars and arrays, for this package version only."""
    arrays: dict[str, Array] = {}

    def encode_item(item: Any) -> Any:
        type_name = type(item).__name__
        if isinstance(item, np.ndarray):
            arrays[key := str(len(arrays))] = item
            return ["array", key]
        if isinstance(item, pa.Array):
            table, sink = pa.table({"": item}), pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, table.schema) as writer:
                writer.write_table(table)
            return ["arrow", encode_item(np.frombuffer(sink.getvalue(), np.uint8))]
        if isinstance(item, Record) and dataclasses.is_dataclass(item):
            return [
                type_name,
                [encode_item(getattr(item, field.name)) for field in dataclasses.fields(item)],
            ]
        if type_name in _CONTAINER_TYPES:
            return [
                type_name,
                list(map(encode_item, item.items() if isinstance(item, dict) else item)),
            ]
        if isinstance(item, float):
            return ["float", item.hex()]
        return ["plain", item.item() if isinstance(item, np.generic) else item]

    return pack_archive("record.json", encode_item(value), arrays)


def deserialize_value(content: bytes) -> Any:
    document, arrays = unpack_archive("record.json", io.BytesIO(content))

    def decode_item(item: Any) -> Any:
        match item:
            case ["array", key]:
                return arrays[key]
            case ["arrow", stream]:
                return pa.ipc.open_stream(decode_item(stream)).read_all().column(0).combine_chunks()
            case ["float", digits]:
                return float.fromhex(digits)
            case ["plain", value]:
                return value
        type_name, members = item[0], map(decode_item, item[1])
        if type_name in Record.subclasses:
            return Record.subclasses[type_name](*members)
        container = _CONTAINER_TYPES[type_name]
        return container(dict(members) if issubclass(container, dict) else members)

    return decode_item(document)
