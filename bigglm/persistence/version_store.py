"""The layout of a job's output directory, and the pointer to its live version.

    versions/NAME/     model.bigglm, coefficients.csv and, written last, record.json
    latest/N.json      the Nth pointer update; the highest N names the live version

No file is ever replaced. A pointer update creates the file with the next number, which only one
writer can do. This is a compare-and-swap that every store supports and that leaves no lock.
"""

import contextlib
import dataclasses
import datetime
import json
import os
import re
import uuid
from dataclasses import dataclass, field, replace

from bigglm.errors import DataError, UsageError
from bigglm.io.storage import Location, write_atomically

MODEL_FILE, COEFFICIENTS_FILE, RECORD_FILE = "model.bigglm", "coefficients.csv", "record.json"
_VERSIONS, _LATEST = "versions", "latest"
_VERSION_NAME_PATTERN = re.compile(r"\d{4}-\d\d-\d\d-[0-9a-f]{8}")
_UPDATE_FILE_PATTERN = re.compile(r"(\d{8})\.json")


def format_current_time() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="microseconds")


def create_version_name(as_of: datetime.date) -> str:
    return f"{as_of}-{uuid.uuid4().hex[:8]}"


@dataclass(frozen=True)
class PointerUpdate:
    version: str
    # "run" or "promote".
    by: str
    time: str = field(default_factory=format_current_time)


@dataclass(frozen=True)
class VersionStore:
    """The versions in a job's output directory, and the pointer to the live one."""

    root: Location

    def get_file_location(self, version: str, name: str) -> Location:
        return self.root / _VERSIONS / version / name

    def list_version_names(self) -> list[str]:
        """Return the sorted names, including versions that a killed run left without a record."""
        return sorted(
            filter(_VERSION_NAME_PATTERN.fullmatch, _list_children(self.root / _VERSIONS))
        )

    def list_update_numbers(self) -> list[int]:
        matches = map(_UPDATE_FILE_PATTERN.fullmatch, _list_children(self.root / _LATEST))
        return sorted(int(match[1]) for match in matches if match)

    def get_last_update_number(self) -> int:
        """Return the number of the last pointer update, or 0 if no version has been published."""
        return max(self.list_update_numbers(), default=0)

    def read_update(self, number: int) -> PointerUpdate | None:
        """Return the update, or None if its file is corrupt, which matters only for the last."""
        content = read_file_if_exists(self._get_update_location(number)) or b""
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
            fields = json.loads(content)
            update = PointerUpdate(fields["version"], fields["by"], fields["time"])
            if _VERSION_NAME_PATTERN.fullmatch(update.version):
                return update
        return None

    def get_live_version(self, last_update_number: int) -> str:
        if update := self.read_update(last_update_number):
            return update.version
        raise DataError(
            f"{self._get_update_location(last_update_number)} is corrupt. Choose the live version "
            "with `bigglm promote`."
        )

    def advance_pointer(self, last_update_number: int, update: PointerUpdate) -> bool:
        """Write the update after `last_update_number`. Return False if another writer did."""
        content = json.dumps(dataclasses.asdict(update)) + "\n"
        return create_file_exclusively(
            self._get_update_location(last_update_number + 1), content.encode()
        )

    def require_exclusive_writes(self) -> None:
        """Refuse storage that ignores conditional writes, where two runs could both publish."""
        probe = self.root / _LATEST / ".probe"
        if all(create_file_exclusively(probe, uuid.uuid4().hex.encode()) for _ in range(2)):
            raise UsageError(
                f"The storage at {self.root} ignores conditional writes (create only if absent), "
                "so publishing there is not safe. Upgrade it, or choose another output."
            )

    def _get_update_location(self, number: int) -> Location:
        return self.root / _LATEST / f"{number:08d}.json"


def resolve_model_location(location: Location) -> Location:
    """Return the model file for a file, a version directory, a job directory or its `latest`."""
    with location.translate_errors("read"):
        filesystem, path = location.open_filesystem()
        if filesystem.info(path)["type"] != "directory":
            return location
    children = _list_children(location)
    if RECORD_FILE in children:
        return location / MODEL_FILE
    parent, _, name = location.address.rstrip("/").rpartition("/")
    is_pointer = name == _LATEST and _LATEST not in children
    store = VersionStore(replace(location, address=parent) if is_pointer else location)
    if last_update_number := store.get_last_update_number():
        return store.get_file_location(store.get_live_version(last_update_number), MODEL_FILE)
    if store.list_version_names():
        raise UsageError(
            f"No version in {store.root} has gone live. See why with `bigglm versions`, "
            "and accept one with `bigglm promote`."
        )
    raise UsageError(
        f"{location} is a directory that contains no published model. Pass a model file, the "
        "output directory of a job that has run, or the directory of a finished version."
    )


def read_file_if_exists(location: Location) -> bytes | None:
    """Return the file's content, or None if it does not exist."""
    with location.translate_errors("read"), contextlib.suppress(FileNotFoundError):
        filesystem, path = location.open_filesystem()
        return bytes(filesystem.cat_file(path))
    return None


def create_file_exclusively(location: Location, content: bytes) -> bool:
    """Create the file atomically unless it exists. Return whether it now has `content`."""
    with location.translate_errors("write"):
        try:
            if location.is_remote:
                filesystem, path = location.open_filesystem()
                filesystem.pipe_file(path, content, mode="create")
            else:
                _create_by_hard_link(location.address, content)
        except Exception:
            # Stores report a conflict with different exceptions, and a retried request can conflict
            # with its own first attempt.
            if (existing_content := read_file_if_exists(location)) is None:
                raise
            return existing_content == content
    return True


def _create_by_hard_link(path: str, content: bytes) -> None:
    directory = os.path.dirname(path)
    temporary_path = os.path.join(directory, f".{uuid.uuid4().hex}.tmp")
    write_atomically(Location(temporary_path), content)
    try:
        os.link(temporary_path, path)
    finally:
        os.unlink(temporary_path)
    # After a power failure, the pointer must not name a version that was not flushed to disk.
    for parent in (directory, os.path.dirname(directory)) if os.name == "posix" else ():
        descriptor = os.open(parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _list_children(directory: Location) -> list[str]:
    with directory.translate_errors("list"), contextlib.suppress(FileNotFoundError):
        filesystem, path = directory.open_filesystem()
        # A cached listing would hide another run's pointer update.
        filesystem.invalidate_cache(path)
        return [name.rstrip("/").rpartition("/")[2] for name in filesystem.ls(path, detail=False)]
    return []
