"""Writing, listing and promoting the versions in a job's output directory."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from bigglm.core.control import Control
from bigglm.errors import DataError, UsageError, format_list, format_suggestion
from bigglm.execution.threads import ThreadExecutor
from bigglm.export.csv import format_coefficients_csv
from bigglm.io.storage import write_atomically
from bigglm.jobs.run_record import RunRecord, read_record
from bigglm.model import Model
from bigglm.persistence import model_file
from bigglm.persistence.version_store import (
    COEFFICIENTS_FILE,
    MODEL_FILE,
    RECORD_FILE,
    PointerUpdate,
    VersionStore,
    create_file_exclusively,
)


@dataclass(frozen=True)
class Version:
    record: RunRecord
    # "live", "retired" (previously live), "gated" or "unpublished".
    status: str
    # The pointer updates that made this version live.
    pointer_updates: list[PointerUpdate]


def write_version(store: VersionStore, model: Model, record: RunRecord) -> None:
    model_file.save_model(model.result, store.get_file_location(record.version, MODEL_FILE))
    table = format_coefficients_csv(model.result)
    write_atomically(store.get_file_location(record.version, COEFFICIENTS_FILE), table.encode())
    # The record is written last: it marks the version as complete.
    create_file_exclusively(
        store.get_file_location(record.version, RECORD_FILE),
        f"{record.model_dump_json(indent=1)}\n".encode(),
    )


def load_version(store: VersionStore, version: str) -> Model:
    return Model(model_file.load_model(store.get_file_location(version, MODEL_FILE), None, None))


def read_live_record(store: VersionStore, pointer_sequence: int) -> RunRecord:
    version = store.get_live_version(pointer_sequence)
    if record := read_record(store, version):
        return record
    raise DataError(
        f"The live version {version} is missing from {store.root}. Restore it from a backup, "
        "or choose another with `bigglm promote`."
    )


def find_rolled_back_versions(
    store: VersionStore, pointer_sequence: int, live: RunRecord
) -> Iterator[RunRecord]:
    """Yield the newer versions that `promote` has displaced since a run last published."""
    while (update := store.read_update(pointer_sequence)) and update.by == "promote":
        pointer_sequence -= 1
        displaced = store.read_update(pointer_sequence)
        record = read_record(store, displaced.version) if displaced else None
        if record and record.order > live.order:
            yield record


def read_records(store: VersionStore, prefix: str = "") -> list[RunRecord]:
    """Return the records of complete versions whose names start with `prefix`, oldest first."""
    names = [name for name in store.list_version_names() if name.startswith(prefix)]
    records = ThreadExecutor(Control()).map(partial(read_record, store), names, is_io_bound=True)
    return sorted(filter(None, records), key=lambda record: record.order)


def list_versions(store: VersionStore) -> list[Version]:
    updates = ThreadExecutor(Control()).map(
        store.read_update, store.list_update_numbers(), is_io_bound=True
    )
    versions = []
    for record in read_records(store):
        version_updates = [
            update for update in updates if update and update.version == record.version
        ]
        if version_updates:
            status = "live" if version_updates[-1] is updates[-1] else "retired"
        else:
            status = "gated" if record.failures else "unpublished"
        versions.append(Version(record, status, version_updates))
    if not versions:
        raise _build_no_versions_error(store)
    return versions


def promote_version(store: VersionStore, prefix: str) -> RunRecord:
    """Make live the one version whose name starts with `prefix`, even if it failed a gate."""
    records = read_records(store, prefix) if prefix else []
    if not records:
        names = [name for name in reversed(store.list_version_names()) if name != prefix]
        if not names:
            raise _build_no_versions_error(store)
        hint = format_suggestion(prefix, names)
        raise UsageError(f"{store.root} has no finished version {prefix!r}. {hint}")
    if len(records) > 1:
        names = [record.version for record in records]
        raise UsageError(f"Several versions start with {prefix!r}: {format_list(names)}. Name one.")
    # Verify that the model is readable before publishing it.
    load_version(store, records[0].version)
    # A manual promotion takes precedence over a concurrent run.
    pointer_sequence = store.get_last_update_number()
    while not store.advance_pointer(pointer_sequence, PointerUpdate(records[0].version, "promote")):
        pointer_sequence += 1
    return records[0]


def _build_no_versions_error(store: VersionStore) -> UsageError:
    return UsageError(
        f"{store.root} contains no versions. Pass the output directory of a job that has run."
    )
