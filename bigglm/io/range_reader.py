"""A remote file object for Arrow that fetches byte ranges concurrently, each only once."""

import io
from collections.abc import Iterable
from typing import Any

from bigglm.io.listing import DataFile

_INITIAL_FOOTER_BYTES = 16_384
# Larger ranges are fetched in several requests at once.
_MAX_REQUEST_BYTES = 16_000_000


class RemoteFile(io.RawIOBase):
    def __init__(self, file: DataFile, tail: bytes) -> None:
        self._file = file
        self._position = 0
        self._tail = tail
        self._chunks: dict[int, bytes] = {}

    def fetch_footer(self) -> bytes:
        """Fetch and return a suffix of the file that contains all of its Parquet metadata."""
        size = self._file.size
        self._tail = (
            self._fetch_ranges([(max(size - _INITIAL_FOOTER_BYTES, 0), size)])[0] if size else b""
        )
        footer_size = int.from_bytes(self._tail[-8:-4], "little") + 8
        if self._tail.endswith(b"PAR1") and len(self._tail) < footer_size <= size:
            self._tail = (
                self._fetch_ranges([(size - footer_size, size - len(self._tail))])[0] + self._tail
            )
        return self._tail

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        merged: list[tuple[int, int]] = []
        for start, end in sorted(ranges):
            end = min(end, self._file.size - len(self._tail))
            if merged and start <= merged[-1][1] and end - merged[-1][0] <= _MAX_REQUEST_BYTES:
                merged[-1] = merged[-1][0], max(end, merged[-1][1])
            elif start < end:
                merged.append((start, end))
        self._chunks = dict(
            zip((start for start, _ in merged), self._fetch_ranges(merged), strict=True)
        )

    def read(self, size: int = -1) -> Any:
        start = self._position
        end = self._position = self._file.size if size < 0 else min(start + size, self._file.size)
        tail_start = self._file.size - len(self._tail)
        tail = self._tail[max(start - tail_start, 0) : max(end - tail_start, 0)]
        end = min(end, tail_start)
        if start >= end:
            return tail
        cached_views = (
            memoryview(chunk)[start - chunk_start : end - chunk_start]
            for chunk_start, chunk in self._chunks.items()
            if chunk_start <= start and end <= chunk_start + len(chunk)
        )
        body = next(cached_views, None) or self._fetch_ranges([(start, end)])[0]
        return bytes(body) + tail if tail else body

    def _fetch_ranges(self, ranges: list[tuple[int, int]]) -> list[bytes]:
        if not ranges:
            return []
        location = self._file.location
        with location.translate_errors("read"):
            filesystem, path = location.open_filesystem()
            starts, stops = map(list, zip(*ranges, strict=True))
            chunks = filesystem.cat_ranges([path] * len(ranges), starts, stops, on_error="return")
            for chunk in chunks:
                if isinstance(chunk, Exception):
                    raise chunk
        # An HTTP server that ignores the Range header returns the whole file.
        return [
            chunk[start:end] if len(chunk) == self._file.size else chunk
            for chunk, (start, end) in zip(chunks, ranges, strict=True)
        ]

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
