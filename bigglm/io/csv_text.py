"""Decoding of a CSV file, and its splitting into text fields by DuckDB."""

import codecs
import contextlib
import io
import re
import tempfile
from collections.abc import Iterator
from typing import Any, TextIO

import pyarrow as pa

from bigglm.errors import DataError, UsageError
from bigglm.io.listing import DataFile
from bigglm.io.partitions import Tables
from bigglm.io.storage import raise_unless_missing

_CHUNK_CHARACTERS = 4_000_000
_MAX_FIELD_CHARACTERS = 2_000_000
_CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "lz4": "lz4"}
_TEXT_FILE = re.compile(
    rf"\.(?:csv|tsv|tab|psv|txt)(?:\.({'|'.join(_CODECS)}))?(?:\?.*)?$", re.IGNORECASE
)
_BLANK_LINE = re.compile(r"\n[ \t]+(?=\n|\Z)")
_SINGLE_LINE_QUOTES = re.compile(r'(?:[^"]*+"[^"\r\n]*+")*+[^"]*+')
# A quote after a word character, as in `5" wheel`, does not open a field.
_QUOTED_FIELD = re.compile(r'("(?<!\w")[^"]*+(?:""[^"]*+)*+")')
_DATABASE_CONFIG = {"threads": 1, "autoinstall_known_extensions": False}
# By default the sniffer may take # for a comment or ' for a quote, which loses rows.
_DIALECT = """header=false, hive_partitioning=false, comment='', quote='"', escape='"'"""


def is_text_file(file: DataFile) -> bool:
    return bool(_TEXT_FILE.search(file.location.address))


def get_codec(file: DataFile) -> str | None:
    match = _TEXT_FILE.search(file.location.address)
    return _CODECS[match[1].lower()] if match and match[1] else None


def read_sample(file: DataFile, encoding: str, character_count: int) -> str:
    """Return the complete records that cover the first `character_count` characters."""
    with _open_text(file, encoding, 4 * character_count) as source:
        return _read_records(source, character_count)


@contextlib.contextmanager
def copy_body(file: DataFile, encoding: str, header_line_count: int) -> Iterator[str]:
    """Yield the path of a local UTF-8 copy whose first `header_line_count` lines are empty."""
    with tempfile.TemporaryDirectory(prefix="bigglm-") as directory:
        path = f"{directory}/rows.csv"
        with (
            _open_text(file, encoding, 8 * _CHUNK_CHARACTERS) as source,
            open(path, "w", encoding="utf-8", newline="") as target,
        ):
            for _ in range(header_line_count):
                source.readline()
            target.write("\n" * header_line_count)
            while text := _read_records(source, _CHUNK_CHARACTERS):
                target.write(text)
        yield path


@contextlib.contextmanager
def write_temporary_file(text: str) -> Iterator[str]:
    """Yield the path of a local file that contains `text`."""
    with tempfile.NamedTemporaryFile(prefix="bigglm-", suffix=".csv") as target:
        target.write(text.encode())
        target.flush()
        yield target.name


@contextlib.contextmanager
def _open_text(file: DataFile, encoding: str, block_size: int) -> Iterator[TextIO]:
    codec = get_codec(file)
    decoder = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    with file.location.translate_errors("read"):
        try:
            filesystem, path = file.location.open_filesystem()
            with filesystem.open(path, "rb", block_size=block_size) as raw:
                stream = pa.input_stream(raw, codec) if codec else raw
                with io.TextIOWrapper(stream, decoder, newline="") as text:
                    yield text
        except UnicodeError:
            raise DataError(
                f"{file} is not {encoding} text. Give its encoding, as in "
                "encoding='cp1252' or 'utf-16' (--encoding cp1252), or save it as UTF-8."
            ) from None
        except FileNotFoundError as error:
            raise_unless_missing(error)
            file.require_fingerprint(None)
        except OSError as error:
            if not re.search("compress|inflate", str(error), re.IGNORECASE):
                raise
            raise DataError(f"{file} is corrupt or truncated: {error}. Rewrite it.") from None


