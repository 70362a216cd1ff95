"""Model files: round trips, omitted credentials and rejection of invalid files."""

import contextlib
import copy
import io
import json
import os
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pytest
from synthetic import assert_same_bits, make_policies, write_parts

import bigglm

DATA = make_policies(600).assign(
    id=lambda frame: np.uint64(2**63) + (frame.age % 3).astype("uint64"),
    day=lambda frame: (
        (pd.Timestamp("2020-01-01") + pd.to_timedelta(frame.age % 4 * 40, "D")).dt.date
    ),
    gap=lambda frame: frame.fuel.where(frame.age % 5 > 0).replace("diesel", "dïesel ⛽"),
    zone=np.arange(600) % 250,
)
FULL_FORMULA = (
    "fuel ~ C(region, min_count=100) * bs(age, df=4) + poly(power, 2) + scale(exposure) + claims"
)


@pytest.mark.filterwarnings("ignore::bigglm.BigGLMWarning")
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        (FULL_FORMULA, {"family": "binomial", "link": "cloglog"}),
        ("power ~ I(ns(center(age), 3)) + poly(age, 2, raw=TRUE)", {"family": "gamma"}),
        ("power ~ C(id) + C(day) + C(age %% 2 / 4) + I(age > 40) + month(day)", {}),
        ("power ~ C(gap, missing='level', contrast='sum') + cut(age, c(0, 40, Inf))", {}),
        ("power ~ 0 + gap:age", {"weights": "exposure", "freq_weights": "age / 8"}),
        ("power ~ . - id - zone", {"link": "power(0.3)", "where": "age > 20"}),
        ("claims ~ C(zone) + age", {"family": "poisson", "offset": "log(exposure)"}),
        ("claims ~ 1", {"family": "tweedie(1.2345678912)"}),
        ("claims ~ 0 + offset(exposure)", {"family": "negative_binomial(2)"}),
        ("cbind(claims, 3) ~ region", {"family": "quasibinomial"}),
        ("claims ~ region", {"family": "poisson", "link": "identity", "weights": "age < 22"}),
    ],
)
def test_round_trip(formula, options, tmp_path):
    model = bigglm.fit(formula, DATA, **options)
    model.save(first := tmp_path / "new directory" / "a.bigglm")
    loaded = bigglm.load(first)
    assert_same_bits(loaded, model)
    assert (loaded.family, loaded.link) == (model.family, model.link)
    assert str(loaded.summary(full=True)) == str(model.summary(full=True))
    assert loaded.cov.equals(model.cov) and loaded.history.equals(model.history)
    assert loaded.predict(DATA, unseen="nan").equals(model.predict(DATA, unseen="nan"))
    assert loaded.evaluate(DATA).equals(model.evaluate(DATA))
    loaded.save(second := tmp_path / "b.bigglm")
    assert second.read_bytes() == first.read_bytes()


def test_no_credential_is_saved(tmp_path):
    import fsspec

    directory, filesystem = write_parts(tmp_path, DATA), fsspec.filesystem("memory")
    filesystem.pipe("/private-bucket/data/a.parquet", (directory / "part-000.parquet").read_bytes())
    options = {"secret": "hunter2"}
    data = bigglm.dataset("memory://private-bucket/data", storage_options=options)
    model = bigglm.fit("power ~ age", data, client=False)
    model.save("memory://private-bucket/m.bigglm", storage_options=options)
    assert_same_bits(bigglm.load("memory://private-bucket/m.bigglm"), model)
    content = filesystem.cat("/private-bucket/m.bigglm")
    filesystem.rm("/private-bucket", recursive=True)
    assert b"hunter2" not in content


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "m.bigglm"
    bigglm.fit(FULL_FORMULA, DATA, family="binomial").save(path)
    return path.read_bytes()


@pytest.fixture
def document(content):
    return json.loads(zipfile.ZipFile(io.BytesIO(content)).read("model.json"))


