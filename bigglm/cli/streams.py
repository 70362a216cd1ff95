"""Standard streams: escaping of control characters, and failures to write."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from bigglm.errors import StorageError, escape_unprintable


class StdoutClosedError(Exception):
    """The reader of stdout has exited, as `head` does."""


class _GuardedStream:
    """Passes each OSError of `write` and `flush` to `on_error`, including those of --help."""

    def __init__(self, stream: Any, on_error: Callable[[OSError], None]) -> None:
        self._stream, self._on_error = stream, on_error

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @property
    def buffer(self) -> _GuardedStream:
        return _GuardedStream(self._stream.buffer, self._on_error)

    def write(self, content: Any) -> int:
        try:
            return int(self._stream.write(content))
        except OSError as error:
            self._on_error(error)
            return len(content)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self._on_error(error)


def _raise_stdout_error(error: OSError) -> None:
    if isinstance(error, BrokenPipeError):
        raise StdoutClosedError from None
    raise StorageError(
        f"Cannot write to stdout: {error.strerror}. Free some disk space or redirect it elsewhere."
    ) from None


@contextlib.contextmanager
def guard_streams() -> Iterator[None]:
    """A failure of stdout ends the command. A failure of stderr only loses the messages."""
    with (
        open(os.devnull, "w") as null,
        contextlib.redirect_stdout(_GuardedStream(sys.stdout or null, _raise_stdout_error)),
        contextlib.redirect_stderr(_GuardedStream(sys.stderr or null, lambda error: None)),
    ):
        yield


def discard_unwritten_output() -> None:
    """Prevent the interpreter's final flush from failing again and changing the exit code."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def print_result(text: str) -> None:
    print(escape_unprintable(text, keep="\n"), flush=True)


def print_message(text: str) -> None:
    print(escape_unprintable(text, keep="\n"), file=sys.stderr)


def write_export(text: str) -> None:
    """Write exact UTF-8 to a file or a pipe, and escaped text to a terminal."""
    if sys.stdout.isatty():
        print_result(text.removesuffix("\n"))
        return
    remaining = memoryview(text.encode())
    # With PYTHONUNBUFFERED, a write can be partial.
    while remaining:
        remaining = remaining[sys.stdout.buffer.write(remaining) :]
    sys.stdout.buffer.flush()
