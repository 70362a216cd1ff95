"""Expansion of paths, directories and globs to fingerprinted data files in natural order."""

import collections
import contextlib
import fnmatch
import functools
import glob
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

lazy from fsspec.utils import glob_translate

from bigglm.errors import StorageError, UsageError, format_list
from bigglm.io.commits import select_committed_files, select_marked_files
from bigglm.io.directory_walk import (
    UNEXAMINED,
    Entries,
    Entry,
    is_hidden,
    list_tree,
    read_entry,
)
from bigglm.io.storage import Location, is_http

_DIGITS = re.compile(r"[0-9]+")
_WILDCARD = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class DataFile:
    location: Location
    size: int
    version: str

    def __str__(self) -> str:
        return str(self.location)

    def require_unchanged(self) -> None:
        with self.location.translate_errors("check"):
            filesystem, path = self.location.open_filesystem()
            entry = read_entry(filesystem, path, self.location.is_remote)
        self.require_fingerprint(entry.fingerprint if entry else None)

    def require_fingerprint(self, fingerprint: tuple[int, str] | None) -> None:
        if fingerprint != (self.size, self.version):
            raise StorageError(
                f"{self} was {'replaced' if fingerprint else 'deleted'} while it was being read. "
                "Run again once the writer has finished."
            )


def list_files(roots: Sequence[Location], require: str | None = None) -> list[DataFile]:
    """List each file once, even if roots overlap or a link gives it a second path."""
    files: dict[str, DataFile] = {}
    for root in roots:
        with root.translate_errors("list"):
            root_files = _list_root(root, require)
        for file in root_files:
            files.setdefault(file.location.address, file)
    if not files:
        raise UsageError(
            f"No data files found at {format_list(roots, 3)} in a directory marked {require}. "
            "Wait for the writer to finish, or check the marker's name."
        )
    return _remove_aliases(list(files.values()))


def _remove_aliases(files: list[DataFile]) -> list[DataFile]:
    """Remove links, such as `latest`, that would duplicate rows. The real path is retained."""
    # Resolving a path is slow, and only files with the same fingerprint can be the same.
    version_counts = collections.Counter(
        file.version for file in files if not file.location.is_remote
    )
    resolve_path = functools.cache(os.path.realpath)
    addresses_by_path: dict[str, list[str]] = {}
    for file in files:
        if version_counts[file.version] > 1 and not file.location.is_remote:
            address = file.location.address
            directory, _, name = address.rpartition("/")
            real_path = (
                resolve_path(address)
                if os.path.islink(address)
                else f"{resolve_path(directory)}/{name}"
            )
            addresses_by_path.setdefault(real_path, []).append(address)
    aliases: set[str] = set()
    for real_path, addresses in addresses_by_path.items():
        aliases |= {*addresses} - {real_path if real_path in addresses else addresses[0]}
    return [file for file in files if file.location.address not in aliases]


def require_unchanged(roots: Sequence[Location], files: Iterable[DataFile]) -> None:
    """Raise `StorageError` if any of `files` was deleted or replaced. New files are ignored."""
    fingerprints: dict[str, tuple[int, str]] = {}
    for root in roots:
        with root.translate_errors("list"):
            filesystem, path = root.open_filesystem()
            for name, entry in _expand_path(filesystem, path, root.is_remote).matches.items():
                fingerprints[root.resolve_listed_path(path, name).address] = entry.fingerprint
    for file in files:
        file.require_fingerprint(fingerprints.get(file.location.address))


def overlaps_directory(root: Location, directory: Location) -> bool:
    """Whether `directory` contains a file of `root`, or `root` would match files written there."""
    if root.is_remote != directory.is_remote:
        return False
    with root.translate_errors("list"):
        filesystem, path = root.open_filesystem()
        other_filesystem, directory_path = directory.open_filesystem()
        if type(other_filesystem) is not type(filesystem):
            return False
        base, entries, _ = _expand_path(filesystem, path, root.is_remote)
    resolve_path: Callable[[str], str] = str if root.is_remote else os.path.realpath
    directory_path, base_path = (
        f"{resolve_path(name).rstrip('/')}/" for name in (directory_path, base)
    )
    if any(f"{resolve_path(name)}/".startswith(directory_path) for name in entries):
        return True
    if not base_path.startswith(directory_path) and not directory_path.startswith(base_path):
        return False
    # No current input is in the directory, but a later run could read its output.
    output_name = f"{directory_path[len(base_path) :]}part-0000000.parquet"
    return base == path or _matches_glob(path[len(base) + 1 :], output_name)


