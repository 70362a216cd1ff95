"""Parquet row groups as partitions that are decoded in bounded memory."""

import contextlib
import os
import threading
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from bigglm.errors import BigGLMError, DataError, StorageError
from bigglm.io.directory_walk import get_local_fingerprint
from bigglm.io.hive import append_key_columns
from bigglm.io.listing import DataFile
from bigglm.io.partitions import DECODED_ROWS, Tables, build_columnless_table
from bigglm.io.range_reader import RemoteFile

# In nanoseconds, Spark's and Impala's timestamp 9999-12-31 would silently overflow.
INT96_UNIT = "us"
# Larger row groups are streamed through one buffer per column instead of being downloaded.
_BUFFER_BYTES, _MAX_DOWNLOAD_BYTES = 1 << 20, 256_000_000
_COLUMNWISE_ROW_THRESHOLD = 16_384


class Footer:
    """A file's metadata and its fetched tail. Pickling drops both, since they are large."""

    def __init__(self, metadata: Any = None, tail: bytes = b"") -> None:
        self.metadata, self.tail = metadata, tail

    def __reduce__(self) -> tuple[type[Footer], tuple[()]]:
        return Footer, ()


def read_footer(file: DataFile) -> Footer:
    footer = Footer()
    with _translate_read_errors(file), _open_file(file, footer):
        return footer


def find_leaf_indices(metadata: Any, names: Container[str]) -> dict[str, int]:
    """Return the leaf column index of each of `names`. Nested columns are omitted."""
    paths = (metadata.schema.column(index).path for index in range(metadata.num_columns))
    return {path: leaf_index for leaf_index, path in enumerate(paths) if path in names}


