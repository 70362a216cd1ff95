"""Selection of the committed files of a directory, by its writer's logs, manifests and markers."""

import collections
import contextlib
import glob
import json
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from bigglm.errors import BigGLMWarning, DataError
from bigglm.io.directory_walk import Entries, Entry, is_hidden, iterate_ancestors
from bigglm.io.storage import Location

_SPARK_LOG = "_spark_metadata"
_ICEBERG_METADATA = "metadata/*.metadata.json"
_TABLE_FORMATS = {
    "_delta_log": "a Delta Lake",
    ".hoodie": "a Hudi",
    ".hoodie_partition_metadata": "a Hudi",
    _ICEBERG_METADATA: "an Iceberg",
}
_LOG_DIRECTORIES = ("_delta_log", ".hoodie", _SPARK_LOG)
_CONTROL_PATH = re.compile(
    r"/(_delta_log|\.hoodie|_spark_metadata)(?:/|$)"
    r"|/(\.hoodie_partition_metadata)[^/]*$"
    r"|/(_(?:started|committed)_[^/]+)$"
    r"|/metadata/[^/]*\.metadata\.json$"
)
_TRANSACTION_ID = re.compile(r"-tid-(\d+)-")
_SPARK_BATCH = re.compile(r"(\d+)(\.compact)?")


def select_committed_files(
    root: Location, paths: Sequence[str], base: str, tree: Entries, is_complete: bool
) -> list[str]:
    """Remove the files that a Databricks or Spark streaming writer did not commit, or replaced.

    `tree` lists the directory `base`, including its hidden names if `is_complete`.
    Raises DataError if any of `paths` is in a Delta Lake, Iceberg or Hudi table.
    """
    filesystem, _ = root.open_filesystem()
    parents = {path.rpartition("/")[0] for path in paths}
    directories = {ancestor for parent in parents for ancestor in iterate_ancestors(f"{parent}/")}
    control_paths = [*tree, *_probe_ancestors(filesystem, base)]
    if not is_complete:
        control_paths += _list_local_control_paths(
            name for name in directories if len(name) >= len(base)
        )
    controls: dict[str, set[str]] = collections.defaultdict(set)
    for match in filter(None, map(_CONTROL_PATH.search, control_paths)):
        if (directory := match.string[: match.start()]) in directories:
            controls[directory].add(match[1] or match[2] or match[3] or _ICEBERG_METADATA)
    for names in controls.values():
        for name in sorted(names & _TABLE_FORMATS.keys()):
            raise DataError(
                f"{root} is in {_TABLE_FORMATS[name]} table (it has {name}), so its directory may "
                "contain deleted and rewritten rows. Export the table as plain Parquet, or read it "
                "with its own library and pass the frame."
            )
    if not controls:
        return list(paths)
    descendants = collections.defaultdict(list)
    for path in paths:
        for directory in controls.keys() & iterate_ancestors(path):
            descendants[directory].append(path[len(directory) + 1 :])
    excluded: set[str] = set()
    for directory, names in controls.items():
        relative_paths = descendants[directory]
        uncommitted = _find_databricks_exclusions(root, directory, names, relative_paths, tree)
        if _SPARK_LOG in names:
            uncommitted |= _find_spark_exclusions(root, directory, relative_paths)
        excluded.update(f"{directory}/{relative_path}" for relative_path in uncommitted)
    return [path for path in paths if path not in excluded]


def _probe_ancestors(filesystem: Any, base: str) -> Iterator[str]:
    """Yield the logs in the directories above `base`, up to the first hidden component."""
    for directory in iterate_ancestors(f"{base}/"):
        parent, _, name = directory.rpartition("/")
        if not parent or is_hidden(f"/{name}/"):
            return
        # The credentials may be restricted to the prefix that was requested.
        with contextlib.suppress(PermissionError):
            yield from filter(filesystem.isdir, (f"{parent}/{log}" for log in _LOG_DIRECTORIES))
            if name == "data" or "=" in name:
                yield from filesystem.glob(f"{glob.escape(parent)}/{_ICEBERG_METADATA}")


def _list_local_control_paths(directories: Iterable[str]) -> Iterator[str]:
    """Yield the hidden names and Iceberg metadata that a local glob does not match."""
    for directory in directories:
        for name in os.listdir(directory or "/"):
            if name[0] in "_.":
                yield f"{directory}/{name}"
            elif name == "metadata":
                yield from glob.glob(f"{glob.escape(directory)}/{_ICEBERG_METADATA}")