@pytest.fixture
def load_modified(content, tmp_path):
    """Return a function that loads `raw`, or the model with its document or arrays replaced."""

    def load_modified(raw=None, document=None, **arrays):
        path, original = tmp_path / "m.bigglm", zipfile.ZipFile(io.BytesIO(content))
        members = {name: original.read(name) for name in original.namelist()}
        if document is not None:
            members["model.json"] = json.dumps(document)
        for name, array in arrays.items():
            np.save(buffer := io.BytesIO(), array)
            members[f"{name}.npy"] = buffer.getvalue()
        with zipfile.ZipFile(path, "w") as archive:
            for name, member in members.items():
                archive.writestr(name, member)
        if raw is not None:
            path.write_bytes(raw)
        return bigglm.load(path)

    return load_modified


def test_truncated_and_non_model_files_are_rejected(load_modified, content):
    truncations = [content[:end] for end in range(0, len(content), len(content) // 20)]
    for raw in (*truncations, content[:-1], b"PAR1" * 30, b"{}"):
        with pytest.raises(bigglm.DataError, match=r"m\.bigglm is corrupt or is not"):
            load_modified(raw)


def test_bit_flip_is_rejected_or_harmless(load_modified, content):
    expected = load_modified()
    for index in range(0, len(content), 61):
        corrupt = bytearray(content)
        corrupt[index] ^= 1
        with contextlib.suppress(bigglm.DataError):
            assert_same_bits(load_modified(corrupt), expected)


def test_newer_format_version_is_rejected(load_modified, document):
    with pytest.raises(bigglm.DataError, match=r"newer bigglm 9\.0.*Upgrade"):
        load_modified(document=document | {"format_version": 99, "bigglm": "9.0"})


@pytest.mark.parametrize("name", ["centred", "centres", "aliased", "separated", "own", "root"])
def test_array_with_wrong_shape_or_dtype_is_rejected(load_modified, content, name):
    array = np.load(io.BytesIO(zipfile.ZipFile(io.BytesIO(content)).read(f"{name}.npy")))
    invalid_arrays = (
        array[1:],
        array[None],
        array.astype("f4"),
        array.astype(">f8"),
        array.astype(object),
    )
    for invalid_array in invalid_arrays:
        with pytest.raises(bigglm.DataError, match="corrupt"):
            load_modified(**{name: invalid_array})


def iterate_paths(node, path=()):
    """Yield the path of each value in a document, and of the first and last item of each list."""
    keys = list(node) if isinstance(node, dict) else []
    if isinstance(node, list) and node:
        keys = range(len(node)) if isinstance(node[0], dict) else {0, len(node) - 1}
    for key in keys:
        yield (*path, key)
        yield from iterate_paths(node[key], (*path, key))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [None, -1, 0, 0.5, 10**9, "text", [], {}], ids=repr)
def test_modified_document_is_rejected_or_usable(load_modified, document, value):
    """The kernels do not check bounds, so an invalid index would crash the process."""
    document["history"] = document["history"][:1]
    for *path, last in iterate_paths(document):
        node = tampered = copy.deepcopy(document)
        for key in path:
            node = node[key]
        node[last] = value
        with contextlib.suppress(bigglm.BigGLMError):
            model = load_modified(document=tampered)
            str(model.summary())
            model.predict(DATA[:20], unseen="baseline")
            model.evaluate(DATA[:20], unseen="baseline")


def test_large_corrupt_file_is_rejected_without_being_read(tmp_path):
    bigglm.fit("claims ~ age", DATA).save(path := tmp_path / "model.bigglm")
    os.truncate(path, 6 * 2**30)
    tracemalloc.start()
    try:
        with pytest.raises(bigglm.DataError, match="corrupt"):
            bigglm.load(path)
        assert tracemalloc.get_traced_memory()[1] < 50_000_000
    finally:
        tracemalloc.stop()
