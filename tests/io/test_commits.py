"""Directories of Databricks, Spark streaming and table formats, on each type of filesystem."""

import json
import uuid
from urllib.parse import quote

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from bigglm.errors import DataError, UsageError
from bigglm.io.listing import list_files
from bigglm.io.storage import Location


class Store:
    """An empty directory that is addressed by relative paths."""

    def __init__(self, url):
        self.url = url

    def write(self, contents):
        for name, text in contents.items():
            with fsspec.open(f"{self.url}/{name}", "w", expand=False) as file:
                file.write(text)

    def list_paths(self, path="", require=None):
        files = list_files([Location.from_path(f"{self.url}/{path}")], require)
        return [file.location.address.removeprefix(f"{self.url}/") for file in files]


@pytest.fixture(params=["local", "memory", "s3"])
def store(request, tmp_path):
    if request.param == "s3":
        return Store(request.getfixturevalue("s3").url)
    return Store(str(tmp_path) if request.param == "local" else f"memory:///{uuid.uuid4().hex}")


def format_spark_log(*paths, action="add"):
    uris = (f"s3a://moved/sink/{quote(path, safe='/=')}" for path in paths)
    return "\n".join(["v1", *(json.dumps({"path": uri, "action": action}) for uri in uris)])


def test_partition_directory_may_start_with_an_underscore(store):
    expected = ["t/_k=1/_j=a/p", "t/_k=2/p"]
    hidden = ["t/_temporary/0/_k=1/p", "t/._k=1/p", "t/_k=1/_a=b.tmp", "t/_k=1/_SUCCESS"]
    store.write(dict.fromkeys([*expected, *hidden], "x"))
    for path in ("t", "t/*", "t/**/p"):
        assert store.list_paths(path) == expected
    assert store.list_paths("t", require="_SUCCESS") == expected[:1]


def test_databricks_manifests_select_the_committed_files(store):
    vacuumed, replaced, committed, retried, uncommitted = (
        f"part-{index}-tid-{transaction}-ab-c000.parquet"
        for index, transaction in enumerate([1, 2, 3, 3, 4])
    )
    contents = dict.fromkeys([vacuumed, replaced, committed, retried, uncommitted, "old.pq"], "x")
    contents |= {
        "_committed_2": json.dumps({"added": [replaced], "removed": []}),
        "_committed_3": json.dumps({"added": [committed], "removed": [replaced, "old.pq"]}),
        "_started_3": "",
        "_started_4": "",
    }
    store.write({f"t/k=1/{name}": text for name, text in contents.items()})
    for path in ("", "t/k=1", "t/k=1/*.parquet", "*/*/*.parquet", "**/part-*"):
        assert store.list_paths(path) == [f"t/k=1/{vacuumed}", f"t/k=1/{committed}"]
    store.write({"t/k=1/_committed_4": '{"added": ['})
    with pytest.raises(DataError, match="Databricks manifest _committed_4"):
        store.list_paths()


def test_spark_log_selects_the_committed_files(store):
    expected = ["k=a%3Ab/1.pq", "k=a%3Ab/2.pq", "k=c d/3.pq"]
    store.write({f"t/{name}": "x" for name in [*expected, "k=a%3Ab/3.pq", "k=c d/expired.pq"]})
    logs = {
        "8": format_spark_log("k=c d/expired.pq"),
        "9.compact": format_spark_log(*expected[:2]),
        "10": format_spark_log(expected[2]),
        ".11.tmp": format_spark_log("k=a%3Ab/3.pq"),
    }
    store.write({f"t/_spark_metadata/{name}": text for name, text in logs.items()})
    for path in ("", "t", "t/*/*.pq", "**/*.pq"):
        assert store.list_paths(path) == [f"t/{name}" for name in expected]
    assert store.list_paths("t/k=c d") == ["t/k=c d/3.pq"]
    store.write({"t/_spark_metadata/12": "v1"})
    with pytest.raises(DataError, match="lacks batch 11"):
        store.list_paths("t")


@pytest.mark.parametrize(
    ("log", "name"),
    [
        (".hoodie/hoodie.properties", "Hudi"),
        ("data/2025/01/.hoodie_partition_metadata", "Hudi"),
        ("_delta_log/0.json", "Delta"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ],
)
def test_table_format_is_rejected_at_any_depth(store, log, name):
    store.write({f"env=1/t/{log}": "x", "env=1/t/data/2025/01/p.pq": "x", "env=1/plain/p.csv": "x"})
    for path in ("", "env=1/t/data/2025/01", "env=1/t/data/2025/*/*.pq", "**/*.pq"):
        with pytest.raises(DataError, match=name):
            store.list_paths(path)
    assert store.list_paths("*/*/*.csv") == ["env=1/plain/p.csv"]


def test_unreadable_subdirectory_is_an_error(monkeypatch):
    store = Store(f"memory:///{uuid.uuid4().hex}")
    store.write(dict.fromkeys(["a/1/p", "b/2/p", "a/_temporary/p"], "x"))
    list_directory = MemoryFileSystem.ls

    def deny_listing(filesystem, path, *arguments, **options):
        if path.endswith(("b/2", "_temporary")):
            raise PermissionError(path)
        return list_directory(filesystem, path, *arguments, **options)

    monkeypatch.setattr(MemoryFileSystem, "ls", deny_listing)
    for path in ("", "*/*/p"):
        with pytest.raises(UsageError, match=r"b/2.*permissions"):
            store.list_paths(path)
    assert store.list_paths("a") == store.list_paths("*/1/p") == ["a/1/p"]