def _find_databricks_exclusions(
    root: Location,
    directory: str,
    control_names: set[str],
    file_names: Sequence[str],
    tree: Entries,
) -> set[str]:
    """Return the files that a manifest removes, or that their own transaction does not add.

    A file whose transaction has neither `_started_ID` nor `_committed_ID` is committed, because
    VACUUM deletes both.
    """
    filesystem, _ = root.open_filesystem()
    added: set[str] = set()
    removed: set[str] = set()
    for name in sorted(control_names):
        path = f"{directory}/{name}"
        if not name.startswith("_committed_") or (path in tree and not tree[path].size):
            continue
        # An empty manifest is being written, and commits nothing yet.
        with _translate_parse_errors(root, f"Databricks manifest {name}"):
            manifest = json.loads(filesystem.cat_file(path) or "{}")
            added.update(manifest.get("added", ()))
            removed.update(manifest.get("removed", ()))
    for name in file_names:
        transaction = "/" not in name and name not in added and _TRANSACTION_ID.search(name)
        if transaction and control_names & {
            f"_started_{transaction[1]}",
            f"_committed_{transaction[1]}",
        }:
            removed.add(name)
    return removed


def _find_spark_exclusions(
    root: Location, directory: str, relative_paths: Sequence[str]
) -> set[str]:
    """Return the files that the log of a Spark streaming sink does not list."""
    filesystem, _ = root.open_filesystem()
    log_directory = f"{directory}/{_SPARK_LOG}"
    names = (path.rpartition("/")[2] for path in filesystem.ls(log_directory, detail=False))
    batches = {int(match[1]): match[0] for match in map(_SPARK_BATCH.fullmatch, names) if match}
    # A compacted log repeats the entries of all earlier batches.
    first_batch = max(
        (batch_id for batch_id, name in batches.items() if name.endswith(".compact")), default=0
    )
    # The log has absolute URIs, which change when the directory is copied or mounted elsewhere.
    depths = {path.count("/") + 1 for path in relative_paths}
    committed: set[str] = set()
    for batch_id in range(first_batch, max(batches, default=-1) + 1):
        if batch_id not in batches:
            raise DataError(
                f"The Spark streaming log {_SPARK_LOG} of {root} lacks batch {batch_id}, so the "
                "committed files are unknown. Restore the log, or pass a list of the files."
            )
        with _translate_parse_errors(root, f"Spark streaming log {_SPARK_LOG}/{batches[batch_id]}"):
            version, *lines = filesystem.cat_file(
                f"{log_directory}/{batches[batch_id]}"
            ).splitlines()
            if version != b"v1":
                raise ValueError("the first line is not 'v1'")
            for record in map(json.loads, filter(None, lines)):
                components = unquote(record["path"]).split("/")
                suffixes = {"/".join(components[-depth:]) for depth in depths}
                if record.get("action") == "delete":
                    committed -= suffixes
                else:
                    committed |= suffixes
    return set(relative_paths) - committed


@contextlib.contextmanager
def _translate_parse_errors(root: Location, description: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DataError(
            f"Cannot parse the {description} of {root}: {root.redact_error(error)}. Run again "
            "once the writer has finished, or pass a list of the files."
        ) from None


def select_marked_files(
    root: Location,
    entries: Mapping[str, Entry],
    marker_name: str,
    read_marker: Callable[[str], Entry | None],
    partitioned_roots: set[str],
) -> list[str]:
    """Return the paths of `entries` that the nearest marker file at or above them covers.

    A marker covers its own directory and all subdirectories. If a subdirectory has a marker too,
    partitions are also written separately, so an unmarked one is covered only if none of its
    files is newer than the marker. So it is for markers in `partitioned_roots`, whose other
    partitions were not listed.
    """
    paths = [path for path in entries if path.rpartition("/")[2] != marker_name]
    max_modified_times: dict[str, float] = {}
    for path in paths:
        parent = path.rpartition("/")[0]
        max_modified_times[parent] = max(
            max_modified_times.get(parent, 0.0), entries[path].modified
        )
    directories = {
        ancestor for parent in max_modified_times for ancestor in iterate_ancestors(f"{parent}/")
    }
    markers = {
        name: entry
        for name in directories
        if name and (entry := read_marker(f"{name}/{marker_name}"))
    }
    outer_directories = partitioned_roots.union(*map(iterate_ancestors, markers))
    covered_directories, newer_directories = set(), []
    for parent, modified in max_modified_times.items():
        nearest = next((name for name in iterate_ancestors(f"{parent}/") if name in markers), None)
        if nearest is None:
            continue
        if (
            nearest != parent
            and nearest in outer_directories
            and modified > markers[nearest].modified
        ):
            newer_directories.append(parent[len(nearest) + 1 :])
        else:
            covered_directories.add(parent)
    if newer_directories:
        warnings.warn(
            f"Skipped {len(newer_directories):,} of the directories in {root}, such as "
            f"{min(newer_directories)!r}: they have no {marker_name}, and their files are newer "
            f"than the {marker_name} above them. If they are complete, create {marker_name} in "
            "them.",
            BigGLMWarning,
            stacklevel=2,
        )
    return [path for path in paths if path.rpartition("/")[0] in covered_directories]
