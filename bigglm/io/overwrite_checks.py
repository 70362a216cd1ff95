"""Checks that prevent swapped arguments from overwriting a model or input data."""

import contextlib
from collections.abc import Callable, Collection, Iterable
from pathlib import PurePosixPath

from bigglm.errors import UsageError
from bigglm.io.listing import overlaps_directory
from bigglm.io.storage import Location

_HEADER_BYTES = 128
# Extensions that name a file format. Any other suffix, as in "scores.v2", is part of the name.
_FORMAT_EXTENSIONS = {
    ".7z", ".arrow", ".avro", ".bigglm", ".br", ".bz2", ".csv", ".db", ".doc", ".docx", ".dta",
    ".duckdb", ".feather", ".gz", ".h5", ".hdf5", ".htm", ".html", ".ipc", ".jpeg", ".jpg",
    ".json", ".jsonl", ".lz4", ".md", ".ndjson", ".npy", ".npz", ".numbers", ".ods", ".odt",
    ".onnx", ".orc", ".parquet", ".pdf", ".pickle", ".pkl", ".pmml", ".png", ".pptx", ".pq",
    ".rda", ".rdata", ".rds", ".rtf", ".sas7bdat", ".sav", ".sql", ".sqlite", ".svg", ".tab",
    ".tar", ".tex", ".tgz", ".toml", ".tsv", ".txt", ".xls", ".xlsb", ".xlsm", ".xlsx", ".xml",
    ".xz", ".yaml", ".yml", ".zip", ".zst",
}  # fmt: skip


def require_extension(target: Location, format_name: str, extensions: Collection[str]) -> None:
    """Refuse a `target` whose extension names a format and is not one of `extensions`."""
    extension = PurePosixPath(str(target).removesuffix("?***")).suffix.lower()
    if extension in _FORMAT_EXTENSIONS and extension not in extensions:
        raise UsageError(
            f"The output is {format_name}, but the extension {extension} of {target} names "
            f"another format. Use {' or '.join(extensions)}, or no extension."
        )


def require_replaceable(
    target: Location,
    description: str,
    has_expected_header: Callable[[bytes], bool],
    inputs: Iterable[Location] = (),
) -> None:
    """Require `target` to be outside `inputs`, and to be new, empty or of the expected format.

    `has_expected_header` tests the file's first bytes; `description` names the format.
    """
    for root in inputs:
        if overlaps_directory(root, target):
            raise UsageError(
                f"The output {target} overlaps the input {root}. "
                "Choose another name, outside the data."
            )
    with target.translate_errors("write"), contextlib.suppress(FileNotFoundError):
        filesystem, path = target.open_filesystem()
        info = filesystem.info(path)
        if info["type"] != "file" or (
            info["size"]
            and not has_expected_header(filesystem.cat_file(path, start=0, end=_HEADER_BYTES))
        ):
            raise UsageError(
                f"{target} exists and is not {description}, so it will not be replaced. "
                "Choose another name."
            )
