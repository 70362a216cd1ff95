"""Publish an output directory atomically, without overwriting the input."""

import contextlib
import functools
import os
import re
import signal
import threading
from collections.abc import Iterator, Sequence

from bigglm.errors import UsageError, format_list
from bigglm.io.listing import overlaps_directory
from bigglm.io.overwrite_checks import require_extension
from bigglm.io.storage import Location
from bigglm.prediction.staging import LocalStaging, RemoteStaging, Staging, flush_to_disk

__all__ = ["flush_to_disk", "stage_output"]

_OUTPUT_FILE_PATTERN = re.compile(
    r"part-\d{7}\.parquet|_SUCCESS|INCOMPLETE\.parquet|\..*\.crc|\.DS_Store"
)


@contextlib.contextmanager
def stage_output(
    output: Location, inputs: Sequence[Location], overwrite: bool
) -> Iterator[Staging]:
    """Yield a hidden staging directory whose `files` replace `output` if the block succeeds."""
    if not output.is_remote:
        output = Location(os.path.realpath(output.address))
    for root in inputs:
        if overlaps_directory(root, output):
            raise UsageError(
                f"The output {output} overlaps the input {root}. Choose a directory outside the "
                "input."
            )
    if output.address.rstrip("/").rpartition("/")[0].endswith(":/"):
        raise UsageError(
            f"The output {output} is the root of a bucket. Choose a directory inside it."
        )
    require_extension(output, "a directory of Parquet files", (".parquet", ".pq"))
    check_output = functools.partial(_require_replaceable, output, overwrite)
    with output.translate_errors("write"):
        check_output()
        staging = RemoteStaging(output) if output.is_remote else LocalStaging(output)
    with _unwind_on_termination(), staging.open():
        yield staging
        with output.translate_errors("write"):
            staging.publish(check_output)


@contextlib.contextmanager
def _unwind_on_termination() -> Iterator[None]:
    """Run the block's cleanup before SIGTERM or SIGHUP takes its default action."""
    received: list[int] = []
    signal_numbers = [
        signal_number
        for signal_number in signal.Signals
        if signal_number.name in ("SIGTERM", "SIGHUP")
        and signal.getsignal(signal_number) == signal.SIG_DFL
        and threading.current_thread() is threading.main_thread()
    ]

    def raise_exit(signal_number: int, frame: object) -> None:
        received.append(signal_number)
        signal.signal(signal_number, signal.SIG_DFL)
        raise SystemExit(128 + signal_number)

    try:
        for signal_number in signal_numbers:
            signal.signal(signal_number, raise_exit)
        yield
    finally:
        for signal_number in signal_numbers:
            signal.signal(signal_number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


def _require_replaceable(output: Location, overwrite: bool) -> list[str]:
    """Raise `UsageError` unless `output` may be replaced, and return the names of its files."""
    filesystem, path = output.open_filesystem()
    path = path.rstrip("/")
    existing_names = [
        name[len(path) + 1 :] for name in filesystem.find(path) if not name.endswith("/")
    ]
    if existing_names and not overwrite:
        raise UsageError(
            f"{output} already exists. Pass overwrite=True (--overwrite) to replace it."
        )
    if foreign_names := [
        name or str(output)
        for name in existing_names
        if not _OUTPUT_FILE_PATTERN.fullmatch(name) or "/" in name
    ]:
        raise UsageError(
            f"{output} contains more than earlier predictions ({format_list(foreign_names, 3)}), "
            "so it will not be overwritten. Choose another directory, or empty this one."
        )
    return existing_names
