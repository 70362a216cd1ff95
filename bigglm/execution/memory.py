"""The memory budget of this process, and spill files for the data that exceeds it."""

import itertools
import os
import pickle
import sys
import tempfile
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from bigglm.errors import StorageError

DEFAULT_MEMORY_FRACTION = 0.4


class MemoryTracker:
    """Counts the bytes that all jobs in this process cache between passes."""

    def __init__(self) -> None:
        # Reentrant, since the garbage collector may release bytes during a reservation.
        self._lock = threading.RLock()
        self.reserved_bytes = 0

    def reserve_bytes(self, size: int, budget: int) -> bool:
        with self._lock:
            is_within_budget = size <= 0 or self.reserved_bytes + size <= budget
            self.reserved_bytes += size * is_within_budget
            return is_within_budget

    def release_bytes(self, size: int) -> None:
        with self._lock:
            self.reserved_bytes -= size


MEMORY_TRACKER = MemoryTracker()


class MemoryBudget:
    """One job's cache limit in bytes, and whether caching rereadable rows still saves time.

    On some virtual machines, the page faults of newly allocated memory cost several times as much
    as decoding the rows again. That cost is measured as system CPU time.

    `reread_count` is the expected number of passes after the first.
    """

    # System time that is ignored, to allow for creating threads and buffers.
    _GRACE_SECONDS = 0.15

    def __init__(self, limit: int, reread_count: int) -> None:
        self.limit, self.reread_count = limit, reread_count
        self._is_worthwhile, self._start_times = True, os.times()

    def reserve_bytes(self, size: int, is_optional: bool) -> bool:
        if is_optional:
            now = os.times()
            user_seconds, system_seconds = (
                now.user - self._start_times.user,
                now.system - self._start_times.system,
            )
            self._is_worthwhile &= (
                system_seconds <= self.reread_count * user_seconds + self._GRACE_SECONDS
            )
        return (self._is_worthwhile or not is_optional) and MEMORY_TRACKER.reserve_bytes(
            size, self.limit
        )

    def release_unused_memory(self) -> None:
        """Release Arrow's freed memory once half the budget is used, so that NumPy can use it."""
        if 2 * MEMORY_TRACKER.reserved_bytes > self.limit:
            pa.default_memory_pool().release_unused()

    def __reduce__(self) -> tuple[type[MemoryBudget], tuple[int, int]]:
        return MemoryBudget, (self.limit, self.reread_count)

    @property
    def should_cache(self) -> bool:
        return self.reread_count > 0 and self._is_worthwhile and self.limit > 0


@dataclass(frozen=True)
class SpilledItem:
    file: SpillFile
    start: int
    sizes: list[int]


class SpillFile:
    """An unnamed temporary file, which the system deletes even if the process is killed."""

    _current: weakref.ref[SpillFile] | None = None
    # Units share a file to save descriptors. Starting a new file at this size lets the disk space
    # of finished jobs be freed.
    _MAX_BYTES = 1 << 30

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="bigglm-", buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        self._size = 0
        weakref.finalize(self, self._file.close)

    @classmethod
    def write(cls, item: Any) -> SpilledItem:
        buffers: list[pickle.PickleBuffer] = []
        header = pickle.dumps(item, protocol=5, buffer_callback=buffers.append)
        return cls.append([memoryview(header), *(buffer.raw() for buffer in buffers)])

    @classmethod
    def append(cls, buffers: list[memoryview]) -> SpilledItem:
        try:
            self = cls._current() if cls._current else None
            if self is None or self._size > cls._MAX_BYTES:
                self = cls()
                cls._current = weakref.ref(self)
            with self._lock:
                start = self._file.seek(self._size)
                # Unbuffered, so that a forked child has no pending bytes to write on exit.
                for buffer in buffers:
                    while buffer.nbytes:
                        buffer = buffer.cast("B")[self._file.write(buffer) :]
                self._size = self._file.tell()
        except OSError as error:
            cls._current = None
            raise StorageError(
                f"Cannot spill to {tempfile.gettempdir()}: {error.strerror}. Free some disk space, "
                "point TMPDIR at a larger disk, or raise the memory budget."
            ) from None
        return SpilledItem(self, start, [buffer.nbytes for buffer in buffers])

    def read_bytes(self, start: int, size: int) -> bytes:
        if sys.platform == "win32":
            with self._lock:
                self._file.seek(start)
                return self._file.read(size)
        # Forked processes share the file offset, which `pread` neither uses nor changes.
        # One call returns at most 2 GB.
        descriptor, stop = self._file.fileno(), start + size
        offsets = range(start, stop, self._MAX_BYTES)
        return b"".join(
            os.pread(descriptor, min(self._MAX_BYTES, stop - offset), offset) for offset in offsets
        )

    def read(self, spilled: SpilledItem) -> Any:
        starts = itertools.accumulate(spilled.sizes, initial=spilled.start)
        header, *buffers = map(self.read_bytes, starts, spilled.sizes, strict=False)
        return pickle.loads(header, buffers=buffers)


def _reset_after_fork() -> None:
    """A child reads the spill files that it inherits, but appends only to its own."""
    SpillFile._current = None
    MEMORY_TRACKER._lock = threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_after_fork)
