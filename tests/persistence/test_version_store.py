"""The live-version pointer of a version store, on disk and on S3."""

from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import bigglm
from bigglm.io.storage import Location
from bigglm.persistence.version_store import (
    PointerUpdate,
    VersionStore,
    create_file_exclusively,
    read_file_if_exists,
    resolve_model_location,
)


def format_version_name(number):
    return f"2025-03-01-{number:08x}"


@pytest.fixture(params=["disk", "s3"])
def store(request, tmp_path):
    root = request.getfixturevalue("s3").url if request.param == "s3" else tmp_path
    return VersionStore(Location.from_path(root) / "models[1]")


def test_exactly_one_concurrent_writer_advances_the_pointer(store):
    store.require_exclusive_writes()
    for last_update_number in range(3):
        assert store.get_last_update_number() == last_update_number
        with ThreadPoolExecutor(8) as pool:
            updates = [PointerUpdate(format_version_name(writer), "run") for writer in range(8)]
            succeeded = list(pool.map(store.advance_pointer, [last_update_number] * 8, updates))
        assert sum(succeeded) == 1
        assert store.read_update(last_update_number + 1) == updates[succeeded.index(True)]


def test_exclusive_create_is_idempotent(store):
    file = store.root / "file"
    assert [create_file_exclusively(file, content) for content in (b"a", b"a", b"b")] == [
        True,
        True,
        False,
    ]
    assert read_file_if_exists(file) == b"a"


def test_storage_without_conditional_writes_is_rejected():
    class UnconditionalFileSystem(MemoryFileSystem):
        def pipe_file(self, path, value, mode=None):
            super().pipe_file(path, value)

    fsspec.register_implementation("unconditional", UnconditionalFileSystem, clobber=True)
    with pytest.raises(bigglm.UsageError, match="not safe"):
        VersionStore(Location.from_path("unconditional://models")).require_exclusive_writes()


def test_each_path_resolves_to_its_model_file(store):
    with pytest.raises(bigglm.UsageError, match="Check the path"):
        resolve_model_location(store.root)
    models = [
        store.get_file_location(format_version_name(number), "model.bigglm") for number in range(2)
    ]
    for number, model in enumerate(models):
        create_file_exclusively(model, b"model")
        version = store.root / "versions" / format_version_name(number)
        with pytest.raises(bigglm.UsageError, match="finished version"):
            resolve_model_location(version)
        create_file_exclusively(version / "record.json", b"{}")
        assert resolve_model_location(version) == resolve_model_location(model) == model
    with pytest.raises(bigglm.UsageError, match="has gone live"):
        resolve_model_location(store.root)
    for last_update_number, number in enumerate((1, 0)):
        store.advance_pointer(
            last_update_number, PointerUpdate(format_version_name(number), "promote")
        )
        for location in (store.root, store.root / "", store.root / "latest"):
            assert resolve_model_location(location) == models[number]
    store.advance_pointer(2, PointerUpdate("../../elsewhere", "run"))
    with pytest.raises(bigglm.DataError, match="corrupt"):
        resolve_model_location(store.root)
