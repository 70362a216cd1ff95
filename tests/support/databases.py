"""Real SQL engines that score a table of rows: DuckDB, and a PostgreSQL server on loopback."""

import glob
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import servers

POSTGRES_TYPES = {
    pa.float64(): "double precision",
    pa.float32(): "real",
    pa.int64(): "bigint",
    pa.int32(): "integer",
    pa.bool_(): "boolean",
    pa.date32(): "date",
    pa.timestamp("us"): "timestamp",
    pa.timestamp("us", "Asia/Tokyo"): "timestamptz",
}


def add_row_numbers(table):
    return table.append_column("row_number", pa.array(range(len(table))))


class DuckDB:
    dialect = "duckdb"

    def __init__(self, directory):
        import duckdb

        self.path = directory / "scored.parquet"
        self.connection = duckdb.connect(config={"autoinstall_known_extensions": False})

    def load(self, table):
        """Load as Parquet, whose statistics omit NaN and so can mislead the planner."""
        pq.write_table(add_row_numbers(table), self.path)
        self.connection.read_parquet(str(self.path)).create_view("scored")

    def score(self, sql):
        """Return the scores with NaN for NULL, asserting that the SQL itself returns no NaN."""
        rows = self.connection.execute(f"SELECT {sql} FROM scored ORDER BY row_number").fetchall()
        assert all(value is None or (type(value) is float and value == value) for (value,) in rows)
        return np.array([value for (value,) in rows], float)

    def set_zone(self, zone):
        self.connection.execute(f"SET TimeZone = '{zone}'")


class Postgres(DuckDB):
    dialect = "postgres"

    def __init__(self, connection):
        self.connection = connection

    def load(self, table):
        table = add_row_numbers(table)
        columns = ", ".join(
            '"{}" {}'.format(field.name.replace('"', '""'), POSTGRES_TYPES.get(field.type, "text"))
            for field in table.schema
        )
        self.connection.execute(f"DROP TABLE IF EXISTS scored; CREATE TABLE scored ({columns})")
        with self.connection.cursor().copy("COPY scored FROM STDIN") as copy:
            for row in zip(*(column.to_pylist() for column in table.columns), strict=True):
                copy.write_row(row)


def find_postgres_binaries():
    """Return the server's bin directory, which Debian does not put on PATH."""
    directories = [
        os.environ["PATH"],
        *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True),
    ]
    executable = shutil.which("postgres", path=os.pathsep.join(directories))
    if executable is None:
        (pytest.fail if "CI" in os.environ else pytest.skip)("no PostgreSQL server is installed")
    return Path(executable).resolve().parent


@contextmanager
def run_postgres_server():
    binaries, (port,) = find_postgres_binaries(), servers.find_free_ports(1)
    import psycopg

    # The server does not run as root, and another user cannot access pytest's directories.
    with tempfile.TemporaryDirectory(prefix="bigglm-postgres-") as directory:
        options = {"cwd": directory}
        if os.geteuid() == 0:
            shutil.chown(directory, "nobody")
            options |= {"user": "nobody", "extra_groups": []}
        initdb_arguments = "-D data -U tester -A trust -E UTF8 --no-locale --no-sync"
        subprocess.run([binaries / "initdb", *initdb_arguments.split()], check=True, **options)
        server_arguments = (
            f"-D data -h {servers.HOST} -p {port} -F -c unix_socket_directories= -c TimeZone=UTC"
        )
        log = Path(directory, "log")
        with servers.run_process(
            [binaries / "postgres", *server_arguments.split()], log, **options
        ) as server:
            servers.wait_for_port(port, server, log)
            servers.wait_until(lambda: b"ready to accept" in log.read_bytes(), "PostgreSQL is up")
            address = f"host={servers.HOST} port={port} user=tester dbname=postgres"
            try:
                with psycopg.connect(address, autocommit=True) as connection:
                    yield Postgres(connection)
            finally:
                # Unlike SIGKILL, this stops its child processes and frees its shared memory.
                server.send_signal(signal.SIGQUIT)
                server.wait()
