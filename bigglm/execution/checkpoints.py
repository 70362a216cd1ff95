"""Checkpoints of pass results, from which an interrupted fit resumes."""

import contextlib
import hashlib
import re
import time
from collections.abc import Callable
from typing import Any

from bigglm.core import serialization
from bigglm.errors import BigGLMError, ClusterError, StorageError
from bigglm.io.storage import Location, write_atomically
from bigglm.version import __version__

_FILE_NAME_PATTERN = re.compile(r"_[0-9a-f]{32}\.pass")
# Files older than this are deleted: if its data changed, an interrupted fit never reuses them.
_ABANDONED_SECONDS = 7 * 86_400
_TRANSIENT_ERRORS = (StorageError, ClusterError)


class Checkpoint:
    """One file per pass, named by a hash of the data, the model and all requests so far.

    Different fits therefore never share a file, and a fit whose requests diverge from the stored
    sequence stops reading checkpoints.
    """

    def __init__(self, directory: Location, fit_key: Any) -> None:
        self._directory = directory
        self._digest = hashlib.sha256(serialization.serialize_value([__version__, fit_key]))
        self._file_names: list[str] = []
        self._is_resuming = True

    def load_or_compute[T](self, request_key: Any, compute: Callable[[], T]) -> T:
        """Return the stored result of the next pass, or else compute and store it."""
        self._digest.update(serialization.serialize_value(request_key))
        self._file_names.append(f"_{self._digest.hexdigest()[:32]}.pass")
        file = self._directory / self._file_names[-1]
        if self._is_resuming:
            with file.translate_errors("read"), contextlib.suppress(FileNotFoundError):
                filesystem, path = file.open_filesystem()
                content = filesystem.cat_file(path)
                # If the file is corrupt, the pass is recomputed.
                with contextlib.suppress(Exception):
                    return serialization.deserialize_value(content)  # type: ignore[no-any-return]
            self._is_resuming = False
        result = compute()
        write_atomically(file, serialization.serialize_value(result))
        return result

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        """Delete the files, unless a retry of the same fit could succeed."""
        if error is None or (
            isinstance(error, BigGLMError) and not isinstance(error, _TRANSIENT_ERRORS)
        ):
            # A cleanup failure must not discard a finished fit.
            with contextlib.suppress(Exception):
                self._remove_files()

    def _remove_files(self) -> None:
        filesystem, directory = self._directory.open_filesystem()
        for path in filesystem.ls(directory, detail=False):
            name = path.rpartition("/")[2]
            with contextlib.suppress(FileNotFoundError):
                if name in self._file_names or (
                    _FILE_NAME_PATTERN.fullmatch(name)
                    and filesystem.modified(path).timestamp() < time.time() - _ABANDONED_SECONDS
                ):
                    filesystem.rm_file(path)
