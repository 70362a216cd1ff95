"""numba's disk cache, invalidated by any edit to the kernels and verified by a checksum."""

import contextlib
import functools
import hashlib
import inspect
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba.core import caching, serialize


@functools.cache
def _hash_sources(directory: Path) -> bytes:
    digest = hashlib.sha256()
    for path in sorted(directory.glob("*.py")):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.digest()


class _VerifiedCacheFile(caching.IndexDataCacheFile):  # type: ignore[misc]
    """Each entry has a checksum of its machine code, its signature and the source stamp.

    numba writes the index before the entry and without a lock, so after a kill or a race the
    index can name an entry of older sources or of another signature.
    """

    _source_stamp: Any

    def save(self, key: Any, data: Any) -> None:
        payload = serialize.dumps(data)
        # A full or read-only disk only means that the next process compiles again.
        with contextlib.suppress(OSError):
            super().save(key, (self._compute_checksum(key, payload), payload))

    def load(self, key: Any) -> Any:
        # Unpickling corrupt bytes can raise any exception. None is a cache miss.
        with contextlib.suppress(Exception):
            checksum, payload = super().load(key)
            if checksum == self._compute_checksum(key, payload):
                return pickle.loads(payload)
        return None

    def _load_index(self) -> Any:
        with contextlib.suppress(Exception):
            return dict(super()._load_index())
        return {}

    def _compute_checksum(self, key: Any, payload: bytes) -> bytes:
        return hashlib.sha256(repr((self._source_stamp, key)).encode() + payload).digest()


class KernelCache(caching.FunctionCache):  # type: ignore[misc]
    """A cache stamped with all kernel sources: numba's own stamp ignores inlined callees."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        directory = Path(inspect.getfile(function)).parent
        stamp = self._impl.locator.get_source_stamp(), _hash_sources(directory)
        self._cache_file = _VerifiedCacheFile(self.cache_path, self._impl.filename_base, stamp)
