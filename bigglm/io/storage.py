"""Local and remote storage locations, and translation of their errors without credentials."""

import contextlib
import errno
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from typing import Any

lazy import fsspec

from bigglm.errors import BigGLMError, StorageError, UsageError
from bigglm.io.redaction import redact_message, redact_url

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure"}
# Replacing one of these would replace the file that the shell has redirected it to.
_STREAM_PATHS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")


@dataclass(frozen=True)
class Location:
    """An absolute local path or a URL, with fsspec options. Each process creates its own client."""

    address: str = field(repr=False)
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def from_path(
        cls, path: str | os.PathLike[str], options: Mapping[str, Any] | None = None
    ) -> Location:
        if not isinstance(path, str | os.PathLike) or not path:
            raise UsageError("The path is empty or is not text. Pass a file, a directory or a URL.")
        address = os.fspath(path).removeprefix("file://")
        if "://" not in address:
            return cls(os.path.abspath(os.path.expanduser(address)))
        return cls(address, dict(options or {}))

    @property
    def is_remote(self) -> bool:
        return "://" in self.address

    def __str__(self) -> str:
        return redact_url(self.address)

    def __truediv__(self, name: str) -> Location:
        return replace(self, address=f"{self.address.rstrip('/')}/{name}")

    def inherit_options(self, others: Iterable[Location]) -> Location:
        """Return a copy with the options of the first of `others` that has the same URL scheme."""
        scheme = self.address.partition("://")[0] + "://"
        candidates = (other.options for other in others if other.address.startswith(scheme))
        return replace(self, options=next(candidates, self.options))

    def open_filesystem(self) -> tuple[Any, str]:
        """Return the fsspec filesystem and this location's path in it."""
        if not self.is_remote:
            return fsspec.filesystem("file"), self.address
        try:
            filesystem, path = fsspec.url_to_fs(
                self.address, **{"use_listings_cache": False, **self.options}
            )
        except ImportError as error:
            extra = _EXTRAS.get(self.address.partition("://")[0])
            remedy = f"Install bigglm with its [{extra}] extra." if extra else str(error)
            raise UsageError(f"Cannot open {self}: its driver is missing. {remedy}") from None
        except (ValueError, TypeError) as error:
            raise UsageError(f"Cannot open {self}: {self.redact_error(error)}") from None
        return filesystem, path

    def resolve_listed_path(self, root_path: str, path: str) -> Location:
        """Return the location of the filesystem path `path`, given this location's `root_path`."""
        if path == root_path:
            return self
        return replace(self, address=self.address[: self.address.rindex(root_path)] + path)

    def redact_error(self, error: BaseException) -> str:
        return redact_message(str(error) or type(error).__name__, self.address, self.options)

    @contextlib.contextmanager
    def translate_errors(self, action: str) -> Iterator[None]:
        """Re-raise storage errors as redacted bigglm errors; originals may contain credentials."""
        try:
            yield
        except BigGLMError, MemoryError:
            raise
        except Exception as error:
            if not self.is_remote and not isinstance(error, OSError):
                raise
            raise self._translate_error(action, _unwrap_error(error)) from None

    def _translate_error(self, action: str, error: Exception) -> BigGLMError:
        prefix = f"Cannot {action} {self}: {self.redact_error(error).rstrip('.')}."
        if (
            isinstance(error, PermissionError)
            or "Credentials" in type(error).__name__
            or _get_http_status(error) in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
        ):
            subject = "credentials and their permissions" if self.is_remote else "permissions"
            return UsageError(f"{prefix} Check the {subject}.")
        if isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError):
            return UsageError(f"{prefix} Check the path.")
        if isinstance(error, TypeError | ValueError):
            return UsageError(f"{prefix} Check the address and storage_options.")
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT):
            return StorageError(f"{prefix} Free some disk space and try again.")
        return StorageError(f"{prefix} Check that the storage can be reached, and try again.")


def is_http(address: str) -> bool:
    return bool(re.match("https?://", address, re.IGNORECASE))


def _get_http_status(error: BaseException) -> int | None:
    return getattr(error, "status", None)


def _unwrap_error(error: Exception) -> Exception:
    """fsspec's HTTP driver wraps every failure, even a refused connection, in FileNotFoundError."""
    cause = error.__cause__
    if (
        isinstance(error, FileNotFoundError)
        and is_http(str(error))
        and isinstance(cause, Exception)
        and not isinstance(cause, FileNotFoundError)
        and _get_http_status(cause) not in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE)
    ):
        return cause
    return error


def raise_unless_missing(error: Exception) -> None:
    """Raise the cause of a FileNotFoundError that does not mean that the file is absent."""
    if (cause := _unwrap_error(error)) is not error:
        raise cause from None


def write_atomically(location: Location, content: bytes) -> None:
    """Write `content` so that readers see either the previous file or the complete new one."""
    with location.translate_errors("write"):
        if location.is_remote:
            filesystem, path = location.open_filesystem()
            filesystem.pipe_file(path, content)
            return
        if location.address.startswith(_STREAM_PATHS) or not (
            os.path.isfile(location.address) or not os.path.exists(location.address)
        ):
            raise UsageError(f"{location} is a directory, a stream or a device. Pass a file path.")
        directory, name = os.path.split(os.path.realpath(location.address))
        os.makedirs(directory, exist_ok=True)
        temporary_path = os.path.join(directory, f".{name[:100]}.{uuid.uuid4().hex[:12]}.tmp")
        try:
            with open(temporary_path, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary_path, os.path.join(directory, name))
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(temporary_path)
