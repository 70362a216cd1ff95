"""Save and load model files, at local paths or URLs."""

import errno
import io
from typing import IO

from bigglm.core import serialization
from bigglm.core.arrays import Array
from bigglm.errors import BigGLMError, DataError, FormulaError
from bigglm.families.base import Family
from bigglm.families.links import Link
from bigglm.fitting.result import FitResult
from bigglm.io.overwrite_checks import require_replaceable
from bigglm.io.storage import Location, write_atomically
from bigglm.persistence.schema.document import decode_model, encode_model
from bigglm.version import __version__

FORMAT, FORMAT_VERSION = "bigglm model", 3
OLDEST_FORMAT_VERSION = 2

_DOCUMENT_NAME = "model.json"
_MAX_BUFFERED_BYTES = 256_000_000


def save_model(result: FitResult, location: Location) -> None:
    """Serialize in memory and then write atomically, so a failure keeps the previous file."""
    arrays: dict[str, Array] = {}
    document = {"format": FORMAT, "format_version": FORMAT_VERSION, "bigglm": __version__}
    document |= encode_model(result, arrays)
    write_atomically(location, serialization.pack_archive(_DOCUMENT_NAME, document, arrays))


def require_model_or_absent(location: Location) -> None:
    """Refuse to overwrite another type of file, as swapped arguments would do to the data."""
    require_replaceable(location, "a bigglm model", _has_model_header)


def _has_model_header(header: bytes) -> bool:
    """Check the name of the zip archive's first member, which follows a 30-byte header."""
    return header[30:].startswith(_DOCUMENT_NAME.encode())


def load_model(location: Location, family: Family | None, link: Link | None) -> FitResult:
    with location.translate_errors("read"):
        filesystem, path = location.open_filesystem()
        if not _has_model_header(filesystem.cat_file(path, start=0, end=30 + len(_DOCUMENT_NAME))):
            raise DataError(
                f"{location} is corrupt or is not a bigglm model. Pass a file written by "
                "Model.save or `bigglm fit -o`."
            )
        # One request gives a consistent copy of a file that is being replaced. A large file is
        # streamed instead, so that a corrupt one fails before it fills the memory.
        is_small = (filesystem.size(path) or 0) <= _MAX_BUFFERED_BYTES
        with io.BytesIO(filesystem.cat_file(path)) if is_small else filesystem.open(path) as source:
            return _decode_archive(source, location, family, link)


def _decode_archive(
    source: IO[bytes], location: Location, family: Family | None, link: Link | None
) -> FitResult:
    try:
        document, arrays = serialization.unpack_archive(_DOCUMENT_NAME, source)
        if document["format"] != FORMAT:
            raise ValueError("the file has another format")
        if document["format_version"] > FORMAT_VERSION:
            raise DataError(
                f"{location} has format version {document['format_version']}, written by the "
                f"newer bigglm {document.get('bigglm')}; this is bigglm {__version__}, "
                f"which reads up to version {FORMAT_VERSION}. Upgrade bigglm."
            )
        if document["format_version"] < OLDEST_FORMAT_VERSION:
            raise DataError(f"{location} was written before bigglm's first release. Fit it again.")
        return decode_model(document, arrays, family, link)
    except Exception as error:
        if isinstance(error, BigGLMError) and not isinstance(error, FormulaError):
            raise
        if isinstance(error, OSError) and error.errno != errno.EINVAL:
            raise  # The storage failed; a corrupt offset gives EINVAL.
        raise DataError(
            f"{location} is corrupt or is not a bigglm model ({type(error).__name__}: "
            f"{str(error)[:200]}). Restore a damaged file from a backup, or fit the model again."
        ) from None