def _matches_glob(pattern: str, name: str) -> bool:
    """Whether the glob `pattern` matches `name` or one of its parent directories."""
    return any(re.match(_translate_glob(pattern + suffix), name) for suffix in ("", "/**"))


@functools.cache
def _translate_glob(pattern: str) -> str:
    return str(glob_translate(pattern))


def _list_root(root: Location, require: str | None) -> list[DataFile]:
    filesystem, path = root.open_filesystem()
    base, entries, tree = _expand_path(filesystem, path, root.is_remote)
    if path in entries:
        # An explicitly named file is always read, even if it is hidden or uncommitted.
        names = [path]
    else:
        names = [name for name in entries if not is_hidden(name[len(base) :])]
        if names:
            names = select_committed_files(root, names, base, tree, root.is_remote or base == path)
    if not names and not (require and (entries or filesystem.isdir(path))):
        raise UsageError(
            f"No data files found at {root}. Check the path; names that start with _ or . are "
            "skipped, and so are files that Databricks or Spark streaming has not committed."
        )
    if require:
        is_directory = base == path and path not in entries
        partitioned_roots = _find_partitioned_roots(base) if is_directory else set()

        def read_marker(marker_path: str) -> Entry | None:
            is_listed = marker_path.startswith(f"{base}/") and (is_directory or root.is_remote)
            if is_listed and tree.get(marker_path) is not UNEXAMINED:
                return tree.get(marker_path)
            directory = marker_path.removesuffix(f"/{require}")
            if is_directory and not is_listed and directory not in partitioned_roots:
                return None  # this marker belongs to another dataset
            # The credentials may be restricted to the prefix that was requested.
            with contextlib.suppress(PermissionError):
                return read_entry(filesystem, marker_path, root.is_remote)
            return None

        visible = {name: entries[name] for name in names}
        names = select_marked_files(root, visible, require, read_marker, partitioned_roots)
    names.sort(key=_get_natural_sort_key)
    return [
        DataFile(root.resolve_listed_path(path, name), *entries[name].fingerprint) for name in names
    ]


def _find_partitioned_roots(directory: str) -> set[str]:
    """Return the ancestors from which only `key=value` components lead to `directory`."""
    ancestors = set()
    while "=" in directory.rpartition("/")[2]:
        directory = directory.rpartition("/")[0]
        ancestors.add(directory)
    return ancestors


class _Expansion(NamedTuple):
    """The fixed directory of a path or glob, the entries that match, and all that were listed."""

    base: str
    matches: Entries
    tree: Entries


def _expand_path(filesystem: Any, path: str, is_remote: bool) -> _Expansion:
    literal_matches = list_tree(filesystem, path, is_remote)
    wildcard = _WILDCARD.search(path)
    if literal_matches or not wildcard or is_http(path) or (not is_remote and os.path.exists(path)):
        return _Expansion(path, literal_matches, literal_matches)
    # Leading directories that exist are literal, even if their names contain wildcards.
    base = path[: wildcard.start()].rpartition("/")[0]
    for slash in re.finditer("/", path):
        if slash.start() > len(base) and filesystem.isdir(path[: slash.start()]):
            base = path[: slash.start()]
    start = len(base) + 1
    pattern = path[start:]
    if is_remote:
        tree = list_tree(
            filesystem, base, is_remote, lambda name: _may_match(pattern, name[start:])
        )
        return _Expansion(
            base,
            {name: entry for name, entry in tree.items() if _matches_glob(pattern, name[start:])},
            tree,
        )
    matches = glob.glob(pattern, root_dir=base or "/", recursive=True)
    trees = (list_tree(filesystem, f"{base}/{match}".rstrip("/"), is_remote) for match in matches)
    tree = {name: entry for subtree in trees for name, entry in subtree.items()}
    return _Expansion(base, tree, tree)


def _may_match(pattern: str, directory: str) -> bool:
    """Whether `directory` can contain a match of `pattern`, or the metadata of an Iceberg table."""
    for component, name in zip(pattern.split("/"), directory.split("/"), strict=False):
        if "**" in component:
            break
        if not fnmatch.fnmatchcase(name, component):
            return directory.rpartition("/")[2] == "metadata"
    return True


def _get_natural_sort_key(name: str) -> tuple[str, str]:
    """Sort digit runs numerically, and a directory's files before those of any longer name."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(40), name).replace("/", "\0"), name
