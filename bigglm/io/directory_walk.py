"""Recursive listings of local and remote directories that never skip an unreadable one."""

import datetime as dt
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from bigglm.io.storage import is_http, raise_unless_missing

_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "last_modified", "Last-Modified", "created")
_TIME_KEYS = ("LastModified", "last_modified", "mtime", "updated", "created")
# These drivers list a whole prefix in one paged request, and raise its errors.
_OBJECT_STORES = {"s3", "gcs", "abfs"}
# `_key=value` is a partition if it is a directory; every other `_name` or `.name` is hidden.
_HIDDEN = re.compile(r"/\.|/_(?![^/]*=[^/]*/)|_\$folder\$$")


class Entry(NamedTuple):
    """A file's size in bytes, its version, and its modification time in seconds (0 if unknown)."""

    size: int
    version: str
    modified: float

    @property
    def fingerprint(self) -> tuple[int, str]:
        return self.size, self.version


type Entries = dict[str, Entry]

# A hidden file or directory, which is listed by name only.
UNEXAMINED = Entry(-1, "", 0.0)


def is_hidden(relative_path: str) -> bool:
    """Whether a component is hidden. The path starts with `/`; a directory's also ends with it."""
    return bool(_HIDDEN.search(relative_path))


def iterate_ancestors(path: str) -> Iterator[str]:
    """Yield the directories above `path`, innermost first. The local root is ""."""
    while "/" in path:
        path = path.rpartition("/")[0]
        yield path


def get_local_fingerprint(status: os.stat_result) -> tuple[int, str]:
    size = status.st_size if stat.S_ISREG(status.st_mode) else 0
    return size, f"{status.st_mtime_ns}:{status.st_ino}"


def read_entry(filesystem: Any, path: str, is_remote: bool) -> Entry | None:
    """Return None only if `path` does not exist."""
    try:
        return _parse_info(filesystem.info(path)) if is_remote else _parse_status(os.stat(path))
    except (FileNotFoundError, NotADirectoryError) as error:
        raise_unless_missing(error)
        return None


def list_tree(
    filesystem: Any,
    path: str,
    is_remote: bool,
    should_enter: Callable[[str], bool] = lambda _: True,
) -> Entries:
    """List the file at `path`, or everything below it.

    Drivers that list directory by directory skip those that `should_enter` rejects.
    """
    if not is_remote and os.path.isdir(path):
        return dict(_walk_local(path))
    if not is_remote or is_http(path):
        entry = read_entry(filesystem, path, is_remote)
        return {path: entry} if entry else {}
    protocols = filesystem.protocol
    if _OBJECT_STORES.intersection([protocols] if isinstance(protocols, str) else protocols):
        infos = filesystem.find(path, detail=True).items()
        return {
            name: _parse_info(info)
            for name, info in infos
            if info["type"] == "file" and name[-1] != "/"
        }
    try:
        info = filesystem.info(path) if path else {"type": "directory"}
    except (FileNotFoundError, NotADirectoryError) as error:
        raise_unless_missing(error)
        return {}
    if info["type"] != "directory":
        return {path: _parse_info(info)}
    return dict(_walk_remote(filesystem, path, should_enter))


def _walk_remote(
    filesystem: Any, directory: str, should_enter: Callable[[str], bool]
) -> Iterator[tuple[str, Entry]]:
    # fsspec's `find` and `walk` omit a subdirectory that fails to list, even with on_error="raise".
    for info in filesystem.ls(directory, detail=True):
        path = info["name"].rstrip("/")
        if path == directory.rstrip("/"):
            continue
        name = path.rpartition("/")[2]
        if info["type"] not in ("file", "directory") and not is_hidden(f"/{name}"):
            info = filesystem.info(path)  # resolves a symbolic link
        if info["type"] != "directory":
            yield path, _parse_info(info)
        elif is_hidden(f"/{name}/"):
            yield path, UNEXAMINED
        elif should_enter(path):
            yield from _walk_remote(filesystem, path, should_enter)


def _walk_local(directory: str) -> Iterator[tuple[str, Entry]]:
    # Unlike fsspec's walk, this follows symbolic links to directories.
    with os.scandir(directory) as scan:
        children = list(scan)
    for child in children:
        is_directory = child.is_dir()
        if child.name[0] in "_." and is_hidden(f"/{child.name}{'/' * is_directory}"):
            yield child.path, UNEXAMINED
        elif not is_directory:
            yield child.path, _parse_status(child.stat())
        elif not (child.is_symlink() and _is_cyclic_link(child.path)):
            yield from _walk_local(child.path)


def _is_cyclic_link(link: str) -> bool:
    return any(os.path.samefile(link, ancestor or "/") for ancestor in iterate_ancestors(link))


def _parse_status(status: os.stat_result) -> Entry:
    return Entry(*get_local_fingerprint(status), status.st_mtime)


def _parse_info(info: Mapping[str, Any]) -> Entry:
    version = next((info[key] for key in _VERSION_KEYS if key in info), "")
    modified = next((info[key] for key in _TIME_KEYS if key in info), None)
    if isinstance(modified, dt.datetime):
        modified = modified.timestamp()
    seconds = modified if isinstance(modified, int | float) else 0.0
    return Entry(info["size"] or 0, str(version), seconds)