def _read_records(source: TextIO, character_count: int) -> str:
    """Read up to a line end outside quotes, and normalize the line ends between records."""
    pieces = [source.read(character_count), source.readline()]
    quote_count, extra_characters = sum(piece.count('"') for piece in pieces), 0
    while quote_count % 2 and extra_characters < _MAX_FIELD_CHARACTERS:
        if not (line := source.readline()):
            break
        pieces.append(line)
        quote_count, extra_characters = quote_count + line.count('"'), extra_characters + len(line)
    # The prefix lets `_BLANK_LINE` match the first line.
    text = "".join(["\n", *pieces])
    normalized = _normalize_lines(text)
    if quote_count and normalized != text and not _SINGLE_LINE_QUOTES.fullmatch(text):
        segments = _QUOTED_FIELD.split(text)
        segments[::2] = map(_normalize_lines, segments[::2])
        normalized = "".join(segments)
    return normalized[1:]


def _normalize_lines(text: str) -> str:
    """DuckDB rejects mixed line ends, and lines that contain only spaces."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return _BLANK_LINE.sub("\n", text)


def _import_duckdb(file_name: str) -> Any:
    try:
        import duckdb
    except ImportError:
        raise UsageError(f"Reading {file_name} needs bigglm's [csv] extra. Install it.") from None
    return duckdb


def connect_duckdb(file_name: str) -> Any:
    return _import_duckdb(file_name).connect(config=_DATABASE_CONFIG)


def quote_literal(text: str) -> str:
    # With bound parameters, DuckDB may materialize the whole result rather than stream it.
    return "'" + text.replace("'", "''") + "'"


def detect_delimiter(sample: str, file: DataFile) -> str:
    with write_temporary_file(sample) as path, connect_duckdb(str(file)) as database:
        options = f"{_DIALECT}, all_varchar=true, null_padding=true, parallel=false"
        try:
            query = f"SELECT Delimiter FROM sniff_csv({quote_literal(path)}, {options})"
            return str(database.sql(query).fetchall()[0][0])
        except _import_duckdb(str(file)).Error:
            raise DataError(
                f"Cannot detect the delimiter of {file}. Look for an open quote, or give "
                "delimiter= (--delimiter)."
            ) from None


def read_fields(
    path: str, file: DataFile, delimiter: str, field_count: int, batch_row_count: int
) -> Tables:
    """Yield tables of `field_count` text columns. Further fields of a row must be empty."""
    duckdb = _import_duckdb(str(file))
    columns = ", ".join(f"field_{index}: 'VARCHAR'" for index in range(field_count))
    query = (
        f"FROM read_csv({quote_literal(path)}, {_DIALECT}, auto_detect=false, new_line='\\n', "
        f"delim={quote_literal(delimiter)}, columns={{{columns}}}"
    )
    try:
        with connect_duckdb(str(file)) as database:
            for batch in database.sql(f"{query})").to_arrow_reader(batch_row_count):
                yield pa.Table.from_batches([batch])
        return
    except (duckdb.Error, OSError) as error:
        cause = str(error).splitlines()[0].replace(path, str(file))
    # A second read collects the rejected lines, to quote the first one.
    with connect_duckdb(str(file)) as database, contextlib.suppress(duckdb.Error, OSError):
        for _ in database.sql(f"{query}, store_rejects=true, rejects_limit=100)").to_arrow_reader():
            pass
        rejects = database.execute("SELECT line, csv_line FROM reject_errors ORDER BY line")
        for line_number, text in rejects.fetchmany(1):
            cause = f"line {line_number} is {text.strip()[:80]!r}"
    raise build_field_count_error(file, cause)


def build_field_count_error(file: DataFile, cause: str) -> DataError:
    return DataError(
        f"The rows of {file} do not all have the same fields: {cause}. Look for a footer, a second "
        "header, a truncated line, an open quote or a quote escaped with a backslash, or give "
        "delimiter= (--delimiter)."
    )
