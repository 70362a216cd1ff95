"""Staging directories: who owns one, when it is abandoned, and which may publish.

Each run writes to `.NAME.staging/RUN_ID/` beside a remote output, and to `.NAME.RUN_ID.staging/`
beside a local one. A run is abandoned if its process on this host has ended, or if its heartbeat
is older than `ABANDONED_SECONDS`. The next run with the same output deletes its files.
"""

import abc
import collections
import contextlib
import ctypes
import errno
import hashlib
import os
import random
import re
import shutil
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import psutil

from bigglm.core.control import Control
from bigglm.errors import StorageError
from bigglm.execution.threads import ThreadExecutor
from bigglm.io.storage import Location

ABANDONED_SECONDS = 600
LOCK_TIMEOUT_SECONDS = 20
_HEARTBEAT_SECONDS = 30
_HEARTBEAT, _LOCK = "_heartbeat", "_lock"
# Object stores cannot rename a directory. While files are copied in, this one makes readers fail.
_INCOMPLETE = "INCOMPLETE.parquet"
_RUN_ID = r"(?:([0-9a-f]{8})-(\d{1,9})-)?[0-9a-f]{12}"

_active_run_ids: set[str] = set()

# Raises if the output may not be replaced, and otherwise returns the names of its files.
type OutputCheck = Callable[[], list[str]]


class Staging(abc.ABC):
    """A staging `directory`, whose `files` become the output on `publish`."""

    directory: Location

    def __init__(self, output: Location) -> None:
        self.files: list[str] = []
        self._output = output
        self._filesystem, path = output.open_filesystem()
        self._output_path: str = path.rstrip("/")
        self._parent, _, self._name = output.address.rstrip("/").rpartition("/")
        self._run_id = _create_run_id()

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """Create the directory, renew its heartbeat during the block, and then delete it."""
        stop = threading.Event()

        def renew_until_stopped() -> None:
            while not stop.wait(_HEARTBEAT_SECONDS):
                with contextlib.suppress(Exception):
                    self._renew_heartbeat()

        thread = threading.Thread(target=renew_until_stopped, name="bigglm-heartbeat", daemon=True)
        _active_run_ids.add(self._run_id)
        try:
            with self._output.translate_errors("write"):
                self._create_directory()
            thread.start()
            yield
        finally:
            stop.set()
            if thread.is_alive():
                thread.join()
            _active_run_ids.discard(self._run_id)
            # A later run deletes whatever remains.
            with contextlib.suppress(Exception):
                self._delete_directory()

    def _build_expired_error(self) -> StorageError:
        return StorageError(
            f"The staged files for {self._output} were deleted, as happens when a run is "
            f"suspended for more than {ABANDONED_SECONDS} seconds. Run it again."
        )

    @abc.abstractmethod
    def publish(self, check_output: OutputCheck) -> None: ...

    @abc.abstractmethod
    def _create_directory(self) -> None:
        """Create the directory, and delete those of abandoned runs."""

    @abc.abstractmethod
    def _renew_heartbeat(self) -> None: ...

    @abc.abstractmethod
    def _delete_directory(self) -> None: ...


class LocalStaging(Staging):
    """The heartbeat is the directory's modification time, and publishing is one rename."""

    def __init__(self, output: Location) -> None:
        super().__init__(output)
        self._path = self._format_path(self._run_id)
        self.directory = Location(self._path)

    def _create_directory(self) -> None:
        os.makedirs(self._path)
        now = os.path.getmtime(self._path)
        pattern = re.compile(rf"\.{re.escape(self._name)}\.({_RUN_ID})\.staging(?:\.old)?")
        for match in filter(None, map(pattern.fullmatch, os.listdir(self._parent or "/"))):
            path = f"{self._parent}/{match[0]}"
            with contextlib.suppress(OSError):
                if not _is_abandoned(match[1], now - os.path.getmtime(path)):
                    continue
                if path.endswith(".old"):
                    _restore_backup(path, self._output_path)
                else:
                    # Renamed first, so that a suspended owner cannot publish a part of it.
                    os.rename(path, renamed := self._format_path(_create_run_id()))
                    shutil.rmtree(renamed)

    def _format_path(self, run_id: str) -> str:
        return f"{self._parent}/.{self._name}.{run_id}.staging"

    def _renew_heartbeat(self) -> None:
        os.utime(self._path)

    def _delete_directory(self) -> None:
        shutil.rmtree(self._path)

    def publish(self, check_output: OutputCheck) -> None:
        if not os.path.isdir(self._path):
            raise self._build_expired_error()
        flush_to_disk(f"{self._path}/_SUCCESS")
        try:
            # Succeeds only if the output is absent or empty, even with concurrent runs.
            os.rename(self._path, self._output_path)
        except OSError:
            if not os.path.exists(self._output_path):
                raise
            check_output()
            if not exchange_paths(self._path, self._output_path):
                self._replace_with_backup()

    def _replace_with_backup(self) -> None:
        """After a kill between the two renames, the next run restores the backup."""
        backup_path = f"{self._path}.old"
        try:
            os.utime(self._output_path)
            os.rename(self._output_path, backup_path)
            os.rename(self._path, self._output_path)
        finally:
            _restore_backup(backup_path, self._output_path)