@dataclass(frozen=True)
class ParquetPartition:
    """Consecutive row groups of a file, or a slice of one if `skipped_row_count` is set."""

    file: DataFile
    row_group_indices: tuple[int, ...]
    row_count: int
    byte_count: int
    dictionary_columns: tuple[str, ...]
    keys: Mapping[str, Any]
    footer: Footer = field(repr=False)
    is_persisted: bool
    skipped_row_count: int | None = None
    start_row: int = 0

    @property
    def label(self) -> str:
        return str(self.file)

    @property
    def is_expensive_to_reread(self) -> bool:
        return self.file.location.is_remote or self.is_persisted

    @property
    def download_bytes(self) -> int:
        return (
            self.byte_count
            if self.file.location.is_remote and self.byte_count <= _MAX_DOWNLOAD_BYTES
            else 0
        )

    def open(self, columns: Sequence[str], batch_row_count: int) -> Tables:
        stored_columns = [name for name in columns if name not in self.keys]
        tables: Tables
        if not stored_columns:
            row_counts = (
                min(batch_row_count, self.row_count - start)
                for start in range(0, self.row_count, batch_row_count)
            )
            tables = map(build_columnless_table, row_counts)
        elif self.skipped_row_count is not None:
            tables = self._read_slice(stored_columns, batch_row_count, self.skipped_row_count)
        else:
            tables = self._decode_row_groups(stored_columns, batch_row_count)
            if self.download_bytes:
                next(tables)
        return (append_key_columns(table, self.keys) for table in tables) if self.keys else tables

    def _decode_row_groups(self, columns: list[str], batch_row_count: int) -> Tables:
        """Yield tables. After a download, yield None first so that another thread can decode."""
        with _translate_read_errors(self.file), _open_file(self.file, self.footer) as handle:
            if self.download_bytes:
                handle.prefetch(self._iterate_byte_ranges(columns))
                yield None
            is_streamed = self.row_count > DECODED_ROWS or self.skipped_row_count is not None
            reader = pq.ParquetFile(
                handle,
                metadata=self.footer.metadata,
                read_dictionary=self.dictionary_columns,
                pre_buffer=False,
                buffer_size=_BUFFER_BYTES if is_streamed else 0,
                coerce_int96_timestamp_unit=INT96_UNIT,
                page_checksum_verification=True,
            )
            if is_streamed:
                for batch in reader.iter_batches(
                    batch_row_count, self.row_group_indices, columns, False
                ):
                    yield pa.Table.from_batches([batch])
            else:
                # Reading column by column reuses the decoder's buffers while they are in the CPU
                # cache.
                column_groups = (
                    [[name] for name in columns]
                    if self.row_count > _COLUMNWISE_ROW_THRESHOLD
                    else [columns]
                )
                tables = [
                    reader.read_row_groups(self.row_group_indices, names, False)
                    for names in column_groups
                ]
                table = tables[0]
                if len(tables) > 1:
                    table = pa.table([column_table.column(0) for column_table in tables], columns)
                for start in range(0, self.row_count, batch_row_count):
                    yield (
                        table
                        if self.row_count <= batch_row_count
                        else table.slice(start, batch_row_count)
                    )
        if self.is_persisted:
            self.file.require_unchanged()

    def _read_slice(
        self, columns: list[str], batch_row_count: int, skipped_row_count: int
    ) -> Tables:
        """Yield a slice. Parquet cannot seek to a row, so each thread resumes its last reader."""
        reader_key = (
            self.file,
            self.row_group_indices,
            columns,
            self.dictionary_columns,
            batch_row_count,
        )
        previous_key, position, tables = _thread_cursor.__dict__.pop("state", (None, 0, None))
        if previous_key != reader_key or position > skipped_row_count:
            position, tables = 0, self._decode_row_groups(columns, batch_row_count)
        end = skipped_row_count + self.row_count
        for table in tables:
            start, position = position, position + table.num_rows
            if position > skipped_row_count:
                yield table.slice(
                    max(skipped_row_count - start, 0), end - max(start, skipped_row_count)
                )
            if position >= end:
                _thread_cursor.state = reader_key, position, tables
                return

    def _iterate_byte_ranges(self, columns: Sequence[str]) -> Iterator[tuple[int, int]]:
        metadata = self.footer.metadata
        for leaf_index in find_leaf_indices(metadata, columns).values():
            for index in self.row_group_indices:
                chunk = metadata.row_group(index).column(leaf_index)
                start = chunk.data_page_offset
                if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
                    start = chunk.dictionary_page_offset
                yield start, start + chunk.total_compressed_size


_thread_cursor = threading.local()


@contextlib.contextmanager
def _open_file(file: DataFile, footer: Footer) -> Iterator[Any]:
    """Open `file`, and read its metadata into `footer` if it is not loaded yet."""
    if file.location.is_remote:
        remote_file = RemoteFile(file, footer.tail)
        if footer.metadata is None:
            footer.tail = remote_file.fetch_footer()
            footer.metadata = pq.read_metadata(pa.BufferReader(footer.tail))
        yield remote_file
        return
    with pa.OSFile(file.location.address) as handle:
        file.require_fingerprint(get_local_fingerprint(os.fstat(handle.fileno())))
        if footer.metadata is None:
            # `read_metadata` would also index the columns in Python, which takes twice as long.
            reader = pq.ParquetReader()
            reader.open(handle)
            footer.metadata = reader.metadata
        yield handle


@contextlib.contextmanager
def _translate_read_errors(file: DataFile) -> Iterator[None]:
    try:
        yield
    except BigGLMError as error:
        if not isinstance(error, StorageError):
            file.require_unchanged()
        raise
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, MemoryError):
            raise
        file.require_unchanged()
        if getattr(error, "errno", None):
            with file.location.translate_errors("read"):
                raise
        raise DataError(
            f"{file} is corrupt, truncated or not a Parquet file: "
            f"{str(error).strip().rstrip('.')}. Rewrite it, or leave it out with a glob such as "
            "'*.parquet'. Text files must end in .csv or .tsv, optionally followed by "
            ".gz, .bz2 or .zst."
        ) from None