class RemoteStaging(Staging):
    """Publishing copies the files under a lock, which needs only consistent listings."""

    def __init__(self, output: Location) -> None:
        super().__init__(output)
        address = f"{self._parent}/.{self._name}.staging/{self._run_id}"
        self.directory = replace(output, address=address)
        self._path = self.directory.open_filesystem()[1]
        self._root = self._path.rpartition("/")[0]

    def _create_directory(self) -> None:
        self._renew_heartbeat()
        self._collect_active_runs()

    def _renew_heartbeat(self) -> None:
        self._filesystem.pipe_file(f"{self._path}/{_HEARTBEAT}", b"")

    def _delete_directory(self) -> None:
        self._delete_files(self._filesystem.find(self._path))

    def _delete_files(self, paths: Sequence[str]) -> None:
        # File by file: `rm` and `cp` would expand brackets in the path as a glob.
        def delete_file(path: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                self._filesystem.rm_file(path)

        # The lock is first, so that a suspended owner notices before it writes _SUCCESS.
        for is_lock in (True, False):
            _map_requests(
                delete_file, [path for path in paths if path.endswith(f"/{_LOCK}") == is_lock]
            )

    def _collect_active_runs(self) -> list[str]:
        """Delete the files of abandoned runs, and return the paths of the other runs' files."""
        runs = collections.defaultdict(list)
        for path in self._filesystem.find(self._root):
            run_id = path[len(self._root) + 1 :].partition("/")[0]
            if run_id != self._run_id and re.fullmatch(_RUN_ID, run_id):
                runs[run_id].append(path)
        active_paths = []
        for run_id, paths in runs.items():
            if _is_abandoned(run_id, self._get_heartbeat_age(run_id)):
                with contextlib.suppress(PermissionError):
                    self._delete_files(paths)
            else:
                active_paths += paths
        return active_paths

    def _get_heartbeat_age(self, run_id: str) -> float:
        """In seconds before this run's heartbeat, so that only the store's clock matters."""
        try:
            now = self._filesystem.modified(f"{self._path}/{_HEARTBEAT}")
        except NotImplementedError:
            return 0
        try:
            renewed = self._filesystem.modified(f"{self._root}/{run_id}/{_HEARTBEAT}")
        except FileNotFoundError:
            return float("inf")
        return float((now - renewed).total_seconds())

    def _acquire_lock(self) -> None:
        """Write a lock file and then list: of two concurrent runs, at least one sees the other."""
        deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
        self._renew_heartbeat()
        while True:
            self._filesystem.pipe_file(f"{self._path}/{_LOCK}", b"")
            if not any(path.endswith(f"/{_LOCK}") for path in self._collect_active_runs()):
                return
            self._filesystem.rm_file(f"{self._path}/{_LOCK}")
            if time.monotonic() > deadline:
                raise StorageError(
                    f"Another run is replacing {self._output}. Try again when it has finished; "
                    f"the lock of a killed run expires after {ABANDONED_SECONDS} seconds."
                )
            time.sleep(random.SystemRandom().uniform(0.1, 1))

    def publish(self, check_output: OutputCheck) -> None:
        filesystem, output = self._filesystem, self._output_path
        self._acquire_lock()
        if not {f"{self._path}/{name}" for name in self.files} <= set(filesystem.find(self._path)):
            raise self._build_expired_error()
        old_names = set(check_output())
        message = b"These predictions were not written to the end.\n"
        filesystem.pipe_file(f"{output}/{_INCOMPLETE}", message)
        if "_SUCCESS" in old_names:
            filesystem.rm_file(f"{output}/_SUCCESS")
        self._delete_files([f"{output}/{name}" for name in old_names - {_INCOMPLETE, "_SUCCESS"}])
        _map_requests(
            lambda name: filesystem.cp_file(f"{self._path}/{name}", f"{output}/{name}"), self.files
        )
        if not filesystem.exists(f"{self._path}/{_LOCK}"):
            raise self._build_expired_error()
        filesystem.rm_file(f"{output}/{_INCOMPLETE}")
        filesystem.pipe_file(f"{output}/_SUCCESS", b"")


def flush_to_disk(path: str) -> None:
    with open(path, "ab") as file:
        os.fsync(file.fileno())


def exchange_paths(first: str, second: str) -> bool:
    """Swap two paths atomically. Return False if the platform or filesystem cannot."""
    if sys.platform not in ("linux", "darwin"):
        return False
    libc = ctypes.CDLL(None, use_errno=True)
    rename = getattr(libc, "renameat2", None) or getattr(libc, "renameatx_np", None)
    if rename is None:
        return False
    # The paths are absolute, so the directory descriptors are ignored.
    no_directory, exchange_flag = -1, 2
    if not rename(
        no_directory, os.fsencode(first), no_directory, os.fsencode(second), exchange_flag
    ):
        return True
    code = ctypes.get_errno()
    if code in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM):
        return False
    raise OSError(code, os.strerror(code), second)


def _restore_backup(backup_path: str, output_path: str) -> None:
    """Rename the backup to `output_path` if that is absent, and otherwise delete it."""
    if os.path.exists(backup_path) and not os.path.exists(output_path):
        os.rename(backup_path, output_path)
    shutil.rmtree(backup_path, ignore_errors=True)


def _create_run_id() -> str:
    return f"{_get_host_id()}-{os.getpid()}-{uuid.uuid4().hex[:12]}"


def _get_host_id() -> str:
    """Return a digest that is equal for processes whose process IDs are comparable."""
    identifiers = [socket.gethostname()]
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot_id:
        identifiers += [boot_id.read(), os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(repr(identifiers).encode()).hexdigest()[:8]


def _is_abandoned(run_id: str, heartbeat_age: float) -> bool:
    if run_id.startswith(f"{_get_host_id()}-"):
        process_id = int(run_id.split("-")[1])
        if process_id == os.getpid():
            return run_id not in _active_run_ids
        try:
            if psutil.Process(process_id).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        except psutil.AccessDenied:
            pass
    return heartbeat_age > ABANDONED_SECONDS


def _map_requests(request: Callable[[str], object], names: Sequence[str]) -> None:
    ThreadExecutor(Control()).map(request, names, is_io_bound=True)
